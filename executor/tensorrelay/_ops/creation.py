"""Tensors that are made on the worker: constants, ranges and random numbers."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import here, op_of
from tensorrelay._ops import assignment, checks, elementwise, memory, orders, placing, sequences
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.sequences import Draw, Draws, Target
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import FLOATS, DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import MAX_BYTES, Shape


class Where(NamedTuple):
    """The `on=` and `shard=` of a call."""

    on: Any
    shard: Any
    itemsize: int = 0
    """Unless it is 0, the call has neither, and the size of the tensor decides."""

    def placement(self, stream: Stream, op: str, shape: Shape) -> Placement:
        if self.itemsize:
            return placing.automatic(stream, shape, self.itemsize)
        if self.shard is None:
            return Placement.on(checks.worker(stream, op, self.on))
        if self.on != 0:
            raise UsageError(f"{op}: shard= puts a part on every worker, so it cannot go with on={self.on!r}")
        return placing.spread(stream, op, shape, self.shard)

    def target(self, stream: Stream, site: str, shape: Shape, after: Any) -> Target:
        return Target(stream, site, shape, self.placement(stream, op_of(site), shape), after)


def zeros_like(x: Any, /, *, dtype: Any = None) -> Any:
    """Zeros with the shape and the placement of `x`."""
    return like(here("zeros_like"), x, 0, dtype)


def ones_like(x: Any, /, *, dtype: Any = None) -> Any:
    """Ones with the shape and the placement of `x`."""
    return like(here("ones_like"), x, 1, dtype)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None) -> Any:
    """`fill_value` with the shape and the placement of `x`."""
    return like(here("full_like"), x, fill_value, dtype)


def like(site: str, x: Any, value: Any, dtype: Any) -> Tensor:
    stream = checks.tensor(op_of(site), "x", x)._stream
    x._require_alive(op_of(site))
    out = _filled(stream, site, x.shape, value, x.dtype if dtype is None else dtype, x._spec.placement, ())
    out._buffer.halo = placing.halo_of(x)
    orders.inherit(out, (x,))
    return out


def full(stream: Stream, site: str, shape: Any, value: Any, dtype: Any, where: Where, after: Any) -> Tensor:
    shape = layouts.extents(op_of(site), shape)
    return _filled(stream, site, shape, value, dtype, where.placement(stream, op_of(site), shape), after)


def _filled(
    stream: Stream, site: str, shape: Shape, value: Any, dtype: Any, placement: Placement, after: Any
) -> Tensor:
    op = op_of(site)
    dtype = None if dtype is None else checks.dtype(op, dtype)
    if not isinstance(value, Tensor):
        if value is None:
            raise UsageError(f"{op}: fill_value must be a number, an array or a tensor, got None")
        with np.errstate(all="ignore"):
            value = checks.host_array(op, value, dtype)
    dtype, after = dtype or checks.dtype(op, value.dtype), checks.dependencies(stream, site, after)
    is_constant = isinstance(value, np.ndarray) and not value.shape
    if is_constant and any(value.tobytes()):
        out = memory.fresh(stream, op, dtype, shape, placement)
        memory.memset(stream, site, out, value.item(), after)
        return out
    out = memory.zeros(stream, site, dtype, shape, placement, after)
    if not is_constant:
        if after and layouts.broadcasts(value.shape, shape):
            # A plain overwrite would clear the poison of a failure in `after`.
            value = elementwise.apply(site, "where", True, value.astype(dtype.numpy, copy=False), out)
        assignment.assign(site, out, value)
    return out


def arange(
    stream: Stream, site: str, start: Any, stop: Any, step: Any, dtype: Any, where: Where, after: Any
) -> Any:
    op = op_of(site)
    if stop is None:
        start, stop = 0, start
    start, stop, step = _finite(op, start=start, stop=stop, step=step)
    if step == 0:
        raise UsageError(f"{op}: step must not be 0")
    whole = all(isinstance(each, int) for each in (start, stop, step))
    dtype = checks.dtype(op, ("int64" if whole else "float64") if dtype is None else dtype)
    steps = -((start - stop) // step) if whole else (stop - start) / step
    if steps > MAX_BYTES:
        raise UsageError(f"{op}: {start} to {stop} by {step} is over the limit of {MAX_BYTES:,} elements")
    # The quotient may underflow, and still there is a first element.
    count = max(math.ceil(steps), 1) if (stop > start if step > 0 else stop < start) else 0
    if dtype == "bool" and count > 2:
        raise UsageError(f"{op}: a range of bool has at most 2 elements, and this one has {count}")
    with np.errstate(all="ignore"):
        leading = [*checks.host_array(op, [start, start + step][:count], dtype).tolist(), 0, 0][:2]
    return sequences.arange(where.target(stream, site, (count,), after), dtype, *leading)


def linspace(
    stream: Stream,
    site: str,
    start: Any,
    stop: Any,
    num: Any,
    endpoint: bool,
    dtype: Any,
    where: Where,
    after: Any,
) -> Any:
    op = op_of(site)
    start, stop = map(float, _finite(op, start=start, stop=stop))
    (num,) = layouts.extents(op, checks.integer(op, "num", num))
    dtype = checks.dtype(op, "float64" if dtype is None else dtype)
    gaps, factor, divisor = num - bool(endpoint), stop - start, 1
    if gaps > 0:
        # A step that underflows to 0 is taken in two parts, as NumPy does.
        factor, divisor = (factor / gaps, 1) if factor / gaps else (factor, gaps)
    last = num - 1 if endpoint and num > 1 else -1
    if dtype.is_integer and num > 0:
        # Out of range, a cast gives whatever the processor does.
        final = stop if last > 0 else (num - 1) / divisor * factor + start
        checks.host_array(op, np.floor([start, final]).tolist(), dtype)
    return sequences.linspace(
        where.target(stream, site, (num,), after), dtype, start, factor, divisor, last, stop
    )


class Random:
    """`ex.random`. Element `i` of a result depends on the seed and `i` alone."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._draws = Draws(None)

    def seed(self, seed: int | None = None) -> None:
        """Restarts the stream that calls without `seed=` draw from."""
        self._draws = _draws("seed", seed)

    def uniform(
        self,
        low: float = 0.0,
        high: float = 1.0,
        size: Any = None,
        *,
        seed: int | None = None,
        dtype: Any = "float64",
        on: int = 0,
        shard: int | None = None,
        after: Any = (),
    ) -> Any:
        """Uniform from `low` up to `high`, which no value reaches even after rounding."""
        site, dtype = here("uniform"), _float_dtype("uniform", dtype)
        low, high = map(float, _finite("uniform", low=low, high=high))
        if not 0 <= high - low < math.inf:
            raise UsageError(f"uniform: high - low must be finite and not negative, got {low} and {high}")
        bounds, target = _within(low, high, dtype), self._target(site, size, Where(on, shard), after)
        return sequences.uniform(target, dtype, self._draw(site, seed), low, high - low, *bounds)

    def normal(
        self,
        loc: float = 0.0,
        scale: float = 1.0,
        size: Any = None,
        *,
        seed: int | None = None,
        dtype: Any = "float64",
        on: int = 0,
        shard: int | None = None,
        after: Any = (),
    ) -> Any:
        """Normal, with the mean `loc` and the standard deviation `scale`."""
        site, dtype = here("normal"), _float_dtype("normal", dtype)
        loc, scale = map(float, _finite("normal", loc=loc, scale=scale))
        if scale < 0:
            raise UsageError(f"normal: scale must not be negative, got {scale}")
        target = self._target(site, size, Where(on, shard), after)
        return sequences.normal(target, dtype, self._draw(site, seed), loc, scale)

    def _target(self, site: str, size: Any, where: Where, after: Any) -> Target:
        shape = () if size is None else layouts.extents(op_of(site), size)
        return where.target(self._stream, site, shape, after)

    def _draw(self, site: str, seed: Any) -> Draw:
        if seed is not None:
            return next(_draws(op_of(site), seed))
        why = "each iteration would draw the same numbers. Draw between replays, or pass seed="
        self._stream.refuse_in_capture(site, why)
        return next(self._draws)


