"""Assignment and the in-place operators, which end a fused expression in an existing tensor."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy, views
from tensorrelay._ir.basics import Map
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.program import casting
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Apart, Rule
from tensorrelay._ir.windows import Moving, kin_of, shifts_of
from tensorrelay._ops import checks, memory, transfer
from tensorrelay._ops.elementwise import apply, on_workers, submit, warn_if_lossy
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.promotion import SCALARS
from tensorrelay._passes import calls, mirrors, replicas
from tensorrelay_workers.protocol.errors import UsageError


def without_spare_axes(op: str, value: Any, rank: int) -> Any:
    """An assignment drops leading axes of size 1 from its value, a tensor or an array."""
    spare = len(value.shape) - rank
    if spare <= 0 or value.shape[:spare] != (1,) * spare:
        return value
    key = (*[0] * spare, ...)
    return value._view(op, views.indexed(value._spec, key)) if isinstance(value, Tensor) else value[key]


def assign(site: str, dst: Tensor, value: Any) -> None:
    """`dst[...] = value`: broadcasts and casts."""
    stream, spec = dst._stream, dst._spec.kin if dst._spec.moving else dst._spec  # type: ignore[attr-defined]
    if isinstance(value, Tensor) and value._spec.shape == spec.shape:
        given, value = [value], None
        _stage(site, dst, given, False)
        return
    if (type(value) is float or type(value) is int) and not spec.dtype.is_complex:
        memory.fill(site, dst, _bits(site, spec, value, math.copysign(1, value) if value == 0 else 0))
        return
    op = op_of(site)
    _require_writable(op, spec)
    dst._refuse_if_read_only(op)
    if not isinstance(value, Tensor):
        if value is None:
            raise Unsupported(f"{op}: takes a tensor, a number or a host array, got None")
        value = checks.host_array(op, value, spec.dtype)
        if not value.ndim:
            memory.memset(stream, site, dst, value)
            return
    if value.shape != spec.shape:
        value = without_spare_axes(op, value, len(spec.shape))
        if not layouts.broadcasts(value.shape, spec.shape):
            raise UsageError(f"{op}: the value is {value.shape}, which does not broadcast to {spec.shape}")
    if isinstance(value, Tensor):
        given, value = [value], None
        _stage(site, dst, given, False)
    elif value.shape == spec.shape:
        transfer.upload(site, dst, value)
    else:
        _stage(site, dst, [transfer.beside(stream, site, value, spec.placement, spec.shape)], False)


@functools.lru_cache(CACHED, typed=True)
def _bits(site: str, spec: Spec, number: float, _sign_of_zero: float) -> int:
    _require_writable(op_of(site), spec)
    return int.from_bytes(checks.host_array(op_of(site), number, spec.dtype).tobytes(), "little")


@functools.lru_cache(CACHED)
def _require_writable(op: str, spec: Spec) -> None:
    for layout in spec.view, *spec.layouts.values():
        layouts.require_writable(op, "the target", layout)


@functools.lru_cache(CACHED)
def _assignment(
    site: str, written: Spec | Moving, read: Spec | Moving, is_update: bool, is_in_place: bool
) -> calls.Ending:
    op, target, value = op_of(site), kin_of(written), kin_of(read)
    _require_writable(op, target)
    if is_update and not layouts.broadcasts(value.shape, target.shape):
        raise UsageError(f"{op}: the result is {value.shape}, which does not fit in place in {target.shape}")
    if is_update and not np.can_cast(value.dtype.numpy, target.dtype.numpy, "same_kind"):
        raise Unsupported(
            f"{op}: the result is {value.dtype}, which cannot be stored in place in {target.dtype}. "
            "Write x = x + y rather than x += y"
        )
    strategy.require_together((target, value))
    warn_if_lossy(site, value.dtype, target.dtype)
    call = calls.Ending(site, casting(target.dtype), read, target, Map, written, is_update=is_update)
    call.is_in_place = is_in_place
    call.gathered = strategy.gathered([value], Rule.broadcasting([value], target.shape), target.placement)
    return call


def _stage(site: str, dst: Tensor, given: list[Tensor], is_update: bool, is_in_place: bool = False) -> None:
    """Takes the value out of `given`, so that one which the caller made is not mistaken for a kept one."""
    stream, buffer, spec, value = dst._stream, dst._buffer, dst._spec, given[0]._spec
    try:
        call = _assignment(site, spec.moving or spec, value.moving or value, is_update, is_in_place)
    except Apart as apart:
        checks.require_usable(stream, site, (dst, *given))
        raise checks.misplaced(site, apart.worker, given[0]) from None
    if buffer.read_only:
        dst._refuse_if_read_only(op_of(site))
    buffers = source, _ = given[0]._buffer, buffer
    if source is buffer and value is spec:  # Python ends `x[key] += y` by assigning the view to itself.
        if dst._ended or given[0]._ended or stream.loop.closed:
            checks.require_usable(stream, site, (dst, *given))
        return
    shifts = shifts_of(value, spec) if call.has_windows else ()
    with stream.lock:
        buffer.interval = None
        is_odd = (
            buffer.is_special
            or source.is_special
            or dst._ended
            or given[0]._ended
            or given[0]._stream is not stream
        )
        if (not is_odd and stream.replayer.takes(call, buffers, shifts)) or submit(
            stream, call, (given[0], dst), 1, buffers, shifts
        ):
            return
        given.clear()
        if stream.garbage:
            stream.fusion.collect_garbage()
        if buffer.is_special:
            replicas.written(stream, site, (buffer, spec), is_read=False)
            mirrors.write_through(stream, site, [buffer])


def update(site: str, op: str, dst: Tensor, *operands: Any) -> Tensor:
    """`dst[...] = op(*operands)`, under the rules of an in-place operator."""
    given: Sequence[Any] = operands
    for each in operands:
        if not (isinstance(each, Tensor) or type(each) in SCALARS):
            given = on_workers(site, op, operands, dst)
            break
    if not (isinstance(given[0], Tensor) or any(isinstance(each, Tensor) for each in given)):
        first = transfer.uploaded(dst._stream, site, np.asarray(given[0]), dst._spec.placement.along(None))
        given = (first, *given[1:])
    dst._stream.atomically(
        dst._spec.placement.workers,
        lambda: _stage(site, dst, [apply(site, op, *given)], True, given[0] is dst),
    )
    return dst


def store(site: str, dst: Tensor, product: Tensor) -> None:
    """`dst @= ...`, once the product is made."""
    if product.shape != dst.shape:
        raise UsageError(f"matmul: the result is {product.shape}, which does not fit in place in {dst.shape}")
    update(site, "maximum", dst, product, product)  # The identity, on every dtype.
