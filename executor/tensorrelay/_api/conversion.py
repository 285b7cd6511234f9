"""Where tensors meet NumPy: the few calls that download, and the rest, which stay on the worker or raise."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._client.token import on_event_loop
from tensorrelay._ir.site import here, op_of
from tensorrelay._ops import (
    creation,
    elementwise,
    functions,
    indexing,
    linalg,
    manipulation,
    ordering,
    reductions,
    transfer,
)
from tensorrelay._ops.checks import CONVERTING
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.promotion import Unsupported
from tensorrelay_workers.protocol.errors import UsageError

_UFUNCS = {
    getattr(np, name): name for name in vars(functions) if isinstance(getattr(np, name, None), np.ufunc)
}
_UFUNCS[np.rint] = "round"
_FUNCTIONS = {
    name: getattr(module, name)
    for module, names in (
        (creation, "full_like ones_like zeros_like"),
        (functions, "astype clip round where"),
        (indexing, "bincount take take_along_axis"),
        (linalg, "matmul vecdot"),
        (manipulation, "broadcast_to concat expand_dims reshape roll squeeze stack"),
        (ordering, "argsort cumulative_sum sort"),
        (reductions, "all any argmax argmin max mean min prod std sum var"),
    )
    for name in names.split()
}
"""Those of ours that NumPy has too, other than as a ufunc of one element."""
_RENAMED = {"concatenate": "concat", "amin": "min", "amax": "max", "around": "round"}
_SPELT = {"cumsum": "cumulative_sum", "dot": "matmul", "transpose": "permute_dims"}
"""Ours for NumPy's, where the arguments differ."""
_DESCRIBING = (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj)


class Ambiguous(UsageError, ValueError):
    """Also a ValueError, as in NumPy."""


def _read(site: str, x: Any) -> NDArray[Any]:
    if op := CONVERTING.get():
        raise UsageError(f"{op}: got {x!r} where host data is expected. Join tensors with tr.stack")
    stream = x._stream
    if on_event_loop() and "a blocked loop" not in stream.warned:
        stream.warned.add("a blocked loop")
        message = f"{op_of(site)}() of a tensor blocks the event loop; `await ex.read(t)` does not block"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return transfer.read(stream, site, x).result()


def array(site: str, x: Any, dtype: Any, copy: bool | None) -> NDArray[Any]:
    if copy is False:
        raise Ambiguous(f"asarray: {x!r} is not on this machine, so its values cannot be had without a copy")
    return np.asarray(_read(site, x), dtype)


def element(site: str, x: Any) -> Any:
    if x.size != 1:
        raise Ambiguous(
            f"{op_of(site)}: needs a tensor of one element, got shape {x.shape}. Reduce it, as with "
            "tr.any or tr.all; to tell handles apart, use `is`"
        )
    return _read(site, x).item()


def ufunc(which: np.ufunc, method: str, operands: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    (out,) = kwargs.get("out", (None,))[:1]
    if method == "__call__" and which in (np.matmul, np.vecdot):
        return function(which, operands, kwargs)
    if method != "__call__" or which not in _UFUNCS or kwargs.keys() - {"out"}:
        call = which.__name__ if method == "__call__" else f"{which.__name__}.{method}"
        raise _refusal(f"numpy.{call}" + "".join(f", with {name}=," for name in kwargs.keys() - {"out"}))
    op = _UFUNCS[which]
    if out is None:
        return elementwise.apply(here(op), op, *operands)
    if isinstance(out, np.ndarray):
        raise _refusal(f"numpy.{which.__name__} into a host array")
    return elementwise.update(here(op), op, out, *operands)


def function(which: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A NumPy function runs as ours of the same name, if that takes these arguments."""
    if which in _DESCRIBING:
        outlines = (
            np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) else x for x in args
        )
        return which(*outlines, **kwargs)
    called = which.__name__
    name = _RENAMED.get(called, called)
    if (ours := _FUNCTIONS.get(name)) and which is getattr(np, called, None):
        try:
            inspect.signature(ours).bind(*args, **kwargs)
        except TypeError as error:
            raise _refusal(f"numpy.{called} with these arguments ({error})") from None
        return ours(*args, **kwargs)
    hint = f". Did you mean tr.{_SPELT[called]}?" if called in _SPELT else ""
    raise _refusal(f"{which.__module__}.{called}", hint)


def _refusal(what: str, hint: str = "") -> Unsupported:
    return Unsupported(
        f"{what} does not run on a worker. Use a tr function, or download with np.asarray(t) first{hint}"
    )
