"""Elementwise ops and assignment: checked and placed at the call, then left to fusion."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy, views
from tensorrelay._ir.basics import Elementwise, Map
from tensorrelay._ir.errors import Overflow, Unsupported
from tensorrelay._ir.placement import Kind
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Loop, casting
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Apart, Rule
from tensorrelay._ir.windows import Moving, kin_of, shifts_of
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks, library, memory, orders, promotion, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.promotion import REAL_SCALARS, SCALARS
from tensorrelay._passes import calls, mirrors, replicas
from tensorrelay._passes.buffers import Buffer, ReadOnly
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_OPERANDS = (Tensor, np.ndarray, np.generic, list, tuple, int, float, complex)
_LEADS = (Kind.SPLIT, Kind.PINNED, Kind.FLOATING, Kind.REPLICATED)
_SHORTCUTS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}

_first_exponents: dict[str, Any] = {}


class NonNegative(Elementwise):
    """A copy of an integer exponent, which fails if any element is negative."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, inputs[0].shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return library.kernel("nonnegative", ("x", READ, operands[0]), ("out", WRITE, operands[1]))


@functools.lru_cache(CACHED)
def _call(site: str, op: str, *kinds: Any) -> calls.Elementwise:
    """Takes each tensor's spec and each scalar's type."""
    operands = [kind if isinstance(kind, Spec | Moving) else None for kind in kinds]
    resolved = _resolve(op, *map(kin_of, kinds))
    for at in resolved[0].pairs:
        operands.insert(at, None)
    return calls.Elementwise(site, operands, *resolved)


@functools.lru_cache(CACHED)
def _resolve(op: str, *kinds: Any) -> tuple[Loop, Spec, Sequence[Any], int]:
    specs = [kind for kind in kinds if isinstance(kind, Spec)]
    loop, carriers = promotion.resolve(
        op, *(kind.dtype if isinstance(kind, Spec) else kind for kind in kinds)
    )
    shape = layouts.broadcast_shapes(op, [spec.shape for spec in specs])
    layouts.require_sane(op, shape, loop.dtype)
    placement, gathered = specs[0].placement, 0
    if placement.axis is not None or any(spec.placement != placement for spec in specs):
        strategy.require_together(specs)
        rule = Rule.broadcasting(specs, shape)
        placement = strategy.choose(specs, rule, shape)
        gathered = strategy.gathered(specs, rule, placement)
    result = Spec.fresh(loop.dtype, shape, strategy.outgrown(specs, placement, shape))
    return loop, result, carriers, max(gathered, strategy.piled(specs, result))


def _shortcut(site: str, dtype: DType, exponent: Any) -> str | None:
    """The op that stands for a power. As `pow`, a square costs as much as the dearest power in its kernel.

    Only a line's first exponent gets one, so that a loop whose exponent passes through 2 compiles nothing
    new.
    """
    is_first = _first_exponents.setdefault(site, exponent) == exponent
    return (
        _SHORTCUTS.get(exponent) if is_first and dtype.is_inexact and type(exponent) in (int, float) else None
    )


def operator(site: str, op: str, a: Any, b: Any) -> Any:
    """`apply`, with the commonest cases spelt out, and NotImplemented for what is no kind of number."""
    try:
        if type(b) in REAL_SCALARS:
            if op == "pow" and (shortcut := _shortcut(site, a._spec.dtype, b)):
                return _defer(_call(site, shortcut, a._spec.moving or a._spec), (a,), ())
            if op != "pow" or type(b) is float or b >= 0:
                call = _call(site, op, a._spec.moving or a._spec, b.__class__)
                return _defer(call, (a,), (call.carriers[1](b),))
        elif op == "pow":
            pass
        elif type(a) in REAL_SCALARS:
            call = _call(site, op, a.__class__, b._spec.moving or b._spec)
            return _defer(call, (b,), (call.carriers[0](a),))
        elif isinstance(a, Tensor) and isinstance(b, Tensor):
            return _defer(_call(site, op, a._spec.moving or a._spec, b._spec.moving or b._spec), (a, b), ())
    except (OverflowError, Apart):
        pass
    return apply(site, op, a, b) if isinstance(a, _OPERANDS) and isinstance(b, _OPERANDS) else NotImplemented


