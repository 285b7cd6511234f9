"""A worker's spill file."""

import bisect
import contextlib
import ctypes
import errno
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from tensorrelay_workers.backends.base import Backend, Block, Copy
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout

CHUNK_BYTES = 16 << 20
"""What passes through the host at a time, between a GPU and the file."""


class SpillFile:
    """One file for all buffers, so that their number meets no limit on open files.

    It has no name and only its user may open it, so it goes with the process however that ends.
    """

    def __init__(self, backend: Backend, folder: str) -> None:
        self.folder = folder
        self.size = 0
        self._backend = backend
        self._holes: list[tuple[int, int]] = []
        """The start and the end of each unused stretch, in order. No two touch."""
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UsageError(
                f"spill_dir {folder!r} cannot be used: {error.strerror}. "
                "Name a folder that can be written on every node"
            ) from error
        weakref.finalize(self, self._file.close)

    def save(self, block: Block) -> Copy:
        """Raises OSError if the disk is full, and then keeps nothing."""
        copy = _OnDisk(self, self._take(block.nbytes), block.nbytes)
        try:
            if self._backend.asynchronous:
                for chunk in _chunks(block.nbytes):
                    values = self._backend.download(block, chunk)
                    self._backend.fence()()
                    self._write(values.data, copy.start + chunk.offset)
            else:
                self._write(_bytes_at(block), copy.start)
        except BaseException:
            copy.release()
            raise
        return copy

    def load(self, start: int, block: Block) -> None:
        if self._backend.asynchronous:
            for chunk in _chunks(block.nbytes):
                values = np.empty(chunk.shape, np.uint8)
                self._read(values.data, start + chunk.offset)
                self._backend.upload(block, chunk, values)
        else:
            self._read(_bytes_at(block), start)

    def read_ahead(self, start: int, nbytes: int) -> None:
        """The system reads into its own cache, in the background."""
        os.posix_fadvise(self._file.fileno(), start, nbytes, os.POSIX_FADV_WILLNEED)

    def give_back(self, start: int, end: int) -> None:
        holes = self._holes
        at = bisect.bisect(holes, (start, end))
        if at < len(holes) and holes[at][0] == end:
            end = holes.pop(at)[1]
        if at and holes[at - 1][1] == start:
            at -= 1
            start = holes.pop(at)[0]
        if end < self.size:
            holes.insert(at, (start, end))
            return
        self.size = start
        # Some file systems need room even to shrink a file. The stretch is used again either way.
        with contextlib.suppress(OSError):
            self._file.truncate(start)

    def _take(self, nbytes: int) -> int:
        for at, (start, end) in enumerate(self._holes):
            if start + nbytes <= end:
                self._holes[at : at + 1] = [(start + nbytes, end)] * (start + nbytes < end)
                return start
        self.size += nbytes
        return self.size - nbytes

    def _write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], offset + done)

    def _read(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            if not (count := os.preadv(self._file.fileno(), [data[done:]], offset + done)):
                raise OSError(errno.EIO, f"the spill file in {self.folder} ends early")
            done += count


class _OnDisk(Copy):
    def __init__(self, file: SpillFile, start: int, nbytes: int) -> None:
        super().__init__(nbytes)
        self.start = start
        self._file = file

    def restore(self, block: Block) -> None:
        self._file.load(self.start, block)

    def expect(self) -> None:
        self._file.read_ahead(self.start, self.nbytes)

    def release(self) -> None:
        self._file.give_back(self.start, self.start + self.nbytes)


def _bytes_at(block: Block) -> memoryview:
    return memoryview((ctypes.c_char * block.nbytes).from_address(block.address)).cast("B")


def _chunks(nbytes: int) -> Iterator[Layout]:
    for start in range(0, nbytes, CHUNK_BYTES):
        yield Layout("uint8", (min(CHUNK_BYTES, nbytes - start),), (1,), start, nbytes)
