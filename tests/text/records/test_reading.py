"""Every layout of records gives the tokens of the same chat in OpenAI's form."""

import csv
import json
import subprocess
import sys

import pytest

from tests.support import cli
from tests.text.records.models import (
    FERRY,
    chat,
    inspect,
    save_rows,
    save_tokenizer,
    their_tokenizer,
    trained_texts,
)

SYSTEM = {"role": "system", "content": "Be brief."}
ASK, ANSWER, AGAIN, LAST = (turn["content"] for turn in FERRY)
SHAREGPT = [{"from": "human", "value": ASK}, {"from": "gpt", "value": ANSWER}]
CALL = {"type": "function", "function": {"name": "timetable", "arguments": {}}}
CALLING = [
    FERRY[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:10"},
    FERRY[1],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("model"), "qwen2_5")


@pytest.fixture(scope="module")
def tokenizer(model):
    return their_tokenizer(model)


@pytest.fixture
def look(tmp_path, model):
    return lambda rows, *flags: inspect(save_rows(tmp_path / "a.jsonl", rows), model, *flags)


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"system": "Be brief.", "conversations": SHAREGPT}, [SYSTEM, *FERRY[:2]]),
        (
            {"dialog": [{"Role": t["role"], "Content": [{"text": t["content"]}]} for t in FERRY]},
            FERRY,
        ),
        ({"messages": json.dumps(FERRY)}, FERRY),
        ({"messages": FERRY[:1], "response": ANSWER}, FERRY[:2]),
        (
            {"instruction": AGAIN, "input": "", "output": LAST, "system": "Be brief."}
            | {"history": [[ASK, ANSWER]]},
            [SYSTEM, *FERRY],
        ),
        ({"prompt": "Add.", "input": "2, 2", "output": 4}, chat("Add.\n\n2, 2", "4")["messages"]),
        ({"input": ASK, "output": ANSWER}, FERRY[:2]),
        ({"prompt": ASK, "response": ANSWER}, FERRY[:2]),
        ({"question": ASK, "answer": '{"a": 1}'}, chat(ASK, '{"a": 1}')["messages"]),
        (
            {
                "conversations": [
                    SHAREGPT[0],
                    {"from": "function_call", "value": '{"name": "timetable"}'},
                    {"from": "observation", "value": "14:10"},
                    SHAREGPT[1],
                ]
            },
            CALLING,
        ),
        ({"messages": [CALLING[0], {"role": "assistant", "tool_calls": [CALL]}]}, CALLING[:2]),
    ],
)
def test_a_layout_is_read_as_its_chat_with_every_field_used(look, tokenizer, record, messages):
    found = look([record]).json
    assert found["examples"][0]["ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    answers = sum(message["role"] == "assistant" for message in messages)
    assert len(trained_texts(found["examples"][0], tokenizer)) == answers
    assert found["unused"] == []


def test_flags_name_the_columns_and_the_others_are_named_as_unused(look, tokenizer):
    rows = [{"q": ASK, "a": ANSWER, "output": "no", "source": "web", "blank": ""}]
    outcome = look(rows, "--prompt-column", "q", "--answer-column", "a")
    assert trained_texts(outcome.json["examples"][0], tokenizer) == ["At ten.<|im_end|>"]
    assert outcome.json["unused"] == ["output", "source"]
    assert "unused fields: 'output', 'source'" in outcome.err


def test_a_key_that_comes_late_is_read(look, tokenizer):
    rows = [{"instruction": f"Add one to {n}.", "output": n + 1} for n in range(300)]
    found = look([*rows, {"instruction": "Say", "input": ASK, "output": "no"}], "--examples", 301)
    assert ASK in tokenizer.decode(found.json["examples"][-1]["ids"])


def test_chats_that_pandas_wrote_into_a_csv_file_are_chats(tmp_path, model, look):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [FERRY], [FERRY]])
    assert inspect(path, model).json == look([{"messages": FERRY}] * 2).json


