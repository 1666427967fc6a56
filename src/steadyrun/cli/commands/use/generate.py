"""Stream text from a language model."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.cli.commands.use import writing
from steadyrun.errors import BadInput
from steadyrun.models.generation.prompt import read_end
from steadyrun.models.generation.sampling import Sampling

if TYPE_CHECKING:
    from steadyrun.models.generation.stream import Stream
    from steadyrun.recipes.lm.loading import Loaded
    from steadyrun.text.tokenizer import Tokenizer

_REMEMBERED_PIECES = 4096  # of a stream with no limit, for the report on copying


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET [--prompt TEXT] [flags]"
    flags.add_target(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--interactive", action="store_true", help="continue each line typed")
    parser.add_argument("--chat", action="store_true", help="answer the prompt as a user's turn")
    parser.add_argument("--system", metavar="TEXT", help="with --chat: the system prompt")
    writing.add_flags(parser)


def execute(args: argparse.Namespace) -> int:
    sampling = flags.chosen(args, Sampling)
    _check(args, sampling)
    writing.accept_any_input()
    prompt = args.prompt
    if (piped := _read_once(sampling.prompt_file)) is not None:
        prompt, sampling = piped, dataclasses.replace(sampling, prompt_file=None)
    elif sampling.prompt_file:
        read_end(sampling.prompt_file, 1)  # to refuse a bad file before the model is loaded
        if args.chat:
            prompt = read_end(sampling.prompt_file, sys.maxsize)
            sampling = dataclasses.replace(sampling, prompt_file=None)

    loaded, target = writing.load(args), flags.target(args)
    run = Path(target.name) if target.is_run else None
    start = _starter(args, loaded, sampling)
    session = _Session(loaded, start, run, sampling, as_json=args.json, is_chat=args.chat)
    with contextlib.ExitStack() as stack:
        before = signal.signal(signal.SIGUSR1, lambda *_: session.clear())
        stack.callback(signal.signal, signal.SIGUSR1, before)
        status = session.converse() if args.interactive else session.answer(prompt)
    if args.json:
        flags.print_json(session.records)
    return status


def _starter(
    args: argparse.Namespace, loaded: Loaded, sampling: Sampling
) -> Callable[[str], Stream]:
    """The function from a prompt to its stream."""
    from steadyrun.models.generation.stream import stream
    from steadyrun.recipes.lm.chat.conversation import Assistant
    from steadyrun.text.records.template import own_source

    if not args.chat:
        if console.on_terminal() and own_source(loaded.tokenizer.files()):
            console.say("The prompt is continued as raw text. To have it answered, add --chat.")
        return lambda prompt: stream(loaded.model, loaded.tokenizer, prompt, sampling)
    assistant = Assistant(flags.target(args), loaded)
    return lambda prompt: assistant.answer(
        [*writing.opening(args.system), {"role": "user", "content": prompt}], sampling
    )


def _check(args: argparse.Namespace, sampling: Sampling) -> None:
    """Refuse what can be refused before the model is loaded."""
    path = sampling.prompt_file
    if bool(args.prompt) + (path is not None) + args.interactive > 1:
        raise BadInput("Give only one of --prompt, --prompt-file and --interactive.")
    if args.system is not None and not args.chat:
        raise BadInput("--system goes with --chat. Add it.")
    if args.chat and not (args.prompt or path is not None or args.interactive):
        raise BadInput("--chat answers a prompt. Give --prompt, or talk with `steadyrun chat`.")
    if args.json and sampling.limit is None:
        raise BadInput("--json prints at the end, so with --endless it needs --tokens.")
    if path is not None and path != "-" and not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise BadInput(f"There is no file {path}. Check --prompt-file.")


def _read_once(path: str | None) -> str | None:
    """The prompt in standard input or a pipe, which cannot be read again as a file can."""
    if path == "-":
        return sys.stdin.read() if sys.stdin else ""
    if path is not None and Path(path).is_fifo():
        return Path(path).read_text("utf-8-sig", "replace")
    return None


class _Session:
    """Answers prompts. `run` is where to look for the training text, if the model is a run's."""

    def __init__(
        self,
        loaded: Loaded,
        start: Callable[[str], Stream],
        run: Path | None,
        sampling: Sampling,
        *,
        as_json: bool,
        is_chat: bool,
    ) -> None:
        self.records: list[dict[str, Any]] = []
        self._loaded, self._start, self._run = loaded, start, run
        self._sampling, self._as_json, self._is_chat = sampling, as_json, is_chat
        self._stream: Stream | None = None

    def clear(self) -> None:
        if self._stream:
            self._stream.clear()

    def converse(self) -> int:
        """Ctrl-C cuts an answer short; at the prompt it ends the loop, as does the end of input."""
        for prompt in writing.typed_lines():
            if (status := self.answer(prompt, obeying=False)) not in (0, 130):
                return status
        return 0

    def answer(self, prompt: str, *, obeying: bool = True) -> int:
        sampling, tokenizer = self._sampling, self._loaded.tokenizer
        self._stream = self._start(prompt)
        kept = _REMEMBERED_PIECES if sampling.limit is None else None
        texts = [collections.deque[str](maxlen=kept) for _ in range(sampling.samples)]
        counts, status = [0] * sampling.samples, 0
        if sampling.endless and obeying:
            _obey_lines(self._stream)
        # The first sample is shown as it grows, and the others when all are done.
        self._show_start(0, "" if self._is_chat else self._stream.prompt)
        try:
            with self._stream as pieces:
                for piece in pieces:
                    texts[piece.sample].append(piece.text)
                    counts[piece.sample] += piece.token is not None
                    if piece.sample == 0:
                        self._show(piece.text)
        except KeyboardInterrupt:
            status = 130
        except SystemExit:  # which SIGTERM raises
            status = 143
        for sample, text in enumerate(map("".join, texts)):
            if sample:
                self._show_start(sample, "" if self._is_chat else self._stream.prompt)
                self._show(text)
            self._show("\n")
            record = {"text": text, "tokens": counts[sample]}
            if self._run and not status:
                record["copied"] = _report_copying(self._run, tokenizer, text)
            if self._as_json:
                self.records.append(record)
        return status

    def _show_start(self, sample: int, prompt: str) -> None:
        if self._sampling.samples > 1:
            self._show(f"--- sample {sample + 1} ---\n")
        if sys.stdout.isatty():
            self._show(prompt)

    def _show(self, text: str) -> None:
        if text and not self._as_json:
            flags.print_text(text, end="")


