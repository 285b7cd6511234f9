"""CuPy's own functions. Its devices, streams and events are in `cuda`."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tensorrelay._api import conversion, dispatch
from tensorrelay._api.ndarray import Array
from tensorrelay._ir.site import here
from tensorrelay._ops import progress
from tensorrelay.numpy._base import stream_of
from tensorrelay.numpy._missing import missing
from tensorrelay.numpy.cuda import is_available

__all__ = [
    "asnumpy", "fuse", "get_array_module", "get_default_memory_pool", "get_default_pinned_memory_pool",
    "is_available",
]  # fmt: skip


def asnumpy(
    a: Any, stream: Any = None, order: Any = "C", out: Any = None, *, blocking: bool = True
) -> NDArray[Any]:
    """Downloads it."""
    if isinstance(a, Array):
        return a.get(stream, order, out)
    if out is None:
        return np.asarray(a, order=order)
    out[...] = a
    return np.asarray(out)


def get_array_module(*args: Any) -> Any:
    """This namespace if any argument is a tensor, and otherwise NumPy."""
    return dispatch.namespace if any(isinstance(each, Array) for each in args) else np


def fuse(function: Callable[..., Any] | None = None, /, *, kernel_name: str | None = None) -> Any:
    """A decorator that changes nothing, as elementwise ops are fused anyway."""
    return fuse if function is None else function


class _Pool:
    def free_all_blocks(self, stream: Any = None) -> None:
        """There is nothing to do: a worker gives up its cached blocks by itself when it needs the room."""

    def __getattr__(self, name: str) -> NoReturn:
        raise missing("MemoryPool", name)


class _DevicePool(_Pool):
    def used_bytes(self) -> int:
        """Those of the live tensors, summed over the workers. It blocks."""
        token = progress.stats(stream := stream_of(), here("used_bytes"))
        conversion.warn_of_blocking(stream, "used_bytes()", "`await ex.stats()`", 3)
        return token.result().live_bytes


def get_default_memory_pool() -> _DevicePool:
    return _DevicePool()


def get_default_pinned_memory_pool() -> _Pool:
    return _Pool()
