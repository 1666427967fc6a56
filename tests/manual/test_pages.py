"""Each page's commands and code run in order, on tiny models and data.

What cannot run here is excused by name below, and is still checked as far as it can be.
"""

import contextlib
import glob
import io
import os
import re
import shlex
import shutil
import socketserver
import string
import subprocess
import sys
from pathlib import Path

import pytest

import steadyrun as sr
from steadyrun.cli import flags, train_flags
from steadyrun.cli.main import COMMANDS
from tests.manual import stand_ins
from tests.manual.pages import PAGES, inline, printed
from tests.support import ROOT, cli, journal

EXCUSED = {
    r"^(srun|torchrun --nnodes|export TORCH_|status=|if \[)": "tests/ranks/test_documented.py",
    r"^torchrun --nproc": "starts five processes, as tests/ranks does",
    r"s3://": "needs a bucket",
    r"--track|^export STEADYRUN_NOTIFY": "needs a server, such as tests/hooks sets up",
    r"^make |^python benchmarks/": "takes minutes",
    r"^(jq|ssh|llama-server|python llama\.cpp/)": "is another project's program",
}
# The runs that a page takes for granted.
EARLIER_RUNS = {
    "generating.md": ["runs/book"],
    "survival.md": ["runs/book"],
    "watching.md": ["runs/a", "runs/b"],
}
SMALLER = {"--buckets": "100", "--nproc": "2"}
SURFACE = (ROOT / "tests/compatibility/surface.txt").read_text("utf-8")
WITH_CODE = [page for page in PAGES if any(printed(page))]


class Reader:
    """Types in what a page prints, and shortens the runs."""

    def __init__(self, page):
        self.page, self.variables = page, {}
        self.names = stand_ins.names(page.name)

    def follow(self):
        for code in printed(self.page):
            print(code.text)  # shown on a failure
            if code.is_python:
                self.run_python(code.text)
            elif not is_excused(code.text):
                self.run_shell(code.text)

    def run_python(self, text):
        if self.page.name != "README.md":
            text = re.sub(r"\bsteps=[\d_]+", "steps=4", text)
        text = text.replace("sr.Run(...,", "some_run(")
        for folder in re.findall(r'sr\.(?:Run|Loop)\(\s*"(runs/\w+)"', text):
            shutil.rmtree(folder, ignore_errors=True)  # an earlier example may have used the name
        earlier = self.names.get("run")
        exec(text, self.names)
        if self.names.get("run") is not earlier and ".fit()" not in text:
            assert self.names["run"].fit().state == "finished"

    def run_shell(self, line):
        line = string.Template(line).substitute(self.variables).replace("/mnt/drive/", "")
        program, *words = shlex.split(line.removesuffix("&"), comments=True)
        if program == "steadyrun":
            run_steadyrun(*(each for word in words for each in expanded(word, line)))
        elif assignment := re.fullmatch(r"(\w+)=(\S+)", line):
            self.variables[assignment[1]] = assignment[2]
        else:
            assert program in ("head", "tail", "wait"), f"Neither run nor excused: {line}"
            subprocess.run(line, shell=True, check=True)


def is_excused(line):
    return any(re.search(pattern, line) for pattern in EXCUSED)


def expanded(word, line):
    is_pattern = "*" in word and word in line.split()  # and so not in quotes
    return sorted(glob.glob(word)) if is_pattern else [word]  # noqa: PTH207


