"""Talk with a language model, in the layout in which it was trained. Each line is a turn."""

import argparse
import sys

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.cli.commands.use import writing
from steadyrun.models.generation.sampling import Sampling

_NOT_IN_CHATS = ("prompt_file", "samples", "endless", "reset_on", "reset_after", "ignore_end")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET [--system TEXT] [flags]"
    flags.add_target(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    writing.add_flags(parser, without=_NOT_IN_CHATS)


def execute(args: argparse.Namespace) -> None:
    sampling = flags.chosen(args, Sampling)
    writing.accept_any_input()
    loaded = writing.load(args)
    from steadyrun.recipes.lm.chat.conversation import Assistant

    assistant, messages = Assistant(flags.target(args), loaded), writing.opening(args.system)
    for line in filter(str.strip, writing.typed_lines()):
        messages.append({"role": "user", "content": line})
        answer, tokens = "", 0
        try:
            with assistant.answer(messages, sampling) as pieces:
                for piece in pieces:
                    answer, tokens = answer + piece.text, tokens + (piece.token is not None)
                    if not args.json:
                        flags.print_text(piece.text, end="")
        except KeyboardInterrupt:  # at a terminal it only cuts the answer short
            if not sys.stdin.isatty():
                raise
        if not args.json:
            flags.print_text("")
        if tokens == sampling.limit:
            console.say(f"The answer was cut at {tokens:,} tokens. --tokens sets the limit.")
        messages.append({"role": "assistant", "content": answer})
    if args.json:
        flags.print_json(messages)
