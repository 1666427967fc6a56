"""Tell a list or iterable of ready-made batches from one of examples."""

from collections.abc import Callable
from typing import Any

from steadyrun.base import console
from steadyrun.data import batches

_MOST_CHANNELS = 4


class Recogniser:
    """Judges the data of `name` by one item, and tells the user if that has a batch's shape.

    `expect(size)` says whether the script's settings fit batches of that size.
    """

    def __init__(self, name: str, expect: Callable[[int], bool]) -> None:
        self._name, self._expect = name, expect
        self._verdict: bool | None = None

    def is_batch(self, item: Any, *, lone_tensor: bool = False) -> bool:
        """One tensor alone may well be an image or a sequence, so it needs `lone_tensor`."""
        if self._verdict is None:
            size = _apparent_size(item, lone_tensor)
            self._verdict = size is not None and self._judge(size)
        return self._verdict

    def _judge(self, size: int) -> bool:
        as_examples = "If each is one example, give collate=torch.utils.data.default_collate."
        if self._expect(size):
            console.say(
                f"Each item of {self._name!r} is taken as a ready-made batch, the first of {size} "
                f"examples. {as_examples}"
            )
            return True
        console.warn(
            f"The items of {self._name!r} have the shape of batches of {size}, and are stacked as "
            f"examples. If they are batches, give DataLoader(data, batch_size=None). {as_examples}"
        )
        return False


def _apparent_size(item: Any, lone_tensor: bool) -> int | None:
    """The length that all of a batch's tensors share, or None if `item` does not look like one."""
    shapes = batches.shapes(item)
    if len(shapes) < (1 if lone_tensor else 2) or not all(shapes):
        return None
    size, dimensions = shapes[0][0], {len(shape) for shape in shapes}
    if size < 2 or any(shape[0] != size for shape in shapes):
        return None
    are_tokens = dimensions == {1}  # one example's ids and labels are equally long too
    are_images = dimensions == {3} and size <= _MOST_CHANNELS
    return None if are_tokens or are_images else size
