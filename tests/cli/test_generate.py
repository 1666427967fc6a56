import io
import itertools
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

from steadyrun.errors import BadInput
from steadyrun.recipes.lm import engine
from steadyrun.recipes.lm.loading import Loaded
from steadyrun.text.tokenizer import character_tokenizer
from tests.models.saved_models import TEXT, save_gpt2, tiny_gpt2
from tests.models.small_models import Reciter
from tests.support import cli

FLAGS = ("--tokens", 20, "--seed", 1, "--temperature", 2, "--ignore-end")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("model"), tiny_gpt2())


@pytest.fixture
def recite(monkeypatch):
    """Make any target a model that says `script`."""

    def install(script):
        tokenizer = character_tokenizer(script, with_end=True)
        model = Reciter(tokenizer.encode(script), tokenizer.vocab_size)
        monkeypatch.setattr(engine, "load", lambda *_: Loaded(model, tokenizer))
        return model

    return install


@pytest.fixture
def endless(folder):
    command = [sys.executable, "-m", "steadyrun", "generate", folder, "--endless"]
    command += ["--temperature", "50"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes
    ) as process:
        try:
            while rb"\xe9" not in (line := process.stdout.readline()):  # é does not crash it
                assert line, process.stderr.read()
            yield process
        finally:
            process.kill()


def test_the_stream_the_json_and_python_give_the_same_continuation(folder):
    (record,) = cli("generate", folder, "--prompt", "the", *FLAGS, "--json").json
    pieces = engine.generate(folder, "the", tokens=20, seed=1, temperature=2, ignore_end=True)
    assert record == {"text": "".join(piece.text for piece in pieces), "tokens": 20}
    assert cli("generate", folder, "--prompt", "the", *FLAGS).out == record["text"] + "\n"


def test_several_samples_are_shown_one_after_another(folder):
    first, second = cli("generate", folder, *FLAGS, "--samples", 2, "--json").json
    assert first != second
    assert cli("generate", folder, *FLAGS, "--samples", 2).out == (
        f"--- sample 1 ---\n{first['text']}\n--- sample 2 ---\n{second['text']}\n"
    )


@pytest.mark.parametrize("flags", [("--precision", "bf16"), ("--quantize", "int8")])
def test_other_types_of_weights_generate(folder, flags):
    assert cli("generate", folder, *FLAGS, *flags, "--json").json[0]["tokens"] == 20


def test_prompts_come_from_a_file_from_standard_input_or_line_by_line(
    folder, tmp_path, monkeypatch
):
    def records(*flags, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return cli("generate", folder, *FLAGS, "--json", *flags).json

    fox, dog = records("--prompt", "fox"), records("--prompt", "dog")
    (tmp_path / "prompt.txt").write_text("fox", "utf-8-sig")
    assert records("--prompt-file", tmp_path / "prompt.txt") == fox != dog
    assert records("--prompt-file", "-", typed="dog") == dog
    assert records("--interactive", typed="fox\r\ndog\n") == fox + dog


def test_a_terminal_gets_the_prompt_and_no_control_character(recite, monkeypatch):
    from steadyrun.cli.main import run_command

    recite("a\x1b[2J")
    screen, device = pty.openpty()
    with os.fdopen(device, "w") as terminal, os.fdopen(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stdout", terminal)
        assert run_command(["generate", "any", "--prompt", "\x07", "--tokens", "5"]) == 0
        assert shown.readline() == rb"\x07a\x1b[2J" + b"\r\n"


def test_a_signal_clears_and_ctrl_c_gives_the_json_so_far(recite):
    model = recite("abcdef")
    steps = itertools.count(1)

    def disturb(*_):
        if (step := next(steps)) == 2:
            signal.raise_signal(signal.SIGUSR1)
        elif step == 6:
            raise KeyboardInterrupt

    model.register_forward_hook(disturb)
    outcome = cli("generate", "any", "--json", status=130)
    assert outcome.out == '[{"text": "ababc", "tokens": 5}]\n'


def test_a_line_on_standard_input_clears_the_context(recite):
    model, (reading, writing), own_input = recite("abcdef"), os.pipe(), os.dup(0)
    others = set(threading.enumerate())

    def type_once(*_):
        typing.remove()
        os.write(writing, b"claer\nclear\n")
        os.close(writing)
        for listener in set(threading.enumerate()) - others:
            listener.join(60)

    typing = model.register_forward_hook(type_once)
    os.dup2(reading, 0)
    try:
        outcome = cli("generate", "any", "--endless", "--tokens", 4)
    finally:
        os.dup2(own_input, 0)
    assert outcome.out == "aabc\n"
    assert "The commands are" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "ctrl-c", "closed pipe"])
def test_an_endless_stream_ends_quietly(endless, how):
    if how == "stop":
        endless.stdin.write(b"stop\n")
        endless.stdin.flush()
    elif how == "ctrl-c":
        endless.send_signal(signal.SIGINT)
    else:
        endless.stdout.close()
    assert endless.wait(60) == (130 if how == "ctrl-c" else 0)
    assert endless.stderr.read() == b""


@pytest.mark.slow
def test_a_run_reports_what_it_copied(tmp_path):
    text, run = tmp_path / "text.txt", tmp_path / "run"
    text.write_text(TEXT * 40, "utf-8")
    sizes = ("--layers", 1, "--width", 32, "--context", 16, "--batch-size", 16, "--steps", 60)
    cli("train", "lm", text, "--run", run, "--model", "scratch", *sizes)
    outcome = cli("generate", run, "--prompt", "the quick", "--temperature", 0, "--json")
    copied = outcome.json[0]["copied"]
    assert copied["tokens"] == len(copied["text"]) > 5
    assert copied["text"] in TEXT * 40
    assert f"training text: {copied['tokens']} tokens" in outcome.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--prompt", "a", "--interactive"), "only one of"),
        (("--endless", "--json"), "needs --tokens"),
        (("--prompt-file", "absent.txt"), "no file absent.txt"),
        (("--prompt-file", "Once upon a time " * 20), "no file Once"),
        (("--prompt-file", "."), "is a folder. Give --prompt-file a text file"),
        (("--prompt-file", sys.executable), "not look like text. Give --prompt-file a text file"),
        (("--temperature", "nan"), "--temperature"),
        (("--quantize", "int8", "--device", "cuda"), "on the CPU"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(flags, words):
    outcome = cli("generate", "./absent", *flags, status=2)
    assert words in outcome.err
    assert outcome.out == ""


def test_python_refuses_an_unknown_setting(folder):
    with pytest.raises(BadInput, match="Did you mean 'top_k'"):
        engine.generate(folder, topk=3)


def test_python_refuses_a_module_and_a_list_of_prompts(folder):
    with pytest.raises(BadInput, match="Expected a folder or a hub name"):
        engine.generate(tiny_gpt2())
    with pytest.raises(BadInput, match="Expected one string"):
        engine.generate(folder, ["a", "b"])
