"""What the command does to its own process, and a library must not do to its caller's."""

import ctypes
import os
import platform


def keep_freed_memory() -> None:
    """Have glibc keep what one step frees for the next, for the rest of this process.

    By default it hands a gigabyte back to the system after each step of GPT-2, and the next step
    pays a page fault for every 4 kB of it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_threshold, 32 << 20)


def quieten_libraries() -> None:
    """Before they are imported. Their advice is for programmers, not for users of a command."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
