import pytest

from tests.ranks.launch import Ranks


@pytest.fixture
def ranks(tmp_path):
    """`ranks(size, function, ...)` starts a world. What is still running at the end is killed."""
    started = []

    def start(*args, **options):
        started.append(Ranks(tmp_path, *args, **options))
        return started[-1]

    yield start
    for world in started:
        world.kill()
