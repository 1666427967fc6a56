"""Bring a new iterator to where an earlier start had left it."""

import atexit
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from steadyrun.base import console
from steadyrun.data.indexed import deaf_children
from steadyrun.errors import BadInput
from steadyrun.loop.contents import load_state, pack_state
from steadyrun.proof.digests import digest
from steadyrun.runtime import generators, torch_private
from steadyrun.runtime.devices import borrowed_generators
from steadyrun.step.state import has_state

_END = object()


def length_of(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, OverflowError, NotImplementedError):
        return None


def stateful_parts(iterable: object, named: Mapping[str, Any]) -> dict[str, Any]:
    """What is named in `state=` and moves as `iterable` is read, such as a stream's cursor."""
    parts = [id(part) for part in _parts(iterable)]
    return {k: thing for k, thing in named.items() if id(thing) in parts and has_state(thing)}


def states_of(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.deepcopy(pack_state(part)) for name, part in parts.items()}


def set_states(parts: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in parts.keys() & states.keys():
        load_state(parts[name], copy.deepcopy(states[name]))


def in_place(parts: Mapping[str, Any], saved: Mapping[str, Any]) -> tuple[object, ...]:
    """Those that reading has brought to their saved state. To load it too would move some twice."""
    return tuple(
        part
        for name, part in parts.items()
        if name in saved and digest(pack_state(part)) == digest(saved[name])
    )


def iterate(iterable: Iterable[Any], cleanup: contextlib.ExitStack) -> Iterator[Any]:
    """`iter(iterable)`. A signal to the whole process group must not end a loader's workers."""
    if not isinstance(iterable, DataLoader) or not iterable.num_workers or keeps_workers(iterable):
        return iter(iterable)
    with deaf_children():
        iterator = iter(iterable)
    # Python's own way to end them at exit is a signal, and it would wait for ever.
    stop = functools.partial(torch_private.stop_workers, iterator)
    cleanup.callback(atexit.unregister, atexit.register(stop))
    cleanup.callback(stop)
    return iterator


def skip(iterable: Iterable[Any], iterator: Iterator[Any], count: int) -> None:
    """Pass over `count` items: by their indices alone where that gives the same bits."""
    if isinstance(iterable, Sequence) or not count:
        passed = sum(1 for _ in itertools.islice(iterator, count))
    elif (indices := torch_private.index_batches(iterator)) is not None:
        passed = sum(1 for _ in itertools.islice(indices, count))
    else:
        passed = 0
        with console.progress("Reading up to the saved place", count) as advance:
            while passed < count and next(iterator, _END) is not _END:
                passed += 1
                advance(1)
    if passed < count:
        raise ran_out(passed, count)


def ran_out(found: int, saved: int) -> BadInput:
    return BadInput(
        f"A wrapped loop ended after {found} items, and the checkpoint was taken after {saved}. "
        "Give the script the data that it had, or name another folder."
    )


def keeps_workers(iterable: object) -> bool:
    return isinstance(iterable, DataLoader) and iterable.persistent_workers


def is_warm(iterable: object) -> bool:
    return keeps_workers(iterable) and torch_private.has_workers(iterable)


def start_workers(loader: Any) -> None:
    """A loader that keeps its workers draws their seed in its first pass alone."""
    if not keeps_workers(loader) or is_warm(loader):
        return
    held = (getattr(part, "generator", None) for part in _parts(loader))
    own = [(g, generators.state_of(g)) for g in held if generators.is_generator(g)]
    with borrowed_generators():
        iter(loader)
    for generator, state in own:
        generators.set_state(generator, state)


def draws_at_random(loader: Any) -> bool:
    """Whether making the first example moves a global generator."""
    cpu = torch.device("cpu")
    if isinstance(loader.dataset, IterableDataset):
        return False
    with borrowed_generators():
        before = digest(generators.global_states(cpu))
        try:
            loader.dataset[0]
        except Exception:  # it may need its worker, or keys of another kind
            return False
        return digest(generators.global_states(cpu)) != before


def _parts(iterable: object) -> list[object]:
    if not isinstance(iterable, DataLoader):
        return [iterable]
    batches = iterable.batch_sampler
    stream = iterable.dataset if isinstance(iterable.dataset, IterableDataset) else None
    return [iterable, iterable.sampler, batches, getattr(batches, "sampler", None), stream]