def run_steadyrun(*words):
    words = list(words)
    if words[0] in ("train", "resume") and not {"--steps", "--epochs"} & {*words}:
        words += ["--steps", "2"]
    if words[:2] == ["train", "lm"]:
        words += ["--sample-tokens", "2"]
    if words[0] in ("generate", "chat") and "--tokens" not in words:
        words += ["--tokens", "4"]
    for flag in SMALLER.keys() & words:
        words += [flag, SMALLER[flag]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.StringIO("2 squared?\n"))
        patch.setattr(socketserver.BaseServer, "serve_forever", lambda server: None)
        cli(*words)
    if words[0] == "train":
        assert sr.status(words[words.index("--run") + 1]).state == "finished"
    if words[0] == "export":
        assert any(Path(words[2]).glob("*.safetensors"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return stand_ins.write_all(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def workplace(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path / "work", symlinks=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("mirrors").mkdir()
    for name in ("repo_info", "snapshot_download"):
        refuse = lambda model, **_: pytest.fail(f"{model} needs a stand-in")  # noqa: E731
        monkeypatch.setattr(f"huggingface_hub.{name}", refuse)
    # A picture takes longer than a tiny run.
    monkeypatch.setattr("steadyrun.store.plot.draw", lambda folder: b"picture")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in WITH_CODE if page.name not in ("README.md", "steering.md")],
    ids=lambda page: page.name,
)
def test_a_page_runs(page, workplace):
    for run in EARLIER_RUNS.get(page.name, ()):
        run_steadyrun("train", "lm", "book.txt", "--run", run)
    Reader(page).follow()


@pytest.mark.slow
def test_the_readme_runs_and_its_model_learns(workplace):
    Reader(ROOT / "README.md").follow()
    assert sr.status("runs/mine").step == 12
    assert sr.status("runs/signs").state == "finished"
    assert sr.status("runs/signs").best["step"] > 0


@pytest.mark.slow
def test_the_page_on_steering_steers_a_live_run(workplace, spawn):
    words = "train lm book.txt --run runs/book --steps forever --sample-every never"
    trainer = spawn("-m", "steadyrun", *words.split())
    trainer.until_step("runs/book", 1)
    sr.send("runs/book", "pause")
    Reader(ROOT / "docs/steering.md").follow()
    taken = [entry["name"] for entry in journal("runs/book", "command")]
    assert {"set", "stop", "rewind"} <= {*taken}
    assert sr.status("runs/again").state == "finished"


class Parsed(BaseException):
    pass


def parse(words, monkeypatch):
    """Check a command's flags and their values, and stop before it does anything."""

    def parse_and_stop(*args, **known):
        parsed = parse_all(*args, **known)
        if words[0] == "train":
            parsed.config = None  # the file is the reader's
            train_flags.given(parsed, parsed.recipe)
        raise Parsed

    parse_all = flags.parse_all
    with monkeypatch.context() as patch, contextlib.suppress(Parsed):
        patch.setattr(flags, "parse_all", parse_and_stop)
        pytest.fail(cli(*words, status=None).err)


def test_what_is_excused_parses_or_exists(monkeypatch):
    lines = [code.text for page in PAGES for code in printed(page) if not code.is_python]
    assert [each for each in EXCUSED if not any(re.search(each, line) for line in lines)] == []
    for line in filter(is_excused, lines):
        words = shlex.split(line, comments=True)
        if "steadyrun" in words:
            parse(words[words.index("steadyrun") + 1 :], monkeypatch)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), line
        elif line.startswith("python benchmarks/"):
            known = (ROOT / words[1]).read_text("utf-8") + SURFACE  # some pass flags on to `train`
            assert [flag for flag in words if flag[:2] == "--" and flag not in known] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_sentences_name_only_flags_commands_and_functions_that_exist(page):
    of_launchers = {"--nnodes", "--wait", "--num_processes"}
    known = {*SURFACE.split(), "--help", "--version", *of_launchers}
    for span in inline(page):
        if not span.startswith("python "):
            assert [flag for flag in re.findall(r"--[a-z][\w-]*", span) if flag not in known] == []
        assert {*re.findall(r"^steadyrun ([a-z]+)", span)} <= {*COMMANDS, "help"}
        assert {*re.findall(r"\bsr\.(\w+)", span)} <= {*sr.__all__}
        for path in re.findall(r"\b(?:benchmarks|tests|scripts|examples)/[\w/-]+\.\w+", span):
            assert "NAME" in path or (ROOT / path).exists(), path
