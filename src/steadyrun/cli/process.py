"""What the command does to its own process, and a library must not do to its caller's."""

import ctypes
import gc
import importlib
import logging
import os
import platform
import sys


def import_torch() -> None:
    """Its objects live as long as the process, so the garbage collector need never walk them."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()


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


def fill_closed_streams() -> None:
    """After `2>&-` the next file opened would be number 2, and get what libraries print."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def fix_cublas_workspace() -> None:
    """cuBLAS repeats its bits only with a fixed workspace. torch 2.9 looks for one only once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def quieten_libraries() -> None:
    """Before they are imported. Their advice is for programmers, not for users of a command."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
