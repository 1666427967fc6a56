import json
import shutil

import pytest
import torch

from steadyrun.recipes.qa.questions import Question
from steadyrun.recipes.qa.train import hold_out
from tests import support
from tests.recipes.killing import assert_survives_a_kill
from tests.recipes.qa.samples import paragraphs, save_encoder, write_squad
from tests.support import cli

pytestmark = pytest.mark.slow

QUICK = ("--lr", 0.01, "--batch-size", 8)


@pytest.fixture
def encoder(tmp_path):
    return save_encoder(tmp_path / "encoder")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a run that had two sets to score, and whose encoder is gone."""
    folder = tmp_path_factory.mktemp("qa")
    for seed, (name, count) in enumerate({"train": 100, "dev": 20, "other": 10}.items()):
        write_squad(folder / f"{name}.json", paragraphs(count, seed))
    cli(
        *("train", "qa", folder / "train.json", "--run", folder / "run", *QUICK, "--steps", 60),
        *("--model", save_encoder(folder / "encoder"), "--eval-every", 20),
        *("--val", f"dev={folder / 'dev.json'}", "--val", f"other={folder / 'other.json'}"),
    )
    shutil.rmtree(folder / "encoder")
    return folder


def predictions(target, data):
    return [json.loads(line) for line in cli("predict", target, data).out.splitlines()]


def test_every_set_is_scored_and_the_first_picks_the_best_weights(trained):
    scored = [row for row in support.rows(trained / "run") if "dev/f1" in row]
    assert all("other/exact_match" in row for row in scored)
    scores = cli("eval", trained / "run", trained / "dev.json", "--json").json
    assert scores["f1"] == max(row["dev/f1"] for row in scored) > 90


def test_the_answers_of_each_evaluation_are_written_out(trained):
    written = support.lines(sorted((trained / "run" / "evals").rglob("*other*.jsonl"))[-1])
    assert [row["id"] for row in written] == [f"q{number}" for number in range(10)]
    assert sum([row["prediction"]] == row["target"] for row in written) >= 9


def test_a_question_that_cannot_be_answered_counts_as_wrong(trained, tmp_path):
    right = {"context": "one Red two", "qas": [{"question": "Which colour?", "answers": ["Red"]}]}
    data = write_squad(tmp_path / "a.json", [right, {**right, "context": ""}])
    scores = cli("eval", trained / "run", data, "--json").json
    assert (scores["exact_match"], scores["f1"]) == (50, 50)


def test_the_export_answers_as_the_run_does_and_loads_in_transformers(trained, tmp_path):
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    out = tmp_path / "out"
    cli("export", trained / "run", out)
    answers = predictions(out, trained / "dev.json")
    assert answers == predictions(trained / "run", trained / "dev.json")
    for answer, paragraph in zip(answers, paragraphs(20, 1), strict=True):
        assert paragraph["context"].startswith(answer["answer"], answer["start"])

    model, report = AutoModelForQuestionAnswering.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    inputs = AutoTokenizer.from_pretrained(out)("Which colour?", "one blue", return_tensors="pt")
    with torch.no_grad():
        assert model(**inputs).start_logits[0, 5:7].argmax() == 1


def test_impossible_questions_teach_the_model_to_abstain(encoder, tmp_path):
    data = write_squad(tmp_path / "a.json", paragraphs(100, impossible=0.3))
    test = write_squad(tmp_path / "b.json", paragraphs(20, 1, impossible=0.5))
    run = tmp_path / "run"
    cli("train", "qa", data, "--run", run, "--model", encoder, "--steps", 60, *QUICK)
    assert cli("eval", run, test, "--json").json["exact_match"] >= 90
    forced = cli("eval", run, test, "--json", "--no-abstain")
    assert forced.json["exact_match"] <= 70
    assert "have no answer" in forced.err


def test_answers_missing_from_their_passage_and_cut_questions_are_named(encoder, tmp_path):
    good, bad = paragraphs(2)
    good["qas"][0]["question"] += " one" * 70
    bad["context"] = "one two"
    train = ("train", "qa", "--model", encoder, "--steps", 1, "--val-fraction", 0)
    mixed = cli(*train, write_squad(tmp_path / "a.json", [good, bad]), "--run", tmp_path / "a")
    assert "a.json, question q1: the answer" in mixed.err
    assert "question q0: the question is too long, so its end is cut (1 in all)" in mixed.err
    only = cli(*train, write_squad(tmp_path / "b.json", [bad]), "--run", tmp_path / "b", status=2)
    assert "No question is usable" in only.err


def test_eval_examples_counts_questions_not_windows(encoder, tmp_path):
    data = write_squad(tmp_path / "a.json", paragraphs(20))
    options = ("--model", encoder, "--steps", 1, "--val", data, "--eval-examples", 7)
    cli("train", "qa", data, "--run", tmp_path / "run", *options)
    written = sorted((tmp_path / "run" / "evals").rglob("*val*.jsonl"))[-1]
    assert len({row["id"] for row in support.lines(written)}) == 7


def test_no_passage_is_on_both_sides_of_the_hold_out():
    questions = [Question(str(n), "", "?", f"passage {n % 20}", ("p",)) for n in range(100)]
    kept, held = hold_out(questions, 0.2)
    assert (len(kept), len(held)) == (80, 20)
    assert not {q.passage for q in kept} & {q.passage for q in held}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_ends_identical_without_its_encoder(encoder, tmp_path, ranks):
    data = write_squad(tmp_path / "a.json", paragraphs(40))
    options = ("--model", encoder, "--eval-every", 8, *QUICK)
    train = ("train", "qa", data, "--steps", 25, *options)
    assert_survives_a_kill(tmp_path, train, ranks, lambda: shutil.rmtree(encoder))
