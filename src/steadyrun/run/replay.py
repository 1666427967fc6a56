"""Check a run against its own history, by training it again."""

from dataclasses import dataclass
from typing import Any

import torch

from steadyrun import events
from steadyrun.base import console
from steadyrun.errors import Error
from steadyrun.restore import fork
from steadyrun.restore.weights import read_weights
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.store import metrics
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest


@dataclass
class Check:
    """A hook that stops the copy where the original stopped, or where they first differ."""

    original: Folder
    copy: Folder
    last: Manifest
    losses: dict[int, float | None]
    agreed: int = 0  # the last step at which they were seen to be the same
    difference: str | None = None

    def __call__(self, run: Any, event: events.Event) -> None:
        if isinstance(event, events.Step) and event.step in self.losses and not self.difference:
            if event.loss == (was := self.losses[event.step]):
                self.agreed = event.step
            else:
                self.difference = f"step {event.step}: the loss was {was} and is now {event.loss}"
                run.send("stop")
        if isinstance(event, events.Start | events.Step) and event.step == self.last.step:
            run.send("stop")

    def compare(self) -> None:
        difference = self.difference or self._weights_differ()
        if difference:
            raise Error(
                f"The replay differs from {self.original} at {difference}. "
                f"The last logged step that agrees is {self.agreed}."
            )
        console.say(
            f"The replay ends with the same bits as {self.original}, at step {self.last.step}."
        )

    def _weights_differ(self) -> str | None:
        again = CheckpointCatalog(self.copy).state_at(None)
        if again.step != self.last.step:
            return f"step {again.step}, where it ended instead of step {self.last.step}"
        was = read_weights(self.original, self.last, averaged=False)
        now = read_weights(self.copy, again, averaged=False)
        for name, tensor in was.items():
            if isinstance(tensor, torch.Tensor) and raw_bytes(tensor) != raw_bytes(now[name]):
                return f"step {again.step}, in the weights of {name}"
        return None


def prepare(original: Folder, copy: Folder) -> Check:
    catalog = CheckpointCatalog(Folder.existing(original.name))
    last = catalog.state_at(None)
    fork.copy_run(original, copy.path, catalog, catalog.state_at(0), replay=True)
    losses = {row["step"]: row["loss"] for row in metrics.read(original.metrics) if "loss" in row}
    return Check(original, copy, last, losses)
