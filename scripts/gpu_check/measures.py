"""Memory, sampling and speed, on a GPT-2 with random weights. Each runs in a child."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import steadyrun as sr
from scripts.gpu_check.children import Failed
from steadyrun.models import memory
from steadyrun.models.generation.sampling import Engine, Sampling
from steadyrun.models.generation.stream import stream
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import engine, loading
from steadyrun.runtime.devices import pick_precision, training_switches

PROMPT, BATCH, WARM_STEPS, STEPS = "the ", 4, 5, 20


def peak_memory(place: Path, name: str) -> str:
    device, model = sr.pick_device(name), loading.load(Target(str(place / "gpt2"))).model.train()
    precision, shape = pick_precision("auto", device), (BATCH, model.positions)
    with training_switches(sr.Config(), device):
        estimate = memory.pass_bytes(model, shape, device, precision)
        tokens = torch.zeros(shape, dtype=torch.long, device=device)
        peak = memory.measure(model.to(device), tokens, precision)
        if device.type == "cuda":  # the allocator's own figure, now that the gradients are there
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            model.zero_grad()
            memory.measure(model, tokens, precision)
            peak = torch.cuda.max_memory_allocated() - before
    if estimate is None:
        raise Failed("The pass does not run on fake tensors.")
    found = f"a pass takes {peak / 1e6:,.1f} MB, estimated at {estimate / 1e6:,.1f} MB"
    if not 0.7 * estimate <= peak <= 1.15 * estimate:
        raise Failed(found)
    return found


def next_tokens(place: Path, name: str) -> str:
    """Through the cache and any CUDA graph, against the plain model on the CPU."""
    fast = engine.load(str(place / "gpt2"), Engine(device=name, precision="fp32"))
    plain = loading.load(Target(str(place / "gpt2")))
    sampling = Sampling(tokens=32, seed=0, ignore_end=True)
    texts = [
        "".join(piece.text for piece in stream(loaded.model, loaded.tokenizer, PROMPT, sampling))
        for loaded in (fast, plain)
    ]
    if texts[0] != texts[1]:
        raise Failed(f"{texts[0]!r} is not the CPU's {texts[1]!r}")
    return "the same 32 tokens from one seed"


def training_speed(place: Path, name: str) -> str:
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    precision = pick_precision("auto", sr.pick_device(name))
    model = loading.load(Target(str(place / "gpt2"))).model
    rows = torch.randint(model.vocab_size, ((WARM_STEPS + STEPS) * BATCH, model.positions + 1))

    def ours(folder: str, tick: Callable[[], None]) -> None:
        sr.Run(
            folder,
            model,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
            tasks=sr.Task(rows, lambda model, batch: model.loss(batch[:, :-1], batch[:, 1:])),
            config=sr.Config(epochs=1, batch_size=BATCH, clip=1, device=name, precision=precision),
            hooks={"clock": sr.every(1, lambda run, event: tick())},
        ).fit()

    def theirs(folder: str, tick: Callable[[], None]) -> None:
        class Clock(TrainerCallback):
            def on_step_end(self, *args, **options):
                tick()

        arguments = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            use_cpu=name == "cpu",
            bf16=precision == "bf16",
            fp16=precision == "fp16",
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # else it would spread over every GPU
        Trainer(
            AutoModelForCausalLM.from_pretrained(place / "gpt2", use_cache=False),
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows[:, :-1]],
            callbacks=[Clock()],
        ).train()

    def speed(train: Callable[[str, Callable[[], None]], None]) -> float:
        ends: list[float] = []
        with tempfile.TemporaryDirectory(dir=place) as folder:
            train(folder, lambda: ends.append(_now(name)))
        return STEPS * BATCH * model.positions / (ends[-1] - ends[WARM_STEPS - 1])

    return f"{speed(ours):,.0f} tokens/s in {precision}; Trainer {speed(theirs):,.0f}"


def sampling_speed(place: Path, name: str) -> str:
    from transformers import AutoModelForCausalLM

    loaded = engine.load(str(place / "gpt2"), Engine(device=name))
    count, dtype = min(200, loaded.model.positions - len(PROMPT)), loaded.model.head.dtype
    other = AutoModelForCausalLM.from_pretrained(place / "gpt2", dtype=dtype).to(name)
    prompt = torch.tensor([loaded.tokenizer.encode(PROMPT)], device=name)
    sampling = Sampling(tokens=count, temperature=0, ignore_end=True)

    def speed(generate: Callable[[], object]) -> float:
        generate()
        began = _now(name)
        generate()
        return count / (_now(name) - began)

    ours = speed(lambda: list(stream(loaded.model, loaded.tokenizer, PROMPT, sampling)))
    theirs = speed(lambda: other.generate(prompt, min_new_tokens=count, max_new_tokens=count))
    return f"{ours:,.0f} tokens/s in {dtype}; generate {theirs:,.0f}"


def _now(device: str) -> float:
    getattr(torch, device).synchronize()
    return time.perf_counter()
