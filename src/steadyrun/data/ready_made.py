"""Tell ready-made batches from examples, by where they come from and by their shape.

Shape alone cannot tell: a tagged sequence looks just like a batch of rows and their labels.
"""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from steadyrun.base import console
from steadyrun.data import batches
from steadyrun.runtime import torch_private

_MOST_CHANNELS = 4
_DEEPEST = 6  # references from a wrapper to its loader
_MOST_REFERENCES = 100  # an object with more is data, and not a wrapper


class Recogniser:
    """Judges the data of `name` by its first item, and tells the user if there is room for doubt.

    A script that asks for batches of another size means to stack its items.
    """

    def __init__(self, name: str, batch_size: int | None, micro_batch_size: int | None) -> None:
        self._name, self._batch_size, self._micro_batch_size = name, batch_size, micro_batch_size
        self._verdict: bool | None = None

    def is_batch(self, item: Any, iterator: Iterator[Any] | None = None) -> bool:
        """`iterator` has just given `item`. Without one, the item is the first of a list."""
        if self._verdict is None:
            self._verdict = self._judge(item, iterator)
        return self._verdict

    def _judge(self, item: Any, iterator: Iterator[Any] | None) -> bool:
        size = batches.length(item)
        if not (_has_shape_of_batch(item) or (size > 1 and size in _batch_sizes_behind(iterator))):
            return False
        as_examples = "If each is one example, give collate=torch.utils.data.default_collate."
        is_asked_for = iterator is not None and size in (self._batch_size, self._micro_batch_size)
        if self._batch_size is None or is_asked_for:
            console.say(
                f"The items of {self._name!r} are taken as batches of {size}. {as_examples}"
            )
            return True
        console.warn(
            f"The items of {self._name!r} have the shape of batches of {size}, and are stacked "
            f"as examples. {batches.IF_READY_MADE} {as_examples}"
        )
        return False


def _batch_sizes_behind(iterator: object) -> set[int | None]:
    """Of the loaders that it is reading. A generator, `map` or `zip` shows what it holds to gc."""
    things, seen = [iterator], dict[int, object]()
    for _ in range(_DEEPEST):
        seen |= {id(thing): thing for thing in things}
        held = [
            gc.get_referents(thing)
            for thing in things
            if not issubclass(type(thing), type | ModuleType | FunctionType)
        ]
        inner = {id(t): t for some in held if len(some) <= _MOST_REFERENCES for t in some}
        things = [thing for key, thing in inner.items() if key not in seen]
    return set(map(torch_private.batch_size_of, seen.values()))


def _has_shape_of_batch(item: Any) -> bool:
    """Whether it is several tensors of one length, other than the usual kinds of example."""
    shapes = batches.shapes(item)
    if len(shapes) < 2 or not all(shapes):
        return False
    size, dimensions = shapes[0][0], {len(shape) for shape in shapes}
    are_tokens = dimensions == {1}  # one example's ids and labels
    are_images = dimensions == {3} and size <= _MOST_CHANNELS
    return size > 1 and all(shape[0] == size for shape in shapes) and not (are_tokens or are_images)
