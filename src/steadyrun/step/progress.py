"""How far a run has come. With the plan and the tensors, this is all that a resume needs."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0  # steps completed
    cursors: dict[str, int] = field(default_factory=dict)  # each task's next position
    positions: int = 0  # consumed by updates; the cursors also count what a rollback passed over
    examples: dict[str, int] = field(default_factory=dict)
    epochs: float = 0.0  # passes over the data; whole numbers where the data has no length
    epochs_before: float = 0.0  # before the last step, or before the end of a pass was found
    past_end: bool = False  # the end of a pass was found after this step's first boundary
    passes: dict[str, int] = field(default_factory=dict)  # of each task that has no length
    exhausted: bool = False  # the data ran out
    seconds: float = 0.0  # spent in steps, over all starts
    kept_at: float = 0.0  # `seconds` at the last checkpoint kept by time

    scored: int | None = None  # the step of the last evaluation that counts
    scores: dict[str, float | None] = field(default_factory=dict)

    applied: list[str] = field(default_factory=list)  # ids of the lasting commands in this state
    scheduled: list[dict[str, Any]] = field(default_factory=list)  # hooks' commands, for later

    row: dict[str, Any] = field(default_factory=dict)  # this step's row of metrics
    row_wanted: bool = False
    unlogged: dict[str, float | None] = field(default_factory=dict)  # tasks' losses since a row
