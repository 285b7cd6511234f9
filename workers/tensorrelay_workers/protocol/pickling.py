"""Pickles users' functions and values as Ray does, with whatever serialisers they registered there."""

import io
import pickle
import pkgutil
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import numpy as np
from ray import ObjectRef
from ray.cloudpickle import CloudPickler

from tensorrelay_workers.protocol.payload import Pickled, bytes_of, lifted_ref, writable

_NAMESPACE = "tensorrelay.numpy"


def pickled(value: Any, refer: Callable[[Any], Any] | None = None) -> Pickled:
    """`refer` gives a name for an object that `Pickled.open` is to look up, and None for the rest."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler: Any = (_Pickler if refer is None else _ReferringPickler)(file, 5, buffers.append)  # type: ignore[no-untyped-call]
    pickler.refer, pickler.refs = refer, []
    pickler.dump(value)
    return Pickled(
        file.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers], pickler.refs
    )


class _Pickler(CloudPickler):
    refs: list[Any]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is ObjectRef:
            self.refs.append(value)
            return lifted_ref, (len(self.refs) - 1,)
        if (path := _path_in_numpy(value)) is not None:
            return pkgutil.resolve_name, (path,)
        if kind.__name__ == "ndarray" and kind.__module__.startswith("cupy"):
            value = value.get()  # The receiver may have no GPU.
        if type(value) is np.ndarray and not value.dtype.hasobject and value.itemsize:
            if np.isfortran(value):
                return np.transpose, (value.T,)
            return writable, (pickle.PickleBuffer(bytes_of(value).data), value.dtype, value.shape)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


class _ReferringPickler(_Pickler):
    refer: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.refer(value)


def _path_in_numpy(value: Any) -> str | None:
    """A function on a worker has plain arrays, so there the namespace and its functions are NumPy's own."""
    is_module = isinstance(value, ModuleType)
    if not (is_module or callable(value)) or isinstance(value, MethodType):
        return None
    module = getattr(value, "__name__" if is_module else "__module__", None)
    if not (isinstance(module, str) and f"{module}.".startswith(f"{_NAMESPACE}.")):
        return None
    path = [part for part in module.split(".")[1:] if not part.startswith("_")]
    path += [] if is_module else [getattr(value, "__name__", "")]
    found: Any = np
    for part in path[1:]:
        found = getattr(found, part, None)
    return None if found is None else ".".join(path)
