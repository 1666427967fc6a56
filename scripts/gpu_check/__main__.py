"""Try on this machine's GPU what the test suite can only try on a CPU, and write one report.

It needs no network, and ends within eight minutes. With `--device cpu` the same checks run small.
"""

import argparse
import os
import platform
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from scripts.gpu_check import children

SECONDS = 450  # for all the checks together
LIBRARIES = ("steadyrun", "torch", "transformers", "peft", "bitsandbytes")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", default="", help="run the checks whose names contain this")
    args = parser.parse_args()
    children.deadline = time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as place:
        os.environ |= {"HF_HUB_OFFLINE": "1", "STEADYRUN_CACHE": f"{place}/cache"}
        os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # of what killed children leave
        return check(Path(place), args.device, args.report, args.only)


def check(place: Path, device: str, report: Path, only: str) -> int:
    from scripts.gpu_check import checks, inputs
    from steadyrun.cli import process

    process.quieten_libraries()
    process.fix_cublas_workspace()
    try:
        machine = children.call(inputs.describe, device)
        children.call(inputs.write, place, device)
    except children.Failed as failure:
        sys.exit(f"Cannot begin: {str(failure).splitlines()[-1]}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in LIBRARIES)
    lines = ["# steadyrun gpu-check", "", f"- {machine}", f"- {versions}"]
    lines += [f"- Python {platform.python_version()} on {platform.platform()}", ""]
    lines += ["| check | result | seconds | found |", "| --- | --- | --- | --- |"]
    failures: list[str] = []
    for name, run in checks.all_checks(checks.Bench(place, device)).items():
        if only not in name:
            continue
        began = time.monotonic()
        try:
            result, found = "ok", run()
        except children.Skipped as reason:
            result, found = "not run", str(reason)
        except Exception as error:
            text = str(error).strip() or type(error).__name__
            result, found = "FAILED", text.splitlines()[-1][:200].replace("|", "/")
            failures += ["", f"## {name}", "", "```", text, "```"]
        lines.append(f"| {name} | {result} | {time.monotonic() - began:.0f} | {found} |")
        print(lines[-1], flush=True)
        report.write_text("\n".join([*lines, *failures, ""]), "utf-8")
    print(f"The report is in {report}. It holds nothing but the above and any tracebacks.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
