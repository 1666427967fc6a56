"""surface.txt lists what programs may rely on. Add lines, but never change or remove one."""

import contextlib
import inspect
import re
from pathlib import Path

import steadyrun as sr
from steadyrun.cli import main
from steadyrun.control.inbox import Answer
from steadyrun.control.status import Status
from steadyrun.models.generation.stream import Piece, Stream
from steadyrun.recipes.launch.registry import RECIPES
from steadyrun.recipes.lm.chat.model import Model
from steadyrun.session.actions import BUILT_IN
from steadyrun.web import server
from tests import toy
from tests.support import cli

PINNED = Path(__file__).with_name("surface.txt")
RETURNED = {
    "load()": Model,
    "send()": Answer,
    "status()": Status,
    "generate()": Stream,
    "generate()[]": Piece,
}


def parameters(name, function):
    with contextlib.suppress(ValueError):  # an exception has no signature
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.name.startswith("_"):
                continue
            kind = parameter.kind
            where = (
                f"place {place}" if kind <= parameter.POSITIONAL_OR_KEYWORD else kind.description
            )
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {where}"


def members(name, kind):
    fields = getattr(kind, "__dataclass_fields__", {})
    for member in dict.fromkeys([*fields, *vars(kind)]):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := vars(kind).get(member)):
                yield from parameters(f"{name}.{member}", method)


def library():
    things = {name: getattr(sr, name) for name in sr.__all__}
    things |= {f"shares.{name}": getattr(sr.shares, name) for name in sr.shares.__all__}
    for name, thing in things.items():
        yield name
        if inspect.isclass(thing) or inspect.isfunction(thing):
            yield from parameters(name, thing)
        if inspect.isclass(thing) and thing is not sr.Config:
            yield from members(name, thing)
    events = {f"events.{k}": v for k, v in vars(sr.events).items() if hasattr(v, "__match_args__")}
    for name, kind in (events | RETURNED).items():
        yield from members(name, kind)


def commands(run):
    special = {"train": [f"train {recipe}" for recipe in RECIPES], "resume": [], "fork": []}
    for command in main.COMMANDS:
        yield f"steadyrun {command}"
        for words in special.get(command, [command]):
            yield from flags(words, cli(*words.split(), "--help").out)
    yield from flags("fork", cli("fork", run, "--help").out)
    yield from (f"steadyrun send RUN {name}" for name in ("set", *BUILT_IN))
    routes = re.findall(r'"(GET|POST)", "(/[\w/]*)"', inspect.getsource(server))
    yield from (f"steadyrun watch: {method} {path}" for method, path in routes)


def flags(words, help):
    """Each entry of the help lists all spellings of a flag, up to the gap before its text."""
    for entry in re.findall(r"^  (--.*?)(?:  |$)", help, re.MULTILINE):
        yield from (f"steadyrun {words} {flag}" for flag in re.findall(r"--[\w-]+", entry))


def surface(run):
    toy.run(run, steps=0).fit()
    return {*library(), *commands(run)}


def test_the_public_surface_is_the_pinned_one(tmp_path):
    pinned, present = set(PINNED.read_text().splitlines()), surface(tmp_path)
    assert sorted(pinned - present) == [], "this breaks programs written against a release"
    assert sorted(present - pinned) == [], "if this is to be public for good, pin it"
