import contextlib
import csv
import os
import pty
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import steadyrun as sr
from steadyrun.cli.commands.use import predict
from steadyrun.recipes import lm
from steadyrun.recipes.launch import choices
from tests import toy
from tests.support import ROOT, assert_identical, cli, journal, rows

TINY = "--model=scratch", "--layers=1", "--width=16", "--context=8", "--sample-every=never"


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("".join(f"line {n} of {n * n}\n" for n in range(300)))
    return lambda *words, **how: cli("train", "lm", "text.txt", *TINY, "--run=run", *words, **how)


def test_a_setting_comes_from_its_flag_else_the_file_else_the_run(tmp_path, train):
    (tmp_path / "a.toml").write_text(
        "\ufeffsteps = 2\r\nlr = 0.5\r\nbatch-size = 3\r\nclip = 7\r\n"
    )
    train("--config=a.toml", "--lr=0.004", "--notes=first try")
    (tmp_path / "b.toml").write_text("epochs = 0.05\nclip = 9\n")
    train("--config=b.toml")
    recorded = sr.read_settings("run")
    assert [recorded[name] for name in ("lr", "batch_size", "clip", "epochs")] == [
        0.004,
        3,
        9,
        0.05,
    ]
    assert "steps" not in recorded
    start = journal("run", "start")[0]
    assert (start["notes"], start["environment"]["torch"]) == ("first try", torch.__version__)
    assert "Linear" in start["model"]["description"]


def test_resume_works_from_anywhere_after_the_run_was_moved(tmp_path, train, monkeypatch):
    train("--steps=3", "--schedule=constant", "--warmup=1", "--eval-every=3")
    train("--steps=6", "--schedule=constant", "--warmup=1", "--eval-every=3", "--run=whole")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "run").rename(tmp_path / "elsewhere" / "moved")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert cli("resume", "moved", "--steps=6", "--json").json["step"] == 6
    assert_identical("moved", tmp_path / "whole")


def test_fork_takes_the_flags_of_train_and_replay_checks_the_branch(train):
    train("--steps=6", "--keep-every=2", "--schedule=constant", "--warmup=0", "--mirror=copy")
    assert cli("fork", "run", "branch", "--step=2", "--lr=0.0005", "--json").json == {"step": 2}
    assert "mirror" not in sr.read_settings("branch")
    cli("resume", "branch")
    assert [row["lr"] for row in rows("branch")[3:]] == [0.0005] * 4
    assert "same bits" in cli("replay", "branch", "again").err


def test_a_dry_run_estimates_and_leaves_no_run_behind(tmp_path, train):
    shown = train("--steps=50", "--batch-size=4", "--freeze=embeddings", "--dry-run").out
    total = re.search(r"total +([\d,]+) +([\d,]+)", shown)
    assert int(total[1].replace(",", "")) > int(total[2].replace(",", "")) > 0
    assert re.search(r"50 steps of 32 tokens: 1,600 tokens, [\d.]+ epochs", shown)
    assert re.search(r"time: .* a step.*\ndisk: about", shown)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--stpes 3", "Did you mean --steps?"),
        ("--batch_size=3", "Did you mean --batch-size?"),
        ("--report-to wandb", "Here that is --track."),
        ("--max_steps 3", "Here that is --steps."),
        ("--gradient-accumulation-steps 2", "--batch-size, which counts all the examples"),
        ("--resume_from_checkpoint", "Leave it out"),
        ("--deepspeed x.json", "Unknown argument --deepspeed. See `steadyrun train lm --help`."),
        ("--compile false", "Give --compile or --no-compile alone"),
        ("--steps many", "expected a whole number"),
        ("--steps forever --schedule cosine", "needs a total"),
        ("--save-every 5x", "a time such as 30s"),
        ("--config absent.toml", "Cannot read absent.toml"),
        ("--config text.txt", "not valid TOML"),
        ("--config typo.toml", "Did you mean 'warmup'?"),
        ("--freeze nothing", "matches no parameter"),
        ("--val absent.txt", "absent.txt"),
        ("--init-from absent", "no run or safetensors file"),
        ("--run .", "not a run"),
        ("--run text.txt/run", "not a writable folder"),
    ],
)
def test_bad_input_gets_one_message_and_status_2_and_leaves_no_run(
    tmp_path, train, words, expected
):
    (tmp_path / "typo.toml").write_text("warmpu = 3")
    outcome = train(*words.split(), status=2)
    assert expected in outcome.err.splitlines()[-1]
    assert not (tmp_path / "run" / "run.json").exists()


