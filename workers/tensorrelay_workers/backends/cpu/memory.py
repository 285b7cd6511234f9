"""Host memory: blocks, arrays over them, and how much the machine can still give."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
# From this size a block is a mapping of its own, which the system takes back when the block is freed.
MAPPED = 1 << 20
# From this size it is in huge pages.
HUGE = 2 * _HUGE_PAGE
_MOST_SLACK = 64 << 20

_first_byte = ctypes.c_char.from_buffer


class HostBlock(Block):
    """Arrays over a block hold its `owner`, so the memory outlives any that a user's function keeps."""

    __slots__ = ("mapping", "start")

    def __init__(self, nbytes: int, mapping: mmap.mmap | None = None) -> None:
        """`mapping` is that of an earlier block, and `has_room` for this one."""
        is_huge, is_reused, alignment = nbytes >= HUGE, mapping is not None, _alignment(nbytes)
        if nbytes < MAPPED:
            self.owner = bytearray(nbytes + alignment)
        else:
            if mapping is None:
                # The slack lets a larger block reuse it, and takes no memory until then.
                slack = min(nbytes // 4, _MOST_SLACK) * is_huge
                mapping = mmap.mmap(-1, nbytes + slack + alignment, flags=mmap.MAP_PRIVATE)
            # An object of its own, whose death shows that the mapping is free for another block.
            self.owner = np.frombuffer(mapping, np.uint8)
        base = ctypes.addressof(_first_byte(self.owner))
        self.mapping = mapping
        self.start = -base % alignment
        self.address = base + self.start
        self.nbytes = nbytes
        if is_huge and mapping is not None:
            # What a larger block has left beyond this one goes back to the system.
            if is_reused and (end := self.start + nbytes + -nbytes % _HUGE_PAGE) < len(mapping):
                mapping.madvise(mmap.MADV_DONTNEED, end)
            # Not every system has huge pages.
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE, self.start, nbytes)

    def shifted(self, nbytes: int) -> Block:
        block = object.__new__(HostBlock)
        block.owner, block.nbytes = self.owner, self.nbytes
        block.address, block.start = self.address + nbytes, self.start + nbytes
        return block


def has_room(mapping: mmap.mmap, nbytes: int) -> bool:
    return nbytes + _alignment(nbytes) <= len(mapping)


def _alignment(nbytes: int) -> int:
    return _HUGE_PAGE if nbytes >= HUGE else ALIGNMENT


def view(block: Block, layout: Layout) -> NDArray[Any]:
    assert isinstance(block, HostBlock)
    dtype = DTYPES[layout.dtype]
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    size = dtype.itemsize
    strides = [stride * size for stride in layout.strides]
    return np.ndarray(layout.shape, dtype, block.owner, block.start + layout.offset * size, strides)


def viewer(layout: Layout) -> Callable[[Any], NDArray[Any]]:
    """`view`, for many blocks."""
    if not layout.size:
        return lambda block: view(block, layout)
    shape, dtype, start = layout.shape, DTYPES[layout.dtype], layout.byte_offset
    strides = [stride * dtype.itemsize for stride in layout.strides]
    return lambda block: np.ndarray(shape, dtype, block.owner, block.start + start, strides)


def available(root: Path = Path("/")) -> int:
    """The bytes that can be touched before the machine, or a cgroup above this process, runs out."""
    return max(0, min([int(psutil.virtual_memory().available), *_cgroup_room(root)]))


# For versions 2 and 1: the mount, the limit, the usage, and the prefix of the counts that include children.
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ""
_CGROUP_V1 = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def _cgroup_room(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / mount / level
            # A container sees only some of the levels, and a level with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # Usage includes cached files, which the kernel drops before it kills anything.
                yield room + sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
