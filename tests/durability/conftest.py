import pytest

from steadyrun.store import plot
from tests.durability.processes import Child, allow_for_a_slow_machine


@pytest.fixture(autouse=True, scope="module")
def quick_plot():
    """Drawing takes longer than all the rest of a tiny run. Its file is still written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plot, "draw", lambda folder: b"picture")
        yield


@pytest.fixture(autouse=True, scope="module")
def slow_machine():
    with pytest.MonkeyPatch.context() as patch:
        allow_for_a_slow_machine(patch.setattr)
        yield


@pytest.fixture
def child(tmp_path):
    """Call a module's function in a new process. What still runs at the end is killed."""
    started = []

    def start(function, *args, **options):
        started.append(Child(tmp_path / f"child-{len(started)}.txt", function, args, options))
        return started[-1]

    yield start
    for process in started:
        process.kill_group()
