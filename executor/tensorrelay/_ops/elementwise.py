"""Elementwise ops: checked and placed at the call, then left to fusion."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Elementwise
from tensorrelay._ir.errors import Overflow, Unsupported
from tensorrelay._ir.placement import Kind
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Loop, casting
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Apart, Rule
from tensorrelay._ir.windows import Moving, kin_of, shifts_of
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks, library, orders, promotion, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.promotion import REAL_SCALARS, SCALARS
from tensorrelay._passes import calls, replicas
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
        return apply(site, op, *on_workers(site, op, operands, None))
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


def on_workers(site: str, op: str, operands: Sequence[Any], lead: Tensor | None) -> list[Any]:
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