def apply(site: str, op: str, *operands: Any) -> Tensor:
    """A pending tensor."""
    tensors, kinds = [], list[Any]()
    for operand in operands:
        if isinstance(operand, Tensor):
            tensors.append(operand)
            kinds.append(operand._spec.moving or operand._spec)
        elif type(operand) in SCALARS:
            kinds.append(type(operand))
    if not tensors or len(kinds) < len(operands):
        return apply(site, op, *_on_workers(site, op, operands, None))
    try:
        call = _call(site, op, *kinds)
    except Apart as apart:
        checks.require_usable(tensors[0]._stream, site, tensors)
        raise checks.misplaced(site, apart.worker, tensors[apart.position]) from None
    is_whole_power = op == "pow" and call.loop.dtype.kind == "i"
    if is_whole_power and isinstance(exponent := _whole_exponent(site, operands[1]), Tensor):
        tensors[-1], call = exponent, _call(site, op, kinds[0], exponent._spec.moving or exponent._spec)
    try:
        pairs = zip(operands, call.carriers, strict=True)
        scalars = [carry(each) for each, carry in pairs if carry is not None]
    except OverflowError as error:
        if op in promotion.COMPARISONS and isinstance(error, Overflow):
            return apply(site, op, *map(promotion.beyond, operands))
        raise error if isinstance(error, Overflow) else Overflow(f"{op}: {error}") from None
    if call.loop.pairs:
        scalars = [part for each in scalars for part in (each if type(each) is tuple else (each,))]
    return _defer(call, tensors, scalars)


def lead_of(op: str, operands: Sequence[Any]) -> Tensor:
    """The tensor beside which host data is uploaded."""
    tensors = [each for each in operands if isinstance(each, Tensor)] or [
        checks.tensor(op, "an operand", operands[0])
    ]
    return min(tensors, key=lambda each: _LEADS.index(each._spec.placement.kind))


def _on_workers(site: str, op: str, operands: Sequence[Any], lead: Tensor | None) -> list[Any]:
    """Tensors and scalars, with each host array uploaded."""
    for operand in operands:
        if not isinstance(operand, _OPERANDS):
            raise Unsupported(f"{op}: takes tensors, numbers and host arrays, got {type(operand).__name__}")
    lead = lead_of(op, operands) if lead is None else lead
    given = [
        each if isinstance(each, Tensor) or type(each) in SCALARS else checks.host_array(op, each)
        for each in operands
    ]
    layouts.broadcast_shapes(op, [getattr(each, "shape", ()) for each in given])
    return [
        each
        if not isinstance(each, np.ndarray)
        else transfer.beside(lead._stream, site, each, lead._spec.placement, lead.shape)
        if each.ndim
        else checks.dtype(op, each.dtype).numpy.type(each[()])
        for each in given
    ]


def _whole_exponent(site: str, exponent: Any) -> Any:
    if isinstance(exponent, Tensor):
        return bind(site, NonNegative(), exponent).result if exponent._spec.dtype.kind == "i" else exponent
    if exponent < 0:
        raise UsageError(f"pow: an integer cannot be raised to {exponent}. Convert it to a float dtype first")
    return exponent


