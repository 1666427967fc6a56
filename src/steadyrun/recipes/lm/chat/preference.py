"""Direct preference optimisation, with the reference's log-likelihoods computed once."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

import steadyrun as sr
from steadyrun.base import console, heartbeat
from steadyrun.models.causal import LanguageModel
from steadyrun.recipes.lm.chat.batches import Batch, Collate, log_likelihoods
from steadyrun.runtime.world import World
from steadyrun.text.records.sets import Records

DEFAULT_BETA = 0.1

_TOKENS_AT_ONCE = 2048
_TIE = 1e-4  # a smaller margin is rounding


class Reference:
    """A hook whose state is the starting model's log-likelihood of both answers of every pair."""

    def __init__(self, sets: Sequence[Records], collate: Collate) -> None:
        self._sets, self._collate = sets, collate
        self._values: dict[str, Tensor] = {}  # by the fingerprint of a set

    def __call__(self, run: sr.Run, event: sr.events.Event) -> None:
        if not isinstance(event, sr.events.Start):
            return
        for pairs in self._sets:
            if pairs.fingerprint in self._values:
                continue
            if run.step:
                console.warn(
                    f"These pairs of {pairs.label} are new to the run, so their reference is the "
                    f"model at step {run.step:,}."
                )
            world = World.join(run.config.device)
            workers = 1 if run.config.parallel == "fsdp" else world.size  # only rank 0 has it whole
            with run.inference() as model:
                starts = self._starts(pairs)
                mine = starts[world.rank :: workers] if world.rank < workers else []
                found = self._measure(cast(LanguageModel, model), pairs, mine, lambda: run.stopping)
            parts = {start: part for each in world.gather(found) for start, part in each.items()}
            if len(parts) < len(starts):
                return  # the run is stopping before its next step, and will start here again
            self._keep(pairs, parts)

    def take(self, model: LanguageModel) -> None:
        """Outside a run: make `model` the reference."""
        for pairs in self._sets:
            self._keep(pairs, self._measure(model, pairs, self._starts(pairs), lambda: False))

    def loss(
        self, pairs: Records, beta: float
    ) -> Callable[[LanguageModel, Batch], dict[str, Tensor]]:
        def loss(model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
            now = log_likelihoods(model, batch).view(-1, 2)
            reference = self._values[pairs.fingerprint].to(now.device)[batch.numbers]
            chosen, rejected = (beta * (now - reference)).unbind(1)
            margins = chosen - rejected
            # A tie counts as half, so the starting model is at 0.5 whatever its rounding.
            right = (1 + margins.detach().sign() * (margins.abs() > _TIE)) / 2
            loss = -F.logsigmoid(margins).mean()
            return {"loss": loss, "margin": margins.mean(), "accuracy": right.mean()}

        return loss

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._values)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._values |= {key: values.cpu().clone() for key, values in state.items()}

    def _starts(self, pairs: Records) -> range:
        return range(0, len(pairs), pairs.fitting(_TOKENS_AT_ONCE))

    def _keep(self, pairs: Records, parts: dict[int, list[float]]) -> None:
        values = [value for start in sorted(parts) for value in parts[start]]
        self._values[pairs.fingerprint] = torch.tensor(values).view(-1, 2)

    @torch.no_grad()
    def _measure(
        self, model: LanguageModel, pairs: Records, starts: Sequence[int], stop: Callable[[], bool]
    ) -> dict[int, list[float]]:
        found, size = {}, self._starts(pairs).step
        with console.progress(f"Scoring {pairs.label} with the reference", len(starts)) as advance:
            for start in starts:
                if stop():
                    break
                batch = self._collate([pairs[i] for i in range(len(pairs))[start : start + size]])
                found[start] = log_likelihoods(model, batch.to(model.head.device)).tolist()
                heartbeat.pulse()
                advance(1)
        return found