@pytest.mark.parametrize(
    ("rows", "trained", "remark"),
    [
        ([{"prompt": FERRY[:3], "completion": FERRY[3:]}], "At six.", "inside the prompt"),
        (
            [{"messages": [FERRY[0], FERRY[1] | {"weight": 0}, *FERRY[2:]]}],
            "At six.",
            "weight of 0",
        ),
        (
            [
                {"prompt": "a", "completion": text, "label": text == " yes"}
                for text in (" no", " yes")
            ],
            " yes",
            "a.jsonl:1: left out, since the answer is labelled false",
        ),
        (
            [chat(ASK, " "), {"messages": FERRY[:1]}, chat(AGAIN, LAST)],
            "At six.",
            "a.jsonl:1 and 1 more: left out, with no answer",
        ),
    ],
)
def test_what_is_not_trained_on_is_counted_at_every_start(look, tokenizer, rows, trained, remark):
    for _ in range(2):  # the second time from the cache
        outcome = look(rows)
        assert remark in outcome.err
    (example,) = outcome.json["examples"]
    assert [text.partition("<|")[0] for text in trained_texts(example, tokenizer)] == [trained]


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": ASK, "chosen": ANSWER, "rejected": LAST},
        {"prompt": ASK, "chosen": FERRY[:2], "rejected": FERRY[::3]},
        {"chosen": FERRY[:2], "rejected": FERRY[::3]},
        {"prompt": FERRY[:1], "chosen": FERRY[1:2], "rejected": FERRY[3:]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": FERRY[3]},
    ],
)
def test_a_pair_has_two_answers_to_one_prompt(look, tokenizer, pair):
    found = look([pair]).json
    for name, messages in (("chosen", FERRY[:2]), ("rejected", FERRY[::3])):
        example = found["examples"][0][name]
        assert example["ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
        assert trained_texts(example, tokenizer) == [messages[1]["content"] + "<|im_end|>"]
    assert found["unused"] == []


def test_two_whole_texts_are_parted_where_they_differ(look, tokenizer):
    (pair,) = look([{"chosen": "The ferry is late", "rejected": "The ferry is lost"}]).json[
        "examples"
    ]
    assert trained_texts(pair["rejected"], tokenizer) == [" lost<|endoftext|>"]


def test_the_context_fits_the_data_and_a_cut_is_counted(look, tokenizer):
    rows = [chat("yes " * 400 + ASK, ANSWER), chat(ASK, "no " * 400), chat(ASK, ANSWER)]
    assert look(rows).json["too_long"] == 0
    outcome = look(rows, "--context", 160)
    assert (outcome.json["records"], outcome.json["too_long"]) == (3, 2)
    assert "2 of 3 records cut to the context of 160 tokens" in outcome.err
    for example in outcome.json["examples"]:
        assert len(example["ids"]) <= 160
        assert ASK in tokenizer.decode(example["ids"][: example["trained"].index(True)])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"messages": "Hello"}, "not a list of turns"),
        ({"messages": [{"content": "a"}]}, "a turn has no 'role'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user"}]}, "has no 'content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text"),
        ({"messages": [{"role": "function_call", "content": "go"}]}, "is not JSON with a 'name'"),
        ({"messages": FERRY, "tools": "many"}, "not a list of JSON objects"),
        ({"prompt": ASK, "chosen": "yes", "rejected": "no"}, "is a preference pair, and"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, model, second, message):
    data = save_rows(tmp_path / "a.jsonl", [{"messages": FERRY}, second])
    error = cli("inspect", data, "--model", model, status=2).err
    assert "a.jsonl:2: " in error
    assert message in error


def test_a_file_with_nothing_to_train_on_is_refused(tmp_path, model):
    data = save_rows(tmp_path / "a.jsonl", [{"messages": FERRY[:1]}] * 2)
    error = cli("inspect", data, "--model", model, status=2).err
    assert "has no record with an answer to train on. a.jsonl:1 and 1 more" in error


def test_an_encoded_file_holds_the_same_examples(tmp_path, model):
    data = save_rows(tmp_path / "a.jsonl", [{"prompt": ASK, "chosen": "yes", "rejected": "no"}] * 2)
    cli("encode", data, "--out", encoded := tmp_path / "a.tokens", "--model", model)
    assert inspect(encoded, model).json == inspect(data, model).json
    assert inspect(encoded, model, data).json["records"] == 4


def test_text_among_records_is_trained_on_whole(tmp_path, model, tokenizer):
    (text := tmp_path / "a.txt").write_text(ASK * 20)
    data = save_rows(tmp_path / "b.jsonl", [{"prompt": "a", "completion": " b"}])
    *pieces, _ = inspect(text, model, data, "--context", 16, "--examples", 99).json["examples"]
    trained = [token for piece in pieces for token in piece["ids"][1:]]
    assert trained == tokenizer.encode(ASK * 20)[1:]
    assert all(all(piece["trained"][1:]) for piece in pieces)


@pytest.mark.slow
def test_inspect_marks_the_answers_and_imports_no_torch(tmp_path, model):
    words = [
        "inspect",
        str(save_rows(tmp_path / "a.jsonl", [chat(ASK, "\x1b[2J")])),
        f"--model={model}",
    ]
    script = (
        f"import sys; from steadyrun.cli.main import run_command; run_command({words!r}); "
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.check_output([sys.executable, "-X", "utf8", "-c", script], encoding="utf-8")
    assert "assistant\n⟦\\x1b[2J<|im_end|>⟧" in shown
