"""What all of the namespace shares: which executor a call runs on, its operands as tensors, and `out=`."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorrelay._api import devices, exits
from tensorrelay._api.devices import Device
from tensorrelay._api.executor import Executor
from tensorrelay._ir import layouts
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import assignment, checks, elementwise, manipulation, memory, placing, transfer
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import sources
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.parts import IN_A_CALL

_Function = TypeVar("_Function", bound=Callable[..., Any])

ALL = slice(None)
ON_ONE_WORKER: set[Callable[..., Any]] = set()

_default: list[Executor] = []
_starting = threading.Lock()


def on_one_worker(function: _Function) -> _Function:
    """Marks a function that needs a whole operand in one place, for the manual's table."""
    ON_ONE_WORKER.add(function)
    return function


def stream_of(*values: Any, device: Any = None) -> Stream:
    """That of `device`, of the first tensor, of the innermost `with Executor`, or of the default executor."""
    if device is not None:
        if not isinstance(device, Device | Executor):
            raise UsageError(f"device must be an Executor or a tensor's .device, got {device!r:.80}")
        return device._stream
    for value in values:
        if isinstance(value, Tensor):
            return value._stream
    return devices.innermost() or _default_stream()


def _default_stream() -> Stream:
    if IN_A_CALL.get():
        raise UsageError(
            "a function on a worker made an array with tensorrelay.numpy, which would start an executor "
            "there. Use plain NumPy in the module that defines the function"
        )
    with _starting:
        if not (_default and _default[0]._lifetime.running):
            executor = Executor()
            executor._lifetime.stream()
            _default[:] = [executor]
            # After the executor's own handler, so that this one runs first.
            exits.register(executor._lifetime.drain)
        return _default[0]._stream


def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
) -> Any:
    """A tensor as it is. Anything else is uploaded, and split over the workers if it is large."""
    if order not in (None, "K"):
        x = asarray(a, dtype, device=device, copy=copy, like=like)
        ordered = placing.in_order(here("asarray"), x, order, a)
        if copy is False and ordered is not x:
            raise UsageError(f"asarray: copy is False, but the tensor is not in the order {order!r}")
        return ordered
    if isinstance(a, Tensor):
        if dtype is None and device is None and not copy:
            return a
        if stream_of(a, device=device) is a._stream:
            name = a._spec.dtype if dtype is None else checks.native_dtype("asarray", dtype)
            if copy is False and name != a._spec.dtype:
                raise UsageError(f"asarray: copy is False, but {a.dtype} cannot become {name} without one")
            if copy and (a._is_scalar or a._buffer.is_element):
                a, copy = placing.copy(here("asarray"), a), False
            return elementwise.astype(here("asarray"), a, name, copy=bool(copy))
        a = np.asarray(a)
    if copy is False:
        raise UsageError("asarray: copy is False, but the values have to be copied to the workers")
    if dtype is not None and is_text(a):
        a = np.asarray(a, dtype)  # Numbers that are still to be parsed.
    if (stored := sources.adopt(a)) is not None:
        return asarray(
            placing.loaded(stream_of(like, device=device), here("asarray"), stored, waits=True), dtype
        )
    try:
        host = checks.host_array(
            "asarray", a, None if dtype is None else checks.native_dtype("asarray", dtype)
        )
    except checks.TensorInside:
        parts = arrays(*a, device=device)
        return asarray(manipulation.stack(parts), dtype)
    stream = stream_of(like, device=device)
    placement = placing.automatic(stream, host.shape, host.itemsize)
    return transfer.uploaded(stream, here("asarray"), host, placement)


def arrays(*values: Any, device: Any = None) -> list[Any]:
    """All as tensors, on the executor of those that are tensors already."""
    if all(isinstance(value, Tensor) for value in values):
        return [*values]
    device = device or Device(stream_of(*_leading(values)))
    return [value if isinstance(value, Tensor) else asarray(value, device=device) for value in values]


def _leading(values: tuple[Any, ...]) -> list[Any]:
    return [*values, *(each[0] for each in values if isinstance(each, list | tuple) and each)]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.generic)


def is_text(value: Any) -> bool:
    """Whether it is a string or holds strings, to judge by its first element."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "SU")


def is_count(value: Any) -> bool:
    """Whether an argument that is either a count or an array is the count, which may be a 0-d tensor."""
    return is_number(value) or getattr(value, "shape", None) == ()


def in_common(*values: Any, like: Any) -> list[Any]:
    """As tensors of one dtype, to which Python's numbers adapt."""
    given = [operand(each, like) for each in values]
    dtype = np.result_type(*(getattr(each, "dtype", each) for each in given))
    return [asarray(each, dtype, like=like) for each in given]


def operand(value: Any, beside: Any) -> Any:
    """A number as it is, since Python's adapt to the other operand's dtype. Anything else as a tensor."""
    return value if isinstance(value, Tensor) or is_number(value) else asarray(value, device=beside.device)


def placed(x: Any) -> Any:
    """A copy, split or replicated as a new array of its size is."""
    return memory.copied(here("copy"), x, placing.automatic(x._stream, x.shape, x.itemsize))


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that takes `item` of an axis, which is counted from 0."""
    return (*[ALL] * axis, item, ...)


def inexact(x: Any) -> Any:
    """Integers and bools as float64."""
    return x.astype("float64") if x.dtype.kind in "biu" else x


def scalar_if_0d(result: Any) -> Any:
    """Elementwise ops and reductions give scalars by themselves, but a view or a routine's result is none."""
    return result if result.shape or result._is_scalar else result[()]


def into(op: str, out: Any, result: Any, casting: Any = "same_kind", *, broadcasts: bool = False) -> Any:
    """Gives the result, in `out` if there is one. A NumPy array as `out` takes a download."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return scalar_if_0d(result)
    if not isinstance(out, Tensor | np.ndarray):
        raise Unsupported(f"{op}: out must be an array, got {type(out).__name__}")
    if result.shape != out.shape and not (broadcasts and layouts.broadcasts(result.shape, out.shape)):
        raise UsageError(f"{op}: the result is {result.shape}, which does not fit out, {out.shape}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise Unsupported(f"{op}: the result is {result.dtype}, which out, of {out.dtype}, cannot take")
    if isinstance(out, Tensor):
        assignment.assign(here(op), out, result)
    else:
        out[...] = np.asarray(result)
    return out
