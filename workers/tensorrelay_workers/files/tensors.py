"""Moves values between the host and a tensor on any back end, a bounded piece at a time."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.payload import bytes_of

CHUNK_BYTES = 4 << 20
"""The most that is held on the way between a plain file and a tensor."""


class Tensor(NamedTuple):
    backend: Backend
    block: Block
    layout: Layout

    def box(self, corner: Shape, shape: Shape) -> "Tensor":
        offset = self.layout.offset + sum(map(int.__mul__, corner, self.layout.strides))
        return self._replace(layout=self.layout._replace(shape=shape, offset=offset))

    @contextmanager
    def filling(self) -> Iterator[NDArray[Any]]:
        """A C-ordered array for the caller to fill: the tensor's own memory, where that is possible."""
        backend, block, layout = self
        direct = not backend.asynchronous and layout.is_contiguous
        values = (
            backend.array(block, layout, writable=True)
            if direct
            else np.empty(layout.shape, DTYPES[layout.dtype])
        )
        yield values
        if layout.dtype == "bool":  # Kernels count on a byte of 0 or 1.
            np.not_equal(values.view(np.uint8), 0, out=values)
        if not direct:
            backend.upload(block, layout, values)

    def values(self) -> NDArray[Any]:
        values = self.backend.download(self.block, self.layout)
        self.backend.fence()()
        return values

    def bytes(self) -> Iterator[NDArray[np.uint8]]:
        """The elements in C order."""
        for _, chunk in self.chunks():
            yield bytes_of(chunk.values())

    def chunks(self) -> Iterator[tuple[Shape, "Tensor"]]:
        """Boxes that follow each other in C order, each with its corner."""
        shape = self.layout.shape
        tile = grown((1,) * len(shape), shape, CHUNK_BYTES // self.layout.itemsize)
        return self.tiles((0,) * len(shape), tile)

    def tiles(self, corner: Shape, tile: Shape) -> Iterator[tuple[Shape, "Tensor"]]:
        """Cuts a part that starts at `corner` along the whole array's grid. Gives corners in that array."""
        for box in itertools.product(*map(spans, corner, self.layout.shape, tile)):
            start, shape = tuple(first for first, _ in box), tuple(count for _, count in box)
            yield start, self.box(tuple(map(int.__sub__, start, corner)), shape)


def spans(start: int, length: int, step: int) -> list[tuple[int, int]]:
    """The start and the length of each piece of a range that is cut at the multiples of `step`."""
    cuts = [start, *range(start - start % step + step, start + length, step), start + length]
    return [(low, high - low) for low, high in itertools.pairwise(cuts) if low < high]


def grown(unit: Shape, shape: Shape, limit: int) -> Shape:
    """The largest box of whole units that has at most `limit` elements, grown from the last axis."""
    tile = [*unit]
    for axis in reversed(range(len(shape))):
        wanted = max(1, -(-shape[axis] // unit[axis]))
        tile[axis] *= min(wanted, max(1, limit // math.prod(tile)))
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def key(corner: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(corner, shape, strict=True))
