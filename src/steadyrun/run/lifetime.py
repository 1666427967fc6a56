"""From the lock to the last word: what surrounds the loop, however it ends."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from steadyrun import console, events, files, lifeline
from steadyrun.config import Config
from steadyrun.control import status
from steadyrun.data.batches import to_device
from steadyrun.errors import BadInput, Diverged, Error
from steadyrun.run import loop, start
from steadyrun.run.task import sort_result
from steadyrun.run.trainer import Ending, Trainer
from steadyrun.store import plot
from steadyrun.world import PeerLost, autocast

_FAILURE = ".failed-rank"  # followed by the rank; tells the others why it left
_LAST_SAVE_SECONDS = 600
_NO_MEMORY = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")  # MPS, CPU, XLA


def live(trainer: Trainer) -> Ending:
    with (
        start.locked(trainer),
        contextlib.closing(trainer.feed),
        contextlib.closing(trainer.watcher),
    ):
        _forget_failures(trainer)
        with _explaining(trainer, quiet=BadInput):  # a refused start changes nothing
            start.start(trainer)
        try:
            with _explaining(trainer):
                ending = _train(trainer)
                _end(trainer, ending)
        except Exception as error:
            _fail(trainer, error)
            raise
        finally:
            trainer.saver.writer.abandon()
    if not trainer.steering.exit_status:  # else time is short, and the script will not go on
        trainer.parallel.release()
    return ending


def _train(trainer: Trainer) -> Ending:
    with trainer.log.display.showing():
        trainer.emit(events.Start(trainer.progress.step))
        _try_other_tasks(trainer)
        if trainer.setup.config.debug == "start":
            trainer.debug()
        with lifeline.watched():
            ending = loop.train(trainer)
            trainer.saver.wait()
    return ending


@contextlib.contextmanager
def _explaining(trainer: Trainer, quiet: type[Error] = PeerLost) -> Iterator[None]:
    """Make an error clearer, and leave word of it for the ranks that will find this one gone."""
    try:
        yield
    except Exception as error:
        explained = explain(trainer, error)
        if _is_own_failure(trainer, explained) and not isinstance(explained, quiet):
            note = trainer.folder.path / f"{_FAILURE}{trainer.world.rank}"
            message = _message(trainer, explained)
            if not isinstance(explained, Error):  # a bare traceback does not name its rank
                console.say(message, any_rank=True)
            with contextlib.suppress(OSError):
                files.write(note, message.encode(errors="replace"), durable=False)
        if explained is error:
            raise
        raise explained from error


def _is_own_failure(trainer: Trainer, error: BaseException) -> bool:
    return trainer.world.size > 1 and not isinstance(error, PeerLost | Diverged)


def _message(trainer: Trainer, error: BaseException) -> str:
    message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    own = _is_own_failure(trainer, error)
    return f"Rank {trainer.world.rank} failed: {message}" if own else message


@contextlib.contextmanager
def machine(config: Config, device: torch.device) -> Iterator[None]:
    """Set torch's global switches for training, and put them back afterwards."""
    with contextlib.ExitStack() as undo:
        if config.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(config.threads)
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            matmul = torch.backends.cuda.matmul
            undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
            if config.deterministic:  # it picks kernels by timing them
                cudnn = torch.backends.cudnn
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = False
        wanted = config.deterministic and device.type in ("cpu", "cuda")
        if wanted and not torch.are_deterministic_algorithms_enabled():
            # On a CPU too: the gradient of `table[indices]` is summed by racing threads. The public
            # switch would import the whole compiler, and fill every new tensor with NaN.
            undo.callback(torch._C._set_deterministic_algorithms, False)
            fill = torch._C._get_deterministic_fill_uninitialized_memory()
            undo.callback(torch._C._set_deterministic_fill_uninitialized_memory, fill)
            torch._C._set_deterministic_algorithms(True, warn_only=device.type == "cpu")
            torch._C._set_deterministic_fill_uninitialized_memory(False)
        undo.enter_context(torch.enable_grad())
        yield


