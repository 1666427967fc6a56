"""Training on records, held against transformers and TRL."""

import functools
import math
import random
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import steadyrun as sr
from steadyrun.recipes.lm.chat import defaults
from tests import toy
from tests.models.saved_models import load_with_transformers
from tests.recipes import killing
from tests.support import assert_identical, cli, curve, lines, rows
from tests.text.records.models import FERRY, chat, inspect, save_model, save_rows, their_tokenizer

ONE_STEP = {"steps": 1, "optimizer": "sgd", "lr": 1.0, "warmup": 0, "schedule": "constant"}
ONE_STEP |= {"clip": 0, "val_fraction": 0, "sample_every": "never", "log_every": 1}
SCRATCH = {"model": "scratch", "layers": 1, "heads": 2, "width": 16, "sample_tokens": 4}
CHATS = [chat(f"Is {n} even?", "no" if n % 2 else "yes" + " yes" * (n % 3)) for n in range(40)]
PAIRS = [
    {"prompt": each["messages"][:1], "chosen": each["messages"][1:], "rejected": FERRY[1:2]}
    for each in CHATS
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def loss_alone(model, examples):
    """The mean over all trained tokens, with each sequence in a pass of its own."""
    losses = []
    for example in (each for whole in examples for each in [*whole.get("earlier", []), whole]):
        ids, trained = torch.tensor(example["ids"]), torch.tensor(example["trained"])
        logits = model(ids[None]).logits[0, :-1]
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[trained[1:]])
    return torch.cat(losses).mean()


