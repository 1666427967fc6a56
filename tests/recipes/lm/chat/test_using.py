"""What a trained model answers and what its export holds, against transformers and peft."""

import io
import json
import shutil

import pytest
import torch

import steadyrun as sr
from steadyrun.models.generation.context import Context
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm import loading
from tests.models.saved_models import (
    TOKENS,
    assert_same_logits,
    load_with_transformers,
    save_with_transformers,
    shake,
)
from tests.support import cli, rows
from tests.text.records.models import FERRY, chat, inspect, save_model, save_rows, their_tokenizer

pytestmark = pytest.mark.long

CHATS = [chat("Peru?", "Lima."), chat("And back?", "At six."), {"messages": FERRY}]
QUIET = {"sample_every": "never", "val_fraction": 0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=["llama3", None])
def learnt(request, tmp_path_factory):
    """A run that knows the chats by heart, its export, and the chats' file."""
    folder = tmp_path_factory.mktemp("learnt")
    model, data = save_model(folder / "base", request.param), save_rows(folder / "a.jsonl", CHATS)
    options = {"steps": 80, "lr": 0.01, "val": data, "best": "val/exact_match:max"}
    sr.train("lm", data, run=folder / "run", model=model, eval_every=80, **options | QUIET)
    return folder / "run", sr.export(folder / "run", folder / "out"), data


def their_answer(folder, messages, tokens):
    tokenizer = their_tokenizer(folder)
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load_with_transformers(folder).generate(**asked, max_new_tokens=tokens, do_sample=False)
    answer = ids[0, asked["input_ids"].shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=len(answer) < tokens).strip(), len(answer)


def test_the_export_has_the_layout_of_training_and_ends_its_answers(learnt):
    run, out, data = learnt
    (*_, example) = inspect(data, run).json["examples"]
    assert example["ids"] == their_tokenizer(out).apply_chat_template(FERRY, return_dict=False)
    for turn in (1, 3):
        answer, length = their_answer(out, FERRY[:turn], 30)
        assert (answer, length < 30) == (FERRY[turn]["content"], True)


def test_every_way_of_asking_gives_the_learnt_answer(learnt, monkeypatch):
    run, out, data = learnt
    wanted = [record["messages"][-1]["content"] for record in CHATS]
    for target in (run, out):
        assert [row["prediction"] for row in cli("predict", target, data, "--json").json] == wanted
    assert sr.load(run).chat(FERRY[:3], temperature=0) == "At six."
    answer = cli("generate", run, "--chat", "--prompt=Peru?", "--temperature=0", "--json").json
    assert answer[0]["text"] == "Lima."
    monkeypatch.setattr("sys.stdin", io.StringIO("When does the ferry leave?\n\nAnd back?\n"))
    assert cli("chat", out, "--temperature=0", "--json").json == FERRY


def test_a_terminal_is_told_when_a_chat_model_continues_raw_text(learnt, monkeypatch):
    monkeypatch.setattr("steadyrun.base.console.on_terminal", lambda: True)
    words = "generate", learnt[1], "--prompt=Peru?", "--tokens=1"
    assert ("add --chat" in cli(*words).err, cli(*words, "--chat").err) == (True, "")


def test_exact_match_counts_the_answers_that_are_the_wanted_ones(learnt, tmp_path):
    run, _, _ = learnt
    assert [row["val/exact_match"] for row in rows(run) if "val/loss" in row] == [0, 100]
    near = [CHATS[0], chat("Peru?", "Lima"), chat("Peru?", "Lima.."), chat("And back?", "At ten.")]
    words = "eval", run, save_rows(tmp_path / "b.jsonl", near), "--generate", "--json"
    whole, cut = cli(*words), cli(*words, "--tokens=1")
    assert whole.json["exact_match"] == 25
    assert ("had not ended" in whole.err, "had not ended" in cut.err) == (False, True)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_answers_in_a_batch_are_those_of_transformers_one_by_one(tmp_path, kind):
    changes = {"attn_logit_softcapping": None} if kind == "gemma2" else {}
    folder = save_model(tmp_path / "model", "llama3", kind, tie_word_embeddings=False, **changes)
    asked = [FERRY[:1], FERRY[:3], CHATS[0]["messages"][:1]]
    data = [{"id": n, "messages": turns + FERRY[1:2] * (n == 0)} for n, turns in enumerate(asked)]
    outcome = cli("predict", folder, save_rows(tmp_path / "a.jsonl", data), "--tokens=6", "--json")
    assert [row["id"] for row in outcome.json] == [0, 1, 2]
    assert [row["prediction"] for row in outcome.json] == [
        their_answer(folder, turns, 6)[0] for turns in asked
    ]
    assert "3 answers had not ended" in outcome.err


def test_a_chat_that_outgrows_the_window_loses_its_oldest_turns(llama, capsys):
    model, options = sr.load(llama), {"temperature": 0, "tokens": 4, "window": 24}
    assert model.chat(FERRY[:3], **options) == model.chat(FERRY[2:3], **options)
    assert "oldest turns are left out" in capsys.readouterr().err


