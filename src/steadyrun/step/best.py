"""The best score so far, and the patience for a better one."""

from collections.abc import Mapping
from dataclasses import dataclass

from steadyrun.config import Config
from steadyrun.errors import unknown

_DEFAULT = "val/loss"


@dataclass
class Best:
    goal: str | None = None  # as in "val/loss:min"
    data: str | None = None  # the fingerprint of the set; a fork may score another
    score: float | None = None
    step: int | None = None
    mark: float | None = None  # the score that last renewed the patience
    misses: int = 0
    judged_at: int = 0

    @property
    def metric(self) -> str:
        return (self.goal or "").rpartition(":")[0]

    def observe(
        self, step: int, scores: Mapping[str, float | None], config: Config, sets: Mapping[str, str]
    ) -> bool:
        """Take an evaluation's scores into account. True if they are the best yet."""
        goal = goal_of(config, scores)
        if (goal, data := sets.get((goal or "").partition("/")[0])) != (self.goal, self.data):
            vars(self).update(vars(Best(goal, data)))
        if goal is None:
            return False
        score, sign = scores[self.metric], 1 if goal.endswith(":max") else -1

        def beats(other: float | None, margin: float) -> bool:
            return score is not None and (other is None or sign * (score - other) > margin)

        self.judged_at = step
        if beats(self.mark, config.tolerance):
            self.mark, self.misses = score, 0
        else:
            self.misses += 1
        if improved := beats(self.score, 0):
            self.score, self.step = score, step
        return improved

    def out_of_patience(self, config: Config) -> bool:
        if config.patience is None or self.judged_at < config.min_steps:
            return False
        return self.misses >= config.patience


def goal_of(config: Config, scores: Mapping[str, object]) -> str | None:
    """The goal that `config` sets, checked against the scores that there are."""
    if config.best == "never" or (
        not config.best and _DEFAULT not in scores and not config.patience
    ):
        return None
    goal = config.best or f"{_DEFAULT}:min"
    if (metric := goal.rpartition(":")[0]) not in scores:
        raise unknown("metric for the best weights", metric, scores)
    return goal
