"""An array that lies in a file, and the reading of any stretch of one of its axes."""

import errno
import io
import math
import os
import socket
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, row_major

Stream = io.BufferedIOBase

CHUNK_BYTES = 4 << 20
"""The most that is held on the way between a file and a tensor."""
COMPARED_BYTES = 64 << 20
"""The largest file whose copies are compared whole. The driver has to read all that is compared."""
_PAGE = 4096
_SAMPLES = 16

_DAMAGE: tuple[type[Exception], ...] = (zipfile.BadZipFile, zlib.error, EOFError)
with suppress(ImportError):  # Python may be built without it.
    import lzma

    _DAMAGE += (lzma.LZMAError,)


@dataclass(frozen=True)
class Header:
    shape: Shape
    dtype: np.dtype[Any]
    """In the file's byte order."""
    dtype_name: str
    """As the format spells it."""
    offset: int
    fortran_order: bool = False
    member: str | None = None
    """The entry of a zip archive that `offset` counts from."""

    def read(self, stream: Stream, corner: Shape, out: NDArray[Any]) -> None:
        """Fills a C-ordered array of `dtype` with the box that starts at `corner`, reading only forwards.

        Axes are in the file's order: reversed, for Fortran's. Of those after the first on which the box is
        longer than 1, it may leave out positions of only one.
        """
        if not out.size:
            return
        shape = self.shape[::-1] if self.fortran_order else self.shape
        cut = max((axis for axis, extent in enumerate(out.shape) if extent < shape[axis]), default=0)
        first = self.offset + out.itemsize * sum(map(int.__mul__, corner, row_major(shape)))
        runs = out.reshape(math.prod(out.shape[:cut]), -1).view(np.uint8)
        _read_runs(stream, first, math.prod(shape[cut:]) * out.itemsize, runs)


def _read_runs(stream: Stream, first: int, stride: int, runs: NDArray[np.uint8]) -> None:
    count, length = runs.shape
    if count == 1 or stride - length > _PAGE or stride > CHUNK_BYTES:
        for at, run in enumerate(runs):
            _read(stream, first + at * stride, run)
        return
    # The system reads whole pages anyway, and a call for each short run would take far longer.
    rows = np.empty((min(count, CHUNK_BYTES // stride), stride), np.uint8)
    for at in range(0, count, len(rows)):
        wanted = runs[at : at + len(rows)]
        _read(stream, first + at * stride, rows.reshape(-1)[: (len(wanted) - 1) * stride + length])
        wanted[:] = rows[: len(wanted), :length]


def _read(stream: Stream, position: int, out: NDArray[np.uint8]) -> None:
    # Plain reads, because a mapped file that shrinks kills its reader with SIGBUS.
    stream.seek(position)
    if stream.readinto(out.data) < len(out):
        raise EOFError("the data ends before its last element")


def fingerprint(path: str, size: int) -> int:
    """A checksum of a small file, or of pages spread from a large one's first to its last."""
    checksum = 0
    with open(path, "rb", buffering=0) as file:
        if size <= COMPARED_BYTES:
            while chunk := file.read(32 * _PAGE):
                checksum = zlib.crc32(chunk, checksum)
            return checksum
        for number in range(_SAMPLES):
            file.seek(max(size - _PAGE, 0) * number // (_SAMPLES - 1))
            checksum = zlib.crc32(file.read(_PAGE), checksum)
    return checksum


@dataclass(frozen=True)
class ArrayFile:
    """It holds no values, so it travels to the workers."""

    label: str
    """What messages call it."""
    path: str
    """Absolute, because a worker has a working directory of its own."""
    header: Header
    size: int
    modified_ns: int
    host: str
    """The machine that the header was read on."""
    fingerprint: int

    def check_unchanged(self) -> None:
        with reading(self.label):
            now = os.stat(self.path)
            if self.host == socket.gethostname():
                same, why = now.st_mtime_ns == self.modified_ns, ""
            else:
                # Another machine may hold a copy, whose time of modification may be its own.
                same = fingerprint(self.path, self.size) == self.fingerprint
                why = f" on {self.host}, or this machine has another version of it"
        if now.st_size != self.size or not same:
            raise UsageError(f"{self.label}: the file has changed since it was opened{why}")
        # To the second, which is all that tar and container images keep.
        if self.size > COMPARED_BYTES and now.st_mtime_ns // 10**9 != (second := self.modified_ns // 10**9):
            raise UsageError(
                f"{self.label}: this machine may have another version than {self.host}, as the times of "
                "modification differ. Copy the file with its time, as `rsync -t` does. If it is the same, "
                f"give it that time with `touch -d @{second}`"
            )

    @contextmanager
    def opened(self) -> Iterator[Stream]:
        """Leaving the block verifies what was read, so use no value for good before then."""
        self.check_unchanged()
        with reading(self.label), ExitStack() as stack:
            stream: Any = stack.enter_context(open(self.path, "rb"))
            if self.header.member is None:
                yield stream
            else:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                member = _Member(stack.enter_context(archive.open(self.header.member)))
                yield member
                member.seek(archive.getinfo(self.header.member).file_size)
        self.check_unchanged()


class _Member(io.BufferedIOBase):
    """An entry of an archive, read forwards. zipfile verifies its CRC at its end, if no byte was skipped."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def seek(self, position: int, _: int = 0, /) -> int:
        if position < self._stream.tell():
            self._stream.seek(0)
        # From Python 3.12, zipfile's own seek skips, and turns the check off.
        while (gap := position - self._stream.tell()) > 0:
            if not self._stream.read(min(gap, CHUNK_BYTES)):
                raise EOFError("the entry is shorter than the archive says")
        return position

    def read(self, size: int | None = -1, /) -> bytes:
        return bytes(self._stream.read(size))


def write_error(folder: str, error: OSError) -> str:
    """One line for a checkpoint's folder that this machine could not write to."""
    cause = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk is full ({cause})"
    return f"{folder} cannot be written on {socket.gethostname()}: {cause}"


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turns what the system or an archive raises into one line that names the file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{label}: cannot be read: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        raise UsageError(f"{label!r}: the path holds a character that no file name can") from error
    except _DAMAGE as error:
        raise UsageError(f"{label}: the file is truncated or damaged ({error})") from error
