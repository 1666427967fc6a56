"""Train PyTorch models in runs that can be killed, steered and trusted.

The names in `__all__` are the public API; every other module is private. They are imported on
first use, so that `send` and `status` do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyrun.base.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from steadyrun import events as events
    from steadyrun import shares as shares
    from steadyrun.config import Config as Config
    from steadyrun.control.send import send as send
    from steadyrun.control.status import status as status
    from steadyrun.errors import BadInput as BadInput
    from steadyrun.errors import Damaged as Damaged
    from steadyrun.errors import Diverged as Diverged
    from steadyrun.errors import Error as Error
    from steadyrun.errors import Interrupted as Interrupted
    from steadyrun.hooks.mirror import Mirror as Mirror
    from steadyrun.hooks.notify import Notify as Notify
    from steadyrun.hooks.profile import Profile as Profile
    from steadyrun.hooks.track import Track as Track
    from steadyrun.hooks.wrappers import every as every
    from steadyrun.hooks.wrappers import reporting as reporting
    from steadyrun.loop.loop import Loop as Loop
    from steadyrun.recipes.launch.api import export as export
    from steadyrun.recipes.launch.api import load as load
    from steadyrun.recipes.launch.api import train as train
    from steadyrun.recipes.lm.engine import generate as generate
    from steadyrun.restore.fork import fork as fork
    from steadyrun.restore.warm_start import WarmStart as WarmStart
    from steadyrun.restore.weights import Weights as Weights
    from steadyrun.restore.weights import load_weights as load_weights
    from steadyrun.run.run import Hook as Hook
    from steadyrun.run.run import Result as Result
    from steadyrun.run.run import Run as Run
    from steadyrun.runtime.devices import pick_device as pick_device
    from steadyrun.session.identity import About as About
    from steadyrun.step.evaluator import evaluate as evaluate
    from steadyrun.step.task import Eval as Eval
    from steadyrun.step.task import Task as Task
    from steadyrun.store.folder import read_assets as read_assets
    from steadyrun.store.folder import read_settings as read_settings
    from steadyrun.tools.follow import follow as follow

_MODULES = ("events", "shares")
_HOMES = {
    "config": ("Config",),
    "control.send": ("send",),
    "control.status": ("status",),
    "errors": ("BadInput", "Damaged", "Diverged", "Error", "Interrupted"),
    "hooks.mirror": ("Mirror",),
    "hooks.notify": ("Notify",),
    "hooks.profile": ("Profile",),
    "hooks.track": ("Track",),
    "hooks.wrappers": ("every", "reporting"),
    "loop.loop": ("Loop",),
    "recipes.launch.api": ("export", "load", "train"),
    "recipes.lm.engine": ("generate",),
    "restore.fork": ("fork",),
    "restore.warm_start": ("WarmStart",),
    "restore.weights": ("Weights", "load_weights"),
    "run.run": ("Hook", "Result", "Run"),
    "runtime.devices": ("pick_device",),
    "session.identity": ("About",),
    "step.evaluator": ("evaluate",),
    "step.task": ("Eval", "Task"),
    "store.folder": ("read_assets", "read_settings"),
    "tools.follow": ("follow",),
}

if not TYPE_CHECKING:
    __all__ = sorted([*_MODULES, *(name for names in _HOMES.values() for name in names)])

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
