"""The warning names what changes and is not saved, and correct scripts stay quiet."""

import re
import runpy
import textwrap

import pytest

import steadyrun as sr
from tests.proof import culprits

pytestmark = pytest.mark.long

PREAMBLE = """
import collections, copy, itertools, math, random, time
import numpy as np, torch, steadyrun as sr
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

class Meter:
    def __init__(self):
        self.sum = 0.0
    def update(self, value):
        self.sum += value

class Cached(torch.utils.data.Dataset):
    def __init__(self, rng=None):
        self.cache, self.rng = {}, rng
    def __len__(self):
        return 12
    def __getitem__(self, index):
        noise = self.rng.random() if self.rng else 0
        return self.cache.setdefault(index, torch.full((2,), float(index))) + noise

def train(scale=1.0):
    optimizer.zero_grad()
    loss = model(x).square().mean() * scale
    loss.backward()
    optimizer.step()
    return loss

model, loader = nn.Linear(2, 1), DataLoader(Cached(), 2)
optimizer = torch.optim.Adam(model.parameters())
loop = sr.Loop(folder, state={"model": model, "optimizer": optimizer})
"""


def named(capsys):
    lists = re.findall(r"would differ: (.*?)\. Name it", said := capsys.readouterr().err)
    assert "Could not look" not in said
    return [name for listed in lists for name in listed.split(", ")]


def play(tmp_path, before="", first="", body="train()", after="", behind=""):
    def block(text, depth):
        return textwrap.indent(text or "pass", "    " * depth)

    lines = [PREAMBLE, before, "for epoch in loop.over(range(3)):", block(first, 1)]
    lines += ["    for i, x in loop.enumerate(loader):", block(body, 2), block(after, 1), behind]
    (script := tmp_path / "script.py").write_text("\n".join(lines))
    runpy.run_path(str(script), {"folder": tmp_path / "run"})


@pytest.mark.parametrize("front", ["run", "loop"])
@pytest.mark.parametrize(("kind", "name"), culprits.NAMES.items())
def test_each_kind_of_unsaved_state_is_named_once(tmp_path, capsys, front, kind, name):
    culprits.main(front, kind, tmp_path)
    saved_anyway = (front, kind) == ("loop", "inner")
    assert named(capsys) == ([] if saved_anyway else [name])


@pytest.mark.parametrize("front", ["run", "loop"])
@pytest.mark.parametrize("kind", ["none", "buffer", "generator", "teacher", "scheduler"])
def test_once_it_is_in_the_state_nothing_is_said(tmp_path, capsys, front, kind):
    culprits.main(front, kind, tmp_path, named=True)
    assert named(capsys) == []


@pytest.mark.parametrize("front", ["run", "loop"])
@pytest.mark.parametrize("pattern", ["model.calls", "model.c*", "model", "*"])
def test_a_name_can_be_excused(tmp_path, capsys, front, pattern):
    culprits.main(front, "counter", tmp_path, about=sr.About(unsaved=[pattern]))
    assert named(capsys) == []


FORGETFUL = {
    "gains": {
        "first": "values = [model(x).item() for x in torch.ones(6, 2)]\ngains = np.array(values)",
        "body": "train(gains[i])",
    },
    "n": {
        "before": "n = 0",
        "body": "n += 1\nfor g in optimizer.param_groups: g['lr'] = 1 / n\ntrain()",
    },
    "hidden": {
        "first": "hidden = torch.ones(1)",
        "body": "hidden = hidden + train(hidden).detach()",
    },
    "lr": {"before": "lr = 1.0", "body": "train(lr)", "after": "if epoch: lr /= 2"},
    "best": {
        "before": "best = 9.0",
        "after": "if -epoch < best:\n  best = -epoch\n  torch.save(1, folder / 'b.pt')",
    },
    "memory": {
        "before": "memory = collections.deque()",
        "body": "memory.append(i)\ntrain(random.choice(memory))",
    },
    "batches": {"before": "batches = itertools.cycle(range(3))", "body": "train(next(batches))"},
    "calls": {
        "before": "calls = 0\ndef count():\n  global calls\n  calls += 1\n  return calls",
        "body": "train(count())",
    },
    "stats['n']": {"before": "stats = {'n': 0}", "body": "stats['n'] += 1\ntrain(stats['n'])"},
    "loader.dataset.rng": {"before": "loader = DataLoader(Cached(random.Random(0)), 2)"},
    "loader.generator": {
        "before": "loader = DataLoader(Cached(), 2, True, generator=torch.Generator())"
    },
    "scheduler": {
        "before": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)",
        "after": "scheduler.step()",
    },
    "ema": {
        "before": "ema = copy.deepcopy(model)",
        "body": "train()\nema.weight.data.lerp_(model.weight.data, 0.5)",
    },
    "other": {
        "before": "other = torch.optim.Adam(model.parameters())",
        "body": "train()\nother.step()",
    },
}


