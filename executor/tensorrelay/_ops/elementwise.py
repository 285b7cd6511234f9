"""Elementwise ops and assignment: checked and placed at the call, then left to fusion."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._ir import layouts, strategy, views
from tensorrelay._ir.basics import Elementwise, Map
from tensorrelay._ir.placement import Kind
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Loop, casting
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Apart, Rule
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks, library, memory, promotion, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.promotion import SCALARS, Overflow, Unsupported
from tensorrelay._passes import mirrors, replicas
from tensorrelay._passes.buffers import Source
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_OPERANDS = (Tensor, np.ndarray, np.generic, list, tuple, int, float)
_LEADS = (Kind.SPLIT, Kind.PINNED, Kind.FLOATING, Kind.REPLICATED)


class _Resolved(NamedTuple):
    loop: Loop
    spec: Spec
    carriers: tuple[Any, ...] = ()
    gathered: int = 0


class NonNegative(Elementwise):
    """A copy of an integer exponent, which fails if any element is negative."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, inputs[0].shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return library.kernel("nonnegative", ("x", READ, operands[0]), ("out", WRITE, operands[1]))


@functools.lru_cache(CACHED)
def _resolve(op: str, *kinds: Any) -> _Resolved:
    """Takes each tensor's spec and each scalar's type."""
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
    return _Resolved(loop, Spec.fresh(loop.dtype, shape, placement), carriers, gathered)


def operator(site: str, op: str, a: Any, b: Any) -> Any:
    """`apply`, with the commonest cases spelt out, and NotImplemented for what is no kind of number."""
    try:
        if op == "pow":
            pass
        elif isinstance(a, Tensor):
            if isinstance(b, Tensor):
                return _defer(site, _resolve(op, a._spec, b._spec), (a, b), (a, b))
            if type(b) in SCALARS:
                resolved = _resolve(op, a._spec, b.__class__)
                return _defer(site, resolved, (a, resolved.carriers[1](b)), (a,))
        elif type(a) in SCALARS:
            resolved = _resolve(op, a.__class__, b._spec)
            return _defer(site, resolved, (resolved.carriers[0](a), b), (b,))
    except (OverflowError, Apart):
        pass
    return apply(site, op, a, b) if isinstance(a, _OPERANDS) and isinstance(b, _OPERANDS) else NotImplemented


def apply(site: str, op: str, *operands: Any) -> Tensor:
    """A pending tensor."""
    tensors, kinds = [], list[Any]()
    for operand in operands:
        if isinstance(operand, Tensor):
            tensors.append(operand)
            kinds.append(operand._spec)
        elif type(operand) in SCALARS:
            kinds.append(type(operand))
    if not tensors or len(kinds) < len(operands):
        return apply(site, op, *_on_workers(site, op, operands, None))
    try:
        resolved = _resolve(op, *kinds)
    except Apart as apart:
        checks.require_usable(tensors[0]._stream, site, tensors)
        raise checks.misplaced(site, apart.worker, tensors[apart.position]) from None
    if op == "pow" and resolved.loop.dtype.kind == "i":
        operands = operands[0], _whole_exponent(site, operands[1])
    try:
        pairs = zip(operands, resolved.carriers, strict=True)
        carried = [each if carry is None else carry(each) for each, carry in pairs]
    except OverflowError as error:
        if op in promotion.COMPARISONS and isinstance(error, Overflow):
            return apply(site, op, *map(promotion.beyond, operands))
        raise error if isinstance(error, Overflow) else Overflow(f"{op}: {error}") from None
    return _defer(site, resolved, carried, tensors)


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


def admit(stream: Stream, site: str, reads: Sequence[Tensor], *others: Tensor) -> None:
    """Under the lock, before a fused op: waits for capacity, checks the handles, and ends what is staged."""
    tensors = (*others, *reads)
    if stream.commands.is_congested:
        stream.wait_for_capacity({worker for tensor in tensors for worker in tensor._spec.layouts})
    for tensor in tensors:
        buffer = tensor._buffer
        if (
            tensor._stream is not stream
            or tensor._ended
            or buffer.capture
            or buffer.parts
            or stream.loop.closed
            or stream.captures
        ):
            checks.require_usable(stream, site, tensors)
            for each in reads:
                replicas.require_equal(stream, site, each._value)
            break
    if stream.fusion.staged:
        stream.fusion.before(())


def _defer(site: str, resolved: _Resolved, operands: Sequence[Any], tensors: Sequence[Tensor]) -> Tensor:
    stream = tensors[0]._stream
    loop, spec, _, gathered = resolved
    with stream.lock:
        admit(stream, site, tensors)
        if gathered > binding.LARGE_BYTES:
            binding.warn_of_gather(stream, site, gathered)
        # Buffers are read only now: an in-place op on another thread may give a pending tensor another.
        sources: list[Source] = []
        for x in operands:
            sources.append((x._buffer, x._spec) if isinstance(x, Tensor) else (None, x))
        capture = stream.capture() if stream.captures else None
        buffer = stream.dispatcher.new_buffer(spec.mask, spec.shard_bytes, capture)
        result: Tensor = stream.tensor_types[spec.is_sharded](stream, buffer, spec)
        if not spec.shape:  # As in NumPy, what is computed from a scalar is one.
            buffer.is_element = any(x._buffer.is_element for x in tensors)
        stream.fusion.defer(site, loop, sources, buffer, spec, capture)
        return result


