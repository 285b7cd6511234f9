"""A worker's inbox: one nameless file of rings, which its neighbours write, and a pipe that is its doorbell.

A writer puts a *frame* in its own ring, then a *notice* of it in the pipe. The reader learns of frames only
from notices, so the pipe's lock in the kernel orders the two on any processor. Room goes back through a
counter at the head of the ring, which the reader sets only after its next read of the pipe, for the same
reason. A replay's native loop (backends/cpu/replay.c) reads and writes the same frames and notices.

Neither file has a name, so nothing outlives the processes. A neighbour opens them under /proc, which the
kernel allows only to one that could already read the owner's memory.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import struct
import weakref
from pathlib import Path
from typing import NamedTuple

from tensorrelay_workers.protocol.collective import Wire

NARROW = 128 << 10
WIDE = 5 << 20
"""The capacities of the two rings that each writer has. The second has memory only while it is needed."""
ALIGNMENT = 64
NOTICE = struct.Struct("=IIQQQ")
"""The ring's number, its writer's pid, the frame's position and length, and its whole message's length."""

_HEAD = 64 << 10
"""A whole number of pages on any system, of which only the first is ever touched."""
_STRIDE = 8 << 20


class File(NamedTuple):
    descriptor: int
    device: int
    inode: int

    @classmethod
    def of(cls, descriptor: int, status: os.stat_result) -> "File":
        return cls(descriptor, status.st_dev, status.st_ino)


class Door(NamedTuple):
    """All that a neighbour needs to find one incarnation's inbox."""

    place: str
    """Equal for processes of one node that share a kernel and see the same pids."""
    pid: int
    number: int
    """Its own among all incarnations of its executor's workers. It writes rings 2n and 2n + 1 of others."""
    memory: File
    bell: File

    def open(self, file: File, flags: int) -> int:
        """Raises OSError unless it is the very file. The pid may have passed to another process by now."""
        path = f"/proc/{self.pid}/fd/{file.descriptor}"
        # Looking first keeps a stranger's device from being opened at all.
        if File.of(file.descriptor, os.stat(path)) == file:
            descriptor = os.open(path, flags | os.O_NOCTTY)
            if File.of(file.descriptor, os.fstat(descriptor)) == file:
                return descriptor
            os.close(descriptor)
        raise OSError(errno.ESTALE, "the descriptor is now another file's", path)


class Inbox:
    def __init__(self, number: int, node: str = "") -> None:
        """Raises OSError, or off Linux AttributeError, where there can be none."""
        import fcntl

        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        place = f"{node} {boot} {os.readlink('/proc/self/ns/pid')}"
        with contextlib.ExitStack() as files:
            self.memory = os.memfd_create("tensorrelay")
            files.callback(os.close, self.memory)
            os.fchmod(self.memory, 0o600)
            # With a writer of its own, the pipe never reads as ended.
            self.bell, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            files.callback(os.close, self.bell)
            files.callback(os.close, writer)
            with contextlib.suppress(OSError):
                fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 256 << 10)
            memory, bell = (File.of(each, os.fstat(each)) for each in (self.memory, writer))
            self.door = Door(place, os.getpid(), number, memory, bell)
            self.close = files.pop_all().close


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes, libc.mmap.restype = (*span, *[ctypes.c_int] * 3, ctypes.c_int64), ctypes.c_ssize_t
    libc.munmap.argtypes, libc.madvise.argtypes = span, (*span, ctypes.c_int)
    return libc


def _map(file: int, offset: int, length: int) -> "ctypes.Array[ctypes.c_char]":
    """Python's own mmap takes a descriptor, and a reader that is out of them cannot refuse a message."""
    address = _libc().mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_char * length).from_address(address)
    weakref.finalize(pages, _libc().munmap, address, length).atexit = False
    return pages


class Ring:
    """Positions count bytes from its first frame on, and never wrap. Nor does a frame."""

    def __init__(self, memory: int, number: int) -> None:
        self.number = number
        self.capacity = WIDE if number % 2 else NARROW
        self._pages = _map(memory, number * _STRIDE, _HEAD + self.capacity)
        whole = memoryview(self._pages).cast("B")
        self.data = whole[_HEAD:]
        self.taken = whole[:8].cast("Q")
        """One number: the position up to which the reader is done."""
        self.written = whole[ALIGNMENT : ALIGNMENT + 8].cast("Q")
        """One number, which only the writer uses: the end of its last frame."""

    def wire(self, bell: int) -> Wire:
        start = ctypes.addressof(self._pages)
        return Wire(bell, self.number, self.capacity, start, start + ALIGNMENT, start + _HEAD)

    @staticmethod
    def reserve(memory: int, number: int) -> None:
        """Raises OSError if memory is short, where a first touch of the pages would raise SIGBUS."""
        os.posix_fallocate(memory, number * _STRIDE, 2 * ALIGNMENT)
        os.posix_fallocate(memory, number * _STRIDE + _HEAD, WIDE if number % 2 else NARROW)

    def place(self, length: int) -> int | None:
        """The position for the next frame, if there is room for it."""
        position = self.written[0] + -self.written[0] % ALIGNMENT
        if position % self.capacity + length > self.capacity:
            position += -position % self.capacity
        return position if position + length - self.taken[0] <= self.capacity else None

    def release(self, *, for_good: bool) -> None:
        """Gives its pages back to the system. Unless `for_good`, it goes on after the next `reserve`."""
        start = 0 if for_good else _HEAD
        _libc().madvise(ctypes.addressof(self._pages) + start, len(self._pages) - start, mmap.MADV_REMOVE)
