"""An array that lies outside the executor, in any format, and several of them joined."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.files import tensors
from tensorrelay_workers.files.locations import File, LocalFile
from tensorrelay_workers.files.tensors import Tensor
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized


@dataclass(frozen=True, eq=False)
class StoredArray(ABC):
    """It holds no values, so it travels to the workers."""

    label: str
    """What messages call it."""
    shape: Shape
    dtype: np.dtype[Any]
    files: tuple[File, ...]
    columns: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of those taken from a table."""
    is_sequential: bool = field(default=False, kw_only=True)
    """Whether reaching a row may mean reading many of those before it."""
    is_writable: bool = field(default=False, kw_only=True)
    """Whether the caller holds it open for writing."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        """In order, a bounded number at a time. They are verified only once all have been taken."""

    def load(self, corner: Shape, tensor: Tensor) -> None:
        """Fills a tensor with the part that starts at `corner`, which is whole on every axis but one."""
        shape, done = tensor.layout.shape, 0
        for rows in self.rows(corner[0], corner[0] + shape[0]):
            part = tensor.box(resized((0,) * len(shape), 0, done), resized(shape, 0, len(rows)))
            with part.filling() as values:
                values[...] = rows[:, *tensors.key(corner[1:], shape[1:])]
            done += len(rows)

    @property
    def fortran_order(self) -> bool:
        return False

    @property
    def paths(self) -> list[str]:
        """Of its local files."""
        return [file.path for file in self.files if isinstance(file, LocalFile)]

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def rows_in(self, nbytes: int) -> int:
        return max(1, nbytes // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize))


Read = Callable[[tuple[slice, ...], NDArray[Any]], None]
"""Fills an array with a box of the stored one."""

TILE_BYTES = 8 << 20
"""How much of a local chunked array is asked for at once."""


@dataclass(frozen=True, eq=False)
class Chunked(StoredArray):
    """Its library reads any box, and decodes each chunk that the box touches."""

    chunks: Shape

    @abstractmethod
    def reader(self) -> AbstractContextManager[Read]: ...

    @property
    def _tile_bytes(self) -> int:
        """More for a remote array, so that its library can overlap the requests."""
        return TILE_BYTES * (1 if self.paths else 4)

    def load(self, corner: Shape, tensor: Tensor) -> None:
        tile = tensors.grown(self.chunks, self.shape, self._tile_bytes // self.dtype.itemsize)
        with self.reader() as read:
            for start, part in tensor.tiles(corner, tile):
                with part.filling() as values:
                    read(tensors.key(start, values.shape), values)

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        step = self.rows_in(self._tile_bytes)
        step = step // self.chunks[0] * self.chunks[0] or step
        with self.reader() as read:
            for first, count in tensors.spans(start, stop - start, step):
                rows = np.empty(resized(self.shape, 0, count), self.dtype)
                read(tensors.key(resized((0,) * rows.ndim, 0, first), rows.shape), rows)
                yield rows


@dataclass(frozen=True, eq=False)
class Joined(StoredArray):
    parts: Sequence[StoredArray]

    def _within(self, start: int, stop: int) -> Iterator[tuple[StoredArray, int, int, int]]:
        """Each part with some of these rows: its first such row, their count, and how many precede them."""
        end = 0
        for part in self.parts:
            first, end = end, end + part.shape[0]
            if (low := max(start, first)) < (high := min(stop, end)):
                yield part, low - first, high - low, low - start

    def rows(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        for part, first, count, _ in self._within(start, stop):
            yield from part.rows(first, first + count)

    def load(self, corner: Shape, tensor: Tensor) -> None:
        shape = tensor.layout.shape
        for part, first, count, at in self._within(corner[0], corner[0] + shape[0]):
            own = tensor.box(resized((0,) * len(shape), 0, at), resized(shape, 0, count))
            part.load(resized(corner, 0, first), own)


def joined(label: str, parts: Sequence[StoredArray]) -> StoredArray:
    """Along the first axis. A part with no rows is left out, as an empty table may not know its width."""
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if not part.shape:
            raise UsageError(f"{part.label}: is a single number, and parts are joined along their first axis")
    kept = [part for part in parts if part.shape[0]] or parts[:1]
    first = kept[0]
    for part in kept:
        if (part.dtype.name, part.shape[1:]) != (first.dtype.name, first.shape[1:]):
            raise UsageError(
                f"{first.label} is {first.dtype.name} {first.shape} and {part.label} is {part.dtype.name} "
                f"{part.shape}; parts may differ only along the first axis"
            )
        if part.columns and first.columns and part.columns != first.columns:
            raise UsageError(
                f"{first.label} has the columns {', '.join(first.columns):.200} and {part.label} has "
                f"{', '.join(part.columns):.200}; they must agree"
            )
    return Joined(
        label,
        resized(first.shape, 0, sum(part.shape[0] for part in kept)),
        first.dtype,
        tuple(file for part in parts for file in part.files),
        kept,
        columns=first.columns,
        is_sequential=any(part.is_sequential for part in kept),
        is_writable=any(part.is_writable for part in kept),
    )
