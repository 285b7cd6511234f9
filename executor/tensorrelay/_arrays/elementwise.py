"""Elementwise ops and assignment: checked at the call, then left to `Fusion`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorrelay import _sharded
from tensorrelay._arrays import promotion
from tensorrelay._arrays.promotion import SCALARS, Overflow, Unsupported
from tensorrelay._core import chains, replicas, views
from tensorrelay._core.driver import Driver
from tensorrelay._core.handle import Buffer
from tensorrelay._core.lane import LIMIT, Lane
from tensorrelay._core.operators import Operators
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks, memory
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import DTYPES, INTEGERS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout

if TYPE_CHECKING:
    import tensorrelay._sharded.elementwise  # noqa: F401

_OPERANDS = (Operators, np.ndarray, np.generic, list, tuple, int, float)


def operator(site: str, op: str, a: Any, b: Any) -> Any:
    """`apply`, with the commonest cases spelt out, and NotImplemented for what is no kind of number."""
    first: Any = type(a)
    second: Any = type(b)
    try:
        if op == "pow":
            pass
        elif first is DenseTensor and second is DenseTensor:
            rule, layout, _ = promotion.resolve(op, a._layout, b._layout)
            return _defer(site, rule, (a, b), (a, b), layout)
        elif first is DenseTensor and second in SCALARS:
            rule, layout, carriers = promotion.resolve(op, a._layout, second)
            return _defer(site, rule, (a, carriers[1](b)), (a,), layout)
        elif second is DenseTensor and first in SCALARS:
            rule, layout, carriers = promotion.resolve(op, first, b._layout)
            return _defer(site, rule, (carriers[0](a), b), (b,), layout)
    except OverflowError:
        pass
    return apply(site, op, a, b) if isinstance(a, _OPERANDS) and isinstance(b, _OPERANDS) else NotImplemented


def apply(site: str, op: str, *operands: Any) -> Any:
    """A pending tensor."""
    tensors, kinds = [], []
    for operand in operands:
        kind: Any = type(operand)
        if kind is DenseTensor:
            tensors.append(operand)
            kind = operand._layout
        elif kind not in SCALARS:
            return _apply_to_any(site, op, operands)
        kinds.append(kind)
    if not tensors:
        return _apply_to_any(site, op, operands)

    rule, layout, carriers = promotion.resolve(op, *kinds)
    if op == "pow" and rule.dtype in INTEGERS and rule.dtype[0] == "i":
        operands = operands[0], _whole_exponent(site, operands[1])
    try:
        carried = [
            each if carry is None else carry(each) for each, carry in zip(operands, carriers, strict=True)
        ]
    except OverflowError as error:
        if op in promotion.COMPARISONS and isinstance(error, Overflow):
            return apply(site, op, *map(promotion.beyond, operands))
        raise error if isinstance(error, Overflow) else Overflow(f"{op}: {error}") from None
    return _defer(site, rule, carried, tensors, layout)


def _apply_to_any(site: str, op: str, operands: Sequence[Any]) -> Any:
    for operand in operands:
        if not isinstance(operand, _OPERANDS):
            raise Unsupported(f"{op}: takes tensors, numbers and host arrays, got {type(operand).__name__}")
    like = first_tensor(op, operands)
    if isinstance(like, ShardedTensor):
        return _sharded.elementwise.apply(site, op, operands)
    return apply(site, op, *[_operand(site, like, operand) for operand in operands])


def first_tensor(op: str, operands: Sequence[Any]) -> Any:
    """The first that is sharded, or else the first that is dense."""
    for kind in (ShardedTensor, DenseTensor):
        for operand in operands:
            if isinstance(operand, kind):
                return operand
    return checks.tensor(op, "an operand", operands[0])


def _operand(site: str, like: DenseTensor, value: Any) -> Any:
    if type(value) in SCALARS or isinstance(value, DenseTensor):
        return value
    if isinstance(value, ShardedTensor):
        return beside(site, like, value)
    host = checks.host_array(op_of(site), value)
    return beside(site, like, host) if host.ndim else DTYPES[host.dtype.name].type(host[()])


def _whole_exponent(site: str, exponent: Any) -> Any:
    if isinstance(exponent, DenseTensor):
        from tensorrelay._arrays import library  # It is written in terms of this module.

        return library.require_nonnegative(site, exponent) if exponent.dtype.kind == "i" else exponent
    if exponent < 0:
        raise UsageError(f"pow: an integer cannot be raised to {exponent}. Convert it to a float dtype first")
    return exponent


def _defer(
    site: str,
    rule: chains.Rule,
    operands: Sequence[Any],
    tensors: Sequence[DenseTensor],
    layout: Layout,
) -> DenseTensor:
    driver = tensors[0]._buffer.driver
    with driver.lock:
        lane = driver.lanes[tensors[0]._buffer.lane.index]
        if lane.submitted - lane.settled >= LIMIT or driver.closed or driver.fusion.staged:
            lane = admit(driver, site, tensors)
        # Buffers are read only now: an in-place op on another thread may give a pending tensor another.
        sources: list[chains.Source] = []
        for x in operands:
            if type(x) is not DenseTensor:
                sources.append((None, x))
                continue
            if x._buffer.lane is not lane or x._ended or x._buffer.capture:
                driver.check(site, lane.index, tensors)
            sources.append((x._buffer, x._layout))
        driver._last_id += 1
        result = DenseTensor(Buffer(driver, driver._last_id, lane), layout)
        if not layout.shape:  # As in NumPy, what is computed from a scalar is one.
            result._buffer.is_element = any(x._buffer.is_element for x in tensors)
        driver.fusion.defer(site, rule, sources, result._buffer, layout)
        return result


def admit(driver: Driver, site: str, tensors: Sequence[DenseTensor]) -> Lane:
    """Under the lock: waits for room, checks the handles, ends what is staged, and gives their lane."""
    worker = tensors[0]._buffer.lane.index
    lane = driver.lanes[worker]
    if lane.submitted - lane.settled >= LIMIT:
        driver.wait_for_room(worker)
    for tensor in tensors:
        if tensor._buffer.lane is not lane or tensor._ended or tensor._buffer.capture or driver.closed:
            driver.check(site, worker, tensors)
    if worker in driver.fusion.staged:
        driver.collect_garbage()
        driver.fusion.unstage(worker)
    return driver.lanes[worker]


def astype(site: str, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if isinstance(x, ShardedTensor):
        return _sharded.elementwise.astype(site, x, dtype, copy)
    op = op_of(site)
    layout, name = checks.tensor(op, "x", x)._layout, checks.dtype(op, dtype)
    if name == layout.dtype and not copy:
        return x
    views.require_sane(op, layout.shape, name)
    return _defer(site, casting(name), (x,), (x,), Layout.dense(name, layout.shape))


def element(site: str, view: DenseTensor) -> DenseTensor:
    """The value that a 0-d view has now. As a pending result, it is copied before its source changes."""
    value: DenseTensor = astype(site, view, view._layout.dtype)
    value._buffer.is_element = True
    return value


def casting(dtype: str) -> chains.Rule:
    return chains.rule("astype", dtype, (dtype,))


def beside(site: str, like: DenseTensor, value: Any, dtype: Any = None) -> DenseTensor:
    """A tensor as it is, or host data uploaded as `dtype`, on the worker of `like`."""
    driver = like._buffer.driver
    if isinstance(value, ShardedTensor):
        value = _sharded.elementwise.local(site, like, value)
    if isinstance(value, DenseTensor):
        driver.check(site, like.worker, (like, value))
        return value
    name = None if dtype is None else checks.dtype(op_of(site), dtype)
    return memory.create(driver, site, checks.host_array(op_of(site), value, name), on=like.worker)


def assign(site: str, dst: DenseTensor | ShardedTensor, value: Any) -> None:
    """`dst[...] = value`: broadcasts and casts."""
    if isinstance(dst, ShardedTensor):
        _sharded.elementwise.assign(site, dst, value)
        return
    value = beside(site, dst, value) if isinstance(value, ShardedTensor) else value
    op, driver, layout = op_of(site), dst._buffer.driver, dst._layout
    checks.require_writable(op, "the target", layout)
    dst._refuse_if_element(op)
    if not isinstance(value, DenseTensor):
        if value is None:
            raise Unsupported(f"{op}: takes a tensor, a number or a host array, got None")
        value = checks.host_array(op, value, layout.dtype)
        if not value.ndim:
            memory.memset(driver, site, dst, value, ())
            return
    spare = len(value.shape) - len(layout.shape)
    if spare > 0 and value.shape[:spare] == (1,) * spare:
        value = value[(0,) * spare + (...,)]
    if not checks.broadcasts(value.shape, layout.shape):
        raise UsageError(f"{op}: the value is {value.shape}, which does not broadcast to {layout.shape}")
    if isinstance(value, np.ndarray) and value.shape == layout.shape:
        memory.memcpy(driver, site, dst, value, ())
    else:
        _stage(site, dst, [beside(site, dst, value)])


def _stage(site: str, dst: DenseTensor, given: list[DenseTensor]) -> None:
    """Takes the value out of `given`, so that one which the caller made is not mistaken for a kept one."""
    driver, layout = dst._buffer.driver, dst._layout
    with driver.lock:
        admit(driver, site, (dst, given[0]))
        source = given[0]._buffer, given[0]._layout
        # Python ends `x[key] += y` by assigning the view to itself.
        if source != (dst._buffer, layout):
            driver.fusion.stage(site, casting(layout.dtype), source, layout, chains.STORE, dst)
            if dst._buffer.replicas:
                replicas.written(site, (dst,))
            given.clear()
            driver.collect_garbage()


def update(site: str, op: str, dst: Any, *operands: Any) -> Any:
    """`dst[...] = op(*operands)`, under the rules of an in-place operator."""
    if isinstance(dst, ShardedTensor):
        _sharded.elementwise.update(site, op, dst, operands)
    else:
        local = [_operand(site, dst, each) if isinstance(each, _OPERANDS) else each for each in operands]
        dst._buffer.driver.as_one((dst.worker,), lambda: _store(site, dst, [apply(site, op, *local)]))
    return dst


def store(site: str, dst: Any, product: Any) -> None:
    """`dst @= ...`, once the product is made."""
    if product.shape != dst.shape:
        raise UsageError(f"matmul: the result is {product.shape}, which does not fit in place in {dst.shape}")
    update(site, "maximum", dst, product, product)  # The identity, on every dtype.


def _store(site: str, dst: DenseTensor, given: list[DenseTensor]) -> None:
    op, layout, made = op_of(site), dst._layout, given[0]._layout
    checks.require_writable(op, "the target", layout)
    dst._refuse_if_element(op)
    if made.shape != layout.shape and not checks.broadcasts(made.shape, layout.shape):
        raise UsageError(f"{op}: the result is {made.shape}, which does not fit in place in {layout.shape}")
    if made.dtype != layout.dtype and not np.can_cast(DTYPES[made.dtype], DTYPES[layout.dtype], "same_kind"):
        raise Unsupported(
            f"{op}: the result is {made.dtype}, which cannot be stored in place in {layout.dtype}. "
            "Write x = x + y rather than x += y"
        )
    buffer, fresh = dst._buffer, given[0]._buffer
    with buffer.driver.lock:
        admit(buffer.driver, site, (dst, given[0]))
        buffer.driver.collect_garbage()
        pending = buffer.node is not None and fresh.node is not None and buffer.capture is fresh.capture
        if pending and buffer.handles == 1 and made == layout and not buffer.replicas:
            # Nothing else can see the old values, so the handle moves on and the chain goes on.
            fresh.is_element = False
            dst._buffer, given[0]._buffer = fresh, buffer
            return
    _stage(site, dst, given)
