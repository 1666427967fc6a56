"""A Loop's state as a checkpoint. Each rank has its own, and stores what differs from rank 0's."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from steadyrun.base import files
from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.loop.contents import Contents
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.runtime.world import World
from steadyrun.store import tree
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard


class Checkpoints:
    """What the session saves. `place` says where the loops stand."""

    def __init__(self, contents: Contents, world: World, place: Callable[[], Any]) -> None:
        self.found: Reader | None = None
        self._excused: set[int] | None = None
        self._contents, self._world, self._place = contents, world, place

    def capture(self, *, whole: bool) -> tuple[dict[str, Any], dict[str, Shard]]:
        world, groups = self._world, {**self._contents.state_dict(), "place": self._place()}
        tensors: dict[str, torch.Tensor] = {}
        trees = {name: tree.split(group, name, tensors) for name, group in groups.items()}
        if world.size > 1:
            prints = {
                name: (files.checksum(raw_bytes(tensor)), str(tensor.dtype), tuple(tensor.shape))
                for name, tensor in tensors.items()
            }
            chiefs = world.on_chief(lambda: prints)
            if not world.is_chief:
                own = [name for name in tensors if prints[name] != chiefs.get(name)]
                tensors = {self._own(name): tensors[name] for name in own}
        as_in_any_run = {"ema": {"dict": []}, "replicas": [], "aliases": {}}
        state = {**trees, **as_in_any_run, "ranks": world.gather(trees)[1:]}
        return state, {name: Shard(t, 0, tuple(t.shape)) for name, t in tensors.items()}

    def restore(self, reader: Reader) -> None:
        """The state goes back later, when the script has come to the place where it was saved."""
        self.found = reader

    def trust(self) -> None:
        """The state is in place. What is not finite now is meant, such as a mask of -inf."""
        self._excused = self._contents.non_finite()

    def non_finite(self) -> set[int]:
        return set() if self._excused is None else self._contents.non_finite() - self._excused

    def configure(self, config: Config) -> None:
        """No setting reaches the script."""

    def read(self, reader: Reader, groups: Collection[str] | None = None) -> dict[str, Any]:
        """This rank's state, or some groups of it, in memory of its own."""
        state, stored, rank = reader.manifest.state, reader.manifest.tensors, self._world.rank
        ranks = len(state["ranks"]) + 1
        if ranks != self._world.size:
            raise BadInput(
                f"The run was saved by {ranks} processes, and {self._world.size} are here. "
                "A script deals out its own data, so start it with as many as before."
            )

        def read(name: str) -> torch.Tensor:
            tensor = reader.read(self._own(name) if self._own(name) in stored else name)
            return tensor.clone()

        trees = state["ranks"][rank - 1] if rank else state
        wanted = groups or trees.keys() - {"ema", "replicas", "aliases", "ranks", "loop"}
        return {name: tree.join(trees[name], read) for name in wanted}

    def _own(self, name: str) -> str:
        return f"state@{self._world.rank}/{name}"
