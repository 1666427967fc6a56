"""The recall of the weakest class, and a warning when the model never predicts some class."""

from collections.abc import Mapping, Sequence

from torch import Tensor

import steadyrun as sr
from steadyrun.base import console
from steadyrun.readers.tables.table import listed


class Recall:
    """A metric. It notes the classes that the set has and the model never predicted."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self.unpredicted: list[str] = []

    def __call__(self, prediction: Tensor, target: Tensor) -> float:
        missed = set(target.tolist()) - set(prediction.tolist())
        self.unpredicted = [self._classes[place] for place in sorted(missed)]
        sizes = target.bincount()
        hits = target[prediction == target].bincount(minlength=len(sizes))
        return (hits.double() / sizes)[sizes > 0].min().item()


def warn_of_unpredicted(classes: Sequence[str], where: str) -> None:
    if classes:
        console.warn(
            f"On {where}, the model never predicts {listed(classes)}, however good its accuracy "
            "looks. Add examples of those classes, or train for longer."
        )


class UnpredictedClasses:
    """A hook that warns at the end: of the best weights if this start found any, else the last."""

    def __init__(self, recalls: Mapping[str, Recall]) -> None:
        self._recalls = recalls
        self._at_best: dict[str, list[str]] | None = None

    def __call__(self, run: sr.Run, event: sr.events.Event) -> None:
        if isinstance(event, sr.events.NewBest):
            self._at_best = self._latest()
        elif isinstance(event, sr.events.End) and event.state == "finished":
            for name, classes in (self._at_best or self._latest()).items():
                warn_of_unpredicted(classes, name)

    def _latest(self) -> dict[str, list[str]]:
        return {name: recall.unpredicted for name, recall in self._recalls.items()}