def _report_copying(run: Path, tokenizer: Tokenizer, text: str) -> dict[str, Any] | None:
    from steadyrun.text.copying import longest_copied
    from steadyrun.text.source import counted

    copied = longest_copied(run, tokenizer, text)
    if copied is None:
        console.say("The training text is gone or changed, so copying from it was not checked.")
        return None
    shown = copied.text if len(copied.text) <= 200 else copied.text[:200] + "..."
    length = counted(copied.tokens, "token")
    console.say(f"Longest span copied from the training text: {length}, {shown!r}")
    return {"tokens": copied.tokens, "text": copied.text}


def _obey_lines(stream: Stream) -> None:
    """Act on `stop` and `clear` as they arrive on standard input. Its end changes nothing."""
    commands = {b"stop": stream.stop, b"clear": stream.clear, b"clear-context": stream.clear}

    def listen() -> None:
        # Else reading a terminal would suspend a job in the background.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        # Unbuffered, since Python cannot exit while a thread holds the lock of sys.stdin.
        with contextlib.suppress(OSError), io.FileIO(0, closefd=False) as lines:
            while line := lines.readline(4096):
                if command := commands.get(line.strip().lower()):
                    command()
                elif line.strip():
                    console.warn("The commands are `stop` and `clear`.")

    if sys.stdin is not None:
        threading.Thread(target=listen, daemon=True).start()
