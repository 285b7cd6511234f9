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