@pytest.mark.parametrize("name", FORGETFUL)
def test_what_a_loop_carries_from_turn_to_turn_is_named(tmp_path, capsys, name):
    play(tmp_path, **FORGETFUL[name])
    assert named(capsys) == [name]


CORRECT = {
    "a name assigned in a test": {"body": "if (n := i + 1) > 1:\n  train(n)"},
    "a name assigned in a call": {"body": "train(n := i + 1)\ntrain(n)"},
    "a score ahead of the epoch": {"first": "score = model(torch.ones(2))\nprint(score)"},
    "a printed sum": {
        "first": "total, seen = 0.0, 0",
        "body": "total += train().item() * len(x)\nseen += len(x)\nif i: print(total / seen)",
        "after": "mean = total / seen\nprint(f'{math.exp(-mean):.2f}')\nloop.log(mean=mean)",
    },
    "a history": {
        "before": "losses = []",
        "body": "losses.append(train().item())",
        "behind": "print(np.mean(losses))",
    },
    "a printed best": {
        "before": "best = 0",
        "after": "if epoch > best:\n  best = epoch\n  print(best)",
    },
    "a meter": {
        "before": "meter = Meter()",
        "body": "meter.update(train().item())",
        "after": "print(meter.sum)",
    },
    "the clock": {
        "before": "last = time.time()",
        "body": "train()\nif time.time() - last > 99: break\nlast = time.time()",
    },
    "a bar": {
        "before": "bar = tqdm(disable=True)",
        "body": "bar.set_postfix(loss=train())\nbar.update(1)",
    },
    "an order drawn for each epoch": {
        "first": "order = torch.randperm(6)",
        "body": "train(order[i])",
    },
    "a temperature": {"first": "model.heat = 1 / (1 + epoch)", "body": "train(model.heat)"},
    "variables": {
        "before": "v = loop.variables(n=0, h=torch.zeros(1))",
        "body": "v.n += 1\nv.h = v.h + 1\ntrain(v.n * v.h)",
    },
    "aliases of what is saved": {
        "before": "weights, groups = list(model.parameters()), optimizer.param_groups\n"
        "wrapper = nn.Sequential(model)",
        "body": "groups[0]['lr'] = 1 / (i + 1)\ntrain(wrapper(x).sum().item())\n"
        "nn.utils.clip_grad_norm_(weights, 1)",
    },
    "a frozen teacher": {
        "before": "teacher = copy.deepcopy(model)",
        "body": "train(teacher(x).sum().item())",
    },
    "an inner loop's last value": {
        "body": "for k in range(2):\n  loss = train()\ntrain(loss.item())"
    },
}


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_script_raises_no_alarm(tmp_path, capsys, case):
    play(tmp_path, **CORRECT[case])
    assert named(capsys) == []


def test_a_hook_of_a_loop_is_looked_into_unless_it_only_reports(tmp_path, capsys):
    class Decay:
        factor = 1.0

        def __call__(self, loop, event):
            self.factor *= 0.9

    hooks = {"decay": Decay(), "shown": sr.reporting(Decay())}
    for _ in sr.Loop(tmp_path, state={}, hooks=hooks).over(range(3)):
        pass
    assert named(capsys) == ["hooks['decay'].factor"]


def test_an_object_that_cannot_be_looked_at_does_not_end_the_run(tmp_path, capsys):
    hostile = "class Odd(dict):\n  def items(self): raise OSError('no')\nodd = Odd(a=1)"
    play(tmp_path, before=hostile, body="train(odd['a'])")
    assert capsys.readouterr().err.count("Could not look for unsaved state") == 1
    assert sr.status(tmp_path / "run").state == "finished"
