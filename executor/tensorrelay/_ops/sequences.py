"""Tensors whose elements depend on their positions alone: the blocks of ranges and random numbers.

Each is a pending result, so it is stored only if it is kept. Its values are the same on every device and in
every placement, and its scalars are no part of its plan.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tensorrelay._ir import intervals, layouts
from tensorrelay._ir.basics import Map
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.program import A_SCALAR, FIRST_INPUT, Loop, Ref, loop
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ops import elementwise
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._passes import calls
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Shape, row_major

_NO_SLOT = -2


class Target(NamedTuple):
    """The tensor to make."""

    stream: Stream
    site: str
    shape: Shape
    placement: Placement
    after: Any = ()
    """With any dependency it is launched at once, and so is stored."""


class Draw(NamedTuple):
    """Names a sequence of random numbers. Two that differ in either uint64 are independent."""

    key: int
    counter: int


class Draws:
    """The draws of one seed in turn, or with None of a seed from the system."""

    def __init__(self, seed: int | Sequence[int] | None) -> None:
        self._key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        self._counters = itertools.count()

    def __next__(self) -> Draw:
        return Draw(self._key, next(self._counters))


def position(target: Target, axis: int | None = None) -> Tensor:
    """As int64, each element's position along an axis, or with None in C order."""
    count = math.prod(target.shape) if axis is None else target.shape[axis]
    return _between(_sequence(target, "position", "int64", (), (), axis), 0, count - 1)


def arange(target: Target, dtype: DType, start: float, second: float) -> Tensor:
    """The range that begins with these two values of the dtype."""
    if dtype.is_complex:
        return elementwise.in_dtype(target.site, arange(target, dtype.real, start.real, second.real), dtype)
    if dtype.is_float:
        return _sequence(target, "arange", dtype, ("float64",) * 2, (float(start), float(second)))
    start, second = int(start), int(second)
    out = _sequence(target, "arange", dtype, ("uint64",) * 2, (start % 2**64, second % 2**64))
    return _between(out, start, start + (out.size - 1) * (second - start))


def _between(out: Tensor, first: int, last: int) -> Tensor:
    interval, dtype = (min(first, last), max(first, last)), out._spec.dtype
    if dtype.is_integer and intervals.within(interval, intervals.limits(dtype)):
        out._buffer.interval = interval
    return out


def linspace(
    target: Target, dtype: DType, start: float, factor: float, divisor: int, last: int, stop: float
) -> Tensor:
    """`position / divisor * factor + start`, but `stop` at the position `last`."""
    takes = ("float64", "float64", "float64", "int64", "float64")
    return _sequence(target, "linspace", dtype, takes, (start, factor, float(divisor), last, stop))


def random_bits(target: Target, draw: Draw) -> Tensor:
    """As uint64."""
    return _sequence(target, "bits", "uint64", ("uint64",) * 2, (*draw,))


def uniform(
    target: Target, dtype: DType, draw: Draw, low: float, width: float, least: float, greatest: float
) -> Tensor:
    """`low + width * u` for a float64 u in [0, 1), kept between two values of the dtype."""
    takes = ("uint64",) * 2 + ("float64",) * 4
    return _sequence(target, "uniform", dtype, takes, (*draw, low, width, least, greatest))


def normal(target: Target, dtype: DType, draw: Draw, loc: float, scale: float) -> Tensor:
    """`loc + scale * z` for a standard normal float64 z."""
    return _sequence(target, "normal", dtype, ("uint64",) * 2 + ("float64",) * 2, (*draw, loc, scale))


class _Stored(Composite):
    """A sequence as an op of its own, which can wait for others."""

    has_kernel = False
    loop: Loop
    positions: Spec

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        program = ((self.loop, FIRST_INPUT, *[A_SCALAR] * (len(self.loop.takes) - 1)),)
        plan.by_rule(Map(program), [Ref(_NO_SLOT, self.positions)], outputs, None)


@functools.lru_cache(CACHED)
def _call(
    site: str, each: Loop, shape: Shape, placement: Placement, axis: int | None, workers: tuple[int, ...]
) -> calls.Elementwise:
    layouts.require_sane(op_of(site), shape, each.dtype)
    strides = row_major(shape) if axis is None else tuple(int(at == axis) for at in range(len(shape)))
    operands = [Spec.positions(shape, strides, workers), *[None] * (len(each.takes) - 1)]
    return calls.Elementwise(site, operands, each, Spec.fresh(each.dtype, shape, placement), (), 0)


def _sequence(
    target: Target, op: str, dtype: str, takes: Sequence[str], scalars: Any, axis: int | None = None
) -> Tensor:
    stream, site, shape, placement, after = target
    # NumPy makes the small floats that are not its own from float32.
    each = loop(op, "float32" if DType.named(dtype).is_foreign else dtype, ("int64", *takes))
    call = _call(site, each, shape, placement, axis, stream.workers)
    with stream.lock:
        out = blank(stream, call.spec)
        if type(after) is not tuple or after:
            bind(site, _Stored(each, cast(Spec, call.operands[0])), out=(out,), scalars=scalars, after=after)
        else:
            stream.positions.queues = stream.pool.queues  # It loses nothing with a worker.
            buffers = stream.positions, out._buffer
            if stream.captures or not stream.replayer.takes(call, buffers, scalars):
                elementwise.submit(stream, call, (out,), 0, buffers, scalars)
    return elementwise.in_dtype(site, out, dtype)
