"""Run a script with `Loop`, and as it was before it had one."""

import builtins
import os
import random
import signal
import threading
import types

import numpy as np
import torch
from torch import nn

import steadyrun as sr
from steadyrun.loop import optimizers
from steadyrun.proof.digests import digest


class NoLoop:
    """Takes the changed lines back: what is left is the plain script."""

    step = None
    over, enumerate = staticmethod(lambda iterable: iterable), staticmethod(builtins.enumerate)
    variables = types.SimpleNamespace

    def __init__(self, *args, **options):
        pass

    def log(self, *args, **values):
        pass


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def bits(names):
    """Prints of a script's models, optimizers and tensors `w`, and of its next random numbers."""
    things = {k: v for k, v in names.items() if isinstance(v, nn.Module | torch.optim.Optimizer)}
    states = {k: thing.state_dict() for k, thing in (things | optimizers.find(things)).items()}
    states["w"] = names.get("w")
    states["v"] = dict(sorted(vars(names["v"]).items())) if "v" in names else None
    states["draws"] = random.random(), np.random.rand(), torch.rand(1)
    return {name: digest(state) for name, state in states.items()}


def doomed(save_every, kill_after, delay):
    """A `Loop` whose process is killed `delay` seconds after it has logged step `kill_after`."""

    class Doomed(sr.Loop):
        def __init__(self, folder, **options):
            super().__init__(folder, save_every=save_every, log_every=1, **options)

        def log(self, **values):
            super().log(**values)
            if kill_after is not None and self.step == kill_after:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            elif kill_after is not None and self.step > kill_after + 2:
                threading.Event().wait()

    return Doomed