def submit(
    stream: Stream,
    call: calls.Call,
    tensors: Sequence[Tensor],
    reads: int,
    buffers: Sequence[Buffer],
    scalars: Sequence[Any],
) -> bool:
    """Under the lock: a fused op that no open run has taken. It reads the first `reads` of the tensors.

    Gives whether the op has been put off.
    """
    if stream.commands.is_congested:
        stream.wait_for_capacity({worker for tensor in tensors for worker in tensor._spec.layouts})
    is_plain = not (stream.loop.closed or stream.captures)
    for tensor in tensors:
        buffer = tensor._buffer
        if tensor._stream is not stream or tensor._ended or (buffer.is_special and buffer.is_tracked):
            is_plain = False
    if not is_plain:
        checks.require_usable(stream, call.site, tensors)
        for each in tensors[:reads]:
            replicas.require_equal(stream, call.site, each._value)
    if call.gathered > binding.LARGE_BYTES:
        binding.warn_of_gather(stream, call.site, call.gathered)
    if not is_plain:
        call.perform(stream.fusion, buffers, scalars, stream.capture())
    elif stream.replayer.opens(call, buffers, scalars):
        return True
    else:
        call.perform(stream.replayer.fusion, buffers, scalars, None)
    return False


def _defer(call: calls.Elementwise, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Tensor:
    """This is most of an operator's cost."""
    stream, spec, buffers = tensors[0]._stream, call.spec, []
    is_plain = is_in_order = True
    if call.has_windows:
        scalars = [*scalars, *shifts_of(*[x._spec for x in tensors])]
    with stream.lock:
        for x in tensors:
            buffers.append(buffer := x._buffer)
            if buffer.is_special or x._ended or x._stream is not stream:
                is_plain = False
            if buffer.is_reordered or x._spec.is_permuted:
                is_in_order = False
        table = stream.table
        table.last_id += 1
        buffer = Buffer(
            table.last_id,
            spec.mask,
            spec.shard_bytes,
            stream.pool.queues,
            stream.capture() if stream.captures else None,
        )
        result: Tensor = stream.tensor_types[spec.is_sharded](stream, buffer, spec)
        if not spec.shape:  # As in NumPy, what is computed from a scalar is one.
            buffer.read_only = ReadOnly.ELEMENT if any(each.is_element for each in buffers) else None
            buffer.is_number = call.loop.op != "astype" or buffers[0].is_number
        elif not is_in_order:
            orders.inherit(result, tensors)
        if call.has_interval:
            buffer.interval = call.interval(buffers, scalars, buffer.capture)
        buffers.append(buffer)
        if not (is_plain and stream.replayer.takes(call, buffers, scalars)):
            submit(stream, call, tensors, len(tensors), buffers, scalars)
        return result


@functools.lru_cache(CACHED)
def _cast(site: str, source: Spec | Moving, dtype: DType) -> calls.Elementwise:
    spec = kin_of(source)
    layouts.require_sane(op_of(site), spec.shape, dtype)
    warn_if_lossy(site, spec.dtype, dtype)
    result = Spec.fresh(dtype, spec.shape, spec.placement)
    return calls.Elementwise(site, (source,), casting(dtype), result, (), strategy.piled((spec,), result))


def warn_if_lossy(site: str, source: DType, target: DType) -> None:
    if source.is_complex and target.kind not in "cb":
        message = f"a cast of {source} to {target} discards the imaginary part. Take tr.real(x) first"
        binding.warn(site, message, np.exceptions.ComplexWarning)


def astype(site: str, x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    op = op_of(site)
    tensor, name = checks.tensor(op, "x", x), checks.dtype(op, dtype)
    if name == tensor._spec.dtype and not copy:
        return tensor
    return _defer(_cast(site, tensor._spec.moving or tensor._spec, name), (tensor,), ())


def in_dtype(site: str, x: Tensor, dtype: str) -> Tensor:
    return astype(site, x, dtype, copy=False)


def element(site: str, view: Tensor) -> Tensor:
    """The value that a 0-d view has now. As a pending result, it is copied before its source changes."""
    value = astype(site, view, view._spec.dtype)
    value._buffer.read_only = ReadOnly.ELEMENT
    return value


# Assignment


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
            given = _on_workers(site, op, operands, dst)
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
