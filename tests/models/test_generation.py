import copy
import itertools
import json
import random
import string
import sys
import tracemalloc

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from steadyrun.errors import BadInput
from steadyrun.models.generation.sampling import Sampling
from steadyrun.models.generation.stream import stream
from steadyrun.text.tokenizer import character_tokenizer, tokenizer_from_files
from tests.models.small_models import Reciter, small_gpt2

END = "<|endoftext|>"
LETTERS = character_tokenizer(string.ascii_lowercase + " \n", with_end=True)


@pytest.fixture(scope="module")
def model():
    return small_gpt2(vocab_size=LETTERS.vocab_size).eval()


@pytest.fixture(scope="module")
def bytewise():
    """A token for each byte, and one for "ab"."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", END]
    files = {
        "vocab.json": json.dumps({piece: id for id, piece in enumerate(pieces)}).encode(),
        "merges.txt": b"#version: 0.2\na b\n",
    }
    return tokenizer_from_files(files)


def texts(model, prompt="", tokenizer=LETTERS, **settings):
    sampling = Sampling(**settings)
    pieces = list(stream(model, tokenizer, prompt, sampling))
    return ["".join(p.text for p in pieces if p.sample == n) for n in range(sampling.samples)]


def reciter(script, tokenizer=LETTERS):
    return Reciter(tokenizer.encode(script), tokenizer.vocab_size)


def take(pieces, count):
    return "".join(piece.text for piece in itertools.islice(pieces, count))


def test_one_seed_gives_one_text_and_no_seed_another_each_time(model):
    settings = {"tokens": 30, "ignore_end": True, "temperature": 2}
    assert texts(model, seed=1, **settings) == texts(model, seed=1, **settings)
    assert texts(model, seed=1, **settings) != texts(model, seed=2, **settings)
    assert texts(model, **settings) != texts(model, **settings)


def test_samples_are_one_batch_and_end_each_in_its_own_time(model):
    batches = []
    with model.register_forward_pre_hook(lambda _, args: batches.append(len(args[0]))):
        many = texts(model, samples=5, tokens=40, seed=3, temperature=3, stop="e")
    assert set(batches) == {5}
    assert len(set(map(len, many))) > 2
    assert many[:1] == texts(model, tokens=40, seed=3, temperature=3, stop="e")


def test_a_long_prompt_is_cut_and_the_window_slides_without_reading_all_again(model, capsys):
    prompt, read = "the quick brown fox jump", []
    sampling = Sampling(tokens=48, temperature=0, ignore_end=True)
    with model.register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1])):
        made = [piece.token for piece in stream(model, LETTERS, prompt, sampling)]
    assert "cut to its last 16 tokens" in capsys.readouterr().err
    assert len(made) == 48
    assert sum(read) <= 16 + 2 * 48
    seen = LETTERS.encode(prompt)[-16:]
    for token in made:
        assert model.logits(model(torch.tensor([seen])))[0, -1].argmax() == token
        seen = [*seen, token] if len(seen) < 16 else [*seen, token][-8:]


@pytest.mark.parametrize("window", [1, 2, 5])
def test_the_window_may_be_small(model, window):
    assert len(list(stream(model, LETTERS, "", Sampling(window=window, ignore_end=True)))) == 200


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_steps_of_a_fixed_shape_give_the_same_text(model, device, capsys):
    plain = copy.deepcopy(model).to(device)
    fixed = copy.deepcopy(plain)
    fixed.replays_steps = True
    settings = {"tokens": 40, "samples": 2, "seed": 0, "ignore_end": True}
    assert texts(fixed, "abc", **settings) == texts(plain, "abc", **settings)
    assert capsys.readouterr().err == ""


def test_an_empty_prompt_is_the_end_of_text_or_else_a_line_break():
    endless = character_tokenizer("a\n", with_end=False)
    for tokenizer, start in ((LETTERS, END), (endless, "\n")):
        model = reciter("a", tokenizer)
        assert texts(model, tokenizer=tokenizer, tokens=2) == ["aa"]
        assert model.prompts == [tokenizer.encode(start)]


def test_the_end_of_text_ends_a_sample_unless_it_is_ignored():
    model = reciter(f"ab{END}c")
    assert texts(model, tokens=4) == ["ab"]
    assert texts(model, tokens=4, ignore_end=True) == [f"ab{END}c"]
    assert texts(model, tokens=7, endless=True) == ["ab\n\nab\n\na"]


def test_ids_beyond_the_tokenizer_are_never_drawn():
    pieces = stream(small_gpt2(vocab_size=99), LETTERS, "", Sampling(seed=0, ignore_end=True))
    assert max(piece.token for piece in pieces) < LETTERS.vocab_size


def test_a_character_split_over_tokens_comes_whole(bytewise):
    pieces = list(stream(reciter("a🎉é", bytewise), bytewise, "", Sampling(tokens=7)))
    assert [piece.text for piece in pieces] == ["a", "", "", "", "🎉", "", "é"]


def test_the_stream_equals_the_unstreamed_text(bytewise):
    """Stop strings split over tokens, inside tokens, and nearly met at the very end."""
    draw = random.Random(0)
    for _ in range(100):
        script = "".join(draw.choices("aab🎉", k=12))
        stop = "".join(draw.choices("aab🎉", k=draw.randint(1, 4)))
        ids = bytewise.encode(script)[: draw.randint(0, 20)]
        made = texts(reciter(script, bytewise), tokenizer=bytewise, tokens=len(ids), stop=stop)
        assert made == [bytewise.decode(ids).split(stop)[0]]


def test_the_earliest_stop_string_wins_and_only_doubtful_text_waits():
    pieces = stream(reciter("xabyabc"), LETTERS, "", Sampling(stop=("bc", "abc")))
    assert [piece.text for piece in pieces] == ["x", "", "", "aby", "", "", ""]


def test_the_first_word_keeps_its_space_where_a_tokenizer_strips_one():
    words = Tokenizer(models.Unigram([("<unk>", 0), ("▁one", -1), ("▁two", -1)], 0))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = tokenizer_from_files({"tokenizer.json": words.to_str().encode()})
    assert texts(reciter("two", tokenizer), "one", tokenizer, tokens=2) == [" two two"]


def test_the_penalty_makes_repeats_rarer_when_all_logits_are_negative():
    model = reciter("a")
    model.matrix.data = model.matrix.data / 100 - 3
    settings = {"tokens": 12, "temperature": 0, "ignore_end": True}
    assert texts(model, "z", **settings) == ["a" * 12]
    assert texts(model, "z", repetition_penalty=2, **settings)[0].count("a") == 1


def test_resets_return_to_the_prompt(bytewise):
    model = reciter("xyzabc", bytewise)
    settings = {"prompt": "go", "tokenizer": bytewise, "endless": True, "tokens": 8}
    assert texts(model, reset_after=3, **settings) == ["xyzxyzxy"]
    assert texts(model, reset_on="za", **settings) == ["xyzaxyza"]
    assert model.prompts == [bytewise.encode("go")] * 5


def test_the_prompt_file_is_read_at_each_reset_and_may_vanish(tmp_path, capsys):
    model, path = reciter("abc"), tmp_path / "prompt.txt"
    path.write_text("one", "utf-16")
    pieces = stream(model, LETTERS, "", Sampling(prompt_file=path, endless=True, reset_after=2))
    take(pieces, 2)
    path.write_text("two")
    take(pieces, 2)
    path.unlink()
    assert take(pieces, 4) == "abab"
    assert list(map(LETTERS.decode, model.prompts)) == ["one", "two", "two", "two"]
    assert capsys.readouterr().err.count("Going on with the last prompt") == 1


def test_a_running_stream_obeys_clear_and_stop():
    pieces = stream(reciter("abcdef"), LETTERS, "", Sampling(endless=True, stop="dx"))
    assert take(pieces, 2) == "ab"
    pieces.clear()
    assert take(pieces, 4) == "abc"
    pieces.stop()
    assert take(pieces, 99) == "d"


def traced_bytes():
    """Without those of xdist, whose thread may hand tests to another worker at any time."""
    return sum(
        trace.size
        for trace in tracemalloc.take_snapshot().traces
        if {"xdist", "execnet"}.isdisjoint(trace.traceback[0].filename.split("/"))
    )


def test_an_endless_stream_does_not_grow():
    model = reciter("abc")
    pieces = stream(model, LETTERS, "", Sampling(endless=True, window=8, stop="x", reset_on="y"))
    sizes = []
    tracemalloc.start()
    for _ in range(2):
        take(pieces, 500)
        longest = max(map(len, model.prompts))
        model.prompts.clear()
        # Python's own cache of attribute names fills slowly, up to a bound.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        sizes.append(traced_bytes())
    tracemalloc.stop()
    assert longest == 4
    assert sizes[1] - sizes[0] < 2000


def test_a_model_in_training_is_left_alone_even_while_the_stream_is_open():
    model = small_gpt2(vocab_size=LETTERS.vocab_size, dropout=0.5)
    model.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    settings = {"tokens": 10, "seed": 0, "ignore_end": True}
    with stream(model, LETTERS, "", Sampling(**settings)) as pieces:
        start = take(pieces, 8)
        assert [module.training for module in model.modules()] == modes
        assert torch.is_grad_enabled()
    assert list(pieces) == []
    assert torch.equal(torch.get_rng_state(), state)
    assert texts(model.eval(), **settings)[0].startswith(start)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"window": 17}, "16 positions"),
        ({"stop": ""}, "not empty"),
        ({"top_p": 0}, "--top-p"),
        ({"endless": True, "samples": 2}, "one sample"),
        ({"prompt_file": "absent.txt"}, "absent.txt"),
    ],
)
def test_bad_settings_are_refused_before_the_first_token(model, settings, words):
    with pytest.raises(BadInput, match=words):
        stream(model, LETTERS, "", Sampling(**settings))