@functools.lru_cache(CACHED)
def _cast(op: str, spec: Spec, dtype: DType) -> _Resolved:
    layouts.require_sane(op, spec.shape, dtype)
    return _Resolved(casting(dtype), Spec.fresh(dtype, spec.shape, spec.placement))


def astype(site: str, x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    op = op_of(site)
    tensor, name = checks.tensor(op, "x", x), checks.dtype(op, dtype)
    if name == tensor._spec.dtype and not copy:
        return tensor
    return _defer(site, _cast(op, tensor._spec, name), (tensor,), (tensor,))


def in_dtype(site: str, x: Tensor, dtype: str) -> Tensor:
    return astype(site, x, dtype, copy=False)


def element(site: str, view: Tensor) -> Tensor:
    """The value that a 0-d view has now. As a pending result, it is copied before its source changes."""
    value = astype(site, view, view._spec.dtype)
    value._buffer.is_element = True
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
    op, stream, spec = op_of(site), dst._stream, dst._spec
    _require_writable(op, spec)
    dst._refuse_if_element(op)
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
        _stage(site, dst, given)
    elif value.shape == spec.shape:
        transfer.upload(site, dst, value)
    else:
        _stage(site, dst, [transfer.beside(stream, site, value, spec.placement, spec.shape)])


@functools.lru_cache(CACHED)
def _require_writable(op: str, spec: Spec) -> None:
    for layout in spec.view, *spec.layouts.values():
        layouts.require_writable(op, "the target", layout)


@functools.lru_cache(CACHED)
def _gathered(target: Spec, value: Spec) -> int:
    strategy.require_together((target, value))
    return strategy.gathered([value], Rule.broadcasting([value], target.shape), target.placement)


def _stage(site: str, dst: Tensor, given: list[Tensor]) -> None:
    """Takes the value out of `given`, so that one which the caller made is not mistaken for a kept one."""
    stream, spec = dst._stream, dst._spec
    with stream.lock:
        admit(stream, site, given, dst)
        buffer, source = dst._buffer, given[0]._value
        # Python ends `x[key] += y` by assigning the view to itself.
        if source == (buffer, spec):
            return
        try:
            gathered = _gathered(spec, source[1])
        except Apart as apart:
            raise checks.misplaced(site, apart.worker, given[0]) from None
        if gathered > binding.LARGE_BYTES:
            binding.warn_of_gather(stream, site, gathered)
        stream.fusion.stage(site, casting(spec.dtype), source, spec, Map, (buffer, spec), stream.capture())
        given.clear()
        stream.fusion.collect_garbage()
        if buffer.replicas or buffer.parts or buffer.mirrors:
            replicas.written(stream, site, (buffer, spec), is_read=False)
            mirrors.write_through(stream, site, [buffer])


def update(site: str, op: str, dst: Tensor, *operands: Any) -> Tensor:
    """`dst[...] = op(*operands)`, under the rules of an in-place operator."""
    given: Sequence[Any] = operands
    if not all(isinstance(each, Tensor) or type(each) in SCALARS for each in operands):
        given = _on_workers(site, op, operands, dst)
    if not any(isinstance(each, Tensor) for each in given):
        first = transfer.uploaded(dst._stream, site, np.asarray(given[0]), dst._spec.placement.along(None))
        given = (first, *given[1:])
    dst._stream.atomically(dst._spec.layouts, lambda: _store(site, dst, [apply(site, op, *given)]))
    return dst


def store(site: str, dst: Tensor, product: Tensor) -> None:
    """`dst @= ...`, once the product is made."""
    if product.shape != dst.shape:
        raise UsageError(f"matmul: the result is {product.shape}, which does not fit in place in {dst.shape}")
    update(site, "maximum", dst, product, product)  # The identity, on every dtype.


def _store(site: str, dst: Tensor, given: list[Tensor]) -> None:
    op, spec, made = op_of(site), dst._spec, given[0]._spec
    _require_writable(op, spec)
    dst._refuse_if_element(op)
    if made.shape != spec.shape and not layouts.broadcasts(made.shape, spec.shape):
        raise UsageError(f"{op}: the result is {made.shape}, which does not fit in place in {spec.shape}")
    if made.dtype != spec.dtype and not np.can_cast(made.dtype.numpy, spec.dtype.numpy, "same_kind"):
        raise Unsupported(
            f"{op}: the result is {made.dtype}, which cannot be stored in place in {spec.dtype}. "
            "Write x = x + y rather than x += y"
        )
    buffer, fresh = dst._buffer, given[0]._buffer
    if buffer.node is not None and made is spec and dst._stream is given[0]._stream and not dst._ended:
        dst._stream.fusion.collect_garbage()
        if buffer.node and fresh.node and buffer.capture is fresh.capture and buffer.handles == 1:
            # Nothing else can see the old values, so the handle moves on and the kernel grows.
            fresh.is_element = False
            dst._buffer, given[0]._buffer = fresh, buffer
            return
    _stage(site, dst, given)