def _finite(op: str, **values: Any) -> list[Any]:
    numbers = [checks.number(op, role, value) for role, value in values.items()]
    for role, number in zip(values, numbers, strict=True):
        if not math.isfinite(checks.scalar(op, role, number, DType.named("float64"))):
            raise UsageError(f"{op}: {role} must be finite, got {number}")
    return numbers


def _float_dtype(op: str, dtype: Any) -> DType:
    if (name := checks.dtype(op, dtype)) not in FLOATS:
        raise UsageError(f"{op}: dtype must be one of {', '.join(FLOATS)}, got {name}. Cast with astype")
    return name


def _draws(op: str, seed: Any) -> Draws:
    if seed is not None and checks.integer(op, "seed", seed) < 0:
        raise UsageError(f"{op}: seed must not be negative, got {seed}")
    return Draws(None if seed is None else int(seed))


def _within(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of the dtype in [low, high), or `low` twice if that is empty."""
    kind = dtype.numpy
    limits = ml_dtypes.finfo(kind)  # type: ignore[no-untyped-call]
    if max(-low, high) > float(limits.max):
        raise UsageError(f"uniform: {dtype} holds up to ±{float(limits.max)}, got {low} and {high}")
    least, greatest = np.array([low, high]).astype(kind)
    if low == high:
        return float(least), float(least)
    if float(least) < low:
        least = np.nextafter(least, kind.type(limits.max))
    if float(greatest) >= high:
        greatest = np.nextafter(greatest, kind.type(limits.min))
    if least > greatest:
        raise UsageError(f"uniform: {dtype} has no value from {low} up to {high}. Use a wider dtype")
    return float(least), float(greatest)
