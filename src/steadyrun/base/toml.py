"""TOML, within limits that keep `tomllib` quick."""

import re
import tomllib
from typing import Any

from steadyrun.base import decoding
from steadyrun.errors import BadInput

_LONGEST = 4_000_000  # characters
_LONGEST_KEY = 1000
# The time that tomllib takes grows with the square of the number of parts in a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


def loads(text: str) -> dict[str, Any]:
    """As `tomllib.loads`; past a limit it raises `ValueError` too."""
    if _DEEP_KEY.search(text):
        raise ValueError("a key has more than the limit of 100 parts")
    values = tomllib.loads(text)
    if any(len(key) > _LONGEST_KEY for key in values):
        raise ValueError(f"a key is longer than the limit of {_LONGEST_KEY:,} characters")
    return values


def read_config(path: str) -> dict[str, Any]:
    """A file of settings that a person wrote, in whatever encoding."""
    text = ""
    try:
        for piece in decoding.read_text(path):
            if len(text := text + piece) > _LONGEST:
                break
    except BadInput as error:
        raise BadInput(f"{decoding.cause(error)}. Give --config a TOML file in UTF-8.") from None
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it is longer than the limit of {_LONGEST:,} characters")
        return loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
