"""The compiled kernels as a file in the cache, and as functions in this process."""

import contextlib
import os
from importlib import resources
from pathlib import Path
from typing import Any

import xxhash

from steadyrun.base import cache, files

KERNELS = ("forward", "product")

_SOURCES = ("structs.py", "vectors.py", "kernels.py", "build.py")
_CHECKSUM_BYTES = 16


def processor() -> tuple[str, str]:
    """This CPU's name and features."""
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def cached_path() -> Path:
    """Users and machines that share a cache each have their own file."""
    import llvmlite.binding as llvm

    sources = [resources.files(__package__).joinpath(name).read_text("utf-8") for name in _SOURCES]
    key = (sources, os.getuid(), llvm.llvm_version_info, llvm.get_process_triple(), processor())
    return cache.folder("kernels") / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}.bin"


def write(path: Path, code: bytes) -> None:
    files.write(path, xxhash.xxh3_128_digest(code) + code, durable=False)


def read(path: Path) -> bytes | None:
    """None if the file is missing or damaged, or if another user has put it there."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
        is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
        if is_own and checksum == xxhash.xxh3_128_digest(code):
            return code
    return None


def link(code: bytes) -> Any:
    """The address of each kernel, by name. The addresses last as long as the result does."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in KERNELS:
        library.export_symbol(name)
    # JITLink keeps code and constants together. The older linker aborts if they land 2 GB apart.
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    return library.link(linker, "kernels")
