"""The model with all that trains it, and how that goes into a checkpoint and comes back."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadyrun.base import console
from steadyrun.config import Config
from steadyrun.restore.weights import read_merged
from steadyrun.runtime.parallel import distribute
from steadyrun.runtime.tensors import CONSTANT_WHERE_FROZEN, as_shard, local_rows
from steadyrun.runtime.torch_private import local
from steadyrun.runtime.world import World
from steadyrun.step.ema import EMA
from steadyrun.step.evaluator import in_eval_mode
from steadyrun.step.feed import Feed
from steadyrun.step.optimizers import Optimizers, parameters_of
from steadyrun.step.update import Buffers, Updater, total_norm
from steadyrun.store import tree
from steadyrun.store.manifest import group_of
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard


class TrainModule:
    """`extras` gives, by name, the things with a `state_dict` that are saved beside the model."""

    def __init__(
        self,
        model: nn.Module,
        world: World,
        extras: Callable[[], Mapping[str, Any]],
        *,
        save_frozen: bool,
    ) -> None:
        self.model, self.ema = model, EMA(model)
        self._world, self._extras, self._save_frozen = world, extras, save_frozen

    def place(self, optimizer: Any, config: Config) -> None:
        """Put the model on its devices, and make the optimizers."""
        _enter_train_mode(self.model)
        self.parallel = distribute(self.model, config, self._world)
        self.optimizers = Optimizers(optimizer, self.model)

    def make_updater(
        self,
        feed: Feed,
        config: Config,
        changing: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        kind = Updater
        if self._world.device.type == "xla":
            from steadyrun.step.xla import MaskedUpdater as kind
        self.updater = kind(self.parallel, self.optimizers, self.ema, feed, config, changing)

    def configure(self, config: Config) -> None:
        self.ema.follow(config.ema)

    def prepare_update(self, optimizers: Collection[str] | None, config: Config) -> None:
        """Choose the optimizers that step, and average any layer that a hook has thawed."""
        self.optimizers.choose(optimizers)
        if config.ema:
            self.ema.follow(config.ema)

    @contextlib.contextmanager
    def scoring_weights(self) -> Iterator[None]:
        """The model as it is scored and sampled. Nothing done inside reaches training."""
        buffers = Buffers(self.model)
        buffers.remember()
        try:
            with (
                in_eval_mode(self.model),
                self.ema.swapped_in() if self.ema.tensors else self.optimizers.in_eval_mode(),
                self.parallel.agreed(),
            ):
                yield
        finally:
            buffers.restore()

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """As `scoring_weights`, for a call of the loss, which may change the script's state too."""
        own = {k: extra for k, extra in self._extras().items() if not k.startswith("data ")}
        before = {name: tree.Copy(extra.state_dict()) for name, extra in own.items()}
        try:
            with self.scoring_weights():
                yield
        finally:
            for name, extra in own.items():
                if not before[name].matches(extra.state_dict()):
                    extra.load_state_dict(before[name].value())

    def release(self) -> None:
        """Leave the user an ordinary model, with the weights that are meant for use."""
        for optimizer in self.optimizers.two_point:
            optimizer.eval()
        self.parallel.release()

    def non_finite(self) -> set[int]:
        """The numbers of the trained parameters that hold a NaN or an infinity."""
        return non_finite(self.optimizers.parameters)

    def weight_norm(self) -> float:
        """Of the trained parameters, summed over the ranks. Every rank must call it."""
        parts = [local(p).detach() for p in self.optimizers.parameters if p.requires_grad]
        return math.hypot(*self._world.gather(total_norm(parts, self._world.device).item()))

    def planned_bytes(self, config: Config, total: int, *, with_best: bool) -> int:
        """The size of all checkpoints, for an optimizer that keeps two numbers per parameter."""
        parameters = list(self.model.parameters())
        trained = sum(p.numel() * p.element_size() for p in parameters if p.requires_grad)
        frozen = sum(p.numel() * p.element_size() for p in parameters if not p.requires_grad)
        weights = 2 * trained if config.ema else trained
        count = config.keep + 1  # one is being written
        count += 1 if total > config.anchor_every else 0
        count += total // config.keep_every if isinstance(config.keep_every, int) else 0
        first = trained + frozen if self._save_frozen else trained
        return first + count * (weights + 2 * trained) + (weights if with_best else 0)

    def capture(self, *, whole: bool) -> tuple[dict[str, Any], dict[str, Shard]]:
        """The state as JSON, and the shards that this rank writes. Weights alone unless `whole`."""
        world, model, own = self._world, self.model, self.parallel.own_weights
        groups = {"model": model.state_dict(), "ema": self.ema.tensors}
        if for_scoring := bool(self.optimizers.two_point and not self.ema.tensors):
            with self.optimizers.in_eval_mode():  # saved as the average, which `load_weights` takes
                trained = ((n, p) for n, p in model.named_parameters() if p.requires_grad)
                groups["ema"] = {name: parameter.detach().clone() for name, parameter in trained}
        if whole:
            groups["optimizer"] = self.optimizers.state_dict()
        suffix = f"@{world.rank}" if own and world.rank else ""
        tensors: dict[str, torch.Tensor] = {}
        state = {name: tree.split(group, name + suffix, tensors) for name, group in groups.items()}
        replicas = world.gather(state)[1:] if own else []
        state |= {"replicas": replicas, "aliases": _aliases(model)}
        if for_scoring:
            state["ema_from_optimizer"] = True
        if whole:
            extras = {name: extra.state_dict() for name, extra in self._extras().items()}
            state["state"] = tree.split(extras, "state", tensors)
            state["loop"] = flags_of(model)  # a hook may have changed these
        return state, self._shards(tensors)

    def restore(self, reader: Reader) -> None:
        state, model, world = reader.manifest.state, self.model, self._world
        same_replicas = self.parallel.own_weights and len(state["replicas"]) == world.size - 1
        mine = state["replicas"][world.rank - 1] if same_replicas and world.rank else state
        sharded = self._sharded()
        # These are filled one at a time, so that memory never holds a second copy of them all.
        in_place = {
            f"model/{name}": p
            for name, p in model.named_parameters(remove_duplicate=False)
            if local(p) is not p or (model in CONSTANT_WHERE_FROZEN and not p.requires_grad)
        }

        def read(name: str) -> Any:
            stored = reader.manifest.tensors[name]
            if stored.external:
                return None
            like = sharded.get(name) if name in sharded else sharded.get(name.rpartition("/")[0])
            like = like if like is not None and tuple(like.shape) == stored.shape else None
            rows = None if like is None else local_rows(like)
            tensor = reader.read(name, rows) if same_replicas else read_merged(reader, name, rows)
            if name in in_place or like is not None:
                reader.let_go()
            if name in in_place:
                local(in_place[name]).detach().copy_(tensor)
                return None
            if like is not None:
                return as_shard(tensor, like)
            return tensor if group_of(name) == "model" else tensor.clone()  # a model copies it

        weights = tree.join(mine["model"], read)
        fit_buffers(model, weights)
        model.load_state_dict({k: v for k, v in weights.items() if v is not None}, strict=False)
        means = {} if state.get("ema_from_optimizer") else tree.join(mine["ema"], read)
        self.ema.tensors = {name: mean.to(world.device) for name, mean in means.items()}
        self.optimizers.load_state_dict(tree.join(mine["optimizer"], read))

        saved, extras = tree.join(state["state"], read), self._extras()
        for name in sorted(saved.keys() & extras.keys()):
            extras[name].load_state_dict(saved[name])
        for name in sorted(saved.keys() - extras.keys()):
            console.warn(f"The checkpoint has state for {name}, which this start lacks.")
        set_flags(model, state["loop"])

    def _shards(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Shard]:
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        shards = {}
        for name, tensor in tensors.items():
            group, part = group_of(name), local(tensor)
            is_replica = self.parallel.own_weights and group != "state"
            if self._world.is_chief or part is not tensor or is_replica:
                parameter = parameters.get(name.partition("/")[2]) if group == "model" else None
                frozen = parameter is not None and not parameter.requires_grad
                shards[name] = Shard(
                    part,
                    local_rows(tensor).start,
                    tuple(tensor.shape),
                    steady=group in ("ema", "optimizer"),
                    external=frozen and not self._save_frozen,
                    constant=frozen and self.model in CONSTANT_WHERE_FROZEN,
                )
        return shards

    def _sharded(self) -> dict[str, torch.Tensor]:
        """For each saved tensor, or dict of them, the sharded parameter that it is cut like."""
        named = self.model.named_parameters(remove_duplicate=False)
        like = {f"{group}/{name}": p for name, p in named for group in ("model", "ema")}
        for name, optimizer in self.optimizers.named.items():
            numbered = enumerate(parameters_of(optimizer))
            like |= {f"optimizer/of/{name}/state/{index}": p for index, p in numbered}  # type: ignore[misc]
        return {name: p for name, p in like.items() if local(p) is not p}


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def flags_of(model: nn.Module) -> dict[str, list[str]]:
    """What `state_dict` leaves out: the parameters that are frozen, and the parts in eval mode."""
    eval_mode = [name for name, part in model.named_modules() if not part.training]
    return {"frozen": frozen_names(model), "eval_mode": eval_mode}


