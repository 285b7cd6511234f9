"""Rows of numbers, stored or in memory, read a bounded piece at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay_workers.files.stored import StoredArray

PIECE_ELEMENTS = 1 << 21
_SAMPLE_RUNS = 128


@dataclass(frozen=True, eq=False)
class Vectors(ABC):
    label: str
    """What messages call them."""
    rows: int
    dim: int
    dtype: np.dtype[Any]
    paths: list[str] = field(default_factory=list, kw_only=True)
    """Of their local files."""

    @property
    def piece_rows(self) -> int:
        return max(1, PIECE_ELEMENTS // self.dim)

    @property
    def exact_dtype(self) -> np.dtype[Any]:
        """The narrower of float32 and float64 that holds the values."""
        is_narrow = self.dtype.itemsize <= (4 if "float" in self.dtype.name else 2)
        return np.dtype(np.float32 if is_narrow else np.float64)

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
class StoredVectors(Vectors):
    """Where the rows lie. It holds none of them, so it travels to the workers."""

    stored: StoredArray

    def sample(self, most: int) -> NDArray[Any]:
        if not self.stored.is_sequential or self.rows <= most:
            return super().sample(most)
        # An archive or a row group would be read from its start for every run.
        step, pieces = -(-self.rows // most), enumerate(self.pieces(0, self.rows))
        return np.concatenate([piece[-at * self.piece_rows % step :: step].copy() for at, piece in pieces])

    def _pieces(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        held, count = list[NDArray[Any]](), 0
        for rows in self.stored.rows(start, stop):
            # The last piece waits for the end, which verifies the file: its reader never asks for one more.
            while count + len(rows) > self.piece_rows:
                taken = self.piece_rows - count
                yield np.concatenate([*held, rows[:taken]])
                held, count, rows = [], 0, rows[taken:]
            held.append(rows)
            count += len(rows)
        if count:
            yield np.concatenate(held)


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
