"""The specs of views that see a buffer in another dtype."""

import functools

from tensorrelay._ir.placement import Placement
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.windows import Window
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, row_major


@functools.lru_cache(CACHED)
def part(spec: Spec, imaginary: bool) -> Spec:
    """Of a complex tensor."""
    if isinstance(spec, Window):
        return spec.then(part(spec.kin, imaginary))

    def halved(layout: Layout) -> Layout:
        strides, offset = tuple(2 * step for step in layout.strides), 2 * layout.offset + imaginary
        return Layout(
            spec.dtype.real, layout.shape, strides, offset if layout.size else 0, 2 * layout.capacity
        )

    return spec.mapped(halved, spec.placement.axis)


@functools.lru_cache(CACHED)
def reinterpreted(op: str, spec: Spec, dtype: DType) -> Spec | None:
    """Raises where NumPy does. Gives None where a view, a shard or a buffer cuts through a new element."""
    if isinstance(spec, Window):
        return (kin := reinterpreted(op, spec.kin, dtype)) and spec.then(kin)
    old, new, placement = spec.dtype.itemsize, dtype.itemsize, spec.placement
    if old == new:
        return spec.mapped(lambda layout: layout._replace(dtype=dtype), placement.axis)
    problem = f"{op}: {spec.dtype} and {dtype} differ in size, so"
    if not spec.shape:
        raise UsageError(f"{problem} the tensor needs an axis. Reshape it to (1,)")
    if not _is_contiguous_at_last(spec.view):
        raise UsageError(f"{problem} the last axis must be contiguous. Take a copy first")
    if (nbytes := spec.shape[-1] * old) % new:
        raise UsageError(f"{problem} the last axis must have a multiple of {new} bytes, and it has {nbytes}")
    view, *shards = (_rescaled(layout, dtype) for layout in (spec.view, *spec.layouts.values()))
    whole = [layout for layout in shards if layout is not None]
    if view is None or len(whole) < len(shards):
        return None
    if placement.axis == len(spec.shape) - 1:
        placement = placement._replace(bounds=tuple(bound * old // new for bound in placement.bounds))
    return Spec.of(placement, whole, view)


def aligned(spec: Spec, dtype: DType) -> Placement:
    """The nearest placement in which a C-ordered copy can be reinterpreted."""
    placement, count = spec.placement, max(dtype.itemsize // spec.dtype.itemsize, 1)
    if placement.axis != len(spec.shape) - 1:
        return placement
    return placement._replace(bounds=tuple(bound - bound % count for bound in placement.bounds))


def _is_contiguous_at_last(layout: Layout) -> bool:
    return layout.strides[-1] == 1 or layout.shape[-1] == 1 or not layout.size


def _rescaled(layout: Layout, dtype: DType) -> Layout | None:
    # A stride that is never taken need not be a whole number of the new elements.
    outer = (step * (extent > 1) for extent, step in zip(layout.shape[:-1], layout.strides, strict=False))
    counts = (
        layout.shape[-1],
        layout.capacity,
        *(each * bool(layout.size) for each in (layout.offset, *outer)),
    )
    if not _is_contiguous_at_last(layout) or any(
        count * layout.itemsize % dtype.itemsize for count in counts
    ):
        return None
    length, capacity, offset, *strides = (count * layout.itemsize // dtype.itemsize for count in counts)
    shape = (*layout.shape[:-1], length)
    return Layout(dtype, shape, (*strides, 1) if layout.size else row_major(shape), offset, capacity)
