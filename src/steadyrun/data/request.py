"""One update's examples, cut into micro-batches that are dealt to the ranks in turn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    span: range  # positions of the global batch
    micro_size: int
    rank: int = 0
    ranks: int = 1

    @property
    def micro_batches(self) -> int:
        return -(-len(self.span) // self.micro_size)

    @property
    def mine(self) -> range:
        """The numbers of this rank's micro-batches."""
        return range(self.rank, self.micro_batches, self.ranks)

    @property
    def turns(self) -> int:
        """Forward passes on the busiest rank."""
        return -(-self.micro_batches // self.ranks)

    def micro(self, number: int) -> range:
        return self.span[number * self.micro_size : (number + 1) * self.micro_size]

    def following(self) -> "Request":
        """What will be asked for next if nothing changes."""
        span = range(self.span.stop, self.span.stop + len(self.span))
        return Request(span, self.micro_size, self.rank, self.ranks)
