"""The handle to a dense tensor."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorrelay import _arrays
from tensorrelay._core import views
from tensorrelay._core.handle import Handle
from tensorrelay._core.operators import Operators
from tensorrelay._core.site import here
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout

if TYPE_CHECKING:
    import tensorrelay._arrays.indexing  # noqa: F401

CONVERTING: ContextVar[str] = ContextVar("converting", default="")
"""The op that is making a host array of its argument, during which no tensor inside that may download."""


class DenseTensor(Handle, Operators):
    """A strided view of a buffer on one worker. `Executor.create_dn_tensor` makes one."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self._layout.dtype]

    @property
    def mT(self) -> "DenseTensor":
        """A view with the last two axes swapped."""
        if (rank := len(self.shape)) < 2:
            raise UsageError(f"mT: needs two dimensions, got shape {self.shape}")
        return self._view("mT", self._layout.permute((*range(rank - 2), rank - 1, rank - 2)))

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
        """A view; or with an integer for every axis, the element's value; or with integer arrays, a copy."""
        layout = views.sliced(self._layout, key)
        if layout is None and is_advanced(key):
            copy: DenseTensor = _arrays.indexing.getitem(here("indexing"), self, key)
            copy._buffer.is_element = not (copy.shape or has_ellipsis(key))
            return copy
        view = self._view("indexing", layout or views.indexed(self._layout, key))
        if view._layout.shape or has_ellipsis(key):
            return view
        return _arrays.elementwise.element(here("indexing"), view)

    def __setitem__(self, key: Any, value: Any) -> None:
        layout = views.sliced(self._layout, key)
        if layout is None and is_advanced(key):
            _arrays.indexing.setitem(here("assignment"), self, key, value)
        else:
            view = self._view("assignment", layout or views.indexed(self._layout, key))
            _arrays.elementwise.assign(here("assignment"), view, value)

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

    def __repr__(self) -> str:
        return f"<DenseTensor {self._layout.dtype} {self.shape} on worker {self.worker}: {self._state()}>"

    def _state(self) -> str:
        buffer = self._buffer
        staged, token = buffer.driver.fusion.staged.get(self.worker), getattr(buffer, "token", None)
        if self._ended:
            return "destroyed"
        if buffer.lane.lost is not None:
            return "lost"
        if buffer.capture is not None:
            return "captured"
        if token is None or (staged is not None and staged.node.output is buffer):
            return "pending"
        return "queued" if not token._done else token._failure.error.__name__ if token._failure else "ready"

    @property
    def _is_element(self) -> bool:
        return self._buffer.is_element

    def _view(self, op: str, layout: Layout) -> "DenseTensor":
        with self._buffer.driver.lock:
            if self._ended:
                self._require_alive(op)
            return DenseTensor(self._buffer, layout)

    def _copied(self, site: str, worker: int) -> "DenseTensor":
        from tensorrelay._ops import memory  # The ops are written in terms of this class.

        return memory.create(self._buffer.driver, site, self, on=worker)


def has_ellipsis(key: Any) -> bool:
    return key is ... or (isinstance(key, tuple) and any(item is ... for item in key))


def is_advanced(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    # A 0-d host array is an integer.
    return any(
        isinstance(item, Operators | list | tuple | range) or (isinstance(item, np.ndarray) and item.ndim)
        for item in items
    )