def test_text_begins_with_the_token_that_transformers_puts_first(tmp_path, llama):
    (text := tmp_path / "a.txt").write_text("When does the ferry leave? At ten.")
    theirs, ids = (
        load_with_transformers(llama),
        their_tokenizer(llama)(text.read_text())["input_ids"],
    )
    row = torch.tensor([ids])
    loss = theirs(row, labels=row).loss.item()
    assert cli("eval", llama, text, "--json").json["loss"] == pytest.approx(loss, rel=1e-5)
    sr.train("lm", text, run=tmp_path / "run", model=llama, steps=1, log_every=1, **QUIET)
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(loss, rel=1e-5)

    # Each later window has it too, in place of one token of text.
    surprises = [
        -theirs(torch.tensor([[ids[0], *ids[max(1, (place - 1) // 3 * 3) : place]]]))
        .logits[0, -1]
        .log_softmax(0)[ids[place]]
        for place in range(1, len(ids))
    ]
    windowed = cli("eval", llama, text, "--context=4", "--json").json["loss"]
    assert windowed == pytest.approx(torch.stack(surprises).mean().item(), rel=1e-5)

    made = [piece.token for piece in sr.generate(llama, text.read_text(), tokens=5, temperature=0)]
    assert made[:5] == theirs.generate(row, max_new_tokens=5, do_sample=False)[0, -5:].tolist()


def test_the_first_token_stays_when_the_window_slides(llama, monkeypatch):
    seen, logits = [], Context.logits
    monkeypatch.setattr(Context, "logits", lambda it: seen.append(it.tokens[0]) or logits(it))
    sr.load(llama).generate(["The capital of Peru is Lima. At ten."], tokens=12, window=6, seed=1)
    assert len(seen) == 12
    assert {int(tokens[0]) for tokens in seen} == {their_tokenizer(llama).bos_token_id}
    assert max(map(len, seen)) == 6


def test_generation_stops_at_any_of_the_listed_end_tokens(tmp_path, llama):
    folder = shutil.copytree(llama, tmp_path / "model")
    tokens = [piece.token for piece in sr.generate(folder, "At", tokens=9, seed=1, temperature=9)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tokens[4]]}))
    stopped = [piece.token for piece in sr.generate(folder, "At", tokens=9, seed=1, temperature=9)]
    assert [token for token in stopped if token is not None] == tokens[: tokens.index(tokens[4])]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path, kind):
    import peft

    base = save_with_transformers(tmp_path / "base", kind)
    adapted = shake(peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"])))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same_logits(loading.load(Target(str(tmp_path / "adapter"))).model, adapted, TOKENS)
    merged = load_with_transformers(sr.export(tmp_path / "adapter", tmp_path / "out"))
    assert_same_logits(merged, adapted, TOKENS)


@pytest.mark.parametrize(
    ("kind", "options", "changes"),
    [
        ("llama", {"lora_alpha": 7, "lora_targets": "q_proj,lm_head"}, {}),
        ("gpt2", {"lora_targets": ["c_fc", "lm_head"]}, {}),
        ("qwen3_moe", {}, {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_export_is_what_peft_makes_of_the_adapter(tmp_path, kind, options, changes):
    import peft

    base, run = save_model(tmp_path / "base", "qwen2_5", kind, **changes), tmp_path / "run"
    sr.train("lm", CHATS, run=run, model=base, lora=2, steps=4, lr=0.05, **options, **QUIET)
    adapter = sr.export(run, tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(load_with_transformers(base), adapter)
    assert adapted.peft_config["default"].lora_alpha == options.get("lora_alpha", 4)
    if options:
        assert adapted.lm_head.lora_B["default"].weight.any()
        assert len(adapted.peft_config["default"].target_modules) == 2
    assert_same_logits(load_with_transformers(sr.export(run, tmp_path / "out")), adapted)
    assert len(sr.load(run).generate(["At", "The"], tokens=2)) == 2
    with pytest.raises(sr.BadInput, match="cannot change"):
        sr.train("lm", CHATS, run=run, lora_alpha=1)


@pytest.mark.parametrize("options", [{"lora": 2}, {"layers": 1}])
def test_pairs_are_scored_against_the_model_that_the_run_began_with(tmp_path, llama, options):
    pairs = [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(4)]
    data, run = save_rows(tmp_path / "a.jsonl", pairs), tmp_path / "run"
    base = shutil.copytree(llama, tmp_path / "base")
    options = {"model": base, "steps": 5, "lr": 0.01, "val": data, "beta": 0.5, **options}
    result = sr.train("lm", data, run=run, keep=9, **options | QUIET)
    with_first = cli("eval", run, data, "--json").json
    (run / "checkpoints" / "step-00000000.json").unlink()
    if "lora" in options:
        shutil.rmtree(base)
    for scores in (with_first, cli("eval", run, data, "--json").json):
        assert scores["accuracy"] == result.scores["val/accuracy"] == 1
        assert scores["margin"] == pytest.approx(result.scores["val/margin"], rel=1e-3)
