"""What a bool tensor selects: each worker counts its share, the driver waits for the counts, and they fill.

The mask covers the axes of `x` from `axis` on. In the *rows* that are read or written, one axis stands in
their place. Where the masked axes are split, so are the rows, and each stays on the worker that has it.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import assignment, blocking, elementwise, library, manipulation, memory, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

PILED_BYTES = 4 << 20
"""A result is split evenly if one shard exceeds an even share by half, and by this much."""


class Count(Composite):
    """The True elements of each shard that a mask has in a placement, or with no split of the whole."""

    placement: Placement

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [("int64", (len(self.placement.lengths) or 1,))]

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        workers = self.placement.workers
        return self.placement if self.placement.axis is None else Placement.even(workers, 0, len(workers))

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return library.kernel("count", ("mask", READ, operands[0]), ("out", WRITE, operands[1]))

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, plan.aligned(inputs[0], self.placement), *outputs)


class _Counted(Composite):
    """An op whose mask has been counted."""

    axis: int
    mask: Placement
    """Where the mask is needed."""
    rows: Placement
    shape: Shape
    """Of the rows."""

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        return self.rows


class Positions(_Counted):
    """Those of a mask's True elements in C order."""

    has_kernel = False

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [("int64", self.shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return library.kernel("positions", ("mask", READ, operands[0]), ("out", WRITE, operands[1]))

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        spec, axis = inputs[0].spec, self.mask.axis or 0
        inner = math.prod(spec.shape[axis + 1 :])
        firsts = PerWorker({worker: box[axis][0] * inner for worker, box in spec.boxes.items()})
        plan.local(self, *inputs, *outputs, scalars=(firsts,))


class Compress(_Counted):
    """Its inputs are `x` and the mask."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, self.shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, mask, out = operands
        return library.kernel(
            "mask_read", ("x", READ, x), ("mask", READ, mask), ("out", WRITE, out), axis=self.axis
        )

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, inputs[0], plan.aligned(inputs[1], self.mask), *outputs)


class Expand(_Counted):
    """Its inputs are the rows and the mask, and its output is `x`."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        values, mask, x = operands
        return library.kernel(
            "mask_write",
            ("values", READ, values),
            ("mask", READ, mask),
            ("x", READ | WRITE, x),
            axis=self.axis,
        )

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *map(plan.aligned, inputs, (self.rows, self.mask)), *outputs)


def nonzero(site: str, x: Tensor) -> tuple[Tensor, ...]:
    """An int64 vector for each axis."""
    if not x.shape:
        raise UsageError(f"{op_of(site)}: a 0-d tensor has no axis to give positions on. Use x[None]")
    flat = flatnonzero(site, x)
    if x.ndim == 1:
        return (flat,)
    steps = (max(math.prod(x.shape[at + 1 :]), 1) for at in range(x.ndim))
    counts = (elementwise.apply(site, "floor_divide", flat, step) for step in steps)
    pairs = zip(counts, x.shape, strict=True)
    return tuple(elementwise.apply(site, "remainder", count, max(size, 1)) for count, size in pairs)


def flatnonzero(site: str, x: Tensor) -> Tensor:
    mask = elementwise.in_dtype(site, x, "bool")
    if not mask.shape or _is_interleaved(mask, mask, 0):
        mask = _merged(site, mask, 0, mask.ndim)
    flat = _evened(site, bind(site, Positions(0, *_counted(site, mask, mask, 0)), mask).result)
    if flat.size:
        flat._buffer.interval = 0, x.size - 1
    return flat


def compress(site: str, x: Tensor, mask: Tensor, axis: int) -> Tensor:
    if _is_interleaved(x, mask, axis):
        x, mask = _merged(site, x, axis, mask.ndim), _merged(site, mask, 0, mask.ndim)
    return _evened(site, bind(site, Compress(axis, *_counted(site, x, mask, axis)), x, mask).result)


def expand(site: str, x: Tensor, mask: Tensor, axis: int, values: Tensor | NDArray[Any]) -> None:
    """Assigns the rows. They broadcast, and have the dtype of `x`."""
    if _is_interleaved(x, mask, axis):
        merged = _merged(site, x, axis, mask.ndim)
        expand(site, merged, _merged(site, mask, 0, mask.ndim), axis, values)
        assignment.assign(site, x, manipulation.reshaped(site, merged, x.shape, True))
        return
    beside, rows, shape = _counted(site, x, mask, axis)
    if not layouts.broadcasts(values.shape, shape):
        raise UsageError(
            f"{op_of(site)}: the mask selects {shape}, and the values {values.shape} do not broadcast to that"
        )
    if not isinstance(values, Tensor):
        values = transfer.beside(x._stream, site, values, rows, shape)
    bind(site, Expand(axis, beside, rows, shape), manipulation.broadcast_to(values, shape), mask, out=(x,))


def _is_interleaved(x: Tensor, mask: Tensor, axis: int) -> bool:
    """Whether the shards of `x` alternate in the mask's C order."""
    split = x._spec.placement.axis
    return split is not None and axis < split < axis + mask.ndim and math.prod(x.shape[axis:split]) > 1


def _merged(site: str, x: Tensor, axis: int, rank: int) -> Tensor:
    """A copy in which so many axes are one."""
    shape = (*x.shape[:axis], math.prod(x.shape[axis : axis + rank]), *x.shape[axis + rank :])
    return manipulation.reshaped(site, x, shape, True)


def _counted(site: str, x: Tensor, mask: Tensor, axis: int) -> tuple[Placement, Placement, Shape]:
    """Where the mask is needed, and the placement and the shape of the rows. It blocks."""
    blocking.refuse_in_capture(site, x)
    placement, stop = x._spec.placement, axis + mask.ndim
    split = placement.axis
    beside = placement.along(split - axis if split is not None and axis <= split < stop else None)
    counts = blocking.read(site, bind(site, Count(beside), mask, stream=x._stream).result).tolist()
    if beside.axis is not None:
        placement = Placement.split(placement.workers, axis, counts)
    elif split is not None and split >= stop:
        placement = placement.along(split - mask.ndim + 1)
    return beside, placement, (*x.shape[:axis], sum(counts), *x.shape[stop:])


def _evened(site: str, rows: Tensor) -> Tensor:
    placement, spec = rows._spec.placement, rows._spec
    share = spec.nbytes // len(placement.workers)
    if placement.axis is None or spec.shard_bytes <= share + max(share // 2, PILED_BYTES):
        return rows
    return memory.copied(site, rows, Placement.even(placement.workers, placement.axis, placement.bounds[-1]))
