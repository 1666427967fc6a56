"""What kind of CPU this is. Imports no torch."""

import functools
from pathlib import Path


def is_amd() -> bool:
    return "AuthenticAMD" in _described()


def has_amx() -> bool:
    """Whether it has Intel's matrix units for bf16."""
    return "amx_bf16" in _described()


@functools.cache
def _described() -> frozenset[str]:
    """Only Linux says."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()
