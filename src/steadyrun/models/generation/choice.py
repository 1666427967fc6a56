"""From logits to the next tokens, as a pure function."""

import math

import torch
from torch import Tensor

from steadyrun.errors import Error
from steadyrun.models.generation.sampling import Sampling

_COLDEST = 1e-30  # a lower temperature would round to 0


def choose(logits: Tensor, seen: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """One token for each row of `logits`, given the tokens `seen` and a draw from [0, 1) each."""
    logits = penalise(logits.float(), seen, sampling.repetition_penalty)
    tokens = None
    if sampling.temperature > 0 and 0 < sampling.candidates < logits.shape[-1]:
        logits, tokens = logits.topk(sampling.candidates)  # a NaN counts as the largest
    best = logits.amax(-1, keepdim=True)
    if not all(math.isfinite(value) for (value,) in best.tolist()):
        raise Error(
            "The model's logits are not finite. Try --precision fp32, or an earlier checkpoint."
        )
    if sampling.temperature == 0:
        return logits.argmax(-1)

    chances = ((logits - best) / max(sampling.temperature, _COLDEST)).softmax(-1)
    if sampling.top_p is not None and sampling.top_p < 1:
        chances, order = _nucleus(chances, sampling.top_p)
        tokens = order if tokens is None else tokens.gather(-1, order)
    running = chances.cumsum(-1)
    # The mark is above 0 and at most the total, so a token with no chance is never drawn.
    mark = (1 - draws[:, None]).to(running) * running[:, -1:]
    drawn = (running < mark).sum(-1, keepdim=True)
    return (drawn if tokens is None else tokens.gather(-1, drawn))[:, 0]


def penalise(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    if penalty == 1:
        return logits
    scores = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))


def _nucleus(chances: Tensor, mass: float) -> tuple[Tensor, Tensor]:
    """The fewest chances that reach `mass`, padded with zeros, and where they were."""
    # Those below this floor add up to less than is dropped anyway, so they need no sorting.
    floor = (1 - mass) / chances.shape[-1]
    chances, order = chances.topk(max(1, int((chances >= floor).sum(-1).max())))
    chances[:, 1:] *= chances.cumsum(-1)[:, :-1] < mass
    return chances, order
