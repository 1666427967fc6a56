"""A training step of GPT-2 124M on one window of 1,024 tokens, beside the Trainer.

Both run their own loop on the CPU with fused AdamW, clipping and the same dropout and
precision, and save nothing on the way. Peak memory is that of the whole process, which for
steadyrun includes the checkpoints at the start and the end. The process is tuned as the command
tunes its own.

A process makes seven steps. Steps 2 to 7 include the growth of the heap and the first checkpoint;
steps 4 to 7 are "warm". The share of the peak counts the operations of the linear layers, the head
and causal attention, against the best square fp32 product that torch reaches in the same round.
"""

import argparse
import functools
import itertools
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import pairs

MODEL = "openai-community/gpt2"
RATE = 1e-5
STEPS, COLD_STEPS = 7, 3
LAYERS, WIDTH, VOCABULARY = 12, 768, 50257


def steadyrun(
    windows, dropout: float, precision: str, folder: Path, tick: Callable[[], None]
) -> None:
    import torch

    import steadyrun as sr
    from steadyrun.recipes.lm.loading import for_training

    unset = dict.fromkeys(["tokenizer", "layers", "heads", "width", "positions", "lora"])
    model = for_training(MODEL, dropout=dropout, trust_remote_code=False, assets={}, **unset).model
    sr.Run(
        folder,
        model,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), RATE, fused=True),
        tasks=sr.Task(
            torch.utils.data.TensorDataset(windows[:, :-1], windows[:, 1:]),
            lambda model, batch: model.loss(*batch),
        ),
        config=sr.Config(
            steps=len(windows),
            batch_size=1,
            clip=1.0,
            save_every="never",
            device="cpu",
            precision=precision,
            threads=torch.get_num_threads(),
        ),
        hooks={"clock": sr.every(1, lambda run, event: tick())},
    ).fit()


def trainer(
    windows, dropout: float, precision: str, folder: Path, tick: Callable[[], None]
) -> None:
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            tick()

    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False, **rates),
        TrainingArguments(
            folder,
            max_steps=len(windows),
            per_device_train_batch_size=1,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            save_strategy="no",
            use_cpu=True,
            bf16=precision == "bf16",
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in windows[:, :-1]],
        callbacks=[Clock()],
    ).train()


CONTENDERS = {"steadyrun": steadyrun, "Trainer": trainer}
PEAK = "the best product"


def token_operations(context: int) -> int:
    """Of a forward and a backward pass."""
    return 6 * (LAYERS * (12 * WIDTH + context) + VOCABULARY) * WIDTH


def time_best_product(args: argparse.Namespace) -> None:
    import torch

    from steadyrun.models.kernels.matmul import linear

    torch.set_num_threads(args.threads)
    rates = []
    for size, product in itertools.product((1024, 2048), (torch.mm, linear)):
        matrix = torch.randn(size, size)
        seconds = timeit.repeat(functools.partial(product, matrix, matrix), number=1, repeat=8)
        rates.append(2 * size**3 / min(seconds))
    pairs.report(gflops=max(rates) / 1e9)


def time_contender(args: argparse.Namespace) -> None:
    if args.contender == "steadyrun":
        from steadyrun.cli.process import keep_freed_memory

        keep_freed_memory()
    import torch

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    windows, ends = torch.randint(VOCABULARY, (STEPS, args.context + 1)), []
    with tempfile.TemporaryDirectory() as folder:
        train = CONTENDERS[args.contender]
        how = args.dropout[0], args.precision
        train(windows, *how, Path(folder), lambda: ends.append(time.perf_counter()))
    assert len(ends) == len(windows)
    early, warm = ((STEPS - n) * args.context / (ends[-1] - ends[n - 1]) for n in (1, COLD_STEPS))
    pairs.report(early=early, warm=warm, gflops=warm * token_operations(args.context) / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dropout", type=float, nargs="+", default=[0.0, 0.1])
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        (time_best_product if args.contender == PEAK else time_contender)(args)
        return

    print(pairs.HEADER)
    for rate in args.dropout:
        names = (PEAK, *CONTENDERS)
        commands = {n: pairs.again("--contender", n, "--dropout", rate) for n in names}
        results = pairs.compare(commands, args.rounds)
        work = f"training GPT-2 124M, 1×{args.context}, {args.precision}, dropout {rate:g}"
        print(results.row(f"{work}, steps 2 to 7", "early", *CONTENDERS, unit="tokens/s"))
        print(results.row("warm", "warm", *CONTENDERS, unit="tokens/s"))
        print(
            results.row("warm, as a share of the peak", "gflops", "steadyrun", PEAK, unit="GFLOP/s")
        )
        print(results.row("its peak memory", "peak_gib", *CONTENDERS, unit="GiB"), flush=True)


if __name__ == "__main__":
    main()
