"""What the table's functions need from an array library, beyond the calls that NumPy and CuPy share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.layout import Shape

Array: TypeAlias = Any
Piece: TypeAlias = tuple[slice, ...]

ALL = slice(None)


class Library(ABC):
    xp: Any
    piece_size: int
    """Functions work on this many elements at a time. That bounds their temporaries, and keeps CuPy's
    32-bit counters from overflowing."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def pieces(self, shape: Shape, weight: int = 1) -> Iterator[Piece]:
        """Runs of neighbours that cover a shape in C order. Each position stands for `weight` elements."""
        if 0 in shape:
            return iter(())
        room, cuts = self.piece_size // weight, []
        for extent in reversed(shape):
            step = max(room, 1)
            cuts.append([slice(at, min(at + step, extent)) for at in range(0, extent, step)])
            room //= extent
        return itertools.product(*reversed(cuts))

    def require_room(self, nbytes: int) -> None:
        """Holds temporaries that the library allocates for itself to the worker's limit."""
        self.backend.free(self.backend.allocate(nbytes))

    def kernels(self, function: str) -> tuple[KernelSource, ...]:
        """Those of our own that a function needs here. Once they are loaded, `adopt` gets them."""
        return ()

    def adopt(self, function: str, programs: Sequence[Any]) -> None: ...  # noqa: B027

    def sort_bytes(self, itemsize: int, *, is_float: bool) -> int:
        """The temporaries that a `sort` takes for each element."""
        return 4 * itemsize + 16 * is_float

    def sum_at_once(self, x: Array, out: Array, carry: Array, axis: int) -> bool:
        """Does the whole of a `scan` of sums, if it has a kernel for these arrays."""
        return False

    def raising_linalg_errors(self) -> AbstractContextManager[Any]:
        """Within it, `xp.linalg` raises NumPy's LinAlgError when a routine reports a fault."""
        return nullcontext()

    @abstractmethod
    def solve_triangular(self, a: Array, b: Array, out: Array, *, lower: bool, unit: bool) -> None:
        """For stacks with the same leading axes, and no zero on a diagonal that counts."""

    @abstractmethod
    def transform(self, name: str, x: Array, out: Array, n: int, axis: int, norm: str) -> None:
        """That function of `xp.fft`, for arrays that are not empty."""

    @abstractmethod
    def numbers(self, values: Sequence[Array]) -> list[int]:
        """The values of 0-d integer arrays."""

    @abstractmethod
    def take(self, x: Array, index: Array, axis: int, out: Array) -> None:
        """Reads through an int64 array in range."""

    @abstractmethod
    def accumulate(self, op: str, terms: Array, axis: int) -> Array:
        """The running results of `add`, `multiply`, `minimum` or `maximum`. It may overwrite `terms`."""

    @abstractmethod
    def arrange(self, lines: Array, ranks: Array) -> None:
        """Reorders lines in place, so that these positions, or with None all, are as after a sort."""

    @abstractmethod
    def add_at(self, x: Array, index: Array, axis: int, values: Array) -> None:
        """Adds through an int64 vector in range. `x` has 32 or 64 bits, and `values` its dtype, or float32
        for float64."""

    @abstractmethod
    def order(self, keys: Array, *, stable: bool) -> Array:
        """The indices that sort unsigned integers along the last axis."""

    @abstractmethod
    def sort_integers(self, values: Array) -> Array:
        """A copy that ascends along the last axis."""

    @abstractmethod
    def sort_floats(self, bits: Array, dtype: str, *, descending: bool) -> Array:
        """The bits of floats in stable order along the last axis, or None if sorting keys is as fast."""
