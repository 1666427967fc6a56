import json
import math

import pytest
import torch

import steadyrun as sr
from steadyrun.errors import BadInput
from steadyrun.recipes.job import Target
from steadyrun.recipes.lm.settings import Score
from steadyrun.recipes.lm.use import scoring
from tests.models.saved_models import TEXT, TOKENIZER, logits, save_gpt2, tiny_gpt2

MODEL = tiny_gpt2()


@pytest.fixture
def score(tmp_path):
    """Scores text, or records as JSON Lines, with the tiny model unless another is named."""
    tiny = save_gpt2(tmp_path / "model", MODEL)

    def score(content, model=tiny, **settings):
        is_text = isinstance(content, str)
        path = tmp_path / ("data.txt" if is_text else "data.jsonl")
        path.write_text(content if is_text else "\n".join(map(json.dumps, content)), "utf-8")
        made = scoring(Target(str(model)), (str(path),), Score(**settings))
        return made.present(sr.evaluate(made.model, made.eval, device="cpu"))

    return score


def surprise(ids, start, place):
    """The loss of the token at `place`, given those from `start`."""
    return -logits(MODEL, torch.tensor([ids[start:place]]))[0, -1].log_softmax(0)[ids[place]].item()


@pytest.mark.parametrize(("context", "stride"), [(32, 32), (8, 8), (8, 3), (8, 1), (1, 1), (7, 7)])
def test_every_token_after_the_first_is_predicted_once(score, context, stride):
    ids = TOKENIZER.encode(TEXT)
    starts = range(0, len(ids), stride)
    total = sum(
        surprise(ids, next(start for start in starts if place <= start + context), place)
        for place in range(1, len(ids))
    )
    assert score(TEXT, context=context, stride=stride) == pytest.approx(
        {
            "loss": total / (len(ids) - 1),
            "perplexity": math.exp(total / (len(ids) - 1)),
            "bits_per_byte": total / math.log(2) / len(TEXT[1:].encode()),
            "tokens": len(ids) - 1,
        },
        rel=1e-5,
    )


def test_documents_end_with_the_end_of_text_which_has_no_bytes(score):
    ids = TOKENIZER.encode("a fox<|endoftext|>café<|endoftext|>")
    total = sum(surprise(ids, 0, place) for place in range(1, len(ids)))
    scores = score([{"text": "a fox"}, {"text": "café"}])
    assert scores["tokens"] == len(ids) - 1
    assert scores["bits_per_byte"] == pytest.approx(total / math.log(2) / 9, rel=1e-5)


def test_records_are_scored_on_their_answers_alone(score):
    record = {"prompt": "what does the fox say", "completion": " yip"}
    ids = TOKENIZER.encode(record["prompt"] + record["completion"] + "<|endoftext|>")
    total = sum(surprise(ids, 0, place) for place in range(21, 26))
    scores = score([record] * 2)
    assert (scores["tokens"], scores["loss"]) == (10, pytest.approx(total / 5, rel=1e-5))
    assert scores["bits_per_byte"] == pytest.approx(total / math.log(2) / 4, rel=1e-5)


def test_a_last_word_is_right_when_all_its_tokens_are_the_likeliest(score, tmp_path):
    learner, ids = tiny_gpt2(), torch.tensor([TOKENIZER.encode("the lazy dog")])
    optimizer = torch.optim.SGD(learner.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        learner.loss(ids[:, :-1], ids[:, 1:]).backward()
        optimizer.step()
    passages = "the lazy dog\n\nthe lazy\nthe lazy dot\nthe hazy\n"
    scores = score(passages, save_gpt2(tmp_path / "learner", learner), last_word=True)
    assert (scores["accuracy"], scores["tokens"]) == (0.5, 18)


def test_the_perplexity_of_last_words_is_per_word_and_long_passages_lose_their_start(score):
    short, long = TOKENIZER.encode("a fox"), TOKENIZER.encode("over the lazy dog")
    total = sum(surprise(short, 0, place) for place in range(1, 5))
    total += sum(surprise(long, 8, place) for place in range(13, 17))
    scores = score([{"text": "a fox"}, {"text": "over the lazy dog"}], last_word=True, context=8)
    assert scores["perplexity"] == pytest.approx(math.exp(total / 2), rel=1e-4)


def test_int8_weights_score_a_little_differently(score, tmp_path):
    wide = save_gpt2(tmp_path / "wide", tiny_gpt2(width=256, layers=1))
    exact, rounded = (score(TEXT, wide, quantize=kind)["loss"] for kind in (None, "int8"))
    assert 0 < abs(rounded - exact) < 0.02 * exact


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (TEXT, {"context": 33}, "longer than the 32 positions"),
        (TEXT, {"context": 8, "stride": 9}, "would skip tokens"),
        (TEXT, {"last_word": True, "stride": 4}, "Leave out --stride"),
        ("a", {}, "no token to predict"),
        ("", {}, "empty"),
        ("", {"last_word": True}, "no passage"),
        ("a fox\nalone\n", {"last_word": True}, r"data\.txt:2: .*two words"),
        ("a foxhound", {"last_word": True, "context": 4}, "longer --context"),
    ],
)
def test_what_cannot_be_scored_is_refused(score, content, settings, message):
    with pytest.raises(BadInput, match=message):
        score(content, **settings)


@pytest.mark.slow
def test_distilgpt2_has_its_known_loss_on_wikitext(score, shared):
    text = (shared / "text" / "wikitext2-test.txt").read_text("utf-8")[:6000]
    scores = score(text, "distilbert/distilgpt2", context=256)
    assert (scores["tokens"], scores["loss"]) == (1385, pytest.approx(4.2825, abs=1e-4))
