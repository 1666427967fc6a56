"""Toy runs with a mirror."""

import steadyrun as sr
from tests import toy
from tests.durability import disk
from tests.support import wait_until

SETTINGS = {"steps": 12, "save_every": 3, "keep": 1}


def mirrored(folder, url, **options):
    mirror = url if isinstance(url, sr.Mirror) else sr.Mirror(url)
    hooks = {"mirror": mirror, **options.pop("hooks", {})}
    return toy.run(folder, hooks=hooks, **SETTINGS | options)


def in_step_with(copy):
    """Hooks that let no save overtake the mirror."""
    return {"wait": sr.every(1, lambda run, event: await_save(run, copy))}


def stop_at(step):
    return {"stop": toy.on_step(step, lambda run: run.send("stop"))}


def names(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def steps(folder):
    return [int(name[5:13]) for name in names(folder) if name.startswith("step-")]


def held(copy):
    """The bytes of a mirror's files."""
    return {k: v for k, v in disk.contents(copy).items() if not k.startswith(".")}


def await_save(run, copy):
    """From a hook: wait until the mirror's index names the last save."""
    (checkpointer := run._trainer.session.checkpointer).wait()
    step = checkpointer.last["step"]
    index = copy / "checkpoints/index.json"
    wait_until(lambda: index.exists() and f"step-{step:08}" in index.read_text())