def set_flags(model: nn.Module, flags: Mapping[str, Any]) -> None:
    frozen, eval_mode = set(flags["frozen"]), set(flags["eval_mode"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name, part in model.named_modules():
        part.training = name not in eval_mode


def non_finite(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The numbers of those that hold a NaN or an infinity. One read of sums clears most."""
    parts = [local(tensor).detach() for tensor in tensors]
    sums = [part.sum(dtype=torch.float32).to(parts[0].device) for part in parts]
    totals = torch.stack(sums).tolist() if sums else []
    doubtful = (number for number, total in enumerate(totals) if not math.isfinite(total))
    return {number for number in doubtful if not parts[number].isfinite().all()}


def _enter_train_mode(model: nn.Module) -> None:
    """Call `train()`, which may be the model's own. Parts that the user put in eval mode stay."""
    left = [part for part in model.modules() if model.training and not part.training]
    model.train()
    left = [part for part in left if part.training]
    for part in left:
        part.training = False
    inner = {child for part in left for child in part.children()}
    outermost = {part for part in left if part not in inner}
    names = [
        name
        for name, part in model.named_modules()
        if part in outermost and any(parameter.requires_grad for parameter in part.parameters())
    ]
    if names:
        console.warn(
            "These parts are trained in eval mode, with no dropout and no new batch-norm "
            f"statistics: {console.listed(names, 3)}. Pretrained models arrive so; call "
            "model.train() before the run. If it is meant, do it in the model's own train()."
        )


def _aliases(model: nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, its first."""
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[id(p)] for name, p in named if first[id(p)] != name}


def fit_buffers(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Some buffers change their size as they go, such as a quantiser's ranges."""
    for name, buffer in model.named_buffers():
        if name in weights and weights[name].shape != buffer.shape:
            buffer.data = weights[name].to(buffer.device, copy=True)
