"""The table's library on a GPU."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.library.base import ALL, Array, Library
from tensorrelay_workers.protocol.layout import resized

LONGEST = (1 << 31) - 1
"""CuPy counts the positions that it sorts or counts into in 32 bits."""


class OnCupy(Library):
    piece_size = 1 << 23

    def __init__(self, backend: Backend, cupy: Any, wait: Callable[[], None]) -> None:
        """`wait` sleeps until the stream is idle, where CuPy's own waits would spin."""
        super().__init__(backend)
        self.xp = cupy
        self._wait = wait

    def raising_linalg_errors(self) -> AbstractContextManager[Any]:
        """By default CuPy does not wait for a routine's status, and a singular matrix gives NaN."""
        raising: AbstractContextManager[Any] = importlib.import_module("cupyx").errstate(linalg="raise")
        return raising

    def solve_triangular(self, a: Array, b: Array, out: Array, *, lower: bool, unit: bool) -> None:
        solver = importlib.import_module("cupyx.scipy.linalg").solve_triangular
        out[...] = solver(a, b, lower=lower, unit_diagonal=unit)

    def transform(self, name: str, x: Array, out: Array, n: int, axis: int, norm: str) -> None:
        """CuPy copies its input and makes its own result, so it gets some lines at a time."""
        for piece in self.pieces(resized(x.shape, axis, 1), max(n, x.shape[axis])):
            key = (*piece[:axis], ALL, *piece[axis + 1 :])
            lines = x[key]
            if name == "irfft":
                # NumPy ignores the imaginary parts that a real signal's spectrum lacks. cuFFT need not.
                lines = lines.copy()
                for at in [0] if n % 2 else [0, n // 2]:
                    lines.imag[(*[ALL] * axis, slice(at, at + 1))].fill(0)
            out[key] = getattr(self.xp.fft, name)(lines, n, axis, norm)

    def numbers(self, values: Sequence[Array]) -> list[int]:
        if values:
            self._wait()
        return [value.item() for value in values]

    def take(self, x: Array, index: Array, axis: int, out: Array) -> None:
        out[...] = x[(ALL,) * axis + (index,)]

    def accumulate(self, op: str, terms: Array, axis: int) -> Array:
        if op in ("add", "multiply"):
            scan = self.xp.cumsum if op == "add" else self.xp.cumprod
            # CuPy has its fast scan only for no axis.
            return scan(terms, None if terms.ndim == 1 else axis, terms.dtype)
        # CuPy has no other scan, so each step doubles how far back a position has looked.
        for power in range((terms.shape[axis] - 1).bit_length()):
            earlier, later = (
                (ALL,) * axis + (end,) for end in (slice(-(1 << power)), slice(1 << power, None))
            )
            terms[later] = getattr(self.xp, op)(terms[earlier], terms[later])
        return terms

    def arrange(self, lines: Array, ranks: Array) -> None:
        """CuPy's partition is a sort for all but the first thousand ranks."""
        _require_short("sorts", lines.shape[-1])
        if lines.size == lines.shape[-1]:  # CuPy sorts a vector by radix, and a matrix by comparisons.
            lines = lines[(0,) * (lines.ndim - 1)]
        if lines.size > self.piece_size:
            self.require_room(2 * lines.nbytes)
        lines[...] = self.xp.sort(lines)

    def add_at(self, x: Array, index: Array, axis: int, values: Array) -> None:
        _require_short("counts into", x.shape[axis])
        if values.dtype != x.dtype:
            values = values.astype(x.dtype)
        if x.dtype == "int64":
            x, values = x.view("uint64"), values.view("uint64")
        self.xp.add.at(x, (ALL,) * axis + (index,), values)

    def order(self, keys: Array, *, stable: bool) -> Array:
        _require_short("sorts", keys.shape[-1])
        return self.xp.argsort(keys)

    def sort_integers(self, values: Array) -> Array:
        _require_short("sorts", values.shape[-1])
        return self.xp.sort(values)

    def sort_floats(self, bits: Array, dtype: str, *, descending: bool) -> None:
        """CuPy promises no order among NaNs, and has no sort for the narrowest floats."""


def _require_short(action: str, positions: int) -> None:
    if positions > LONGEST:
        raise ValueError(
            f"a GPU worker {action} at most {LONGEST:,} positions at once, got {positions:,}. "
            'Work on slices, or use device="cpu"'
        )
