"""Compiles the built-in kernels into a folder, with no Ray and no device."""

import importlib
import os
import re
from collections.abc import Collection, Generator
from concurrent.futures import ThreadPoolExecutor

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.cpu.backend import CpuBackend
from tensorrelay_workers.backends.cpu.compiler import TARGETS, CCompiler
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.planner import Planner
from tensorrelay_workers.cache.disk import Disk, DiskError
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.key import cache_key
from tensorrelay_workers.kernels.source import Compiler, KernelSource
from tensorrelay_workers.loading import catalogue
from tensorrelay_workers.protocol.errors import UsageError


def plan(
    target: str, families: Collection[str], dtypes: Collection[str]
) -> tuple[Compiler, list[KernelSource]]:
    backend = planner(target)
    unplanned = [kernels.source("transfer", {})] if isinstance(backend, Planner) else []
    unplanned += backend.recorder().kernels
    return backend.compiler, unplanned + catalogue.sources(backend, families, dtypes)


def planner(target: str) -> Backend:
    if re.fullmatch(r"sm_[1-9][0-9]{1,2}", target):
        return _cuda(target)
    if target not in TARGETS:
        raise UsageError(
            f"--target {target:.80}: expected a GPU such as sm_90, or one of {', '.join(TARGETS)}"
        )
    backend = CpuBackend(1, None)
    backend.compiler = CCompiler(target)
    return backend


def fill(
    disk: Disk, compiler: Compiler, sources: list[KernelSource]
) -> Generator[tuple[str, bool], None, None]:
    """Gives each kernel's key once it is on disk, and whether it had to be compiled."""

    def ensure(source: KernelSource) -> tuple[str, bool]:
        key = cache_key(source, compiler)
        assert key is not None, "a built-in kernel includes no file"
        try:
            if disk.get(key) is not None:
                return key, False
        except DiskError:
            pass  # Writing replaces a bad entry, and says what is wrong with a bad folder.
        disk.put(Entry(key, source.name, compiler.target, compiler.version, compiler.compile(source)))
        return key, True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(ensure, sources)


def _cuda(target: str) -> Backend:
    try:
        cupy = importlib.import_module("cupy")
        supported = cupy.cuda.nvrtc.getSupportedArchs()
    except Exception as error:
        raise UsageError(
            f"--target {target}: needs CuPy and NVRTC, though no GPU ({' '.join(str(error).split())}). "
            "Install the cuda12 or cuda13 extra, as the workers have it"
        ) from None
    if (arch := int(target.removeprefix("sm_"))) not in supported:
        raise UsageError(f"--target {target}: this NVRTC knows {', '.join(f'sm_{n}' for n in supported)}")
    return Planner(cupy, arch)
