"""A part of one of an op's buffers, or of its scratch memory."""

import itertools
import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.protocol.layout import Box, Layout, Shape, resized, row_major

SCRATCH = -1
_ALIGNMENT = 64
# Deciding overlap exactly is NP-hard. Past this many steps the answer is "yes", which costs only a copy.
_OVERLAP_EFFORT = 1000


class Region(NamedTuple):
    slot: int
    """The number of its buffer among the op's, or SCRATCH."""
    layout: Layout

    def viewed(self, layout: Layout) -> "Region":
        return Region(self.slot, layout)

    def along(self, axis: int, start: int, stop: int) -> "Region":
        shape, offset = self.layout.shape, self.layout.offset + start * self.layout.strides[axis]
        cut = resized(shape, axis, stop - start)
        return Region(self.slot, self.layout._replace(shape=cut, offset=offset))

    def split(self, axis: int, extents: Iterable[int]) -> list["Region"]:
        pieces, start = [], 0
        for extent in extents:
            pieces.append(self.along(axis, start, start + extent))
            start += extent
        return pieces

    def chunks(self, nbytes: int, axis: int = 0) -> Iterator["Region"]:
        """Boxes of at most `nbytes`, or one element. Regions of one shape and dtype are cut alike."""
        layout = self.layout
        if layout.size > 1 and layout.nbytes > nbytes:
            extent = layout.shape[axis]
            count = min(extent, math.ceil(extent / max(nbytes // (layout.nbytes // extent), 1)))
            for at in range(count):
                box = self.along(axis, at * extent // count, (at + 1) * extent // count)
                yield from box.chunks(nbytes, axis + 1)
        elif layout.size:
            yield self

    def dense(self, shape: Shape) -> "Region":
        """The start of a temporary, at a shape that is no larger."""
        return Region(self.slot, self.layout._replace(shape=shape, strides=row_major(shape)))

    def overlaps(self, other: "Region") -> bool:
        """Whether the two may share an element."""
        if self.slot != other.slot or not self.layout.size or not other.layout.size:
            return False
        return bool(np.may_share_memory(_outline(self.layout), _outline(other.layout), _OVERLAP_EFFORT))  # type: ignore[arg-type]

    def coincides(self, other: "Region") -> bool:
        """Whether the two have the same element at every index."""
        a, b = self.layout, other.layout
        return (self.slot, a.dtype, a.shape, a.offset) == (other.slot, b.dtype, b.shape, b.offset) and all(
            extent == 1 or one == two for extent, one, two in zip(a.shape, a.strides, b.strides, strict=True)
        )


class Scratch:
    """Lays temporaries out one after another in an op's scratch memory."""

    def __init__(self, used: int = 0) -> None:
        self.used = used

    def take(self, dtype: str, shape: Shape) -> Region:
        layout = Layout.dense(dtype, shape)
        offset = -(-self.used // _ALIGNMENT) * _ALIGNMENT // layout.itemsize
        # An empty region takes an element too, so that the scratch memory that it lies in exists.
        self.used = (offset + max(layout.size, 1)) * layout.itemsize
        return Region(SCRATCH, layout._replace(offset=offset, capacity=offset + layout.size))


def batches(shape: Shape, size: int) -> Iterator[Box]:
    """Boxes of at most `size` elements that cover a shape in C order."""
    if 0 in shape:
        return iter(())
    cuts = []
    for extent in reversed(shape):
        step = max(size, 1)
        cuts.append([(at, min(at + step, extent)) for at in range(0, extent, step)])
        size //= extent
    return itertools.product(*reversed(cuts))


def _outline(layout: Layout) -> NDArray[Any]:
    """An array at a made-up address, for NumPy to do arithmetic on. It must never be read."""
    size = layout.itemsize
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
        "data": (4096 + layout.offset * size, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