def test_every_setting_on_the_page_for_users_of_other_trainers_is_answered_with_ours(train):
    table = (ROOT / "docs" / "coming-from.md").read_text("utf-8")
    ours = choices.declared(lm.RECIPE)
    for theirs, flags in re.findall(r"^\| (.*) \| (`--.*) \|$", table, re.MULTILINE):
        for name in set(re.findall(r"`([a-z][a-z0-9_]+)`", theirs)) - {
            *ours,
            "configure_optimizers",
        }:
            said = train(f"--{name}=1", status=2).err
            assert re.search(r"Here that is (--[a-z-]+)", said)[1] in flags, said


def test_an_unknown_flag_is_named_before_the_flag_that_it_stands_for_is_missed():
    assert "Here that is --run." in cli("train", "lm", "a.txt", "--output_dir=a", status=2).err
    assert "Here that is --tokens." in cli("generate", "a", "--max-new-tokens=3", status=2).err


def test_words_that_are_missing_or_out_of_order_are_answered_with_the_usage(train):
    train("--steps=1")
    for words, expected in {
        "train": "a recipe (lm, classify, qa, ctr) first",
        "train text.txt --run a": "as in `steadyrun train lm text.txt`",
        "train lm text.txt a": "Usage: steadyrun train lm DATA... --run DIR [flags]",
        "generate run Once": "Usage: steadyrun generate TARGET [--prompt TEXT]",
        "eval text.txt run": "The run run comes first. Usage: steadyrun eval TARGET DATA...",
        "export out run": "The run run comes first",
    }.items():
        assert expected in cli(*words.split(), status=2).err
    assert cli("help", "export").out == cli("export", "--help").out
    assert "Training" not in train().err


def test_a_run_is_not_carried_on_with_other_data_or_by_another_recipe(tmp_path, train):
    train("--steps=2")
    assert "trains lm, not ctr" in cli("train", "ctr", "text.txt", "--run=run", status=2).err
    assert "seed was 0" in train("--seed=1", status=2).err
    (tmp_path / "text.txt").write_text("one line of 0123456789\n" * 300)
    assert "data of" in train(status=2).err


def test_a_scripts_run_can_be_exported_but_only_its_script_can_resume_it(tmp_path):
    model = toy.model()
    toy.run(tmp_path / "run", model=model, steps=2).fit()
    cli("export", tmp_path / "run", tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)
    assert "already holds" in cli("export", tmp_path / "run", tmp_path / "out", status=2).err
    assert "Run that script" in cli("resume", tmp_path / "run", status=2).err


def test_eval_follows_each_checkpoint_once(train):
    train("--steps=4", "--save-every=2", "--keep=5")
    follow = ("eval", "run", "text.txt", "--follow", "--each", "--json")
    followed = cli(*follow).json
    assert [row["step"] for row in followed] == [0, 2, 4]
    assert followed[1] == {"step": 2, **cli("eval", "run", "text.txt", "--step=2", "--json").json}
    assert cli(*follow).json == []


def test_no_cell_of_a_table_can_be_taken_for_a_formula():
    texts = ["=1+1", "+a", "-b", "@c", "\tx", " =d", 'plain, "quoted"\nline']
    table = list(csv.reader(predict.table([{"text": t, "score": -1.5} for t in texts], ",")))
    assert [row[0] for row in table[1:]] == [*(f"'{text}" for text in texts[:-1]), texts[-1]]
    assert {row[1] for row in table[1:]} == {"-1.5"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    ["--help", "train lm --help", "eval --help", "send {} set lr=1", "checkpoints {} --verify"],
)
def test_the_quick_commands_never_import_torch(tmp_path, words):
    toy.run(tmp_path, steps=1).fit()
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "steadyrun",
        *words.format(tmp_path).split(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, *map(str, toy.command(tmp_path, steps=40, delay=0.02))]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "140"}
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=environment, cwd=ROOT) as trainer:
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                shown += piece
    assert trainer.returncode == 0
    assert re.search(
        r"step \d+/40 .*━.* loss \S+ \(smoothed \S+\)  lr 0.01 .*/s .* left", shown.decode()
    )


