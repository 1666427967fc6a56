"""Values for the settings that a run leaves open, from the sizes of model, data and device.

Nothing here looks at a clock. Costs are counted in floating-point operations, or in the tokens
that could be trained on for the same work.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from steadyrun.base import launcher, processor
from steadyrun.config import ORDERED_PARTS
from steadyrun.models import frozen, memory
from steadyrun.models.causal import LanguageModel
from steadyrun.recipes.job import Request
from steadyrun.recipes.lm.settings import SCRATCH, Train
from steadyrun.runtime.devices import pick_precision


@dataclass(frozen=True)
class _Machine:
    run_work: float  # about ten minutes' worth
    context: int
    most_step_tokens: int
    sampled_token: float  # costs as much as this many trained ones
    searched_token: float  # the work that passes while one token is searched for copies


_LAPTOP = _Machine(
    1e14, context=256, most_step_tokens=1 << 12, sampled_token=10, searched_token=2e3
)
_GPU = _Machine(3e16, context=1024, most_step_tokens=1 << 16, sampled_token=500, searched_token=5e5)
# `_GPU` is an H100. Others are scaled by their 16-bit operations in a clock cycle, which are these
# for each multiprocessor, by compute capability.
_OPERATIONS = {(7, 0): 1024, (8, 0): 2048, (8, 6): 1024, (9, 0): 4096, (10, 0): 8192, (12, 0): 1024}
_H100_OPERATIONS, _WITHOUT_TENSOR_CORES = 132 * 4096, 256

_MOST_STEPS = 20_000
_ACTIVATION_BYTES = 2e9  # where the device does not say what it has
_USABLE = 0.85  # of a GPU; the rest is for its libraries, and lost between pieces of memory
_MOST_GATHERED = 1 << 26  # parameters that fsdp gathers on one rank for a sample nobody asked for
_LEAST_BF16_WIDTH = 512  # a narrower model can spend more on casts than its products gain

# Parts of the work of training. The rest of a tenth is left for saving.
_SCORING, _SAMPLING = 0.04, 0.03
_MOST_SCORINGS, _MOST_SAMPLINGS = 20, 10
_FEWEST_SCORED, _ENOUGH_SCORED = 512, 1 << 18  # tokens
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 16, 200
# Work too small to be worth saving: any, and that on a set which the user chose.
NEGLIGIBLE_FLOPS, _NEGLIGIBLE_IF_ASKED = 1e10, 4e11

_STOCK_RATES = {"sgd": (0.1, 0.01), "adafactor": (0.03, 0.002)}  # from scratch, and pretrained


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trained_parameters: int
    width: int
    layers: int
    context: int
    windows: int  # in one epoch
    scored_sets: int
    scored_windows: int  # in the largest set
    model: LanguageModel | None = field(default=None, repr=False)  # to count its memory on

    @classmethod
    def of(cls, model: LanguageModel, context: int, windows: int, scored: list[int]) -> Self:
        parameters, width = frozen.count_weights(model), model.head.shape[1]
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        layers = max(1, round((parameters - model.head.numel()) / (12 * width**2)))
        largest = max(scored, default=0)
        return cls(
            parameters, trained, width, layers, context, windows, len(scored), largest, model
        )

    @property
    def window_work(self) -> float:
        """Of a forward and a backward pass. The forward pass alone is a third of it."""
        return 6.0 * (self.parameters + self.layers * self.context * self.width) * self.context


def usual_context(positions: int, device: torch.device) -> int:
    return min(positions, _machine(device).context)


def choose(request: Request, settings: Train, sizes: Sizes) -> dict[str, Any]:
    """A value for each setting that has a default here. Those that were chosen keep their own."""
    values = plan(request, settings, sizes)
    return values | micro_batch(request, settings, sizes, values["batch_size"])


def plan(request: Request, settings: Train, sizes: Sizes) -> dict[str, Any]:
    """All but the micro-batch, which can take seconds to find."""
    chosen, machine = request.chosen, _machine(request.device)
    is_scratch = settings.model == SCRATCH
    batch, steps = _length(chosen, sizes, machine, is_scratch)
    step_work = batch * sizes.window_work
    values = {
        "batch_size": batch,
        "precision": _precision(request, sizes),
        "anchor_every": _clamp(machine.run_work / step_work, 50, 1000),
        "log_every": 1 if step_work > machine.run_work / 1000 or steps <= 100 else 10,
        **({} if chosen.get("epochs") else {"steps": steps}),
        **_update(request, settings, sizes, steps),
        **_scoring(request, sizes, steps, step_work),
        **_sampling(settings, sizes, machine, steps, step_work),
    }
    if chosen.get("parallel") == "fsdp" and sizes.parameters > _MOST_GATHERED:
        values["sample_every"] = "never"
    return values


def micro_batch(request: Request, settings: Train, sizes: Sizes, batch: int) -> dict[str, int]:
    """Nothing if one was chosen, or if a rank's share of the batch fits in one pass."""
    if request.chosen.get("micro_batch_size"):
        return {}
    share = math.ceil(batch / _parts(request.chosen))
    passes = math.ceil(share / _most_examples(request, settings, sizes, share))
    return {"micro_batch_size": math.ceil(share / passes)} if passes > 1 else {}


