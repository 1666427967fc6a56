"""Random nestings, kinds of iterable and kill points: the bits are those of the plain script."""

import os
import random
import signal

import numpy as np
import pytest
import torch

import steadyrun as sr
from tests.loop.scripts import NoLoop, bits, seed
from tests.support import curve

pytestmark = pytest.mark.long

ITERABLES = (
    "range({n})",
    "torch.randperm({n})",
    "torch.utils.data.DataLoader(Noisy({n} * 2 + 1), 2, shuffle=True, collate_fn=sum)",
    "(random.random() for _ in range({n}))",
    "iter(rng.permutation({n}).tolist())",
)


class Noisy:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + np.random.rand()


class Kill(BaseException):
    pass


def loop_lines(dice, name, used, depth):
    """A loop whose every line stirs its item, and what outer turns drew, into the state."""
    used = [*used, f"i{name}", f"float(x{name})"]
    stir = f"stir({' + '.join(used)})"
    body = [f"d{name} = draw()", stir]
    if inner := dice.choice((0, 1, 1, 2)) if depth < 3 else 0:
        for number in range(inner):
            lines = loop_lines(dice, f"{name}{number}", [*used, f"d{name}"], depth + 1)
            if dice.random() < 0.25:  # only some turns hold a loop
                lines = [f"if i{name} % 2:", *(f"    {line}" for line in lines)]
            body += [*lines, f"d{name} += draw()", stir]
    if dice.random() < 0.3:
        body += ["if draw() < 1.5:", "    break"]
    iterable = dice.choice(ITERABLES).format(n=dice.choice((0, 1, 2, 3, 3, 4, 4, 5)))
    return [f"for i{name}, x{name} in loop.enumerate({iterable}):", *(f"    {b}" for b in body)]


def program(dice):
    lines = ["between = 0"]
    for number in range(dice.choice((1, 1, 2, 3))):
        lines += [
            *loop_lines(dice, str(number), ["between"], 1),
            "between = float(w.sum()) + draw()",
        ]
    return "\n".join(lines)


def play(source, make, die=lambda: None):
    seed()
    w, rng = torch.zeros(3, dtype=torch.float64), np.random.default_rng(1)
    loop = make({"w": w, "rng": rng})
    v = loop.variables(count=0)

    def draw():
        return random.random() + np.random.rand() + torch.rand(()).item() + rng.random()

    def stir(value):
        v.count += 1
        w.add_(value + draw() * torch.arange(3) + v.count).sin_()
        die()
        loop.log(loss=w[0])

    names = {**globals(), **locals()}
    exec(compile(source, "<script>", "exec"), names)
    return bits(names), names["between"]


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.slow] if n >= 8 else []) for n in range(32)]
)
def test_any_nesting_ends_with_the_plain_bits_however_it_is_killed(tmp_path, capsys, number):
    dice = random.Random(number)
    source, calls = program(dice), []
    expected = play(source, NoLoop, lambda: calls.append(1))

    def make(folder, **options):
        return lambda state: sr.Loop(tmp_path / folder, state=state, log_every=1, **options)

    assert play(source, make("straight")) == expected, source
    for _ in range(4):
        countdown = [dice.randint(1, max(len(calls) // 2, 1)), dice.random() < 0.5]

        def die(countdown=countdown):
            countdown[0] -= 1
            if countdown[0] == 0 and countdown[1]:
                raise Kill
            if countdown[0] == 0 and callable(signal.getsignal(signal.SIGTERM)):
                os.kill(os.getpid(), signal.SIGTERM)

        try:
            outcome = play(source, make("killed", save_every=dice.randint(1, 5)), die)
        except (Kill, sr.Interrupted):
            continue
        assert outcome == expected, source
    assert play(source, make("killed")) == expected, source
    assert curve(tmp_path / "killed") == curve(tmp_path / "straight"), source
    assert "differs" not in capsys.readouterr().err
