"""Compare contenders fairly on a noisy machine: in turn, in fresh processes, by median ratios.

A benchmark is a script that starts itself once for each contender and round:

    if args.contender:
        pairs.report(speed=CONTENDERS[args.contender]())
    else:
        results = pairs.compare({name: pairs.again("--contender", name) for name in CONTENDERS})
        print(pairs.HEADER)
        print(results.row("a step", "speed", "ours", "theirs", unit="steps/s"))
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Figures = dict[str, float]
Contender = Sequence[str] | Callable[[], Figures]  # a command for `measure`, or any function

ROUNDS = 3
HEADER = "| work | steadyrun | peer | ratio (range) |\n| --- | --- | --- | --- |"
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def again(*arguments: object) -> list[str]:
    """The command that started this script, with more arguments."""
    return [sys.executable, *sys.argv, *map(str, arguments)]


def report(**figures: float) -> None:
    """In a contender's process: hand figures to `measure`."""
    print(json.dumps(figures), flush=True)


def measure(command: Sequence[str]) -> Figures:
    """Run a command. Gives its wall `seconds`, its `peak_gib` and what it last `report`ed.

    On Linux the peak is never below this process's own, so load nothing large here.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()[-4000:]}")
        reports = [line for line in output if line.startswith('{"')]
    figures = {"seconds": seconds, "peak_gib": usage.ru_maxrss * _MAXRSS_BYTES / 2**30}
    return figures | (json.loads(reports[-1]) if reports else {})


@dataclass(frozen=True)
class Results:
    rounds: Sequence[Mapping[str, Figures]]

    def median(self, figure: str, name: str) -> float:
        return statistics.median(turns[name][figure] for turns in self.rounds)

    def ratios(self, figure: str, ours: str, peer: str) -> list[float]:
        return [turns[ours][figure] / turns[peer][figure] for turns in self.rounds]

    def row(
        self, work: str, figure: str, ours: str, peer: str, *, unit: str = "", invert: bool = False
    ) -> str:
        """A row under `HEADER`. The ratio is ours to the peer's, or with `invert` its inverse.

        The two figures are from the round with the median ratio, so that their quotient is it.
        """
        ratios = self.ratios(figure, peer, ours) if invert else self.ratios(figure, ours, peer)
        ratio = statistics.median_low(ratios)
        turns = self.rounds[ratios.index(ratio)]
        mine, theirs = (f"{_round(turns[n][figure])} {unit}".strip() for n in (ours, peer))
        spread = f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"| {work} | {mine} | {peer}: {theirs} | {spread} |"


def compare(contenders: Mapping[str, Contender], rounds: int = ROUNDS) -> Results:
    """Run each contender once a round. Every other round goes backward, to cancel any drift."""
    results = []
    for number in range(rounds):
        turns = {}
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            contender = contenders[name]
            turns[name] = contender() if callable(contender) else measure(contender)
            shown = ", ".join(f"{key} {_round(value)}" for key, value in turns[name].items())
            print(f"round {number + 1} of {rounds}, {name}: {shown}", file=sys.stderr, flush=True)
        results.append(turns)
    return Results(results)


def _round(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
