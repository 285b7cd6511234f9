"""Pickles users' functions and values as Ray does, with whatever serialisers they registered there."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from ray import ObjectRef
from ray.cloudpickle import CloudPickler

from tensorrelay_workers.protocol.payload import Pickled, bytes_of, lifted_ref, writable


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