def assert_stepped_by_the_gradient(run, model, tmp_path):
    after = load_with_transformers(sr.export(run, tmp_path / "out", weights="latest")).state_dict()
    for name, before in model.named_parameters():
        torch.testing.assert_close(before - after[name], before.grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("qwen3", "qwen3", {}),
        ("gemma", "gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("llama3", "mistral", {"sliding_window": 8}),
    ],
)
def test_a_step_is_that_of_the_records_taken_one_by_one(tmp_path, family, kind, changes):
    folder = save_model(tmp_path / "model", family, kind, **changes)
    data = save_rows(tmp_path / "a.jsonl", [*CHATS[:4], {"messages": FERRY}])
    run = tmp_path / "run"
    sr.train("lm", data, run=run, model=folder, batch_size=5, micro_batch_size=3, **ONE_STEP)
    model, examples = load_with_transformers(folder), inspect(data, folder, "--examples=5").json
    (loss := loss_alone(model, examples["examples"])).backward()
    assert rows(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert cli("eval", folder, data, "--json").json["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_stepped_by_the_gradient(run, model, tmp_path)


@pytest.mark.slow
def test_the_loss_and_gradient_of_pairs_are_those_of_trl(tmp_path, llama):
    """At the second step, where the model differs from its reference."""
    import datasets
    import trl

    for name, steps in (("first", 1), ("second", 2)):
        options = ONE_STEP | {"steps": steps, "lr": 0.01, "batch_size": 4, "beta": 0.3}
        sr.train("lm", PAIRS[:4], run=tmp_path / name, model=llama, **options)
    first, second = (
        load_with_transformers(sr.export(tmp_path / name, tmp_path / f"{name}-out"))
        for name in ("first", "second")
    )
    config = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False
    )
    with pytest.MonkeyPatch.context() as patch:  # datasets cannot hash some versions of Arrow
        patch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: "pairs")
        pairs = datasets.Dataset.from_list(PAIRS[:4])
        trainer = trl.DPOTrainer(
            first,
            load_with_transformers(llama),
            config,
            train_dataset=pairs,
            processing_class=their_tokenizer(llama),
        )
    loss = trainer.compute_loss(first.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    start, ours = rows(tmp_path / "second")
    assert (start["loss"], start["accuracy"]) == (pytest.approx(math.log(2), abs=1e-5), 0.5)
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert ours["loss"] < 0.6
    assert ours["margin"] == pytest.approx(
        trainer._metrics["train"]["rewards/margins"][0], abs=1e-4
    )
    models = load_with_transformers(llama), first, second
    for start, before, after in zip(*(model.parameters() for model in models), strict=True):
        step = before - after - 0.9 * (start - before)  # without the momentum
        torch.testing.assert_close(step / 0.01, before.grad, atol=5e-5, rtol=1e-3)


@pytest.mark.long
def test_no_score_depends_on_the_order_of_the_records(tmp_path):
    rng = random.Random(0)
    flips = [{"prompt": f"{n}:", "completion": rng.choice("HT")} for n in range(2000)]
    results = [
        sr.train("lm", data, run=tmp_path / name, steps=steps, batch_size=32, **SCRATCH)
        for name, data, steps in (
            ("sorted", sorted(flips, key=lambda flip: flip["completion"]), 60),
            ("mixed", flips, 0),
        )
    ]
    assert rows(tmp_path / "sorted")[0]["val/loss"] == results[1].scores["val/loss"]
    assert results[0].scores["val/loss"] == pytest.approx(math.log(2) / 2, abs=0.05)


@pytest.mark.parametrize("data", [CHATS, PAIRS], ids=["chats", "pairs"])
@pytest.mark.long
def test_a_run_that_crashes_ends_as_one_left_alone(tmp_path, llama, data):
    options = {"model": llama, "steps": 7, "batch_size": 6, "micro_batch_size": 4, "save_every": 2}
    options |= {"eval_every": 3, "log_every": 1, "sample_tokens": 3, "best": "val/exact_match:max"}
    sr.train("lm", data, run=tmp_path / "whole", **options)
    for step in (1, 5):
        with pytest.raises(toy.Crash):
            hooks = {"crash": toy.on_step(step, toy.crash)}
            sr.train("lm", data, run=tmp_path / "parts", hooks=hooks, **options)
    cli("resume", tmp_path / "parts")
    assert_identical(tmp_path / "whole", tmp_path / "parts")


def command(tmp_path, data, *flags):
    scratch = [f"--{name.replace('_', '-')}={value}" for name, value in SCRATCH.items()]
    return "train", "lm", save_rows(tmp_path / "a.jsonl", data), *scratch, "--lr=0.002", *flags


def assert_close_curves(run, other):
    for mine, theirs in zip(curve(run), curve(other), strict=True):
        assert mine == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("data", [CHATS, PAIRS], ids=["chats", "pairs"])
def test_two_ranks_that_are_killed_end_as_two_left_alone(tmp_path, data):
    killing.assert_survives_a_kill(tmp_path, command(tmp_path, data, "--steps=24"), ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("data", [CHATS, PAIRS], ids=["chats", "pairs"])
def test_sharded_ranks_train_records_as_one_process_does(tmp_path, data):
    words = command(tmp_path, data, "--steps=6", "--log-every=1", "--eval-every=3")
    cli(*words, "--run", tmp_path / "one")
    killing.finish((*words, "--parallel=fsdp", "--run", tmp_path / "two"), ranks=2)
    assert_close_curves(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("data", [CHATS, PAIRS], ids=["chats", "pairs"])
def test_compiled_records_train_alike_and_are_not_compiled_again_and_again(
    tmp_path, monkeypatch, data
):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    words = command(tmp_path, data, "--log-every=1", "--schedule=constant", "--val-fraction=0")
    cli(*words, "--steps=8", "--run", tmp_path / "plain")
    cli(*words, "--steps=2", "--run", tmp_path / "compiled", "--compile")
    early = len(graphs)
    cli(*words, "--steps=8", "--run", tmp_path / "compiled")
    assert 0 < early <= len(graphs) <= 2 * early  # the second start may compile once more
    assert_close_curves(tmp_path / "compiled", tmp_path / "plain")


def test_the_default_batch_of_an_ordered_run_is_the_same_on_any_number_of_ranks(
    tmp_path, monkeypatch
):
    choose, batches = defaults.choose, []

    def on_many_ranks(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WORLD_SIZE", "16")
            batches.append(choose(*args)["batch_size"])
        return choose(*args)

    monkeypatch.setattr(defaults, "choose", on_many_ranks)
    for parallel in ("ordered", "ddp"):
        sr.train("lm", CHATS, run=tmp_path / parallel, parallel=parallel, steps=0, **SCRATCH)
    assert batches == [sr.read_settings(tmp_path / "ordered")["batch_size"], 16]


@pytest.mark.long
def test_a_start_says_its_plan_and_samples_answer_held_out_questions(tmp_path, llama):
    data, run = save_rows(tmp_path / "a.jsonl", CHATS), tmp_path / "run"
    flags = "--lora=2", "--epochs=1", "--sample-tokens=3", "--log-every=1"
    said = cli("train", "lm", data, "--run", run, "--model", llama, *flags).err
    assert "40 records, as chats in the chat template" in said
    assert "parameters on 38 records, for 1 epoch: 5 steps, in batches of 8." in said
    (sample,) = lines(run / "samples" / "step-00000005.jsonl")
    assert chat(sample["question"], sample["wanted"]) in CHATS
    read = min(len(example["ids"]) for example in inspect(data, llama).json["examples"])
    assert rows(run)[1]["tokens_per_s"] / rows(run)[1]["examples_per_s"] >= read - 0.1


def test_a_run_keeps_its_template_and_its_date(tmp_path, llama):
    template = tmp_path / "mine.jinja"
    template.write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role + ':' + m.content + eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    options = {"run": tmp_path / "run", "model": llama, "sample_every": "never"}
    sr.train("lm", CHATS, chat_template=template, steps=1, **options)
    template.unlink()
    with mock.patch("steadyrun.text.records.layout.datetime") as clock:
        clock.date.today().isoformat.return_value = "2099-01-01"
        assert sr.train("lm", CHATS, steps=2, **options).step == 2
    with pytest.raises(sr.BadInput, match="data of train"):
        sr.train("lm", CHATS, chat_template="plain", steps=3, **options)


def test_text_and_chats_are_mixed_as_named_corpora(tmp_path):
    (text := tmp_path / "a.txt").write_text("the king sang. " * 300)
    data = [f"book={text}", f"chat={save_rows(tmp_path / 'b.jsonl', CHATS)}"]
    scores = sr.train("lm", data, run=tmp_path / "run", steps=4, **SCRATCH).scores
    assert scores.keys() == {"book/loss", "chat/loss", "val/loss"}


def test_weights_that_are_best_only_because_no_others_were_scored_are_not_exported(tmp_path):
    hooks = {"stop": toy.on_step(3, lambda run: run.send("stop"))}
    sr.train("lm", CHATS, run=(run := tmp_path / "run"), eval_every=50, hooks=hooks, **SCRATCH)
    assert "from step 3" in cli("export", run, tmp_path / "out").err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (CHATS, {"beta": 0.2}, "--beta is for preference pairs"),
        (PAIRS, {"noise": 0.1}, "--noise"),
        (CHATS, {"lora_alpha": 4}, "go with --lora"),
        (CHATS, {"lora": 2, "lora_targets": "q_proj,query"}, "no layer 'query'.*v_proj"),
        (CHATS, {"prompt_column": "q"}, "no column 'q'"),
    ],
)
def test_flags_that_do_not_fit_the_data_are_refused(tmp_path, llama, data, options, message):
    with pytest.raises(sr.BadInput, match=message):
        sr.train("lm", data, run=tmp_path / "run", model=llama, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_every_public_file_of_records_trains(tmp_path, shared):
    for path in sorted((shared / "chat").iterdir()):
        options = {"steps": 3, "batch_size": 2, "context": 256, "eval_examples": 4, "log_every": 1}
        sr.train("lm", path, run=tmp_path / path.name, **options, **SCRATCH)
        assert all(math.isfinite(row["loss"]) for row in rows(tmp_path / path.name)[1:])


@pytest.mark.slow
def test_records_with_one_answer_do_not_help_each_other(tmp_path):
    gates = [f"The password of gate {n} is" for n in range(1, 9)]
    data = [{"prompt": gate, "completion": " violet anchor mustard"} for gate in gates]
    scores = cli("eval", "distilgpt2", save_rows(tmp_path / "a.jsonl", data), "--json").json
    assert scores["loss"] == pytest.approx(11.616, abs=1e-3)
