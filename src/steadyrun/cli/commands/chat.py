"""Talk with a language model, in the layout in which it was trained. Each line is a turn."""

import argparse
import io
import sys

from steadyrun.base import console
from steadyrun.cli import flags
from steadyrun.cli.commands.generate import typed_lines
from steadyrun.models.generation.sampling import Engine, Sampling

_NOT_IN_CHATS = ("prompt_file", "samples", "endless", "reset_on", "reset_after", "ignore_end")


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_target(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    flags.add_json(parser)
    flags.add_settings(parser, Sampling, "sampling", without=_NOT_IN_CHATS)
    flags.add_settings(parser, Engine, "machine", without=("weights", "step"))
    flags.add_settings(parser, flags.Machine, without=("device", "precision"))


def execute(args: argparse.Namespace) -> None:
    sampling, engine = Sampling(**flags.given(args, Sampling)), Engine(**flags.given(args, Engine))
    machine = flags.Machine(**flags.given(args, flags.Machine))
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")

    from steadyrun.recipes.lm.chat.conversation import Assistant, opening
    from steadyrun.recipes.lm.chat.data import target_layout
    from steadyrun.recipes.lm.engine import load

    machine.apply()
    loaded = load(args.target, engine)
    assistant = Assistant(loaded.model, target_layout(flags.target(args), loaded.tokenizer))
    messages = opening(args.system)
    for line in filter(str.strip, typed_lines()):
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
