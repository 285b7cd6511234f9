"""Data on its way between processes: small payloads ride in a message, large ones in the object store."""

import copy
import enum
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Shape

INLINE_BYTES = 256 << 10

Bytes = bytes | NDArray[np.uint8]


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def writable(data: Any, dtype: Any, shape: Shape) -> NDArray[Any]:
    # Copying as bytes releases the GIL, whatever the dtype.
    array: NDArray[Any] = np.frombuffer(data, np.uint8).copy().view(dtype)
    return array.reshape(shape)


def _frozen_copy(data: Any) -> Bytes:
    if len(data) <= INLINE_BYTES:
        return bytes(memoryview(data))
    array = writable(data, np.uint8, (len(data),))
    array.flags.writeable = False
    return array


@dataclass(frozen=True, slots=True)
class ArrayPayload:
    """A tensor's values in C order. Like a `Pickled`, it may share memory with its source until shipped."""

    dtype: str
    shape: Shape
    data: Bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> "ArrayPayload":
        return cls(array.dtype.name, array.shape, bytes_of(array))

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def detached(self) -> "ArrayPayload":
        return ArrayPayload(self.dtype, self.shape, _frozen_copy(self.data))

    def view(self) -> NDArray[Any]:
        return np.frombuffer(self.data, np.uint8).view(DTYPES[self.dtype]).reshape(self.shape)

    def open(self) -> NDArray[Any]:
        if type(self.data) is bytes:
            return np.ndarray(self.shape, DTYPES[self.dtype], self.data).copy()
        return writable(self.data, DTYPES[self.dtype], self.shape)


@dataclass(frozen=True, slots=True)
class Pickled:
    """Any Python value, with its arrays kept out of the pickle so that they are copied without the GIL."""

    head: bytes
    buffers: Sequence[Bytes]
    refs: Sequence[Any]
    """Its ObjectRefs. Inside the pickle Ray could not count them, and would keep their objects for ever."""

    @property
    def nbytes(self) -> int:
        return len(self.head) + sum(map(len, self.buffers))

    def detached(self) -> "Pickled":
        return Pickled(self.head, [_frozen_copy(buffer) for buffer in self.buffers], self.refs)

    def open(self, resolve: Callable[[Any], Any] | None = None) -> Any:
        unpickler = _Unpickler(io.BytesIO(self.head), buffers=self.buffers)
        unpickler.resolve, unpickler.refs = resolve, self.refs
        return unpickler.load()


def lifted_ref(position: int) -> None:
    """Stands in a pickle for the look-up of one of `Pickled.refs`."""


class _Unpickler(pickle.Unpickler):
    resolve: Any
    refs: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.refs.__getitem__ if found is lifted_ref else found

    def persistent_load(self, name: Any) -> Any:
        return self.resolve(name)


@dataclass(frozen=True, slots=True)
class Plain:
    """A value that needs no unpacking, such as what a user's ObjectRef held."""

    value: Any

    def open(self) -> Any:
        return self.value


@dataclass(frozen=True, slots=True)
class Assembled:
    """A result that is built from several payloads, anew for each reader."""

    build: Callable[[], Any]

    def open(self) -> Any:
        return self.build()

    def __reduce__(self) -> tuple[Any, ...]:
        # The function is the driver's code, so another process gets the value, and copies it for each reader.
        return Assembled, (partial(copy.deepcopy, self.build()),)


class Holds(enum.Enum):
    SERIALIZED = enum.auto()
    VALUE = enum.auto()
    """A user's object, which the op needs."""
    SIGNAL = enum.auto()
    """A user's object, which the op only waits for."""


@dataclass(frozen=True, slots=True)
class Stored:
    ref: Any
    holds: Holds = Holds.SERIALIZED
    lost: Failure | None = None
    """For a payload that a worker owns, and so takes with it: the failure to report if it is gone."""


Serialized = ArrayPayload | Pickled
Payload = Serialized | Plain | Assembled | Stored


def ship(
    payload: Serialized, put: Callable[[Serialized], Any], lost: Failure | None = None
) -> Serialized | Stored:
    """Copies the payload out of its source's memory, once."""
    return (
        payload.detached() if payload.nbytes <= INLINE_BYTES else Stored(put(payload), Holds.SERIALIZED, lost)
    )
