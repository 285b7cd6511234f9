"""Where a tensor's elements lie in its buffer."""

import math
from typing import NamedTuple

from tensorrelay_workers.protocol.dtypes import DTYPES, DType

MAX_RANK = 32
MAX_BYTES = 1 << 48

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop for each axis."""


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a C-ordered tensor."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def axis_last(rank: int, axis: int) -> Shape:
    """The order of axes that moves this one to the end."""
    return (*range(axis), *range(axis + 1, rank), axis)


class Layout(NamedTuple):
    """A tensor's descriptor. All but `dtype` count elements; strides may be negative or zero."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int
    capacity: int
    """The size of the whole buffer."""

    @classmethod
    def dense(cls, dtype: str, shape: Shape) -> "Layout":
        """A C-ordered tensor that fills a buffer of its own."""
        return cls(dtype, shape, row_major(shape), 0, math.prod(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def byte_offset(self) -> int:
        """That of an empty tensor is 0, as its offset may lie past its buffer."""
        return self.offset * self.itemsize if self.size else 0

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie one after another in C order."""
        return self.size == 0 or all(
            extent == 1 or stride == wanted
            for extent, stride, wanted in zip(self.shape, self.strides, row_major(self.shape), strict=True)
        )

    @property
    def is_permuted(self) -> bool:
        """Whether a later axis takes longer steps than an earlier one, as after a transpose."""
        steps = [
            abs(step) for extent, step in zip(self.shape, self.strides, strict=True) if step and extent > 1
        ]
        return steps != sorted(steps, reverse=True)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest element touched, and one past the highest."""
        if self.size == 0:
            return self.offset, self.offset
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return (
            self.offset + sum(reach for reach in reaches if reach < 0),
            self.offset + sum(reach for reach in reaches if reach > 0) + 1,
        )

    @property
    def whole(self) -> "Layout":
        """Its whole buffer, as a vector."""
        return Layout.dense(self.dtype, (self.capacity,))

    @property
    def bits(self) -> "Layout":
        """The same elements in the dtype that they are moved as."""
        return self._replace(dtype=DType.named(self.dtype).bits)

    @property
    def unsigned(self) -> "Layout":
        """The same memory as unsigned integers. The two of a complex128 lie along a new last axis."""
        if self.itemsize <= 8:
            return self.bits
        strides = (*(2 * stride for stride in self.strides), 1)
        return Layout("uint64", (*self.shape, 2), strides, 2 * self.offset, 2 * self.capacity)

    @property
    def is_sound(self) -> bool:
        """Whether it is well formed, within the limits, and touches only its own buffer."""
        numbers = (*self.shape, *self.strides, self.offset, self.capacity)
        return (
            self.dtype in DTYPES
            and all(type(number) is int for number in numbers)
            and len(self.shape) == len(self.strides) <= MAX_RANK
            and min((*self.shape, self.capacity)) >= 0
            and self.capacity * self.itemsize <= MAX_BYTES
            and (self.size == 0 or ((span := self.span)[0] >= 0 and span[1] <= self.capacity))
        )

    def broadcast_to(self, shape: Shape) -> "Layout":
        """The same elements seen at a shape that this one broadcasts to."""
        kept = (0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + tuple(kept))

    def cut(self, box: Box) -> "Layout":
        """The elements within a box, which may leave out trailing axes."""
        shape = (*(stop - start for start, stop in box), *self.shape[len(box) :])
        offset = self.offset + sum(start * step for (start, _), step in zip(box, self.strides, strict=False))
        return Layout(self.dtype, shape, self.strides, offset if all(shape) else 0, self.capacity)

    def permute(self, axes: Shape) -> "Layout":
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )


OBJECT = Layout.dense("uint8", ())
"""Stands for a Python object that stays on a worker: the rules treat it as a buffer of one element."""
