"""Choose each step's task, and fetch this rank's part of its batch."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from steadyrun.base import console
from steadyrun.base.seeds import uniform
from steadyrun.config import Config
from steadyrun.data import batches
from steadyrun.data.ready_made import Recogniser
from steadyrun.data.request import Request
from steadyrun.data.source import LoadOptions, Source, made_batch_size, open_source, own_batch_size
from steadyrun.errors import BadInput
from steadyrun.runtime.world import World
from steadyrun.shares import Adaptive
from steadyrun.step.plan import FUNCTION, Plan, micro_batch_size
from steadyrun.step.progress import Progress
from steadyrun.step.task import Task, counted

_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Micro:
    number: int  # in the global batch
    batch: Any
    weight: float  # its part of the global count; 0 for one that only keeps the ranks in step


@dataclass(frozen=True)
class Work:
    step: int  # the step that this completes
    task: str
    request: Request
    micros: list[Micro]  # none if the whole batch is masked
    examples: int
    examples_so_far: int
    count: float
    shares: Mapping[str, float]


class Feed:
    def __init__(self, tasks: Mapping[str, Task], config: Config, world: World) -> None:
        self.tasks, self._seed, self._world = tasks, config.seed, world
        self._given, self._has_warned, self._legacy = config, False, False
        self.sources = {name: self._open(name) for name in tasks}
        # With no batch size given, each DataLoader keeps its own; a live change scales them all.
        own = {} if config.batch_size else {k: own_batch_size(t.data) for k, t in tasks.items()}
        self.own_batch_size = first = next(filter(None, own.values()), None)
        self._scales = {name: size / first for name, size in own.items() if size and first}

    def read_as_legacy(self) -> None:
        """For a run begun by version 0.1.0, which must go on with the batches that it had."""
        self._legacy = True
        self.sources = {name: self._open(name) for name in self.tasks}

    @property
    def epoch(self) -> int | None:
        sizes = [source.size for source in self.sources.values()]
        return None if None in sizes else sum(filter(None, sizes))

    def stride(self, config: Config) -> int | None:
        """Positions per step, if they are all ready-made batches."""
        if not all(source.batched for source in self.sources.values()):
            return None
        return max(self._batches_per_step(name, config) for name in self.tasks)

    def find_end_of_epoch(self, plan: Plan, progress: Progress) -> bool:
        """Whether the last step ended an epoch of data without a length. Call it before `take`."""
        if plan.epoch is not None:
            return False
        name = self._choose(self._shares(plan, progress), progress.step)
        if (source := self.sources[name]).size is not None:
            return False
        passes = source.passes_at(progress.cursors.get(name, 0), plan.config.epochs)
        before, epochs = progress.epochs, self._count_passes(name, passes, progress)
        if epochs > before:
            progress.epochs_before, progress.epochs, progress.past_end = before, epochs, True
        return epochs > before

    def take(self, plan: Plan, progress: Progress) -> Work | None:
        """The work of the next step, or None if the data has run out. Advances `progress`."""
        shares = self._shares(plan, progress)
        name = self._choose(shares, progress.step)
        source, request = self.sources[name], self.request(name, plan, progress)
        if not request.span:
            return None
        fetched = dict(zip(request.mine, source.fetch(request), strict=True))
        counts, examples = self._count(name, request, fetched)
        total = math.fsum(counts.values())
        micros = [Micro(n, batch, counts[n] / total) for n, batch in fetched.items() if counts[n]]
        if self._world.size > 1 and total and len(micros) < request.turns:
            # Every rank must make as many passes. A masked batch will not do: its loss is NaN.
            number = min(n for n, count in counts.items() if count)
            filler = Micro(number, source.load(request.micro(number)), 0.0)
            micros += [filler] * (request.turns - len(micros))

        progress.step, progress.past_end = progress.step + 1, False
        progress.cursors[name] = request.span.stop
        before, progress.positions = progress.positions, progress.positions + len(request.span)
        if epoch := plan.epoch:
            progress.epochs_before, progress.epochs = before / epoch, progress.positions / epoch
        else:
            epochs = self._count_passes(name, getattr(source, "passes", 0), progress)
            progress.epochs_before, progress.epochs = progress.epochs, epochs
        progress.examples[name] = progress.examples.get(name, 0) + examples
        so_far = sum(progress.examples.values())
        # A recipe's logged rate may count more than the mean is over, such as prompts' tokens.
        if rate_count := getattr(self.tasks[name], "_rate_count", None):
            total = sum(self._world.gather(sum(map(rate_count, fetched.values()))))
        return Work(progress.step, name, request, micros, examples, so_far, total, shares)

    def request(self, name: str, plan: Plan, progress: Progress) -> Request:
        source, config, world = self.sources[name], plan.config, self._world
        size = self._batch_size(name, config)
        micro_size = micro_batch_size(config, world.size, size)
        if source.batched:
            size, micro_size = self._batches_per_step(name, config), 1
        if len(self.tasks) == 1 and (limit := plan.position_limit) is not None:
            size = min(size, limit - progress.positions)
        cursor = progress.cursors.get(name, 0)
        span = source.available(range(cursor, cursor + size), config.epochs)
        return Request(span, micro_size, world.rank, world.size)

    def prefetch(self, work: Work) -> None:
        self.sources[work.task].prefetch(work.request.following())

    def close(self) -> None:
        for source in self.sources.values():
            source.close()

    def _open(self, name: str) -> Source:
        task, config = self.tasks[name], self._given
        options = LoadOptions(
            name,
            config.seed,
            task.collate,
            task.shuffle,
            config.loader_workers,
            legacy=self._legacy,
            recogniser=Recogniser(name, config.batch_size, config.micro_batch_size),
        )
        return open_source(task.data, options)

    def _batch_size(self, name: str, config: Config) -> int:
        return max(round((config.batch_size or 1) * self._scales.get(name, 1)), 1)

    def _batches_per_step(self, name: str, config: Config) -> int:
        """One ready-made batch for each rank, or as many as make up `batch_size`."""
        data, ranks = self.tasks[name].data, self._world.size
        is_meant = self._given.batch_size or own_batch_size(data)  # and not just the default
        if self._legacy or not is_meant or not all(s.batched for s in self.sources.values()):
            return ranks
        each = made_batch_size(data) or config.micro_batch_size
        if each is None:
            if not self._has_warned and isinstance(data, DataLoader):
                self._has_warned = True
                console.warn(
                    f"Each batch of {name!r} is one update, whatever batch_size says. To "
                    "accumulate several, give their size as micro_batch_size."
                )
            return ranks
        size = self._batch_size(name, config)
        if size % each or (config.micro_batch_size or each) < each:
            raise BadInput(
                f"The loader of {name!r} makes batches of {each}, which cannot be cut. Give a "
                f"multiple of {each} as batch_size, and leave out micro_batch_size."
            )
        return max(size // each, ranks)

    def _count_passes(self, name: str, passes: int, progress: Progress) -> float:
        """Note a task's passes, and return those that all tasks without a length have made."""
        unsized = [name for name, source in self.sources.items() if source.size is None]
        if name in unsized and passes > progress.passes.get(name, 0):
            progress.passes[name] = passes
        return float(min((progress.passes.get(name, 0) for name in unsized), default=0))

    def _count(
        self, name: str, request: Request, fetched: Mapping[int, Any]
    ) -> tuple[dict[int, float], int]:
        """The count of every rank's micro-batches, and the number of examples in them all."""
        count, batched = self.tasks[name].count, self.sources[name].batched
        if count is None and not batched:
            numbers = range(request.micro_batches)
            return {number: len(request.micro(number)) for number in numbers}, len(request.span)
        mine = []
        for number, batch in fetched.items():
            examples = batches.length(batch) if batched else len(request.micro(number))
            mine.append((number, counted(count, batch, examples), examples))
        everyone = list(itertools.chain.from_iterable(self._world.gather(mine)))
        return {n: count for n, count, _ in everyone}, sum(examples for *_, examples in everyone)

    def _shares(self, plan: Plan, progress: Progress) -> dict[str, float]:
        if len(self.tasks) == 1:
            return dict.fromkeys(self.tasks, 1.0)
        weights = {}
        for name, task in self.tasks.items():
            share: Any = task.share if plan.shares[name] == FUNCTION else plan.shares[name]
            if isinstance(share, Adaptive):
                share = share._share(progress.scores.get(share.metric))
            weights[name] = float(share(progress.step) if callable(share) else share)
        total = sum(weights.values())
        if not 0 < total < math.inf or min(weights.values()) < 0:
            raise BadInput(
                f"The shares at step {progress.step} are {weights}. "
                "Expected none below 0 and at least one above."
            )
        return {name: weight / total for name, weight in weights.items()}

    def _choose(self, shares: Mapping[str, float], step: int) -> str:
        candidates = sorted(name for name, share in shares.items() if share)
        if len(candidates) > 1:
            # Multiples of the golden ratio spread evenly, so even a short span meets its shares.
            draw = (uniform(self._seed, "task") + step * _GOLDEN) % 1
            for name in candidates:
                if (draw := draw - shares[name]) < 0:
                    return name
        return candidates[-1]
