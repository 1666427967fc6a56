"""Count the turns of nested loops, and after a resume lead the script back to its place.

A checkpoint is taken before an item is fetched. A resume enters the same turns of the outer loops,
whose first lines run again with the generators that they had, and restores the state on entering
the loop in which it was saved.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from steadyrun.base import console
from steadyrun.errors import BadInput, Diverged, Error
from steadyrun.loop import frames, reading
from steadyrun.loop.contents import Contents, Mark
from steadyrun.loop.driver import Driver
from steadyrun.loop.lookout import Lookout
from steadyrun.loop.place import Level, Place

_END = object()


class Nest:
    def __init__(self, driver: Driver, contents: Contents, lookout: Lookout) -> None:
        self._driver, self._contents, self._lookout = driver, contents, lookout
        self._root = Level()
        self._sites: dict[frames.Site, int] = {}  # the first outermost loop that began at each
        self._is_repeat = self._unfinished = False  # of the latest outermost loop
        self._saved: Place | None = None  # where the script is being led to
        self._moving: dict[str, Any] = {}  # named things that reading has brought along
        self._to_warm: set[tuple[int, int]] = set()
        self._error: BaseException | None = None  # the last one seen on its way out of a loop
        self._held: Exception | None = None  # met while closing, where nothing can be raised
        self._told: set[str] = set()

    def turns(self, iterable: Any, start: int | None) -> Iterator[Any]:
        """The items of `iterable`, numbered from `start` unless that is None."""
        driver, askers = self._driver, frames.askers()
        depth, level, cleanup = len(driver.place.levels), None, contextlib.ExitStack()
        try:
            level = self._enter_outermost(iterable) if depth == 1 else self._enter(iterable)
            if level is None:
                return
            levels, iterator = driver.place.levels, self._open(level, iterable, cleanup)
            watch = self._lookout.watch()
            while True:
                if self._saved is None:
                    if watch.turns == watch.due:
                        self._lookout.look(watch, driver.step, iterable)
                    watch.turns += 1
                    # After the last turn it waits for the next loop: a resume with no turn left to
                    # make would find the names that the body sets undefined.
                    if driver.pending and level.turns != level.length:
                        driver.boundary()
                    marked = level.nests or level.turns == 0 or driver.is_slow
                    level.mark = self._mark() if marked else None
                if (item := next(iterator, _END)) is _END:
                    break
                yield item if start is None else (start + level.turns, item)
                if level.loops or levels[-1] is not level or levels is not driver.place.levels:
                    self._end_outer_turn(level)
                elif self._saved is None:
                    level.turns += 1
                    driver.stepped(level.turns == level.length)
                else:
                    raise self._lost()
            self._exhausted(level)
        except GeneratorExit:
            if level in driver.place.levels and driver.is_open:
                self._closed(level, depth, askers)
        except BaseException as error:
            self._leave_by(error, depth)
            raise
        finally:
            cleanup.close()

    def _enter(self, iterable: Any) -> Level | None:
        """None for a loop that had ended before the checkpoint."""
        driver, levels = self._driver, self._driver.place.levels
        self._raise_held()
        parent = levels[-1]
        number, parent.nests = parent.loops, True
        parent.loops += 1
        if self._saved is None:
            driver.settle()
            levels.append(Level(number, reading.length_of(iterable)))
            driver.foresee()
        elif number < self._saved.levels[len(levels)].number:
            self._pass_over(iterable, parent.exits.get(number))
            return None
        else:
            levels.append(self._matched(self._saved.levels[len(levels)], iterable))
        return levels[-1]

    def _enter_outermost(self, iterable: Any) -> Level | None:
        driver, root, site = self._driver, self._root, frames.site()
        if self._unfinished:  # as when a notebook's cell is run again
            root.loops = self._sites.get(site, root.loops - 1)
        number, self._unfinished = root.loops, True
        root.loops += 1
        self._is_repeat = self._sites.setdefault(site, number) != number
        if self._is_repeat:
            self._warn_once(
                "The loop around this one is not wrapped, so the run ends and starts again at each "
                "of its turns, and a resume runs its other lines again. Wrap it in loop.over too."
            )
        if not driver.is_open:
            driver.open()
            self._saved, self._moving, self._error = driver.saved_place(), {}, None
            self._to_warm = set(self._saved.warm if self._saved else ())
            self._check_ddp()
        saved = self._saved
        if saved and saved.levels[1].number > number:
            self._restore_end_of(number, iterable)
        elif saved and saved.levels[1].number == number:
            root.exits = saved.levels[0].exits
            if not saved.ended or self._has_grown(saved, iterable):
                return self._resume(saved, iterable)
            self._restore()
            console.say("This loop had finished, so it trains nothing.")
            driver.close("finished")
        else:
            return self._begin(number, iterable)
        self._unfinished = False
        return None

    def _begin(self, number: int, iterable: Any) -> Level:
        driver, saved, self._saved = self._driver, self._saved, None
        if saved and not saved.ended:
            raise Diverged("The loop before this one ended with weights that are not finite.")
        level = Level(number, reading.length_of(iterable))
        driver.place = Place([self._root, level], warm=saved.warm if saved else [])
        driver.arrive()
        if number and not self._is_repeat:
            driver.save_soon()
        return level

    def _resume(self, saved: Place, iterable: Any) -> Level:
        driver, level = self._driver, self._matched(saved.levels[1], iterable)
        driver.place = Place([self._root, level], warm=saved.warm)
        if len(saved.levels) > 2:  # first lines that score or export must not see a fresh model
            self._contents.load_state_dict(driver.saved_state())
        return level

    def _has_grown(self, saved: Place, iterable: Any) -> bool:
        longer = isinstance(iterable, Sequence) and len(iterable) > saved.levels[1].turns
        return longer and saved.ended == "exhausted"

    def _matched(self, level: Level, iterable: Any) -> Level:
        """The saved level, if `iterable` can be the one that it went over."""
        length, outermost = reading.length_of(iterable), len(self._driver.place.levels) == 1
        if outermost and isinstance(iterable, Sequence) and len(iterable) > level.turns:
            level.length = length  # a script may ask for more epochs, or fewer
        if level.length != length:
            raise BadInput(
                f"A wrapped loop had {level.length or 'an unknown number of'} items when the run "
                f"was saved, after {level.turns} of them, and now has {length}. Give the script "
                "the data and the batch size that it had, or name another folder."
            )
        level.loops = 0
        return level

    def _restore_end_of(self, number: int, iterable: Any) -> None:
        """The lines between two outermost loops find the state as the first one left it."""
        driver = self._driver
        assert self._saved is not None
        for reader in reversed(driver.kept()):
            place = driver.saved_place(reader)
            if place and place.ended and place.levels[1].number == number:
                if self._has_grown(place, iterable):
                    raise BadInput(
                        "This loop cannot be made longer, because a later one has begun. Branch "
                        f"the run with `steadyrun fork RUN NEW --step {reader.manifest.step}`."
                    )
                reader.verify()
                self._contents.load_state_dict(driver.saved_state(reader))
                driver.step = reader.manifest.step
                break
        else:
            if not self._is_repeat:
                console.warn(
                    "The checkpoint that ended this loop is not here, so the lines between it and "
                    "the next find a later state."
                )
                self._contents.load_state_dict(driver.saved_state())
        self._pass_over(iterable, self._saved.levels[0].exits.get(number))

    def _pass_over(self, iterable: Any, mark: Mark | None) -> None:
        reading.start_workers(iterable)
        if mark:
            self._go_to(mark)

    def _open(self, level: Level, iterable: Any, cleanup: contextlib.ExitStack) -> Iterator[Any]:
        place, parts = self._driver.place, reading.stateful_parts(iterable, self._contents.named)
        key = len(place.levels), level.number
        if self._saved is None or level.opening is None:
            if key in self._to_warm:
                reading.start_workers(iterable)
            details = {"parts": reading.states_of(parts), "warm": reading.is_warm(iterable)}
            level.opening = self._mark() | details
        else:
            if level.opening["warm"]:
                reading.start_workers(iterable)
            reading.set_states(parts, level.opening["parts"])
            self._go_to(level.opening)
        self._to_warm.discard(key)
        iterator = reading.iterate(iterable, cleanup)
        if reading.keeps_workers(iterable) and key not in place.warm:
            place.warm.append(key)
            if reading.draws_at_random(iterable):
                self._warn_once(
                    "Persistent workers carry their generators from epoch to epoch, which cannot "
                    "be saved, and this dataset draws on them. Leave persistent_workers off."
                )
        if self._saved is not None:
            reading.skip(iterable, iterator, level.turns)
            self._moving |= parts
            if level is self._saved.levels[-1]:
                self._restore()
            elif level.mark:
                self._go_to(level.mark)
        return iterator

    def _restore(self) -> None:
        state, self._saved = self._driver.saved_state(), None
        self._contents.load_state_dict(state, reading.in_place(self._moving, state["state"]))
        self._driver.arrive(state)

    def _end_outer_turn(self, level: Level) -> None:
        levels = self._driver.place.levels
        if level not in levels:
            raise Error(
                "A wrapped loop was asked for an item after the loop around it had moved on. "
                "Wrapped loops must nest: write loop.over(zip(a, b)), not a zip of two."
            )
        self._raise_held()
        if self._saved is not None:
            raise self._lost()
        del levels[levels.index(level) + 1 :]  # left while the script still held its iterator
        level.turns, level.loops, level.exits = level.turns + 1, 0, {}
        self._driver.settle()
        if level is levels[1]:
            self._driver.end_epoch()

    def _exhausted(self, level: Level) -> None:
        driver = self._driver
        if self._saved is not None:
            raise reading.ran_out(level.turns, level.turns + 1)
        if level.length is None and driver.just_saved:  # with no turn left, as it turns out
            driver.save_soon()
        self._leave(level, "exhausted")

    def _closed(self, level: Level, depth: int, askers: frames.Askers) -> None:
        """The script has left the `for` statement."""
        if not frames.left_on_purpose(askers):
            file, line = frames.site()[0]
            unseen = Error(f"An exception left the loop, at line {line} of {file}.")
            self._leave_by(self._held or self._error or unseen, depth)
            return
        try:
            if level.loops or self._saved is not None:
                self._end_outer_turn(level)
            else:
                level.turns += 1
                self._driver.stepped(last=True)
            self._leave(level, "left")
        except Exception as error:
            self._leave_by(error, depth)
            if depth == 1:
                console.alert(f"error: {error}", any_rank=True)
            else:
                self._held = error

    def _leave(self, level: Level, how: Any) -> None:
        driver, place = self._driver, self._driver.place
        driver.settle()
        place.levels[-2].note_exit(level.number, self._mark())
        if len(place.levels) > 2:
            place.levels.pop()
            return
        place.ended = how
        driver.finish(keep=not self._is_repeat)
        self._unfinished = False

    def _leave_by(self, error: BaseException, depth: int) -> None:
        """The script may catch the error inside an outer loop, and then all goes on."""
        self._error = error if self._driver.is_open else None
        del self._driver.place.levels[depth:]
        if depth == 1:
            self._saved = self._error = self._held = None
            self._driver.fail(error)

    def _mark(self) -> Mark:
        return self._contents.mark() | {"step": self._driver.step}

    def _go_to(self, mark: Mark) -> None:
        self._contents.go_to(mark)
        self._driver.step = mark["step"]

    def _raise_held(self) -> None:
        held, self._held, self._error = self._held, None, None
        if held:
            raise held

    def _lost(self) -> BadInput:
        return BadInput(
            "The script did not come to the inner loop in which the run was saved. Whatever "
            "decides whether that loop runs must be saved too: keep it in loop.variables."
        )

    def _check_ddp(self) -> None:
        wrappers = [
            m for m in self._contents.modules.values() if isinstance(m, DistributedDataParallel)
        ]
        if self._driver.world.size > 2 and not all(m.find_unused_parameters for m in wrappers):
            self._warn_once(
                "DDP regroups its gradients after its first step, so with more than two processes "
                "a resume rounds differently. Give it find_unused_parameters=True."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            console.warn(message)
