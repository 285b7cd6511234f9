"""Runs CUDA source on the host: built as C++ by the ziglang wheel, and scheduled by runtime.c."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

# Zig's clang and linker are called by themselves, as `zig cc` would add as much time again to a small kernel.
_KERNEL_FLAGS = (
    *(
        "clang",
        "-c",
        "-fPIC",
        "-fno-stack-protector",
        "-w",
        "-std=c++17",
        "-O1",
        "-fno-exceptions",
        "-fno-rtti",
    ),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-fno-threadsafe-statics"),
    *("-fsanitize=alignment", "-fsanitize-trap=alignment"),
)
_RUNTIME_FLAGS = (
    "cc",
    "-target",
    f"{platform.machine()}-linux-gnu",
    "-c",
    "-g0",
    "-fPIC",
    "-O2",
    "-U_FORTIFY_SOURCE",
)
_LINK_FLAGS = ("ld.lld", "-shared", "-Bsymbolic")


class BuildError(Exception):
    pass


@functools.cache
def directory() -> Path:
    """Where builds are kept: beside the run's kernel cache, so that its Ray workers share them."""
    if cache := os.environ.get("TENSORRELAY_CACHE_DIR"):
        beside = Path(cache).with_name("cuda-shim")
        beside.mkdir(parents=True, exist_ok=True)
        return beside
    made = tempfile.mkdtemp(prefix="tensorrelay-shim-")
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    return Path(made)


def _library(content: bytes, suffix: str, flags: tuple[str, ...]) -> Path:
    kept = directory() / hashlib.sha256(content + repr(flags).encode()).hexdigest()
    if not kept.exists():
        import ziglang  # `pytest -m gpu` builds nothing here, and runs where there is no zig.

        with tempfile.TemporaryDirectory(dir=directory()) as work:
            source, unit, built = Path(work, f"unit{suffix}"), Path(work, "unit.o"), Path(work, "built")
            source.write_bytes(content)
            caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(directory() / "zig"))
            for step in (*flags, source, "-o", unit), (*_LINK_FLAGS, unit, "-o", built):
                command = [Path(ziglang.__file__).with_name("zig"), *step]
                done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
                if done.returncode:
                    raise BuildError(done.stderr)
            built.replace(kept)
    return kept


def build(text: str, name: str) -> bytes:
    """What stands for the cubin of the kernel `name`."""
    # Unrolling changes no result, and takes most of the build's time.
    text = re.sub(r"^#pragma unroll.*$", "", text, flags=re.MULTILINE)
    # The sanitizer checks scalars but not copies of whole structs, which is what a line's load or store is.
    text = re.sub(r"\*\(([\w<>, ]+) \*\)", r"*(ShimChecked<\1>)", text)
    text = re.sub(r"extern __shared__ ([\w ]+) (\w+)\[\];", r"\1 *\2 = (\1 *)shim_dynamic;", text)
    unit = f'{(HERE / "shim.h").read_text()}#line 1 "{name}.cu"\n{text}\nSHIM_EXPORT({name})\n'
    return _library(unit.encode(), ".cpp", _KERNEL_FLAGS).read_bytes()


@functools.cache
def _runtime() -> ctypes.CDLL:
    path = _library((HERE / "runtime.c").read_bytes(), ".c", _RUNTIME_FLAGS)
    runtime = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    pointer, size = ctypes.c_void_p, ctypes.c_ulong
    runtime.shim_launch.argtypes = (pointer, ctypes.c_char_p, pointer, pointer, size, pointer, size)
    return runtime


@functools.cache
def load(binary: bytes) -> ctypes.CDLL:
    _runtime()
    # The loader knows a library by its path and inode, and both come round again unless the file stays.
    path = directory() / f"{hashlib.sha256(binary).hexdigest()}.so"
    if not path.exists():
        (part := path.with_suffix(f".{os.getpid()}")).write_bytes(binary)
        part.replace(path)
    return ctypes.CDLL(str(path))


class Kernel:
    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        count = ctypes.c_ulong.in_dll(library, f"{name}_parameters").value
        self.parameter_bytes = (ctypes.c_ulong * (1 + count)).in_dll(library, f"{name}_parameters")[1:]
        self.max_dynamic_bytes = 48 << 10
        self._entry = ctypes.cast(library[f"{name}_entry"], ctypes.c_void_p)
        self._shared = tuple((ctypes.c_void_p * 2).in_dll(library, f"{name}_shared"))

    def run(self, grid: int | tuple, block: int | tuple, arguments: bytes, dynamic_bytes: int = 0) -> int:
        """Gives 0, or CUDA's number for the error. One kernel runs at a time in a process."""
        start, stop = self._shared
        grid, block = (each if isinstance(each, tuple) else (each, 1, 1) for each in (grid, block))
        sizes, dynamic = (ctypes.c_uint * 6)(*grid, *block), ctypes.create_string_buffer(dynamic_bytes + 16)
        return _runtime().shim_launch(
            self._entry, arguments, sizes, start, stop - start, dynamic, dynamic_bytes
        )
