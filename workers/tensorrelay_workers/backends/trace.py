"""What a launch would do, noted instead of done."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

_ALIGNMENT = 256


class Call(NamedTuple):
    """A kernel as a trace holds it."""

    function: Any
    arguments: bytes
    options: Any
    """The back end's own."""

    def words(self) -> Sequence[int]:
        return memoryview(self.arguments)[: len(self.arguments) & -8].cast("Q")


class Trace:
    """While one is open, this thread's kernels add themselves to it, and its scratch lies from `arena` on."""

    def __init__(self, arena: int) -> None:
        self.calls: list[Any] = []
        """Each a `Call`, or a function that has to be called from Python."""
        self.peak = 0
        """The bytes that the arena must have."""
        self._arena = arena
        self._top = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)

    def call(self, launch: Callable[..., None], *args: Any) -> None:
        """With the trace open, at less cost."""
        token = _open.set(self)
        try:
            launch(*args)
        finally:
            _open.reset(token)

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[int]:
        below = self._top
        start = -(-below // _ALIGNMENT) * _ALIGNMENT
        self._top = start + nbytes
        self.peak = max(self.peak, self._top)
        try:
            yield self._arena + start
        finally:
            self._top = below


_open: ContextVar[Trace | None] = ContextVar("trace", default=None)
open_trace = _open.get
