"""Have the kernels compiled without waiting for it, and run them on torch's own threads.

A second pool of threads would compete with torch's, which spin for a while after each operator.
The compiler has its own process, because on a thread it would hold the GIL. That process outlives
a short sample, so that the next one finds the code in the cache.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import threading
from typing import Any

import torch
from torch import Tensor

from steadyrun.base import console
from steadyrun.models.generation.native import machine_code, structs

_TEAM_FUNCTIONS = ("omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier")


class Library:
    """Whatever goes wrong with it is one warning, and then it is never ready."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kernels: Any = None
        self._compiler: subprocess.Popen[bytes] | None = None
        self._has_failed = False

    def is_ready(self) -> bool:
        """Never waits for the compiler. The first call loads the code, or starts compiling it."""
        with self._lock:
            if self._kernels is None and not self._has_failed:
                try:
                    self._advance()
                except (ImportError, OSError, RuntimeError) as error:
                    self._has_failed = True
                    console.warn(f"Generating without compiled code, which is slower: {error}")
            return self._kernels is not None

    def wait(self) -> bool:
        if not self.is_ready() and self._compiler:
            self._compiler.wait()
        return self.is_ready()

    def team(self, room: int) -> tuple[structs.Team, Tensor]:
        """For as many threads as torch has now. Keep the tensor for as long as the struct."""
        scratch = torch.empty(torch.get_num_threads(), 2, room, dtype=torch.float32, device="cpu")
        return structs.Team(*self._team_functions, scratch.data_ptr(), room), scratch

    def run(self, kernel: str, job: ctypes.Structure, scratch: Tensor) -> None:
        self._parallel(self._kernels[kernel], ctypes.addressof(job), len(scratch), 0)

    def _advance(self) -> None:
        if self._compiler is None:
            self._find_openmp()
            self._path = machine_code.cached_path()
        elif self._compiler.poll() is None:
            return
        if (code := machine_code.read(self._path)) is not None:
            self._kernels = machine_code.link(code)
        elif self._compiler is None:
            self._start_compiler()
        else:
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
            raise RuntimeError(lines[-1] if lines else f"the compiler left no {self._path}")

    def _find_openmp(self) -> None:
        """torch loads its OpenMP for the whole process. LLVM's and Intel's have GNU's names too."""
        process = ctypes.CDLL(None)
        if not torch.backends.openmp.is_available() or not hasattr(process, "GOMP_parallel"):
            raise RuntimeError("this build of torch has no OpenMP")
        found = (ctypes.cast(process[name], ctypes.c_void_p) for name in _TEAM_FUNCTIONS)
        self._team_functions = [address.value for address in found]
        self._parallel = process.GOMP_parallel
        self._parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        self._parallel.restype = None

    def _start_compiler(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (read when the compiler has ended)
        self._compiler = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.build", self._path],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # else a pipe from our output would wait for it
            stderr=self._errors,
            process_group=0,  # out of reach of Ctrl-C
        )


LIBRARY = Library()
