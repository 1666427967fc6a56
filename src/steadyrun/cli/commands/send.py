"""Steer a live run, wait for its answer, and print the step at which it took effect."""

import argparse

from steadyrun.cli import flags
from steadyrun.control.send import send

_COMMANDS = """\
commands:
  set NAME=VALUE...   lr, weight_decay, clip, steps, batch_size, share.TASK, an interval, ...
  save                take a checkpoint
  eval                score now; the result is only reported
  sample [PROMPT]     have a language model write
  profile             trace the next step
  pause, continue     hold training, and let it go on
  stop                save, then end
  rewind STEP         go back to a checkpoint, setting aside what came after
  stacks              show where each of the trainer's threads is
and any that the run's script offers."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _COMMANDS, argparse.RawDescriptionHelpFormatter
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("command", metavar="COMMAND")
    parser.add_argument("arguments", metavar="WORD", nargs="*", default=[])
    parser.add_argument("--at", type=int, metavar="STEP", help="take effect after this step")
    parser.add_argument("--prompt", metavar="TEXT", help="for sample")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="give up waiting")
    flags.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    named = {} if args.prompt is None else {"prompt": args.prompt}
    answer = send(
        args.run, args.command, *args.arguments, at=args.at, timeout=args.timeout, **named
    )
    if args.json:
        flags.print_json({"step": answer.step, "message": answer.message})
    elif answer.step is None:
        flags.print_text(answer.message)
    else:
        flags.print_text(f"step {answer.step}: {answer.message or args.command + ' done'}")
