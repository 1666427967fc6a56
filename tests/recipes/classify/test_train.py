import csv
import json

import pytest
import torch

import steadyrun as sr
from steadyrun.recipes.classify.classifier import macro_f1
from tests.recipes.classify.reviews import TINY, reviews, save_encoder, write_lines
from tests.recipes.killing import assert_survives_a_kill
from tests.support import cli, rows

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    write_lines(folder / "train.txt", 120)
    write_lines(folder / "test.txt", 30, seed=1)
    write_lines(folder / "bare.txt", 30, seed=1, labelled=False)
    return folder


@pytest.fixture(scope="module")
def trained(data):
    train(
        data / "train.txt", data / "run", *TINY, "--steps", 60, "--adversarial", "at", "--norm", 0.3
    )
    return data / "run"


def train(path, run, *flags, status=0):
    return cli("train", "classify", path, "--run", run, *flags, status=status)


def scores(target, path, *flags):
    return cli("eval", target, path, "--json", *flags).json


def predictions(target, path, *flags):
    return [json.loads(line) for line in cli("predict", target, path, *flags).out.splitlines()]


def test_it_learns_three_classes_from_a_sorted_file(data, trained):
    assert max(row.get("val/accuracy", 0) for row in rows(trained)) == 1
    found = scores(trained, data / "test.txt")
    assert found["accuracy"] > 0.9
    assert found["examples"] == 30


def test_predictions_agree_with_eval_with_or_without_labels(data, trained):
    labelled, bare = (predictions(trained, data / name) for name in ("test.txt", "bare.txt"))
    assert [(record["label"], record["text"]) for record in labelled] == reviews(30, seed=1)
    right = sum(record.pop("label") == record["prediction"] for record in labelled)
    assert right / 30 == pytest.approx(scores(trained, data / "test.txt")["accuracy"])
    assert labelled == bare
    assert sum(bare[0][f"p({name})"] for name in ("bad", "fine", "good")) == pytest.approx(1, 1e-4)


