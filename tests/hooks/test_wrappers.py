import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, rows


def test_a_hook_hears_typed_events_in_order(tmp_path):
    heard = []
    hooks = {"all": lambda run, event: heard.append(f"{type(event).__name__} {event.step}")}
    toy.run(tmp_path, steps=2, evals=toy.val(), hooks=hooks).fit()
    assert list(dict.fromkeys(heard)) == [
        *("Opening 0", "Start 0", "Evaluated 0", "NewBest 0", "Logged 0", "Saved 0"),
        *("Step 1", "Logged 1", "Step 2", "Evaluated 2", "NewBest 2", "Logged 2", "Saved 2"),
        "End 2",
    ]


def test_every_goes_by_steps_or_by_time_and_hooks_can_log(tmp_path):
    hooks = {
        name: sr.every(interval, lambda run, event, name=name: run.log({name: event.step}))
        for name, interval in {"three": 3, "often": "1ms", "rarely": "1h", "no": "never"}.items()
    }
    toy.run(tmp_path, steps=7, hooks=hooks, log_every="never", delay=0.002).fit()
    logged = {name: [row[name] for row in rows(tmp_path) if name in row] for name in hooks}
    assert set(logged.pop("often")) >= set(range(2, 8))
    assert logged == {"three": [3, 6], "rarely": [], "no": []}


def test_a_hooks_exception_ends_the_run_unless_it_only_reports(tmp_path, capsys):
    broken = sr.every(2, lambda run, event: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        toy.run(tmp_path, steps=9, hooks={"broken": broken}).fit()
    assert (sr.status(tmp_path).state, sr.status(tmp_path).step) == ("failed", 2)
    assert toy.run(tmp_path, steps=9, hooks={"broken": sr.reporting(broken)}).fit().step == 9
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


@pytest.mark.slow
def test_traces_and_the_graph_are_written_and_change_nothing(tmp_path, capsys):
    hooks = {
        "profile": sr.Profile(5, graph=True),
        "ask": toy.on_step(1, lambda r: r.send("profile")),
    }
    toy.run(tmp_path / "traced", steps=7, hooks=hooks).fit()
    traces = sorted((tmp_path / "traced" / "traces").iterdir())
    assert [path.name for path in traces] == ["step-00000002.json", "step-00000006.json"]
    assert "aten::addmm" in {
        e.get("name") for e in json.loads(traces[0].read_bytes())["traceEvents"]
    }
    assert "Top operators of step 2" in capsys.readouterr().err
    graph = EventAccumulator(str(tmp_path / "traced" / "tensorboard" / "graph")).Reload().Graph()
    assert "aten::tanh" in {node.op for node in graph.node}
    toy.run(tmp_path / "plain", steps=7).fit()
    assert_identical(tmp_path / "traced", tmp_path / "plain")
