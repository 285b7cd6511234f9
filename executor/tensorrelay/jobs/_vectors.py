"""Rows of floats, in a file or in memory, read a bounded piece at a time."""

import os
import tempfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr

PIECE_ELEMENTS = 1 << 21


@dataclass(frozen=True, eq=False)
class Vectors(ABC):
    label: str
    """What messages call them."""
    rows: int
    dim: int
    dtype: np.dtype[Any]

    @property
    def piece_rows(self) -> int:
        return max(1, PIECE_ELEMENTS // self.dim)

    @property
    def exact_dtype(self) -> np.dtype[Any]:
        """The narrower of float32 and float64 that holds the values."""
        return np.dtype(np.float32 if self.dtype.itemsize <= 4 else np.float64)

    def pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        """Rows `start` to `stop`, `piece_rows` at a time, as C-ordered arrays of `exact_dtype`."""
        for piece in self._pieces(start, stop):
            with np.errstate(over="ignore", invalid="ignore"):
                converted = np.ascontiguousarray(piece, self.exact_dtype)
            yield converted

    @abstractmethod
    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]: ...


@dataclass(frozen=True, eq=False)
class ArrayVectors(Vectors):
    array: NDArray[Any]

    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        for first in range(start, stop, self.piece_rows):
            yield self.array[first : min(first + self.piece_rows, stop)]


@dataclass(frozen=True, eq=False)
class FileVectors(Vectors):
    """Where the rows lie in a file. It holds none of them, so it travels to the workers."""

    path: str
    """Absolute, because a worker has a working directory of its own."""
    member: str | None
    """The entry of a zip archive that `offset` counts from."""
    offset: int
    fortran_order: bool
    size: int
    modified_ns: int

    def check_unchanged(self) -> None:
        with reading(self.label):
            now = os.stat(self.path)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise tr.UsageError(f"{self.label}: the file has changed since it was opened")

    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        # Plain reads, because a mapped file that shrinks kills its reader with SIGBUS.
        with reading(self.label), ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(open(self.path, "rb"))
            # Another node may hold a copy, whose time of modification is its own.
            if os.fstat(stream.fileno()).st_size != self.size:
                raise tr.UsageError(f"{self.label}: the file has changed since it was opened")
            if self.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(self.member))

            if not self.fortran_order:
                yield from self._row_major(stream, start, stop)
            elif self.member is None:
                yield from self._column_major(stream, self.offset, self.rows, start, stop)
            else:
                # Each piece touches every column, and an archive can only be read forwards.
                spool = stack.enter_context(tempfile.TemporaryFile())
                self._copy_columns(stream, spool, start, stop)
                yield from self._column_major(spool, 0, stop - start, 0, stop - start)

    def _row_major(self, stream: IO[bytes], start: int, stop: int) -> Iterator[NDArray[Any]]:
        stream.seek(self.offset + start * self.dim * self.dtype.itemsize)
        for first in range(start, stop, self.piece_rows):
            rows = min(self.piece_rows, stop - first)
            yield self._read(stream, rows * self.dim).reshape(rows, self.dim)

    def _column_major(
        self, stream: IO[bytes], offset: int, height: int, start: int, stop: int
    ) -> Iterator[NDArray[Any]]:
        for first in range(start, stop, self.piece_rows):
            columns = np.empty((self.dim, min(self.piece_rows, stop - first)), self.dtype)
            for index, column in enumerate(columns):
                stream.seek(offset + (index * height + first) * self.dtype.itemsize)
                column[:] = self._read(stream, len(column))
            yield columns.T

    def _copy_columns(self, stream: IO[bytes], spool: IO[bytes], start: int, stop: int) -> None:
        for index in range(self.dim):
            stream.seek(self.offset + (index * self.rows + start) * self.dtype.itemsize)
            for first in range(start, stop, PIECE_ELEMENTS):
                spool.write(self._read(stream, min(PIECE_ELEMENTS, stop - first)).tobytes())

    def _read(self, stream: IO[bytes], count: int) -> NDArray[Any]:
        data = stream.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise tr.UsageError(f"{self.label}: truncated: the data ends before its last row")
        return np.frombuffer(data, self.dtype)


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turns what the system or an archive raises into one line that names the file."""
    try:
        yield
    except OSError as error:
        raise tr.UsageError(f"{label}: cannot be read: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise tr.UsageError(f"{label}: the archive is truncated or damaged ({error})") from error


def squared_lengths(piece: NDArray[Any], label: str, first_row: int) -> NDArray[np.float64]:
    """In float64. Refuses a row that has no place in a ranking."""
    lengths: NDArray[np.float64] = np.einsum("ij,ij->i", piece, piece, dtype=np.float64)
    # The limit leaves room for the sums that a distance takes.
    usable = lengths < 1e300
    if not usable.all():
        row = int(usable.argmin())
        value = piece[row, np.abs(piece[row]).argmax()]
        raise tr.UsageError(
            f"{label}: row {first_row + row} holds {value:g}; "
            + ("values must be below 1e150" if np.isfinite(value) else "values must be finite")
        )
    return lengths