def test_every_row_of_a_table_gets_a_prediction_beside_its_id(trained, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\nx,=great film\ny,\nz,unheard of\n")
    cli("predict", trained, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    assert [record["id"] for record in records] == ["x", "y", "z"]
    assert records[0]["text"] == "'=great film"


def test_an_export_scores_as_its_run_does(data, trained, tmp_path):
    cli("export", trained, tmp_path / "model")
    assert predictions(tmp_path / "model", data / "bare.txt") == predictions(
        trained, data / "bare.txt"
    )


def test_an_unknown_label_is_reported_and_classes_can_be_renamed(data, trained, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("good a great film\nsuperb so very lovely\n")
    assert "other.txt:2: the label 'superb'" in cli("eval", trained, other, status=2).err
    refused = train(data / "train.txt", tmp_path / "run", "--val", other, status=2)
    assert "other.txt:2" in refused.err
    assert not (tmp_path / "run" / "run.json").exists()
    assert scores(trained, other, "--classes", "good,fine,superb")["accuracy"] == 0.5


def test_pretraining_hands_on_its_vocabulary_shape_and_weights(data, tmp_path):
    (tmp_path / "prose.txt").write_text("so very long a story was the film\n" * 12)
    source, run = tmp_path / "lm", tmp_path / "run"
    flags = ("--pretrain", "--no-two-way", "--max-tokens", 5, "--steps", 80)
    train(tmp_path / "prose.txt", source, *TINY, *flags)
    assert scores(source, tmp_path / "prose.txt")["perplexity"] < 2
    assert "--init-from" in cli("predict", source, data / "bare.txt", status=2).err
    assert (
        "--width"
        in train(data / "train.txt", run, "--init-from", source, "--width", 9, status=2).err
    )

    train(data / "train.txt", run, "--init-from", source, "--steps", 1, "--lr", 0)
    old, new = (list(json.loads(sr.read_assets(r)["vocabulary.json"])) for r in (source, run))
    assert new[: len(old)] == old
    assert "lovely" in new[len(old) :]
    before, after = (sr.load_weights(folder).tensors for folder in (source, run))
    assert torch.equal(after["embedding.weight"][: len(old)], before["embedding.weight"])
    assert torch.equal(after["lstm.weight_hh_l0"], before["lstm.weight_hh_l0"])
    assert "lstm_back.weight_hh_l0" not in after


def test_vat_learns_from_unlabelled_texts(data, tmp_path):
    (tmp_path / "more.txt").write_text("a splendid great film\n")
    flags = ("--adversarial", "vat", "--unlabelled", tmp_path / "more.txt", "--weight-decay", 0)
    train(data / "train.txt", tmp_path / "run", *TINY, *flags, "--steps", 3, "--log-every", 1)
    assert all(row["vat"] > 0 for row in rows(tmp_path / "run") if row["step"])
    assert "splendid" in json.loads(sr.read_assets(tmp_path / "run")["vocabulary.json"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--unlabelled", "."), "Only vat"),
        (("--norm", 1), "--adversarial"),
        (("--pretrain", "--adversarial", "at"), "Leave out --adversarial"),
        (("--model", "some/encoder", "--hidden", 8), "--hidden is for the LSTM"),
        (("--init-from", "."), "vocabulary is unknown"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(data, tmp_path, flags, message):
    assert message in train(data / "train.txt", tmp_path / "run", *flags, status=2).err


def test_a_run_refuses_to_go_on_with_another_method(data, trained):
    assert "adversarial" in train(data / "train.txt", trained, "--adversarial", "vat", status=2).err


def test_macro_f1_is_the_mean_over_the_classes_that_appear():
    found = macro_f1(torch.tensor([0, 0, 3, 3]), torch.tensor([0, 3, 3, 3]))
    assert found == pytest.approx((2 / 3 + 4 / 5) / 2)


@pytest.mark.slow
def test_an_encoder_learns_and_its_export_works_in_transformers(data, tmp_path):
    import transformers

    flags = ("--model", save_encoder(tmp_path / "bert"), "--adversarial", "at+vat", "--lr", 0.01)
    train(data / "train.txt", tmp_path / "run", *flags, "--norm", 0.1, "--steps", 60)
    assert scores(tmp_path / "run", data / "test.txt")["accuracy"] > 0.9

    cli("export", tmp_path / "run", tmp_path / "model")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")
    for record in predictions(tmp_path / "model", data / "bare.txt"):
        (expected,) = theirs(record["text"])
        assert record["prediction"] == expected["label"]
        assert record["probability"] == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.slow
def test_a_sequence_classifier_from_elsewhere_takes_names_or_numbers(data, tmp_path):
    model = save_encoder(tmp_path / "bert", ["BAD", "FINE", "GOOD"])
    numbers = {"bad": 0, "fine": 1, "good": 2}
    numbered = tmp_path / "numbered.txt"
    numbered.write_text("".join(f"{numbers[label]} {text}\n" for label, text in reviews(30, 1)))
    assert scores(model, numbered) == scores(model, data / "test.txt")


@pytest.mark.slow
def test_a_decoder_is_refused(data, tmp_path):
    import transformers

    folder = save_encoder(tmp_path / "gpt")
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1, pad_token_id=0)
    config.initializer_range = 0.5
    transformers.GPT2Model(config).save_pretrained(folder)
    refused = train(data / "train.txt", tmp_path / "run", "--model", folder, status=2)
    assert "not an encoder" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks"), [("lstm", 1), ("lstm", 2), ("pretrain", 1), ("bert", 1)]
)
def test_a_killed_run_ends_identical(data, tmp_path, kind, ranks):
    flags = ("--adversarial", "at+vat", "--unlabelled", data / "bare.txt")
    if kind == "bert":
        flags += ("--model", save_encoder(tmp_path / "bert"), "--batch-size", 6)
    else:
        flags = (*TINY, "--pretrain") if kind == "pretrain" else (*TINY, *flags)
    command = ("train", "classify", data / "train.txt", *flags, "--steps", 25, "--eval-every", 8)
    assert_survives_a_kill(tmp_path, command, ranks)


def test_a_rare_class_decides_the_best_weights_and_its_loss_is_told(tmp_path):
    pairs = [pair for pair in reviews(570) if pair[0] == "bad"] + reviews(30)[-10:]
    (path := tmp_path / "a.txt").write_text("\n".join(map(" ".join, pairs)))
    flags = (*TINY, "--val", path, "--eval-every", 10)
    early = train(path, tmp_path / "early", *flags, "--steps", 6)
    assert "On val, the model never predicts 'good'" in early.err
    assert "never predicts 'good'" in cli("eval", tmp_path / "early", path).err

    assert "never predicts" not in train(path, tmp_path / "run", *flags, "--steps", 100).err
    assert sr.read_settings(tmp_path / "run")["best"] == "val/macro_f1:max"
    assert scores(tmp_path / "run", path)["least_recall"] > 0.8


def write_pairs(path, count):
    """Only the second text tells the class."""
    with path.open("w", newline="") as file:
        pairs = [("the film was quite a story", text, label) for label, text in reviews(count)]
        csv.writer(file).writerows([("premise", "hypothesis", "label"), *pairs])
    return path


def test_the_lstm_reads_both_texts_of_a_pair(data, tmp_path):
    path, run = write_pairs(tmp_path / "a.csv", 120), tmp_path / "run"
    train(path, run, *TINY, "--steps", 60)
    assert scores(run, path)["accuracy"] > 0.9
    assert "trained on pairs" in cli("eval", run, data / "test.txt", status=2).err


@pytest.mark.slow
def test_an_encoder_reads_pairs_as_transformers_does(tmp_path):
    import transformers

    path, run = write_pairs(tmp_path / "a.csv", 30), tmp_path / "run"
    flags = ("--model", save_encoder(tmp_path / "bert"), "--lr", 0.01, "--val-fraction", 0)
    train(path, run, *flags, "--steps", 5, "--adversarial", "at")
    cli("export", run, tmp_path / "model")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")
    for record in predictions(run, path):
        pair = {key: record[key] for key in ("text", "text_pair")}
        expected = theirs(pair, truncation=True, max_length=16)
        assert record["prediction"] == expected["label"]
        assert record["probability"] == pytest.approx(expected["score"], abs=1e-4)


@pytest.mark.slow
def test_a_trained_head_keeps_its_order_of_classes(data, tmp_path):
    flags = ("--model", save_encoder(tmp_path / "bert", ["good", "bad", "fine"]), "--lr", 0.01)
    train(data / "train.txt", tmp_path / "first", *flags, "--steps", 60)
    cli("export", tmp_path / "first", model := tmp_path / "model")
    (model / "steadyrun.json").unlink()
    assert json.loads((model / "config.json").read_text())["id2label"]["0"] == "good"

    flags = ("--model", model, "--val", data / "test.txt", "--steps", 1)
    train(data / "train.txt", tmp_path / "run", *flags)
    assert (
        rows(tmp_path / "run")[0]["val/accuracy"]
        == scores(model, data / "test.txt")["accuracy"]
        > 0.9
    )
