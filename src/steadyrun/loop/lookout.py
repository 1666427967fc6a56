"""Watch the frames of a script's loops for what changes and is not saved."""

from collections import Counter
from collections.abc import Sequence

from steadyrun.loop import frames
from steadyrun.loop.contents import Contents
from steadyrun.proof.unsaved import Roots, Unsaved, Watch, hook_roots, roots_of_frame

_PASSES = 2  # of one `for` statement that are watched
_REMEDY = "Name it in state=, or keep it in loop.variables."


class Lookout:
    def __init__(self, contents: Contents, excused: Sequence[str]) -> None:
        self._contents, self._unsaved = contents, Unsaved(contents.saved, excused, _REMEDY)
        self._passes: Counter[object] = Counter()

    def watch(self) -> Watch:
        """For the `for` statement that is beginning."""
        frame = frames.owner()
        self._passes[statement := (frame.f_code, frame.f_lineno)] += 1
        return Watch(
            due=0 if self._passes[statement] <= _PASSES or self._unsaved.is_checked else -1
        )

    def look(self, watch: Watch, step: int, iterable: object) -> None:
        frame, contents = frames.owner(), self._contents

        def roots() -> Roots:
            named, passing = roots_of_frame(frame, iterable, contents.saved())
            return {**named, **hook_roots(contents.hooks)}, passing

        self._unsaved.look(watch, step, roots)
