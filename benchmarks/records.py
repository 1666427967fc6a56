"""Fine-tuning on records and answering them, on the CPU in fp32, beside TRL and transformers.

Every contender gets the same seeded choice of records, and trains LoRA of rank 8 on every matrix
for one pass over them, on the answers alone. `work` is the time from the loaded model to the last
update or answer, so it includes the reference of DPO; `seconds` is the whole process.
"TRL" has its defaults, without gradient checkpointing. "TRL tuned" takes the same batch two records
at a time, which spares padding and memory, and computes the reference of DPO beforehand.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import pairs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
ANSWER_TOKENS = 16
# For each row: its file, the size of a batch, and the usual number of batches.
ROWS = {
    "intents": ("intents-train.jsonl", 16, 4),
    "instructions": ("instructions.jsonl", 8, 4),
    "pairs": ("preferences.json", 4, 2),
    "predict": ("intents-test.jsonl", 32, 2),
}
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def as_exchange(row: dict) -> dict:
    """In the form that both steadyrun and TRL read: a prompt and its answer, or two answers."""

    def turns(*given: dict) -> list[dict]:
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in given]

    if "chosen" in row:
        answers = {name: turns(row[name]) for name in ("chosen", "rejected")}
        return {"prompt": turns(*row["conversations"]), **answers}
    if "messages" in row:
        return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    question = "\n\n".join(filter(None, (row["instruction"], row["input"])))
    answer = {"role": "assistant", "content": row["output"]}
    return {"prompt": [{"role": "user", "content": question}], "completion": [answer]}


def choose_records(path: Path, count: int, model: str) -> list[dict]:
    """Only records that fit the context, since the contenders cut in different ways."""
    import transformers

    tokenizer, text = transformers.AutoTokenizer.from_pretrained(model), path.read_text("utf-8")
    rows = json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines())

    def fits(record: dict) -> bool:
        chats = [record["prompt"] + turns for key, turns in record.items() if key != "prompt"]
        return max(map(len, tokenizer.apply_chat_template(chats, return_dict=False))) <= CONTEXT

    return random.Random(0).sample(list(filter(fits, map(as_exchange, rows))), count)


def train_ours(data: Path, batch: int, model: str, folder: str) -> float:
    import steadyrun as sr
    from steadyrun.cli.process import keep_freed_memory
    from steadyrun.recipes.lm import loading

    times, load = [], loading.for_training
    loading.for_training = lambda *a, **k: (load(*a, **k), times.append(time.perf_counter()))[0]
    keep_freed_memory()  # as the command does
    settings = {"lora": 8, "epochs": 1, "val_fraction": 0, "sample_every": "never"}
    hooks = {"clock": sr.every(1, lambda run, event: times.append(time.perf_counter()))}
    options = {"model": model, "batch_size": batch, "base_dtype": "fp32", "device": "cpu"}
    options["precision"] = "fp32"
    sr.train("lm", data, run=Path(folder, "run"), hooks=hooks, **options, **settings)
    return times[-1] - times[0]


def train_trl(data: Path, batch: int, model: str, folder: str, *, tuned: bool) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    # datasets cannot hash the tables of some versions of Arrow.
    datasets.arrow_dataset.generate_fingerprint = lambda _: "records"
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    is_pairs, micro = "chosen" in rows[0], 2 if tuned else batch
    kind, config = (trl.DPOTrainer, trl.DPOConfig) if is_pairs else (trl.SFTTrainer, trl.SFTConfig)
    options = config(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=batch // micro,
        max_length=CONTEXT,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        **({"precompute_ref_log_probs": tuned} if is_pairs else {}),
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    start = time.perf_counter()
    kind(
        network,
        args=options,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapters,
    ).train()
    return time.perf_counter() - start


def predict_ours(data: Path, model: str) -> float:
    import torch

    from steadyrun.recipes.job import Target
    from steadyrun.recipes.lm import loading, use
    from steadyrun.recipes.lm.settings import Predict

    times, load = [], loading.load
    loading.load = lambda *a, **k: (load(*a, **k), times.append(time.perf_counter()))[0]
    settings = Predict(tokens=ANSWER_TOKENS, base_dtype="fp32")
    list(use.predict(Target(model), (str(data),), settings, torch.device("cpu")))
    return time.perf_counter() - times[0]


def predict_transformers(data: Path, batch: int, model: str) -> float:
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    start = time.perf_counter()
    prompts = [json.loads(line)["prompt"] for line in data.read_text().splitlines()]
    for first in range(0, len(prompts), batch):
        inputs = tokenizer.apply_chat_template(
            prompts[first : first + batch],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        ids = network.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :])
    return time.perf_counter() - start


def contend(name: str, row: str, data: Path, model: str) -> float:
    batch = ROWS[row][1]
    if row == "predict":
        is_ours = name == "steadyrun"
        return predict_ours(data, model) if is_ours else predict_transformers(data, batch, model)
    with tempfile.TemporaryDirectory() as folder:
        if name == "steadyrun":
            return train_ours(data, batch, model, folder)
        return train_trl(data, batch, model, folder, tuned=name == "TRL tuned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of the data sets of chats")
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batches", type=int)
    parser.add_argument("--rounds", type=int, default=pairs.ROUNDS)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--records", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    file, batch, batches = ROWS[args.row]
    if args.contender:
        pairs.report(work=contend(args.contender, args.row, args.records, args.model))
    elif args.records:  # in a process of its own, so that this one stays small
        records = choose_records(args.folder / file, batch * (args.batches or batches), args.model)
        args.records.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        peers = ["transformers"] if args.row == "predict" else ["TRL", "TRL tuned"]
        with tempfile.TemporaryDirectory() as folder:
            shared = "--records", Path(folder, "records.jsonl")
            pairs.measure(pairs.again(*shared))
            commands = {n: pairs.again(*shared, "--contender", n) for n in ("steadyrun", *peers)}
            results = pairs.compare(commands, args.rounds)
        print(pairs.HEADER)
        for peer in peers:
            for figure, words in (("work", "the work"), ("seconds", "the whole process")):
                work = f"{args.row}: {words}"
                print(results.row(work, figure, "steadyrun", peer, unit="s", invert=True))
            print(results.row(f"{args.row}: memory", "peak_gib", "steadyrun", peer, unit="GiB"))


if __name__ == "__main__":
    main()
