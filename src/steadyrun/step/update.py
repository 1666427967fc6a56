"""One update: forward and backward for each micro-batch, then check, clip and step."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from steadyrun.base import console
from steadyrun.base.seeds import key
from steadyrun.config import Config
from steadyrun.data.batches import to_device
from steadyrun.errors import BadInput
from steadyrun.runtime import out_of_memory, torch_private
from steadyrun.runtime.devices import autocast, seed_generators
from steadyrun.runtime.parallel import Ordered, Parallel, saved_buffers
from steadyrun.runtime.torch_private import local
from steadyrun.step.ema import EMA
from steadyrun.step.feed import Feed, Micro, Work
from steadyrun.step.optimizers import Optimizers
from steadyrun.step.state import TrainState
from steadyrun.step.task import Loss, sort_result

Skip = Literal["masked", "overflow", "non-finite", "spike"]


@dataclass(frozen=True)
class Outcome:
    work: Work
    lr: float
    values: dict[str, float] = field(default_factory=dict)  # the means, "loss" among them
    norm: float = 0.0
    skip: Skip | None = None
    spike: bool = False  # seen too late to be skipped


class Buffers:
    """Undoes what a forward pass did to buffers, such as batch-norm statistics."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        # A lookup in such a table rescales its rows in place.
        tables = [
            m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm
        ]
        self._places = [*saved_buffers(model), *((table, "weight") for table in tables)]
        self._norms = [m for m in modules if getattr(m, "running_var", None) is not None]
        self.copies: list[torch.Tensor] = []
        self.live: list[torch.Tensor] = []

    def remember(self) -> None:
        self.live = self.now()
        self.copies = [buffer.detach().clone() for buffer in self.live]

    def now(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def taint(self, loss: Any) -> Any:
        """`loss`, made NaN if running statistics have overflowed while it stayed finite."""
        if not self._norms:
            return loss
        variances = [norm.get_buffer("running_var") for norm in self._norms]
        return loss + 0 * torch.cat(variances).sum(dtype=torch.float32)

    def have_changed(self) -> bool:
        return not all(map(torch.equal, self.now(), self.copies))

    def restore(self) -> None:
        for (module, name), buffer, copy in zip(self._places, self.live, self.copies, strict=True):
            buffer.detach().copy_(copy)
            setattr(module, name, buffer)  # the pass may have put another tensor in its place


class Updater:
    stride = 1  # steps between reads from the device

    def __init__(
        self,
        parallel: Parallel,
        optimizers: Optimizers,
        ema: EMA,
        feed: Feed,
        config: Config,
        changing: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._parallel, self._world, self._feed = parallel, parallel.world, feed
        self._optimizers, self._ema = optimizers, ema
        self._parameters = list(parallel.model.parameters())
        self._buffers = Buffers(parallel.model)
        self._changing = changing  # keeps a save in hand clear of the update
        self._losses: Mapping[str, Loss] = {
            name: torch.compile(task.loss) if config.compile else task.loss
            for name, task in feed.tasks.items()
        }
        self._outcomes: list[Outcome] = []
        self._has_checked_order = False
        self._forget_gradients()
        self._prepare(config)

    def update(self, work: Work, state: TrainState) -> None:
        """Make or skip the update."""
        plan, config = state.plan, state.config
        lr = self._optimizers.steer(plan.rate(work.step - 1), config.weight_decay or 0.0)
        if work.micros:
            self._outcomes.append(self._train(work, state, lr))
            return
        with self._changing():
            self._parallel.after_step(work.step, config, last=work.step == plan.total)
        self._outcomes.append(Outcome(work, lr, skip="masked"))

    def outcomes(self) -> list[Outcome]:
        """What came of the updates since the last call."""
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _prepare(self, config: Config) -> None:
        """For what a device needs before its first update."""

    def _train(self, work: Work, state: TrainState, lr: float) -> Outcome:
        """The host reads from the device once."""
        plan, config = state.plan, state.config
        scale = state.loss_scale.scale if config.precision == "fp16" else 1.0
        self._buffers.remember()
        with out_of_memory.during("pass", self._world.device, len(work.request.micro(0))):
            if isinstance(self._parallel, Ordered):
                sums = self._accumulate_in_order(self._parallel, work, config, scale)
            else:
                sums = self._accumulate(work, config, [m.weight for m in work.micros], scale)
        gradients = self._gradients()
        if self._world.device.type != "cpu":
            self._feed.prefetch(work)
        values, norm, own_norm = self._read(sums, total_norm(gradients, self._world.device) / scale)
        skip = self._judge(work.task, values["loss"], norm, state)

        with self._changing():
            if skip:
                self._buffers.restore()
            else:
                clip(gradients, own_norm, config.clip or None, scale)
                if work.micros[0].weight or not self._parallel.own_weights:
                    with out_of_memory.during("update", self._world.device):
                        self._optimizers.step()
            self._forget_gradients()
            self._parallel.after_step(work.step, config, last=work.step == plan.total)
            if config.ema and not skip:
                self._ema.update(config.ema, work.step)
        return Outcome(work, lr, values, norm, skip)

    def _accumulate(
        self, work: Work, config: Config, weights: Sequence[Any], scale: float = 1.0
    ) -> dict[str, Any]:
        """Run the passes, and return this rank's weighted sums of the means."""
        parallel = self._parallel
        scale *= parallel.gradient_scale(sum(micro.weight for micro in work.micros))
        sums: dict[str, Any] = {}
        for turn, (micro, weight) in enumerate(zip(work.micros, weights, strict=True), 1):
            with parallel.accumulating() if turn < len(work.micros) else contextlib.nullcontext():
                loss, means = self._pass(work, micro, config)
                _times(loss.float(), _times(weight, scale)).backward()
            _add(sums, {name: _times(mean, weight) for name, mean in means.items()})
        parallel.after_backward()
        return sums | {"loss": self._buffers.taint(sums["loss"])}

    def _accumulate_in_order(
        self, parallel: Ordered, work: Work, config: Config, scale: float
    ) -> dict[str, Any]:
        """The same with the roundings of one process. Rank 0's sums are those of all ranks."""
        world, total = self._world, parallel.new_sum()
        mine = {micro.number: micro for micro in work.micros if micro.weight}
        parts = {}
        for number in range(world.rank, work.request.turns * world.size, world.size):
            if micro := mine.get(number):
                loss, means = self._pass(work, micro, config)
                _times(loss.float(), micro.weight * scale).backward()
                parts[number] = {name: _times(mean, micro.weight) for name, mean in means.items()}
            total.add_round()
        total.finish()
        if not self._has_checked_order:
            self._check_order(work, config)

        read = {n: {name: _on_host(v) for name, v in part.items()} for n, part in parts.items()}
        everyone = {n: part for theirs in world.gather(read) for n, part in theirs.items()}
        sums: dict[str, Any] = {}
        for number in sorted(everyone) if world.is_chief else ():
            _add(sums, everyone[number])
        return sums | {"loss": self._buffers.taint(float(sums.get("loss", 0.0)))}

    def _check_order(self, work: Work, config: Config) -> None:
        """Say what in this run still depends on the number of ranks, or leaves some idle."""
        self._has_checked_order, ranks = True, self._world.size
        is_ready_made = any(source.batched for source in self._feed.sources.values())
        one_each = work.request.micro_batches == ranks > 1 and work.examples != config.batch_size
        if is_ready_made and one_each:
            raise BadInput(
                "A step takes one ready-made batch for each rank, so its examples would depend "
                "on their number. For --parallel ordered give a batch_size that they add up to."
            )
        if self._world.any(self._buffers.have_changed()):
            console.warn(
                "The forward pass changes buffers, such as batch-norm statistics, and rank 0's "
                "are kept. They and all that follows from them depend on the number of ranks."
            )
        if (busy := work.request.micro_batches) < ranks:
            console.warn(
                f"Only {busy} of the {ranks} ranks have a micro-batch. A smaller "
                "--micro-batch-size gives work to all, and changes the rounding."
            )

    def _pass(
        self, work: Work, micro: Micro, config: Config
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """One forward pass: its loss, and its detached means."""
        device = self._world.device
        batch = micro.batch if device.type == "cpu" else to_device(micro.batch, device)

        def forward(model: nn.Module) -> tuple[torch.Tensor, dict[str, Any]]:
            means, _ = sort_result(self._losses[work.task](model, batch))
            if "loss" not in means:
                raise BadInput(f'Expected the key "loss" in the dict, which has {list(means)}.')
            if not getattr(loss := means["loss"], "requires_grad", False):
                raise BadInput(
                    "The loss has no gradient. Expected a tensor computed from parameters that "
                    "are not frozen, without .item(), .detach() or no_grad."
                )
            return loss, {name: _detached(mean) for name, mean in means.items()}

        seed_generators(key(config.seed, work.step, micro.number), device)
        with autocast(config.precision, device):
            result: tuple[torch.Tensor, dict[str, Any]] = self._parallel.train_call(forward)
        return result

    def _gradients(self) -> list[torch.Tensor]:
        """This rank's gradients, as dense tensors that can be scaled in place."""
        gradients = []
        for parameter in self._optimizers.chosen_parameters:
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradients.append(parameter.grad.values())
            elif gradient is not None:
                gradients.append(local(gradient))
        return gradients

    def _read(
        self, sums: dict[str, Any], norm: torch.Tensor
    ) -> tuple[dict[str, float], float, float]:
        """The means and gradient norm over all ranks, and the norm that this rank clips by."""
        on_device = {k: v for k, v in sums.items() if isinstance(v, torch.Tensor) and not v.is_cpu}
        if on_device:
            *read, own_norm = torch.stack([*on_device.values(), norm]).tolist()
            sums |= dict(zip(on_device, read, strict=True))
        else:
            own_norm = norm.item()
        parts = self._world.gather(({k: float(v) for k, v in sums.items()}, own_norm))
        if len(parts) == 1:
            return parts[0][0], own_norm, own_norm
        values = {name: sum(part.get(name, 0.0) for part, _ in parts) for name in parts[0][0]}
        norms = [norm for _, norm in parts]
        total = math.hypot(*norms) if self._parallel.own_gradients else norms[0]
        if self._parallel.own_weights:
            return values, total / math.sqrt(len(norms)), own_norm
        return values, total, total

    def _judge(self, task: str, loss: float, norm: float, state: TrainState) -> Skip | None:
        config = state.config
        if not math.isfinite(loss):
            return "non-finite"
        if config.precision == "fp16" and (math.isfinite(norm) or state.loss_scale.scale > 1):
            state.loss_scale.record(overflowed=not math.isfinite(norm))
            if not math.isfinite(norm):
                return "overflow"
        if not math.isfinite(norm):
            return "non-finite"
        return "spike" if state.guard.is_spike(task, loss, config.spike_factor) else None

    def _forget_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def _times(value: Any, factor: Any) -> Any:
    """A factor of 1 costs nothing. On XLA the factor is a tensor, which must not be read."""
    if not isinstance(factor, torch.Tensor):
        return value if factor == 1 else value * factor
    return (value.to(factor.device) if isinstance(value, torch.Tensor) else value) * factor


def _add(sums: dict[str, Any], parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        sums[name] = sums[name] + part if name in sums else part


def _on_host(mean: Any) -> Any:
    """A number that is added with the same rounding as before."""
    return np.float32(mean.item()) if isinstance(mean, torch.Tensor) else mean


def _detached(mean: Any) -> Any:
    return mean.detach().float().reshape(()) if isinstance(mean, torch.Tensor) else float(mean)


def clip(gradients: list[torch.Tensor], norm: Any, limit: Any, scale: float = 1.0) -> None:
    """Bring the norm down to `limit`, if there is one, and undo the loss's `scale`.

    On XLA `norm` and `limit` are tensors, which must not be read.
    """
    shrink = 1.0 if limit is None else limit / (norm + 1e-6)
    if isinstance(shrink, torch.Tensor):
        shrink = shrink.clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(shrink)
    elif gradients and (factor := min(shrink, 1.0) / scale) != 1:
        torch_private.foreach_mul_(gradients, factor)


def total_norm(gradients: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    if not (gradients := [gradient for gradient in gradients if gradient.numel()]):
        return torch.zeros((), device=device)
    norms = torch_private.foreach_norm(gradients)
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms).float())
    return total
