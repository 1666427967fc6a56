import errno

import pytest

from steadyrun.store import metrics, tensorboard
from steadyrun.store.folder import Folder
from tests.durability import disk


def write(folder, start, steps, padding=0):
    curve = metrics.MetricsFile(folder, start, {"step": start})
    for step in steps:
        curve.write({"step": step, "text": "x" * padding})
    return curve


def steps(path):
    return [row["step"] for row in metrics.read(path)]


@pytest.mark.parametrize("padding", [0, 40_000, 150_000])
def test_a_resume_sets_later_rows_aside(tmp_path, padding):
    write(folder := Folder(tmp_path), 0, range(1, 7), padding)
    write(folder, 3, [4])
    assert steps(folder.metrics) == [0, 1, 2, 3, 4]
    assert steps(folder.aside / "metrics.jsonl") == [4, 5, 6]


def test_the_rows_set_aside_stay_bounded(tmp_path):
    folder = Folder(tmp_path)
    for turn in range(1, 30):
        write(folder, 0, [turn], 100_000)
    assert (folder.aside / "metrics.jsonl").stat().st_size < 1_300_000
    assert steps(folder.aside / "metrics.jsonl") == list(range(18, 29))


@pytest.mark.parametrize("synced", [False, True])
def test_a_second_row_for_a_step_replaces_the_first(tmp_path, synced):
    curve = write(folder := Folder(tmp_path), 0, [1, 2], 50)
    if synced:
        curve.sync()
    with disk.failing(tmp_path, lambda operation: True):
        curve.write({"step": 2, "loss": 1.0})
        curve.write({"step": 2, "loss": float("nan")})
    curve.write({"step": 3})
    assert list(metrics.read(folder.metrics))[2:] == [{"step": 2, "loss": None}, {"step": 3}]


def test_rows_that_a_failed_sync_dropped_are_written_again(tmp_path):
    """Linux forgets what it could not write, and the next sync then succeeds."""
    (curve := write(folder := Folder(tmp_path), 0, [1])).sync()
    durable = folder.metrics.read_bytes()
    curve.write({"step": 2})
    with disk.failing(tmp_path, lambda op: op.name == "fsync", errno.EIO), pytest.raises(OSError):
        curve.sync()
    folder.metrics.write_bytes(durable.ljust(folder.metrics.stat().st_size, b"\0"))
    curve.sync()
    assert steps(folder.metrics) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("resumed", [0, 4, 5, 9])
def test_tensorboard_has_each_step_once_across_spans_an_outage_and_a_resume(
    tmp_path, monkeypatch, resumed
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def log(start, stop):
        curve = metrics.MetricsFile(folder, start, {"step": start, "loss": 1.0})
        events = tensorboard.TensorBoardWriter(folder, start)
        for step in range(start + 1, stop):
            with disk.failing(tmp_path, lambda operation, down=3 <= step <= 5: down):
                curve.write(row := {"step": step, "loss": 1.0})
                events.write(row)

    monkeypatch.setattr(tensorboard, "_ROWS_PER_FILE", 4)
    folder = Folder(tmp_path)
    log(0, 11)
    log(resumed, 14)
    points = EventAccumulator(str(folder.tensorboard)).Reload().Scalars("loss")
    assert [point.step for point in points] == list(range(14))


@pytest.mark.parametrize("read_as", [0, 3, 9, 11, 77])
@pytest.mark.parametrize("damaged", range(6, 16))
def test_one_damaged_step_neither_doubles_nor_loses_other_rows(tmp_path, damaged, read_as):
    rows = [{"step": read_as if step == damaged else step, "was": step} for step in range(16)]
    (folder := Folder(tmp_path)).metrics.write_bytes(b"".join(map(metrics.encode, rows)))
    metrics.MetricsFile(folder, 10, {})
    left = [row["was"] for row in metrics.read(folder.metrics) if row["was"] != damaged]
    assert left == [step for step in range(10) if step != damaged]
