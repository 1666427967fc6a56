import compileall
import gc
import itertools
import os
from pathlib import Path

import pytest

from tests import support

# Tiny models gain nothing from threads, and test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--no-plots",
        action="store_true",
        help="draw only in tests marked `plots`: a picture takes longer than a tiny run",
    )


def pytest_sessionstart(session):
    # Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package.
    compileall.compile_dir(support.ROOT / "src", quiet=1)


def pytest_collection_finish(session):
    gc.freeze()  # what the imports made stays, and a full collection would walk it all


@pytest.fixture(autouse=True)
def plots(request, monkeypatch):
    if request.config.getoption("no_plots") and not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("steadyrun.store.plot.draw", lambda folder: b"picture")


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Names for new caches. Fixtures that outlive a test share one, and never use the user's."""
    folder = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEADYRUN_CACHE", str(folder / "shared"))
        yield (folder / str(number) for number in itertools.count())


@pytest.fixture(autouse=True)
def private_cache(caches, monkeypatch):
    (folder := next(caches)).mkdir()
    monkeypatch.setenv("STEADYRUN_CACHE", str(folder))


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture
def spawn(tmp_path):
    """Start `python ARGS...` in the background. What is still running at the end is killed."""
    started = []

    def start(*args, **options):
        started.append(support.Process(args, tmp_path / f"output-{len(started)}.txt", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill_group()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("xla"):
        pytest.importorskip("torch_xla", reason="needs torch_xla: run `make test-xla`")
