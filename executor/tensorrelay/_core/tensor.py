"""The handle to a dense tensor."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from tensorrelay._core import views
from tensorrelay._core.handle import Handle
from tensorrelay._core.site import here
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout


class DenseTensor(Handle):
    """A strided view of a buffer on one worker. `Executor.create_dn_tensor` makes one."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self._layout.dtype]

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._layout.strides

    @property
    def descriptor(self) -> Layout:
        """Its `dtype` by name, `shape`, `strides`, and `offset` into its buffer, as one hashable record."""
        return self._layout

    @property
    def T(self) -> "DenseTensor":
        """A view with the axes reversed."""
        return self._view("T", self._layout.permute(tuple(reversed(range(len(self.shape))))))

    def __getitem__(self, key: Any) -> "DenseTensor":
        return self._view("indexing", views.indexed(self._layout, key))

    def reshape(self, *shape: Any) -> "DenseTensor":
        """A view. It is a UsageError if that would need a copy."""
        return self._view(
            "reshape", views.reshaped("reshape", self._layout, shape[0] if len(shape) == 1 else shape)
        )

    def copy(self) -> "DenseTensor":
        """A C-ordered copy on the same worker."""
        return self._copied(here("copy"), self.worker)

    def to(self, worker: int) -> "DenseTensor":
        """A C-ordered copy on that worker, even if it is this one."""
        return self._copied(here("to"), worker)

    def __iter__(self) -> Iterator["DenseTensor"]:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows to iterate over")
        return (self[row] for row in range(self.shape[0]))

    def __contains__(self, _: object) -> NoReturn:
        self.__array__()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"{self!r} is not on this machine. Get its values with ex.read(tensor).result()")

    def __repr__(self) -> str:
        return f"<DenseTensor {self._layout.dtype} {self.shape} on worker {self.worker}>"

    def _view(self, op: str, layout: Layout) -> "DenseTensor":
        with self._buffer.driver.lock:
            self._require_alive(op)
            return DenseTensor(self._buffer, layout)

    def _copied(self, site: str, worker: int) -> "DenseTensor":
        from tensorrelay._ops import memory  # The ops are written in terms of this class.

        return memory.create(self._buffer.driver, site, self, on=worker)
