"""The tokens of chats, held against transformers."""

import json

import pytest

from tests.support import cli
from tests.text.records.models import (
    FAMILIES,
    FERRY,
    chat,
    inspect,
    save_rows,
    save_tokenizer,
    their_tokenizer,
    trained_texts,
)

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "timetable",
            "description": "When boats leave <today>.",
            "parameters": {"type": "object", "properties": {"pier": {"type": "string"}}},
        },
    }
]


def calling(arguments):
    call = {"type": "function", "function": {"name": "timetable", "arguments": arguments}}
    asks = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [FERRY[0], asks, {"role": "tool", "content": "14:10"}, FERRY[1]]


@pytest.fixture
def look(tmp_path):
    """Inspects one record. Gives what was said, its example, and transformers' tokenizer."""

    def look(family, record, *flags):
        folder = save_tokenizer(tmp_path / "model", family)
        outcome = inspect(save_rows(tmp_path / "a.jsonl", [record]), folder, *flags)
        return outcome, outcome.json["examples"][0], their_tokenizer(folder)

    return look


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize(
    "family", ["llama3", "llama3_2", "qwen2_5", "smollm2", "gemma", "gemma3", "phi3", "phi4"]
)
def test_ids_are_those_of_transformers_and_each_answer_is_trained_with_its_end(look, family):
    messages = FERRY if family == "gemma" else [SYSTEM, *FERRY]
    outcome, example, tokenizer = look(family, {"messages": messages})
    end = FAMILIES[family][2]
    assert example["ids"] == ids_of(tokenizer, messages)
    assert trained_texts(example, tokenizer) == [f"At ten.{end}", f"At six.{end}"]
    assert "warning" not in outcome.err


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill"])
def test_where_turns_are_rewritten_each_answer_follows_the_prompt_that_asks_for_it(look, family):
    messages = [SYSTEM, FERRY[0], FERRY[1] | {"reasoning_content": "Hourly."}, *FERRY[2:]]
    outcome, example, tokenizer = look(family, {"messages": messages})
    sequences = [*example["earlier"], example]
    for sequence, turn in zip(sequences, (2, 4), strict=True):
        prompt = ids_of(tokenizer, messages[:turn], add_generation_prompt=True)
        assert sequence["ids"][: sequence["trained"].index(True)] == prompt
        (answer,) = trained_texts(sequence, tokenizer)
        assert answer.rpartition("</think>")[2].strip() == (
            messages[turn]["content"] + FAMILIES[family][2]
        )
    assert "Hourly." in trained_texts(sequences[0], tokenizer)[0]
    assert outcome.json["unused"] == []
    if family == "qwen3":
        assert example["ids"] == ids_of(tokenizer, messages)


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_2"])
def test_tools_and_calls_are_rendered_by_the_template(look, family):
    record = {"messages": calling('{"pier": "north"}'), "tools": json.dumps(TOOLS)}
    _, example, tokenizer = look(family, record)
    assert example["ids"] == ids_of(tokenizer, calling({"pier": "north"}), tools=TOOLS)
    call, answer = trained_texts(example, tokenizer)
    assert '{"pier": "north"}' in call
    assert call.endswith(FAMILIES[family][2])
    assert answer.startswith("At ten.")


def test_what_a_template_cannot_render_is_moved_or_named(look):
    messages = [SYSTEM, *calling({"pier": "north"})]
    messages[1] = messages[1] | {"name": "Ann"}
    messages[-1] = messages[-1] | {"reasoning": "Hourly."}
    outcome, example, tokenizer = look("gemma", {"messages": messages, "tools": TOOLS})
    assert outcome.json["unused"] == ["tools", "name", "reasoning_content"]
    for words in ("no system turn", "cannot render tool calls", "no tool turn"):
        assert words in outcome.err
    assert "Be brief.\n\nWhen does" in tokenizer.decode(example["ids"])
    assert "user\n14:10" in tokenizer.decode(example["ids"])
    assert trained_texts(example, tokenizer)[0].startswith('{"name": "timetable"')


def test_a_model_without_a_template_gets_the_plain_layout(look):
    _, example, tokenizer = look(None, {"messages": FERRY})
    assert tokenizer.decode(example["ids"]) == (
        "<s>User: When does the ferry leave?\nAssistant: At ten.\n</s>"
        "User: And back?\nAssistant: At six.\n</s>"
    )
    assert trained_texts(example, tokenizer) == [" At ten.\n</s>", " At six.\n</s>"]


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_completion_has_the_tokens_of_the_joined_text_and_one_of_each_end(look, start):
    record = {
        "prompt": f"{start}The capital of Peru is ",
        "completion": "Lima." + "</s>" * bool(start),
    }
    _, example, tokenizer = look(None, record)
    assert example["ids"] == tokenizer.encode("The capital of Peru is Lima.</s>")
    first = example["trained"].index(True)
    assert tokenizer.convert_ids_to_tokens(example["ids"][first:]) == ["ĠLima", ".", "</s>"]


def test_a_template_that_writes_no_end_token_is_given_one(look, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}> {% generation %}{{ m.content }}{% endgeneration %}"
        "\n\n{% endfor %}{% if add_generation_prompt %}assistant>{% endif %}"
    )
    _, example, tokenizer = look("llama3", chat("Hi", "yes"), "--chat-template", template)
    assert trained_texts(example, tokenizer) == [" yes\n<|end_of_text|>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Hello\n{% for m in messages %}", "mine.jinja:2: the chat template is broken"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 / 0 }}", "cannot render a question and its answer: division by zero"),
        ("Hello", "leaves the answer out"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_template_is_named_with_a_remedy(tmp_path, source, message):
    if source:
        (tmp_path / "mine.jinja").write_text(source)
    data = save_rows(tmp_path / "a.jsonl", [chat("Hi", "yes")])
    flags = "--model", "scratch", "--chat-template", tmp_path / "mine.jinja"
    error = cli("train", "lm", data, "--run", tmp_path / "run", *flags, status=2).err
    assert message in error
    assert "--chat-template" in error
    assert not (tmp_path / "run").exists()


def test_a_chat_that_the_template_refuses_is_named_by_its_line(tmp_path):
    data = save_rows(tmp_path / "a.jsonl", [chat("Hi", "yes"), {"messages": [FERRY[0], *FERRY]}])
    model = save_tokenizer(tmp_path / "model", "gemma")  # it has no weights, and none are sought
    error = cli("train", "lm", data, "--model", model, "--run", tmp_path / "run", status=2).err
    assert "a.jsonl:2: the chat template refuses this chat: Conversation roles must" in error
