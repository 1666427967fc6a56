"""Updates on XLA, where each step is one compiled graph and a read from the device stalls it.

The host cannot know in time whether to skip, so the update is always made, and undone on the
device if it was not finite. The numbers that change from step to step go in as one tensor: XLA
would compile anew whenever one of them was 0 or 1, or equal to another.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch_xla

from steadyrun.config import Config
from steadyrun.errors import BadInput
from steadyrun.runtime.parallel import sparse_tables
from steadyrun.step.ema import warmed_up
from steadyrun.step.feed import Work
from steadyrun.step.guard import Guard
from steadyrun.step.state import TrainState
from steadyrun.step.update import Outcome, Updater, clip, total_norm


class MaskedUpdater(Updater):
    stride = 20
    _reports: dict[int, torch.Tensor]  # by step, still on the device

    def outcomes(self) -> list[Outcome]:
        outcomes, reports, self._reports = super().outcomes(), self._reports, {}
        if not reports:
            return outcomes
        # The guard as it will be at each step, so that it does not matter when the reads fall.
        guard = copy.deepcopy(self._guard)
        return [o if o.skip else self._filled(o, reports[o.work.step], guard) for o in outcomes]

    def _prepare(self, config: Config) -> None:
        if config.precision == "fp16":
            raise BadInput("XLA has no fp16 training. Use --precision bf16.")
        if config.compile:
            raise BadInput("XLA compiles every step as it is. Leave out --compile.")
        if sparse_tables(self._parallel.model):
            raise BadInput("XLA has no sparse gradients. Use sparse=False, or another device.")
        for group in self._optimizers.groups:
            if "capturable" in group:  # keeps the count of steps on the device, to be masked too
                group["capturable"] = True
        self._reports = {}

    def _train(self, work: Work, state: TrainState, lr: float) -> Outcome:
        """The outcome has only the names of its values, until `outcomes` reads them."""
        self._config, self._guard = state.config, state.guard
        torch_xla.sync()  # what a hook or a resume left pending must not alter the step's graph
        with self._changing():
            names, report, undo_on_host = self._trace(work, state.config)
        torch_xla.sync()
        if undo_on_host and not report.cpu()[-1]:
            undo_on_host()
        self._reports[work.step] = report
        return Outcome(work, lr, dict.fromkeys(names, 0.0))

    def _filled(self, outcome: Outcome, report: torch.Tensor, guard: Guard) -> Outcome:
        *means, norm, finite = report.cpu().tolist()
        outcome = replace(outcome, values=dict(zip(outcome.values, means, strict=True)), norm=norm)
        work, loss = outcome.work, outcome.values["loss"]
        if not finite:
            return replace(outcome, skip="non-finite")
        if guard.is_spike(work.task, loss, self._config.spike_factor):
            return replace(outcome, spike=True)
        guard.record_healthy(work.step, work.task, loss, self._config)
        return outcome

    def _trace(
        self, work: Work, config: Config
    ) -> tuple[list[str], torch.Tensor, Callable[[], None] | None]:
        """Record the step. Every tensor still alive on return becomes an output of its graph."""
        device, groups = self._world.device, self._optimizers.groups
        numbers = [config.clip or 0.0, 1 - warmed_up(config.ema or 0.0, work.step)]
        numbers += [float(group.get("lr") or 0) for group in groups]
        numbers += [micro.weight for micro in work.micros]
        limit, pull, *rest = torch.tensor(numbers).to(device).unbind()
        rates, weights = rest[: len(groups)], rest[len(groups) :]

        buffers = [buffer.detach().clone() for buffer in self._buffers.now()]
        sums = self._accumulate(work, config, weights)
        gradients = self._gradients()
        norm = total_norm(gradients, device)
        finite = (sums["loss"] + norm).isfinite()

        with torch.no_grad():
            for buffer, before in zip(self._buffers.now(), buffers, strict=True):
                _keep_unless(finite, buffer, before)
            clip(gradients, norm, limit if config.clip else None)
            undo_on_host = self._step(finite, rates)
            for mean, weight in zip(*self._ema.pairs(), strict=True):
                mean.copy_(torch.where(finite, mean + pull * (weight - mean), mean))
        self._forget_gradients()
        return list(sums), torch.stack([*sums.values(), norm, finite.float()]), undo_on_host

    def _step(self, finite: torch.Tensor, rates: list[torch.Tensor]) -> Callable[[], None] | None:
        """Returns how to undo what the device cannot: state that is new, or kept on the host."""
        states = [optimizer.state for optimizer in self._optimizers.named.values()]
        before = [{p: _copied(entry) for p, entry in state.items()} for state in states]
        weights = [(p, p.clone()) for p in self._optimizers.parameters if p.grad is not None]
        with self._rates_on_device(rates):
            self._optimizers.step()
        for parameter, weight in weights:
            _keep_unless(finite, parameter, weight)
        on_host = []
        for state, old in zip(states, before, strict=True):
            for parameter, entry in state.items():
                for name, value in entry.items():
                    was = old.get(parameter, {}).get(name)
                    if isinstance(was, torch.Tensor) and not was.is_cpu:
                        _keep_unless(finite, value, was)
                    else:
                        on_host.append((state, parameter, name, was))

        def undo() -> None:
            for state, parameter, name, was in on_host:
                state[parameter][name] = was
                if was is None:
                    del state[parameter][name]
                if not state[parameter]:
                    del state[parameter]

        return undo if on_host else None

    @contextlib.contextmanager
    def _rates_on_device(self, rates: list[torch.Tensor]) -> Iterator[None]:
        """Only a capturable optimizer can use such a rate without reading it."""
        pairs = zip(self._optimizers.groups, rates, strict=True)
        swaps = [(group, group["lr"], rate) for group, rate in pairs if group.get("capturable")]
        for group, _, rate in swaps:
            group["lr"] = rate
        try:
            yield
        finally:
            for group, number, _ in swaps:
                group["lr"] = number


def _keep_unless(finite: torch.Tensor, tensor: torch.Tensor, before: torch.Tensor) -> None:
    tensor.copy_(torch.where(finite, tensor, before))


def _copied(entry: dict[str, Any]) -> dict[str, Any]:
    return {k: v.clone() if isinstance(v, torch.Tensor) else copy.copy(v) for k, v in entry.items()}