@pytest.mark.parametrize("how", ["killed before the first checkpoint", "failed at the first step"])
def test_a_start_that_came_to_nothing_leaves_the_next_its_pretrained_weights(tmp_path, train, how):
    train("--steps=2", "--run=base")
    cli("export", "base", "pretrained")
    tune = (
        "train",
        "lm",
        "text.txt",
        "--model=pretrained",
        "--run=run",
        "--steps=1",
        "--sample-every=never",
    )
    if how.startswith("killed"):
        with (
            mock.patch("steadyrun.run.trainer.Trainer.between_steps", side_effect=toy.Crash),
            pytest.raises(toy.Crash),
        ):
            cli(*tune)
    else:
        with mock.patch(
            "steadyrun.run.trainer.Trainer.train_step", side_effect=torch.OutOfMemoryError
        ):
            assert "--micro-batch-size" in cli(*tune, status=1).err
    cli(*tune, "--context=4")
    first, base = sr.load_weights("run", step=0).tensors, sr.load_weights("base").tensors
    torch.testing.assert_close(first, base, rtol=0, atol=0)


def test_a_fetch_that_was_killed_is_taken_up_by_the_same_command(tmp_path, train):
    train("--steps=2", "--mirror=copy")
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / ".fetching").touch()
    shutil.copy("copy/journal.jsonl", "new")
    assert cli("resume", "new", "--mirror=copy", "--json").json["step"] == 2


def test_a_tilde_means_home_unless_a_file_has_that_name(tmp_path, train, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copy("text.txt", "~$text.txt")
    cli("train", "lm", "~$text.txt", *TINY, "--steps=1", "--run=~old")
    cli("report", "~old", "--out=~page.html")
    cli("fork", "~old", "~/branch", "--lr=0.1")
    assert {"~old", "~page.html"} < {path.name for path in tmp_path.iterdir()}
    assert sr.read_settings(tmp_path / "home" / "branch")["lr"] == 0.1


def test_fork_wants_its_run_before_its_flags(train):
    train("--steps=1")
    assert "Name the run first" in cli("fork", "--step", "1", "run", "new", status=2).err
    assert "--lora-alpha cannot change" in cli("fork", "run", "new", "--lora-alpha=2", status=2).err


def test_data_written_by_hand_as_one_path_is_one_path(tmp_path, train):
    train("--steps=1")
    settings = tmp_path / "run" / "settings.toml"
    settings.write_text(re.sub(r"(?s)data = \[.*?\]", 'data = "text.txt"', settings.read_text()))
    assert cli("resume", "run", "--steps=2", "--json").json["step"] == 2


def test_an_export_into_the_working_folder_keeps_that_folder(tmp_path, train, monkeypatch):
    train("--steps=1")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir("out")
    names = cli("export", "../run", ".", "--json").json["files"]
    assert "model.safetensors" in names
    assert not any(name.startswith(".") for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["| true", ">&-"])
def test_damage_is_status_1_though_nobody_reads_the_list(tmp_path, output):
    toy.run(tmp_path, steps=1).fit()
    next((tmp_path / "checkpoints").glob("*.safetensors")).unlink()
    script = f'"$0" -m steadyrun checkpoints "$1" --verify {output}'
    command = ["bash", "-o", "pipefail", "-c", script, sys.executable, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)


@pytest.mark.slow
def test_a_supervised_trainer_imports_no_compiler_and_nothing_from_the_working_folder(
    tmp_path, train, monkeypatch, capfd
):
    (tmp_path / "tokenize.py").write_text("raise SystemExit('a script of the user')")
    train("--steps=1")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    train("--steps=2", "--hang-timeout=5m")
    assert (sr.status("run").state, sr.status("run").step) == ("finished", 2)
    imported = set(re.findall(r"\| +([\w.]+)$", capfd.readouterr().err, re.MULTILINE))
    assert imported & {"torch.optim", "torch._dynamo", "transformers"} == {"torch.optim"}
