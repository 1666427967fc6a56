"""One rank's trouble ends them all, with its cause."""

import os
import signal

import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.runtime.world import World
from tests import support, toy
from tests.ranks import sentences
from tests.ranks.sentences import Model, rank, task, train

pytestmark = pytest.mark.slow


def failing_hook(folder):
    def fail(run):
        if rank() == 1:
            raise ValueError("no such colour")

    def agree_at_end(run, event):
        if isinstance(event, sr.events.End):
            print("agreed:", run.agree(False))

    train(folder, steps=9, hooks={"fail": toy.on_step(3, fail), "end": agree_at_end})


def test_an_exception_in_one_ranks_hook_ends_all_and_names_it(tmp_path, ranks):
    world = ranks(3, failing_hook, tmp_path / "run")
    assert world.wait() == [1, 1, 1]
    message = "Rank 1 failed: ValueError: no such colour"
    assert support.journal(tmp_path / "run", "end")[-1]["message"] == message
    assert world.output.count(f"PeerLost: {message}") == 2
    assert world.output.count("agreed: False") == 3


def failing_pass(folder, mode):
    def loss(model, batch):
        if rank() == 1:
            torch.empty(1 << 60, dtype=torch.uint8)
        return sentences.next_word(model, batch)

    train(folder, tasks=task(loss), parallel=mode, steps=9)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_rank_out_of_memory_frees_those_waiting_for_its_gradients(tmp_path, ranks, mode):
    assert ranks(2, failing_pass, tmp_path / "run", mode).wait() == [1, 1]
    message = support.journal(tmp_path / "run", "end")[-1]["message"]
    assert message.startswith("Rank 1 failed: Out of memory on cpu.")
    assert "--micro-batch-size" in message
    assert "--recompute" in message


def dying_in_the_last_save(folder):
    def arm(run):
        if rank() == 1:
            from steadyrun.store import tensor_file

            tensor_file.write = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)

    train(folder, parallel="fsdp", steps=4, hooks={"arm": toy.on_step(4, arm)})


def test_a_rank_that_dies_while_saving_commits_nothing_and_holds_nobody(tmp_path, ranks):
    assert ranks(2, dying_in_the_last_save, tmp_path / "run").wait() == [1, -signal.SIGKILL]
    assert support.saved_bytes(tmp_path / "run")[0] == 0


def with_a_command(folder):
    hooks = {"pause": toy.on_step(2, lambda run: run.send("pause"))}
    run = sentences.build(folder, steps=4, hooks=hooks, save_every=2)

    @run.command
    def brittle(run):
        if rank() == 1:
            raise OSError("not here")

    return sentences.fit(run).step


def test_a_command_that_fails_on_one_rank_is_refused_by_all(tmp_path, ranks):
    world = ranks(2, with_a_command, run := tmp_path / "run")
    world.until(lambda: support.journal(run, "command"))
    with pytest.raises(sr.BadInput, match="not here"):
        sr.send(run, "brittle")
    sr.send(run, "save")
    sr.send(run, "rewind", 2)
    sr.send(run, "continue")
    assert world.results() == [4, 4]


def refusals(parent):
    scalar = Model()
    scalar.temperature = nn.Parameter(torch.tensor(1.0))
    train(parent / "taken", steps=1)
    starts = [
        {"folder": parent / "a", "model": scalar, "parallel": "fsdp"},
        {"folder": parent / "b", "model": Model(sparse=True), "parallel": "fsdp"},
        {"folder": parent / "c", "device": "xla"},
        {"folder": parent / "taken", "seed": 1},
    ]
    messages = []
    for options in starts:
        with pytest.raises(sr.BadInput) as caught:
            train(steps=2, **options)
        messages.append(str(caught.value))
    return messages


def test_every_rank_refuses_what_cannot_work(tmp_path, ranks):
    first, second = ranks(2, refusals, tmp_path).results()
    assert first == second
    causes = ("scalar temperature", "sparse", "one process", "another run")
    assert all(cause in message for cause, message in zip(causes, first, strict=True)), first


def gather_sizes(cases):
    world = World.join("cpu")
    return [world.gather(bytes([rank() + 1]) * sizes[rank()]) for sizes in cases]


def test_values_of_any_size_are_gathered(ranks):
    cases = [(0, 0, 0), (9000, 1, 2), (1, 9000, 2), (600, 1, 70000)]
    cases += [(size, 1, 1) for size in range(480, 510)]  # around the size of one frame
    expected = [[bytes([n + 1]) * size for n, size in enumerate(sizes)] for sizes in cases]
    assert ranks(3, gather_sizes, cases).results() == [expected] * 3
