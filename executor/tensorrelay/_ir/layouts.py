"""Shapes and layouts: NumPy's broadcasting, basic indexing and copy-free reshaping, and their checks."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import MAX_BYTES, MAX_RANK, Layout, Shape, row_major


def extents(op: str, shape: Any) -> Shape:
    try:
        given = itertools.islice(shape, MAX_RANK + 1) if np.iterable(shape) else (shape,)
        numbers = tuple(map(operator.index, given))
    except TypeError:
        raise Unsupported(f"{op}: a shape is made of integers, got {shape!r:.80}") from None
    if any(abs(extent) > MAX_BYTES for extent in numbers):
        raise UsageError(f"{op}: a size in the shape is over the limit of {MAX_BYTES:,}")
    return numbers


def require_sane(op: str, shape: Shape, dtype: str) -> None:
    if len(shape) > MAX_RANK:
        raise UsageError(f"{op}: the number of dimensions is over the limit of {MAX_RANK}")
    if any(extent < 0 for extent in shape):
        raise UsageError(f"{op}: shape {shape} has a negative size")
    if math.prod(max(extent, 1) for extent in shape) * DTYPES[dtype].itemsize > MAX_BYTES:
        raise UsageError(f"{op}: {dtype} {shape} is over the limit of {MAX_BYTES:,} bytes for one tensor")


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(extent in (1, wanted) for extent, wanted in pairs)


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, -len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise UsageError(f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def require_writable(op: str, role: str, layout: Layout) -> None:
    if any(extent > 1 and not stride for extent, stride in zip(layout.shape, layout.strides, strict=True)):
        raise UsageError(f"{op}: {role} is a broadcast view, whose elements repeat. Write to its .copy()")
    if overlaps_itself(layout):
        raise UsageError(f"{op}: {role} is a view of sliding windows, which overlap. Write to its .copy()")


def overlaps_itself(layout: Layout) -> bool:
    """Whether a step along some axis stays within the memory that the axes of shorter steps cover."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1:
            if stride <= reach:
                return layout.size > 0
            reach += stride * (extent - 1)
    return False


def spelt_out(shape: Shape, key: Any) -> list[Any]:
    """A basic key with an item for every axis, and no ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    given = sum(item is not None and item is not Ellipsis for item in items)
    if given > len(shape):
        raise OutOfRange(f"indexing: {given} indices for a tensor of shape {shape}")
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise OutOfRange("indexing: an index can have only one '...'")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - given)
    return items


def indexed(layout: Layout, key: Any) -> Layout:
    shape, strides, offset, axis = [], [], layout.offset, 0
    for item in spelt_out(layout.shape, key):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        extent, stride = layout.shape[axis], layout.strides[axis]
        picked = _pick(range(extent), item, axis)
        axis += 1
        if isinstance(picked, int):
            offset += picked * stride
        else:
            shape.append(len(picked))
            strides.append(stride * picked.step if len(picked) > 1 else stride)
            offset += picked.start * stride
    require_sane("indexing", tuple(shape), layout.dtype)
    return Layout(layout.dtype, tuple(shape), tuple(strides), offset if all(shape) else 0, layout.capacity)


def _pick(positions: range, item: Any, axis: int) -> Any:
    try:
        if not isinstance(item, bool | np.bool_):
            return positions[item]
    except IndexError:
        raise OutOfRange(
            f"indexing: {item} is out of range for axis {axis} of size {len(positions)}"
        ) from None
    except (TypeError, ValueError):
        pass
    raise (Unsupported if isinstance(item, slice) else OutOfRange)(
        f"indexing: a view takes integers, slices with a step other than 0, '...' and None, got {item!r:.80}"
    )


def reshaped(op: str, layout: Layout, wanted: Any) -> Layout:
    shape = solved(op, layout, wanted)
    if layout.is_contiguous:
        return layout._replace(shape=shape, strides=row_major(shape))

    # Neighbouring axes that step as one can be cut anywhere; a new axis may not straddle two such runs.
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(layout.shape, layout.strides, strict=True):
        if extent > 1:
            joins = runs and runs[-1][1] == extent * stride
            runs.append((runs.pop()[0] * extent if joins else extent, stride))
    strides: list[int] = []
    left, stride = runs.pop()
    for extent in reversed(shape):
        if left == 1 and extent > 1:
            left, stride = runs.pop()
        if left % extent:
            raise UsageError(
                f"{op}: shape {layout.shape} with strides {layout.strides} cannot be viewed as {shape} "
                "without a copy. Reshape tensor.copy() instead"
            )
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return layout._replace(shape=shape, strides=tuple(reversed(strides)))


def solved(op: str, layout: Layout, wanted: Any) -> Shape:
    """The wanted shape, with a -1 worked out, if it has as many elements as the layout."""
    shape = asked = extents(op, wanted)
    if shape.count(-1) == 1 and (rest := -math.prod(shape)) > 0:
        shape = tuple(layout.size // rest if extent == -1 else extent for extent in shape)
    require_sane(op, shape, layout.dtype)
    if math.prod(shape) != layout.size:
        raise UsageError(
            f"{op}: shape {layout.shape} has {layout.size:,} elements, which do not fill {asked}"
        )
    return shape
