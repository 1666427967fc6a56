"""Where a script's wrapped loops stand. The names of the fields are the format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from steadyrun.loop.contents import Mark

_EXITS = 8  # a turn may hold any number of loops, and only the last ones bear on the next


@dataclass(slots=True, eq=False)
class Level:
    """One wrapped loop that is under way. The script itself is the level around them all."""

    number: int = 0  # among the loops of the turn around it
    length: int | None = None
    turns: int = 0  # completed
    loops: int = 0  # begun in this turn
    nests: bool = False  # whether any turn has held another loop
    opening: Mark | None = None  # taken before `iter()`
    mark: Mark | None = None  # taken before this turn's item was fetched
    exits: dict[int, Mark] = field(default_factory=dict)  # taken after each loop of this turn

    def note_exit(self, number: int, mark: Mark) -> None:
        self.exits[number] = mark
        self.exits.pop(number - _EXITS, None)


@dataclass
class Place:
    levels: list[Level] = field(default_factory=lambda: [Level()])
    ended: Literal["exhausted", "left"] | None = None  # how the outermost loop did, if it has
    # The depth and number of each loop whose loader has started workers that it keeps.
    warm: list[tuple[int, int]] = field(default_factory=list)

    @property
    def can_resume(self) -> bool:
        return all(level.mark is not None for level in self.levels[1:-1])

    def total(self, step: int) -> int | None:
        """The step at which the loops will end, if each further turn is like this one."""
        per_turn, begun = 1, 0
        for level in reversed(self.levels[1:]):
            if level.length is None:
                return None
            step += max(level.length - level.turns - begun, 0) * per_turn
            per_turn, begun = per_turn * level.length, 1
        return step

    def state_dict(self) -> dict[str, Any]:
        levels = [{name: getattr(level, name) for name in Level.__slots__} for level in self.levels]
        return {**vars(self), "levels": levels}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Place":
        levels = [Level(**level) for level in saved["levels"]]
        return cls(levels, saved["ended"], saved["warm"])
