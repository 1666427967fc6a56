"""What can be read from the script's own stack. Nothing here writes to it."""

import dis
import inspect
import itertools
import linecache
import re
import sys
import traceback
from types import CodeType, FrameType

Site = tuple[tuple[str, int], ...]  # the file and line of each frame, innermost first
Askers = list[tuple[CodeType, int]]  # the code and instruction of each frame

_PACKAGE = __name__.rpartition(".")[0]
_SUSPENDED = ("YIELD_VALUE", "RESUME")
# `break`, `return` and the end of a loop drop its iterator with these, which cannot raise.
_LEAVING = ("POP_TOP", "POP_ITER", "END_FOR")
_COUNTER = re.compile(r"(?<![.\w])(enumerate|zip|islice)(?=\()")


def owner() -> FrameType:
    """The frame whose `for` is asking, beyond wrappers such as tqdm."""
    outside = _outside()
    plain = (frame for frame in outside if not frame.f_code.co_flags & inspect.CO_GENERATOR)
    return next(plain, outside[-1])


def site() -> Site:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _outside())


def askers() -> Askers:
    """Who is asking for an item now."""
    return [(frame.f_code, frame.f_lasti) for frame in _outside()]


def left_on_purpose(asked_by: Askers) -> bool:
    """While an iterator is being closed: whether by `break` or `return`, and not by an exception.

    Python tells the iterator nothing, but the instruction that is being carried out does.
    """
    for frame in _outside():
        if (name := _instruction(frame)) == "FOR_ITER":
            # At the loop's own, a wrapper such as islice has ended it. Another's has raised.
            return (frame.f_code, frame.f_lasti) in asked_by
        if name not in _SUSPENDED:
            return name in _LEAVING
    return False


def counter_around(frame: FrameType) -> str | None:
    """The name of the counting function, if `frame` is handing the iterable to one."""
    if "CALL" not in _instruction(frame):
        return None
    found = _COUNTER.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno))
    return found[1] if found else None


def _outside() -> list[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return list(itertools.dropwhile(lambda f: f.f_globals.get("__package__") == _PACKAGE, stack))


def _instruction(frame: FrameType) -> str:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return dis.opname[code[offset]]
