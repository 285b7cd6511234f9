"""Pickles users' functions and values as Ray does, with whatever serialisers they registered there."""

import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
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
        if (reduction := _as_numpys(value)) is not None:
            return reduction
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


def _as_numpys(value: Any) -> Any:
    """A function on a worker has plain arrays, so there the namespace and all that it names are NumPy's own.

    Gives a reduction for pickle, or None for the usual one.
    """
    if (path := _path_in_numpy(value)) is not None:
        return pkgutil.resolve_name, (path,)
    if isinstance(value, MethodType) and _path_in_numpy(value.__self__):
        return getattr, (value.__self__, value.__name__)
    # NumPy's class would be given our object's state.
    if (path := _path_in_numpy(type(value))) and "__reduce__" not in vars(type(value)):
        raise pickle.PicklingError(
            f"this {type(value).__name__} of {_NAMESPACE} needs the executor, and a worker has only NumPy. "
            f"Use a {path} there"
        )
    return None


def _path_in_numpy(value: Any) -> str | None:
    is_module = isinstance(value, ModuleType)
    owner = value if isinstance(value, type | FunctionType | MethodType) else type(value)
    module = value.__name__ if is_module else owner.__module__
    if not (isinstance(module, str) and f"{module}.".startswith(f"{_NAMESPACE}.")):
        return None
    package = ".".join(part for part in module.split(".") if not part.startswith("_"))
    names = [name for name, each in vars(sys.modules[package]).items() if each is value]
    for path in [package] if is_module else [f"{package}.{name}" for name in names]:
        found: Any = np
        for part in path.split(".")[2:]:
            found = getattr(found, part, None)
        if found is not None:
            return path.removeprefix("tensorrelay.")
    return None
