"""The manual's pages, and the code that they print."""

import re
from typing import NamedTuple

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Code(NamedTuple):
    """One shell command, or one block of Python."""

    is_python: bool
    text: str


def printed(page):
    """All the code in a page's blocks, in order. A block of an unknown kind is an error."""
    for language, text in _FENCED.findall(page.read_text("utf-8")):
        lines = [line.strip() for line in re.sub(r"\\\n\s*", "", text).splitlines()]
        if language == "python":
            yield Code(True, text)
        elif language == "sh":
            yield from (Code(False, line) for line in lines if line and line[0] != "#")
        else:
            assert language in ("console", "text", "json", "toml", ""), f"{page}: {language}"
            unmarked = [line for line in lines if re.match(r"(steadyrun|import) \w", line)]
            assert not unmarked, f"{page}: mark this block as sh or python: {unmarked}"
            yield from (Code(False, line[2:]) for line in lines if line.startswith("$ "))


def inline(page):
    """The spans of code in a page's sentences and tables."""
    return re.findall(r"`([^`]+)`", _FENCED.sub("", page.read_text("utf-8")))
