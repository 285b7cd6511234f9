"""Compiled kernels that the tests keep from run to run, and share between their processes."""

import functools
import hashlib
import os
from pathlib import Path

from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.key import cache_key

ROOT = Path(__file__).parents[2]
# What decides a binary without being in its key: how the compilers are called, and what stands for CUDA.
_BUILDERS = ("workers/tensorrelay_workers/backends/*/compiler.py", "tests/support/cuda/*.*")


def folder():
    """For TENSORRELAY_CACHE_DIR. A change to the builders gives a new one."""
    paths = sorted(path for pattern in _BUILDERS for path in ROOT.glob(pattern))
    digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()[:16]
    return ROOT / ".test_cache" / digest / "executors"


@functools.cache
def disk():
    """Apart from the executors' own, whose tests count what they compile."""
    return Disk(Path(os.environ.get("TENSORRELAY_CACHE_DIR") or folder()).with_name("in-process"))


def compiled(compiler, source):
    key = cache_key(source, compiler)
    if key is None:
        return compiler.compile(source)
    if (entry := disk().get(key)) is None:
        entry = Entry(key, source.name, compiler.target, compiler.version, compiler.compile(source))
        disk().put(entry)
    return entry.binary
