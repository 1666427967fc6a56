from collections import Counter

import pytest

from steadyrun.errors import BadInput
from steadyrun.recipes.classify.example import Example
from steadyrun.recipes.classify.labels import find_classes, hold_out, in_order_of, targets


def labelled(*labels):
    return [Example(f"a.txt:{n}", f"text {n}", label) for n, label in enumerate(labels, 1)]


def test_numbered_classes_are_in_the_order_of_their_numbers():
    assert find_classes(labelled("10", "2", "-1")) == ["-1", "2", "10"]


def test_spellings_of_a_label_are_one_class():
    examples = labelled("Café", "cafe\u0301", "Café", "ＴＥＡ", "tea", "tea")
    classes = find_classes(examples)
    assert classes == ["Café", "tea"]
    assert targets(examples, classes, "") == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "A"], "two classes or more"),
        ([*"01" * 10, "wrapped", *"01"], "a.txt:21: the label 'wrapped' occurs only here"),
        ([f"word{n}" for n in range(30)], "do not seem to be classes"),
    ],
)
def test_what_cannot_be_classes_is_refused(labels, message):
    with pytest.raises(BadInput, match=message):
        find_classes(labelled(*labels))


def test_a_class_of_one_example_is_kept_with_a_warning(capsys):
    assert find_classes(labelled(*"ab" * 10, "c")) == ["a", "b", "c"]
    assert "a.txt:21: the label 'c' occurs only once" in capsys.readouterr().err


def test_the_hold_out_takes_its_share_of_each_class_and_follows_the_seed():
    examples = labelled(*"a" * 80, *"b" * 20, "c")
    kept, held = hold_out(examples, 0.6, seed=0)
    assert Counter(example.label for example in held) == {"a": 48, "b": 12}
    assert len({*kept, *held}) == len(kept) + len(held) == 101
    assert held == hold_out(examples, 0.6, seed=0)[1] != hold_out(examples, 0.6, seed=1)[1]


def test_copies_of_a_text_are_on_one_side_of_the_hold_out():
    kept, held = hold_out(labelled(*"ab" * 10) * 3, 0.5, seed=0)
    assert len(held) == 30
    assert not {example.text for example in kept} & {example.text for example in held}


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        ([*"01" * 9, "-1", "-1"], "a.txt:19: the label '-1' often means that there is none"),
        ([*"ab" * 9, "NaN", "NaN"], "a.txt:19: the label 'NaN' often means"),
        (["good", "bad", "good."], "'good.' and 'good' are trained as two classes"),
        ([*"abcdefghijkl" * 2], "12 classes for 24 examples"),
        (["-1", "1"] * 10, ""),
    ],
)
def test_doubtful_classes_are_named(capsys, labels, warning):
    find_classes(labelled(*labels))
    err = capsys.readouterr().err
    assert warning in err if warning else not err


@pytest.mark.parametrize(
    ("head", "classes", "expected", "warns"),
    [
        (["POSITIVE", "NEGATIVE"], ["negative", "positive"], ["positive", "negative"], False),
        (["positive", "negative"], ["neg", "pos"], ["pos", "neg"], False),
        (["positive", "negative"], ["0", "1"], ["0", "1"], False),
        (["positive", "negative"], ["bad", "good"], ["bad", "good"], True),
        (["b", "a"], ["a", "b", "c"], ["a", "b", "c"], False),
    ],
)
def test_classes_take_their_places_in_a_trained_head(capsys, head, classes, expected, warns):
    assert in_order_of(head, classes, "it") == expected
    assert ("warning" in capsys.readouterr().err) == warns
