"""Rows of floats, in a file or in memory, read a bounded piece at a time."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay_workers.files.arrays import ArrayFile

PIECE_ELEMENTS = 1 << 21
_SAMPLE_RUNS = 128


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

    def sample(self, most: int) -> NDArray[Any]:
        """Up to that many rows, in short runs from the first row to the last."""
        if self.rows <= most:
            return np.concatenate(list(self.pieces(0, self.rows)))
        runs = min(_SAMPLE_RUNS, most)
        starts = np.linspace(0, self.rows - most // runs, runs).astype(int).tolist()
        return np.concatenate([part for at in starts for part in self.pieces(at, at + most // runs)])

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

    file: ArrayFile

    def sample(self, most: int) -> NDArray[Any]:
        if self.file.header.member is None or self.rows <= most:
            return super().sample(most)
        # An archive would be read from its start for every run.
        step, pieces = -(-self.rows // most), enumerate(self.pieces(0, self.rows))
        return np.concatenate([piece[-at * self.piece_rows % step :: step].copy() for at, piece in pieces])

    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        header = replace(self.file.header, shape=(self.rows, self.dim))
        last = []
        with self.file.opened() as stream, ExitStack() as stack:
            if header.fortran_order and header.member is not None:
                # Each piece touches every column, and an archive can only be read forwards.
                spool = stack.enter_context(tempfile.TemporaryFile())
                for column in range(self.dim):
                    for first in range(start, stop, PIECE_ELEMENTS):
                        run = np.empty((1, min(PIECE_ELEMENTS, stop - first)), self.dtype)
                        header.read(stream, (column, first), run)
                        spool.write(run.tobytes())
                stream, header = spool, replace(header, shape=(stop - start, self.dim), offset=0)
                start, stop = 0, stop - start
            step = -1 if header.fortran_order else 1
            for first in range(start, stop, self.piece_rows):
                piece = np.empty((min(self.piece_rows, stop - first), self.dim)[::step], self.dtype)
                header.read(stream, (first, 0)[::step], piece)
                piece = piece.T if header.fortran_order else piece
                if first + self.piece_rows < stop:
                    yield piece
                else:
                    last.append(piece)
        # Closing the file verifies it, and a reader that counts its pieces never asks for one past the last.
        yield from last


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
