import pytest

from steadyrun.readers import limits


@pytest.fixture
def save(tmp_path):
    """Write a file, byte for byte or as UTF-8, and return its path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def piece(monkeypatch):
    """Set the number of bytes read at a time, to put boundaries inside small files."""
    return lambda size: monkeypatch.setattr(limits, "PIECE", size)