def _precision(request: Request, sizes: Sizes) -> str:
    if chosen := request.chosen.get("precision"):
        return str(chosen)
    # Where a run spans machines, or may come to, they need not all have the same processor.
    place = launcher.place()
    is_local = place.size == place.local_size and request.chosen.get("parallel") != "ordered"
    if has_fast_bf16(request.device) and is_local and sizes.width >= _LEAST_BF16_WIDTH:
        return "bf16"
    return pick_precision("auto", request.device)


def has_fast_bf16(device: torch.device) -> bool:
    return device.type == "cpu" and processor.has_fast_bf16()


def _length(
    chosen: Mapping[str, Any], sizes: Sizes, machine: _Machine, is_scratch: bool
) -> tuple[int, int]:
    """The size of a batch, and how many steps to plan for."""
    epochs, fewest_tokens, enough_steps = (4, 1024, 2000) if is_scratch else (3, 512, 200)
    windows = min(epochs * sizes.windows, machine.run_work / sizes.window_work)
    tokens = _clamp(windows * sizes.context / enough_steps, fewest_tokens, machine.most_step_tokens)
    parts = _parts(chosen)
    usual = _clamp(tokens / sizes.context // parts, 1, sizes.windows // parts) * parts
    batch = chosen.get("batch_size") or usual
    if chosen.get("epochs"):
        return batch, math.ceil(chosen["epochs"] * sizes.windows / batch)
    if isinstance(chosen.get("steps"), int):
        return batch, max(1, chosen["steps"])
    return batch, _clamp(windows / batch, enough_steps // 10, _MOST_STEPS)


def _update(request: Request, settings: Train, sizes: Sizes, steps: int) -> dict[str, Any]:
    is_scratch = settings.model == SCRATCH
    suits_muon = request.device.type != "xla"
    optimizer = request.common.optimizer or ("muon" if is_scratch and suits_muon else "adamw")
    if optimizer in _STOCK_RATES:
        lr = _STOCK_RATES[optimizer][not is_scratch]
    elif is_scratch:
        lr = min(0.02, (1.3 if optimizer == "muon" else 0.4) / sizes.width)
    else:
        lr = 1e-3 if settings.lora else min(1e-3, 1e-4 * math.sqrt(1e8 / sizes.parameters))
    if is_scratch and request.common.init_from:
        lr /= 4  # the full rate would wash out what the weights know
    is_endless = request.chosen.get("steps") == "forever"
    return {
        "optimizer": optimizer,
        "lr": float(f"{lr:.2g}"),
        "schedule": "constant" if is_endless else "wsd",
        "decay_fraction": 0.5,
        "warmup": _clamp(steps * (0.01 if is_scratch and optimizer == "muon" else 0.05), 2, 200),
        "weight_decay": 0.1 if is_scratch and optimizer in ("muon", "adamw") else 0.0,
        "clip": 1.0,
    }


def _scoring(request: Request, sizes: Sizes, steps: int, step_work: float) -> dict[str, Any]:
    if not sizes.scored_sets:
        return {}
    common, every = request.common, request.chosen.get("eval_every")
    work = sizes.scored_sets * sizes.window_work / 3  # for one window of each set
    affordable = _SCORING * steps * step_work / work
    windows = common.eval_examples
    if windows is None:
        # A run scores at least at its start and its end, and a longer one eight times or more.
        times = steps / every + 1 if isinstance(every, int) else _clamp(steps / 25, 2, 8)
        negligible = _NEGLIGIBLE_IF_ASKED if common.val or common.val_fraction else NEGLIGIBLE_FLOPS
        fewest = max(negligible / work, _FEWEST_SCORED / sizes.context, 1)
        windows = int(max(fewest, min(affordable / times, _ENOUGH_SCORED / sizes.context)))
    times = _clamp(affordable / min(windows, sizes.scored_windows) - 1, 1, _MOST_SCORINGS)
    return {"eval_examples": windows, "eval_every": _interval(steps, times)}


def _sampling(
    settings: Train, sizes: Sizes, machine: _Machine, steps: int, step_work: float
) -> dict[str, Any]:
    token_work = machine.sampled_token * sizes.window_work / sizes.context
    search_work = settings.samples * machine.searched_token * sizes.windows * sizes.context
    affordable = _SAMPLING * steps * step_work
    tokens = settings.sample_tokens or _clamp(
        max(affordable / _clamp(steps / 50, 2, 4), NEGLIGIBLE_FLOPS / 4) / token_work,
        _SHORTEST_SAMPLE,
        _LONGEST_SAMPLE,
    )
    times = _clamp(affordable / (tokens * token_work + search_work) - 1, 1, _MOST_SAMPLINGS)
    return {"sample_tokens": tokens, "sample_every": _interval(steps, times)}


def _parts(chosen: Mapping[str, Any]) -> int:
    """Into how many equal parts a batch is cut, before memory cuts it further."""
    return ORDERED_PARTS if chosen.get("parallel") == "ordered" else launcher.place().size


def _most_examples(request: Request, settings: Train, sizes: Sizes, share: int) -> int:
    """How many of a rank's `share` of a batch fit in one pass."""
    room, rough = _room(request, sizes), _rough_bytes(sizes, settings.recompute)
    # Counting takes seconds. The rough figure is high, and is trusted where an error costs little.
    if request.device.type != "cuda" or 4 * share * rough <= room:
        return _clamp(room / rough, 1, share)
    precision, examples = _precision(request, sizes), share
    while examples > 1:
        shape = examples, sizes.context
        needed = sizes.model and memory.pass_bytes(sizes.model, shape, request.device, precision)
        if not needed:
            return _clamp(room / rough, 1, examples)
        if needed <= room:
            break
        examples = _clamp(examples * room / needed, 1, examples - 1)
    return examples


def _room(request: Request, sizes: Sizes) -> float:
    """The bytes that a pass may take. A run that has made steps needs no margin."""
    if request.device.type != "cuda":
        return _ACTIVATION_BYTES * (4 if request.assets else 1)
    chosen, model = request.chosen, sizes.model
    weights = sum(p.nbytes for p in model.parameters()) if model else 4 * sizes.parameters
    # A gradient and two moments; an average; and a second gradient while ranks exchange theirs.
    exchanges = chosen.get("parallel") == "ordered" or launcher.place().size > 1
    held = weights + 4.0 * sizes.trained_parameters * (3 + bool(chosen.get("ema")) + exchanges)
    if chosen.get("parallel") == "fsdp":  # two blocks and the tables are whole, with gradients
        whole = 2 * sizes.parameters / sizes.layers + 2 * _vocabulary(sizes) * sizes.width
        held = min(held, held / launcher.place().size + 8 * whole)
    total = torch.cuda.get_device_properties(request.device).total_memory
    return float(total * (1 if request.assets else _USABLE) - held)


def _rough_bytes(sizes: Sizes, recompute: bool) -> float:
    """For one example. A block keeps about 24 vectors per token, and attention its weights."""
    block = 4 * (24 * sizes.width + 3 * max(4, sizes.width // 64) * sizes.context)
    per_token = block + 4 * sizes.width * sizes.layers if recompute else block * sizes.layers
    has_whole_logits = sizes.model is not None and not sizes.model.has_plain_head
    return (per_token + 20 * _vocabulary(sizes) * has_whole_logits) * sizes.context


def _vocabulary(sizes: Sizes) -> int:
    return sizes.model.vocab_size if sizes.model else 0


def _interval(steps: int, times: int) -> int:
    """A round number of steps that comes at most `times` in a run."""
    exact = math.ceil(steps / times)
    unit = 10 ** max(0, len(str(exact)) - 1) // 2 or 1
    return int(math.ceil(exact / unit) * unit)


def _machine(device: torch.device) -> _Machine:
    if device.type != "cuda":
        return _GPU if device.type == "xla" else _LAPTOP
    gpu = torch.cuda.get_device_properties(device)
    known = [rate for since, rate in _OPERATIONS.items() if since <= (gpu.major, gpu.minor)]
    operations = gpu.multi_processor_count * (known[-1] if known else _WITHOUT_TENSOR_CORES)
    return replace(_GPU, run_work=_GPU.run_work * operations / _H100_OPERATIONS)


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
