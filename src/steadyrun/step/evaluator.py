"""Score a model on a set in one pass, counting each example once on any number of ranks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from steadyrun.base import console, heartbeat
from steadyrun.base.seeds import key
from steadyrun.config import Config
from steadyrun.data import batches
from steadyrun.data.ready_made import Recogniser
from steadyrun.data.request import Request
from steadyrun.data.source import LoadOptions, Source, open_source, own_batch_size, own_collate
from steadyrun.errors import BadInput, unknown
from steadyrun.runtime import out_of_memory
from steadyrun.runtime.devices import (
    autocast,
    borrowed_generators,
    pick_device,
    pick_precision,
    seed_generators,
)
from steadyrun.runtime.parallel import Parallel
from steadyrun.runtime.world import World
from steadyrun.step.task import Eval, Task, counted, sort_result

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Scored:
    scores: dict[str, float]
    outputs: dict[str, Any]  # one entry per example, in order


@dataclass(frozen=True)
class _Part:
    position: int
    count: float
    means: dict[str, float]
    outputs: dict[str, Any]


def evaluate(
    model: nn.Module, spec: Eval, *, device: str = "auto", precision: str = "fp32"
) -> dict[str, float]:
    """Score `model` outside a run. The model is moved to the device."""
    return score_alone(model, Evaluator("eval", spec, seed=0), device, precision)


def score_alone(
    model: nn.Module, evaluator: "Evaluator", device: str, precision: str
) -> dict[str, float]:
    world = World(pick_device(device))
    precision = pick_precision(precision, world.device)
    with borrowed_generators(world.device), in_eval_mode(model.to(world.device)):
        scored = evaluator.score(Parallel(model, world), precision)
    assert scored is not None
    return scored.scores


def complete(name: str, given: Any, tasks: Mapping[str, Task]) -> Eval:
    """An `Eval` from what the user put in `evals`, with its task's functions filled in."""
    spec = given if isinstance(given, Eval) else Eval(given)
    if isinstance(given, Task):
        return Eval(given.data, given.loss, count=given.count, collate=given.collate)
    if spec.task is not None and spec.task not in tasks:
        raise unknown("task", spec.task, tasks)
    candidates = [tasks[chosen]] if (chosen := spec.task or name) in tasks else [*tasks.values()]
    task = candidates[0]
    if all(other.loss == task.loss for other in candidates):
        count, collate = spec.count or task.count, spec.collate or task.collate
        if collate is None and not isinstance(spec.data, DataLoader):
            collate = own_collate(task.data)
        return replace(spec, loss=spec.loss or task.loss, count=count, collate=collate)
    if spec.loss is None:
        raise BadInput(
            f"Which task's loss scores the set {name!r}? Expected Eval(data, task=NAME) with one "
            f"of: {', '.join(tasks)}."
        )
    return spec


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


