"""What training, scoring and generation need from a causal language model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from steadyrun.models.kernels import matmul
from steadyrun.models.kernels.loss import cross_entropy


class LanguageModel(nn.Module):
    """A subclass sets the sizes and gives `head`, `forward` and `new_cache`.

    One whose logits are more than a product with `head` says so, and overrides `logits` and `loss`.
    """

    positions: int
    vocab_size: int
    recompute: bool = False  # trade time for memory: run each block again in the backward pass
    has_plain_head: bool = True
    head_product: Callable[[Tensor], Tensor] | None = None  # a quicker way, for fixed weights

    @property
    def head(self) -> Tensor:
        """The output matrix, [vocab, width]."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, cache: Any = None) -> Tensor:
        """The final hidden states, [batch, length, width]. The tokens are appended to `cache`."""
        raise NotImplementedError

    def new_cache(self, batch: int, length: int) -> Any:
        """Room for the keys and values of `length` tokens. It belongs to the caller."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head_product(hidden) if self.head_product else matmul.linear(hidden, self.head)

    def loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean cross-entropy over the targets that are not -100. They are already shifted."""
        return cross_entropy(self(tokens), self.head, targets)
