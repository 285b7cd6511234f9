"""Checks that several ops share. Each raises UsageError with the op, what was expected and what came."""

import contextvars
import numbers
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._client.token import Token
from tensorrelay._ir.errors import NoSuchAxis, Overflow, Unsupported
from tensorrelay._ir.site import op_of
from tensorrelay._ops.handle import Handle, Tensor
from tensorrelay._passes.capture import Captured
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import dlpack
from tensorrelay_workers.protocol.dtypes import DTYPES, DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

CONVERTING: ContextVar[str] = ContextVar("converting", default="")
"""The op that is making a host array of its argument, during which no tensor inside that may download."""

_BY_NUMPY = {dtype: DType.named(name) for name, dtype in DTYPES.items()}
"""A NumPy dtype's `name` takes microseconds."""


class TensorInside(UsageError):
    """What was to become a host array holds a tensor."""

    def __init__(self, op: str, tensor: Tensor) -> None:
        super().__init__(f"{op}: got {tensor!r} where host data is expected. Join tensors with tr.stack")
        self.stream, self.placement = tensor._stream, tensor._spec.placement

    def __reduce__(self) -> tuple[Any, ...]:
        return UsageError, self.args


# Handles


def tensor(op: str, role: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    raise UsageError(f"{op}: {role} must be a DenseTensor or a ShardedTensor, {_got(value)}")


def dense(op: str, role: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and not value._spec.is_sharded:
        return value
    raise UsageError(f"{op}: {role} must be a DenseTensor, {_got(value)}")


def _got(value: Any) -> str:
    hint = ""
    if isinstance(value, np.ndarray | list):
        hint = ". Upload it with ex.create_dn_tensor first"
    elif isinstance(value, Tensor):
        hint = ". This op runs on one worker: pass one of its .shards"
    elif isinstance(value, Token):
        hint = ". Ops give tokens; pass the tensor that the op wrote"
    return f"got {type(value).__name__}{hint}"


def require_usable(stream: Stream, site: str, handles: Sequence[Handle]) -> None:
    stream.client.require_open(site)
    for handle in handles:
        if handle._ended:
            handle._require_alive(op_of(site))
        if handle._stream is not stream:
            raise UsageError(
                f"{op_of(site)}: {handle!r} belongs to another executor. Read it there and upload it here"
            )
        for leaf in handle._buffer.leaves:
            if leaf.capture is not None and stream.capture() is None:
                raise UsageError(
                    f"{op_of(site)}: {handle!r} has no values until the {leaf.capture.site} is replayed"
                )


def require_on(stream: Stream, site: str, worker: int, handles: Sequence[Handle]) -> None:
    """For an op that moves none of its dense operands."""
    require_usable(stream, site, handles)
    for handle in handles:
        if handle._worker != worker:
            raise misplaced(site, worker, handle)


def misplaced(site: str, worker: int, handle: Handle) -> UsageError:
    return UsageError(
        f"{op_of(site)}: runs on worker {worker}, but got {handle!r}. Copy a tensor with .to({worker})"
    )


def is_within(view: Handle, listed: Handle) -> bool:
    """Whether listing one dense handle in `writes` covers another: `x[:2]` is a new handle each time."""
    worker, layout = view._worker, listed._spec.view
    if (
        listed._spec.is_sharded
        or listed._worker != worker
        or view._buffer.on(worker) is not listed._buffer.on(worker)
    ):
        return False
    return layout.size == layout.capacity or view._spec.view == layout


def dependencies(stream: Stream, site: str, after: Any) -> list[Any]:
    """The tokens and ObjectRefs in an `after=` argument."""
    if hasattr(after, "completed"):  # A streaming task's generator, which would block to be listed.
        after = after.completed()
    lone = isinstance(after, Token | Handle | str) or not hasattr(after, "__iter__")
    items = [item for item in ([after] if lone else after) if item is not None]
    for item in items:
        if isinstance(item, Token):
            if item._owner is stream.replayer.promises:
                with stream.lock:
                    stream.replayer.send()
            if item._owner is not stream.client:
                raise UsageError(f"{op_of(site)}: {item!r} belongs to another executor. Pass its .ref")
            if isinstance(item, Captured) and stream.capture() is None:
                item.result()
        elif not stream.client.transport.is_ref(item):
            hint = ". Did you mean its .token?" if isinstance(item, Handle) else ""
            raise UsageError(f"{op_of(site)}: can wait for tokens and ObjectRefs, got {item!r:.80}{hint}")
    return items


# Numbers


def integer(op: str, role: str, value: Any) -> int:
    if type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        return operator.index(value)
    if isinstance(value, Tensor | np.ndarray) and not value.shape and value.dtype.kind in "iu":
        return operator.index(value)  # type: ignore[arg-type]
    raise Unsupported(f"{op}: {role} must be an integer, got {value!r:.80}")


def worker(stream: Stream, op: str, on: Any) -> int:
    index = integer(op, "the worker", on)
    if not 0 <= index < len(stream.workers):
        raise UsageError(
            f"{op}: there is no worker {index}; this executor has 0 to {len(stream.workers) - 1}"
        )
    return index


def axis(op: str, given: Any, shape: Shape) -> int:
    number = integer(op, "axis", given)
    if not -len(shape) <= number < len(shape):
        raise NoSuchAxis(f"{op}: shape {shape} has no axis {number}")
    return number % len(shape)


def axes(op: str, given: Any, shape: Shape) -> Shape:
    """In the order given. None stands for all of them."""
    if given is None:
        return tuple(range(len(shape)))
    found = tuple(axis(op, each, shape) for each in (given if isinstance(given, tuple | list) else (given,)))
    if len(set(found)) < len(found):
        raise UsageError(f"{op}: {given} names an axis twice")
    return found


def number(op: str, role: str, value: Any) -> int | float:
    plain = value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 and value.dtype.name in DTYPES:
        plain = value.item()
    if isinstance(plain, int | float):
        return plain
    if isinstance(plain, numbers.Real):
        return float(plain)
    raise Unsupported(f"{op}: {role} must be a real number, got {value!r:.80}")


def scalar(op: str, role: str, value: Any, dtype: DType) -> int | float:
    """A number as the kernels of that dtype take it."""
    plain = value if type(value) is float or type(value) is int else number(op, role, value)
    if dtype.is_inexact:
        try:
            return float(plain)
        except OverflowError:
            raise UsageError(f"{op}: {role} is too large for a float") from None
    if isinstance(plain, float) and not plain.is_integer():
        raise UsageError(
            f"{op}: {role} is {plain}, but {dtype} tensors take whole numbers. Use a float dtype"
        )
    if dtype == "bool" and plain not in (0, 1):
        raise UsageError(f"{op}: {role} is {plain}, but bool tensors take only 0 or 1")
    return (int(plain) + (1 << 63)) % (1 << 64) - (1 << 63)


# Host data


def dtype(op: str, value: Any) -> DType:
    try:
        if isinstance(value, str) and value in DTYPES:
            return DType.named(value)
        given = np.dtype(value)
        if (known := _BY_NUMPY.get(given)) is not None:
            return known
        name = given.name
    except (TypeError, ValueError):
        name = f"{value!r:.80}"
    if name not in DTYPES:
        raise Unsupported(f"{op}: dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return DType.named(name)


def native_dtype(op: str, value: Any) -> DType:
    """For a dtype that a NumPy program asks for. It asks for the other byte order to get at the bytes."""
    name = dtype(op, value)
    if isinstance(value, str | np.dtype) and value not in DTYPES and not np.dtype(value).isnative:
        raise Unsupported(
            f"{op}: a tensor has this machine's byte order, and {np.dtype(value).str} has the other. "
            "Download it with x.get(), and convert that"
        )
    return name


def host_array(op: str, value: Any, cast_to: DType | None = None) -> NDArray[Any]:
    """In native byte order; the caller's own memory where that is possible."""
    if isinstance(value, np.ma.MaskedArray):
        raise UsageError(f"{op}: a tensor has no mask. Pass array.filled(value)")
    try:
        # In a context of its own, which not even Ctrl-C can leave in force.
        array = contextvars.copy_context().run(_converted, op, value)
        if cast_to is not None and array.dtype.kind == "c" and cast_to.kind not in "cb":
            raise TypeError(f"{cast_to} cannot hold complex numbers. Pass their .real")
        if cast_to is not None and array.dtype.kind not in "SU":
            # From the value itself, so that a Python integer that does not fit is an error.
            return np.asarray(array if hasattr(value, "__dlpack__") else value, cast_to.numpy)
    except UsageError:
        raise
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        kind = {TypeError: Unsupported, OverflowError: Overflow}.get(type(error), UsageError)
        raise kind(f"{op}: cannot make a host array of {type(value).__name__}: {error}") from None
    return array.astype(dtype(op, array.dtype).numpy, copy=False)


def _converted(op: str, value: Any) -> NDArray[Any]:
    CONVERTING.set(op)
    return dlpack.asarray(value)