class Evaluator:
    """`config` is that of the run that scores, if one does. `legacy` is as in `LoadOptions`."""

    def __init__(
        self,
        name: str,
        spec: Eval,
        seed: int,
        config: Config | None = None,
        *,
        legacy: bool = False,
    ) -> None:
        if spec.loss is None:
            raise BadInput("Expected Eval(data, loss): outside a run there is no task's loss.")
        if isinstance(spec.data, Iterator):
            raise BadInput(f"The set {name!r} can be read only once. Expected a dataset or a list.")
        self.name, self.spec, self._loss, self._seed = name, spec, spec.loss, seed
        config = config or Config()
        self._reading = LoadOptions(
            f"eval {name}",
            seed,
            spec.collate,
            shuffle=False,
            workers=config.loader_workers,
            whole=True,
            subset=spec.examples,
            legacy=legacy,
            recogniser=Recogniser(
                name, spec.batch_size or config.batch_size, config.micro_batch_size
            ),
        )
        sizes = [n for n in (self._open().size, spec.examples) if n is not None]
        self.size = min(sizes, default=None)

    def fingerprint(self) -> str:
        return self._open().fingerprint()

    def contents(self) -> str | None:
        return self._open().contents()

    def score(
        self,
        parallel: Parallel,
        precision: str,
        batch_size: int = DEFAULT_BATCH_SIZE,
        cut_short: Callable[[], bool] = lambda: False,
    ) -> Scored | None:
        """None if `cut_short` came true on any rank. The model must be in eval mode."""
        world, parts = parallel.world, []
        with (
            contextlib.closing(self._open()) as source,
            console.progress(f"scoring {self.name}", self.size) as advance,
        ):
            for request in self._requests(source, world, batch_size):
                if world.any(cut_short()):
                    return None
                for number, batch in zip(request.mine, source.fetch(request), strict=True):
                    span = request.micro(number)
                    examples = batches.length(batch) if source.batched else len(span)
                    count = counted(self.spec.count, batch, examples)
                    parts.append(
                        _Part(span.start, count, *self._call(parallel, precision, span, batch))
                    )
                if parallel.lockstep and not request.mine:
                    self._call(parallel, precision, request.micro(0), source.load(request.micro(0)))
                advance(len(request.span))
                heartbeat.pulse()
        everyone = itertools.chain.from_iterable(world.gather(parts))
        return self._summarise(sorted(everyone, key=lambda part: part.position))

    def _open(self) -> Source:
        return open_source(self.spec.data, self._reading)

    def _requests(self, source: Source, world: World, batch_size: int) -> Iterator[Request]:
        size = self.spec.batch_size or own_batch_size(self.spec.data) or batch_size
        size = 1 if source.batched else size
        for start in itertools.count(0, size * world.size):
            stop = start + size * world.size
            span = source.available(range(start, min(stop, self.size or stop)), 1)
            if span:
                yield Request(span, size, world.rank, world.size)
            if span.stop < stop or stop == self.size:
                return

    def _call(
        self, parallel: Parallel, precision: str, span: range, batch: Any
    ) -> tuple[dict[str, float], dict[str, Any]]:
        device = parallel.world.device
        batch = batches.to_device(batch, device)
        seed_generators(key(self._seed, self._reading.name, "forward", span.start), device)
        with out_of_memory.during("pass", device, len(span)), autocast(precision, device):
            means, outputs = sort_result(parallel.call(lambda model: self._loss(model, batch)))
        if self.spec.metrics and "prediction" not in outputs:
            raise BadInput(
                f"The metrics of {self.name!r} need predictions. Expected its function to return a "
                'dict with "prediction" and "target", each with one entry per example.'
            )
        kept = outputs if self.spec.metrics or self.spec.write else {}
        return {k: float(v) for k, v in means.items()}, {k: _on_host(v) for k, v in kept.items()}

    def _summarise(self, parts: list[_Part]) -> Scored:
        scores = {}
        for name in dict.fromkeys(name for part in parts for name in part.means):
            having = [part for part in parts if part.count and name in part.means]
            total = sum(part.count for part in having)
            weighted = sum(part.means[name] * part.count for part in having)
            scores[name] = weighted / total if total else math.nan
        outputs = {name: _joined([p.outputs[name] for p in parts]) for name in parts[0].outputs}
        for name, metric in self.spec.metrics.items():
            if hasattr(metric, "update") and hasattr(metric, "compute"):
                value = _run_torchmetric(metric, [part.outputs for part in parts])
            else:
                value = metric(outputs["prediction"], outputs.get("target"))
            for label, number in (value if isinstance(value, Mapping) else {name: value}).items():
                try:
                    scores[label] = float(number)
                except (TypeError, ValueError, RuntimeError):
                    raise BadInput(
                        f"The metric {name!r} returned {number!r}. Expected a number, or a dict."
                    ) from None
        return Scored(scores, outputs)


def _on_host(output: Any) -> Any:
    if isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
        output = torch.from_numpy(output)
    if not isinstance(output, torch.Tensor):
        return list(output)
    return (
        output.detach().cpu().float() if output.dtype == torch.bfloat16 else output.detach().cpu()
    )


def _joined(outputs: list[Any]) -> Any:
    """One tensor if the batches' tensors fit together, else a list."""
    tensors = all(isinstance(output, torch.Tensor) for output in outputs)
    if tensors and len({output.shape[1:] for output in outputs}) == 1:
        return torch.cat(outputs)
    return [entry for output in outputs for entry in output]


def _run_torchmetric(metric: Any, outputs: list[dict[str, Any]]) -> Any:
    metric = metric.clone().cpu()
    for inner in metric.modules():  # every rank already has all the outputs
        inner.distributed_available_fn = lambda: False
    metric.reset()
    for batch in outputs:
        metric.update(*(batch[name] for name in ("prediction", "target") if name in batch))
    return metric.compute()
