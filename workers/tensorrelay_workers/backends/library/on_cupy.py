"""The table's library on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.library.base import ALL, Array, Library

LONGEST = (1 << 31) - 1
"""CuPy counts the positions that it sorts or counts into in 32 bits."""


class OnCupy(Library):
    piece_size = 1 << 23

    def __init__(self, backend: Backend, cupy: Any, wait: Callable[[], None]) -> None:
        """`wait` sleeps until the stream is idle, where CuPy's own waits would spin."""
        super().__init__(backend)
        self.xp = cupy
        self._wait = wait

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
