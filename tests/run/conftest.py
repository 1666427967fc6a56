import os

import pytest

from steadyrun.store import plot
from tests.durability.conftest import child  # noqa: F401


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    """A tiny run mostly draws its plot, and waits for syncs that only a power cut would miss."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(plot, "draw", lambda folder: b"picture")
