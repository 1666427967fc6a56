"""The page as one HTML document, the same for `watch` and `report`."""

import base64
import hashlib
import json
import math
import time
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import Any

from steadyrun.base import console, settings
from steadyrun.base.finite import finite
from steadyrun.config import Config
from steadyrun.control.changes import LIVE
from steadyrun.web.curves import StepRange
from steadyrun.web.view import RunView

# Joined into one module, so that a report is one file and nothing has to be built.
_SCRIPTS = ("dom", "source", "scales", "chart", "curves", "panels", "steering", "main")
_REPORT_WINDOW = StepRange(points=4000)
_REPORT_SAMPLES = 100


@dataclass(frozen=True)
class Page:
    html: bytes
    policy: str  # its Content-Security-Policy


def live_page() -> Page:
    declared = settings.declarations(Config)
    return _page({"live": {name: declared[name].help for name in LIVE}}, connect="'self'")


def report_page(view: RunView) -> Page:
    summary = view.summary(math.inf)
    stride = math.ceil(len(summary["samples"]) / _REPORT_SAMPLES) or 1
    summary["samples"] = summary["samples"][::-stride][::-1]  # the latest is always among them
    texts = {sample["name"]: view.sample(sample["name"]) for sample in summary["samples"]}
    data = {"runs": [summary], "curves": [view.curves(_REPORT_WINDOW)], "samples": texts}
    return _page({**data, "time": time.time()}, connect="'none'")


def plain(value: Any) -> Any:
    """`value` as JSON can hold it, with control characters spelled out."""
    match value:
        case dict():
            return {plain(name): plain(inner) for name, inner in value.items()}
        case list() | tuple():
            return list(map(plain, value))
        case float() | int() | None:
            return finite(value)
    return console.printable(str(value))


def _page(data: dict[str, Any], connect: str) -> Page:
    style, script = _static("page.css"), "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        f"connect-src {connect}; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"
    )
    # With no "<" left, no text can close the element that holds it, or open a comment there.
    embedded = json.dumps(plain(data), separators=(",", ":")).replace("<", "\\u003c")
    template = Template(_static("page.html"))
    html = template.substitute(policy=policy, style=style, script=script, data=embedded)
    return Page(html.encode(), policy)


def _static(name: str) -> str:
    return (resources.files("steadyrun.web") / "static" / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
