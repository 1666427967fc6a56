"""What kind of CPU this is. Imports no torch."""

import functools
from pathlib import Path


def is_amd() -> bool:
    return "AuthenticAMD" in _described()


def has_fast_bf16() -> bool:
    """Whether its matrix products are known to be quicker in bf16 than in fp32."""
    return "amx_bf16" in _described() or (is_amd() and "avx512_bf16" in _described())


@functools.cache
def _described() -> frozenset[str]:
    """Only Linux says."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()