def _try_other_tasks(trainer: Trainer) -> None:
    """A task whose turn comes hours from now should show a wrong loss or batch at once."""
    if len(trainer.setup.tasks) == 1 or trainer.progress.step:
        return
    device = trainer.world.device
    for name, task in trainer.setup.tasks.items():
        if (batch := trainer.feed.sources[name].peek()) is not None:
            with trainer.scoring_weights(), autocast(trainer.plan.config.precision, device):
                moved = to_device(batch, device)
                means, _ = sort_result(trainer.parallel.call(lambda m: task.loss(m, moved)))  # noqa: B023
            if "loss" not in means:
                raise BadInput(f'Expected the key "loss" from the task {name!r}.')


def _end(trainer: Trainer, ending: Ending) -> None:
    folder, step, best = trainer.folder, trainer.progress.step, trainer.best
    if trainer.world.is_chief and ending == "finished":
        files.persist(lambda: plot.save(folder), "save the plot")
    message = ""
    if ending == "finished" and best.out_of_patience(trainer.plan.config):
        message = f"{best.metric} has not improved in {best.misses} evaluations"
    trainer.journal.append("end", step, state=ending, message=message)
    trainer.emit(events.End(step, ending))
    trainer.log.flush()
    files.persist(trainer.log.sync, f"write {folder.metrics}")
    _publish(trainer, ending, message)
    summary = f"{ending.capitalize()} at step {step}{f': {message}' if message else ''}."
    if best.step is not None:
        summary += f" Best {best.metric}: {best.score:.5g}, at step {best.step}."
    console.say(f"{summary} Saved in {folder}.")


def _fail(trainer: Trainer, error: BaseException) -> None:
    """Record why. Nothing is saved: the update may be half applied."""
    step, message = trainer.log.reading().step, _message(trainer, error)
    world = trainer.world = trainer.world.alone()
    if world.size == 1:  # a save in hand is of an earlier, sound step
        trainer.saver.writer.wait(until=time.monotonic() + _LAST_SAVE_SECONDS)
    trainer.log.flush()
    trainer.journal.append("end", step, state="failed", message=message)
    for name, hook in trainer.setup.hooks.items():
        try:
            hook(trainer.handle, events.End(step, "failed", error))
        except Exception as second:
            console.warn(f"The hook {name} failed as well: {second!r}")
    _publish(trainer, "failed", message)


def _publish(trainer: Trainer, state: status.State, message: str) -> None:
    if not trainer.world.is_chief:
        return
    trainer.watcher.close()
    last = replace(trainer.status(), state=state, message=message, seconds_left=None)

    def write() -> None:
        status.publish(trainer.folder, last, durable=True)
        for command, answer in trainer.steering.answers_at_end if state != "failed" else ():
            trainer.watcher.inbox.answer(command, answer)

    files.persist(write, f"write {trainer.folder.status}")


def explain(trainer: Trainer, error: Exception) -> Exception:
    """A clearer error for the failures that have a known remedy."""
    text = str(error)
    if isinstance(error, RuntimeError) and (
        isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _NO_MEMORY)
    ):
        return Error(
            f"Out of memory on {trainer.world.device}. Lower --micro-batch-size, which leaves the "
            "batch as it is, or for a language model add --recompute."
        )
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in text:
        return BadInput(
            f"{text.partition(' does not')[0]} cannot repeat its bits on this device. "
            "To train without that promise, add --no-deterministic."
        )
    if trainer.world.size > 1:
        lost = isinstance(error, PeerLost | torch.distributed.DistError) or "gloo" in text
        if lost and isinstance(error, PeerLost | RuntimeError):
            notes = sorted(trainer.folder.path.glob(f"{_FAILURE}*"))
            return PeerLost(notes[0].read_text() if notes else "Another rank has died.")
    return error


def _forget_failures(trainer: Trainer) -> None:
    if trainer.world.is_chief:
        for note in trainer.folder.path.glob(f"{_FAILURE}*"):
            note.unlink(missing_ok=True)
