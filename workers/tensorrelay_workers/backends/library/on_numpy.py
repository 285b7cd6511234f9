"""The table's library on the CPU."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.library.base import ALL, Array, Library
from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical

_add_rows_args = struct.Struct("<3Q13q").pack
_running_sums_args = struct.Struct("<3Q5q").pack
_KERNELS = dict.fromkeys(("scatter_add", "batch_scatter_add", "bincount"), "add_rows") | {
    "scan": "running_sums"
}
_LEAF = 32
"""Up to this many rows, a triangle goes to the general solver."""

_SELECTED_LENGTH = 2048
"""Lines shorter than this for each rank are sorted together, which beats a call for each rank."""
_SELECTED_RANKS = 16


class OnNumpy(Library):
    xp = np
    piece_size = 1 << 17

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._entries: dict[str, Callable[[bytes], None]] = {}

    def kernels(self, function: str) -> tuple[KernelSource, ...]:
        return (_source(_KERNELS[function]),) if function in _KERNELS else ()

    def adopt(self, function: str, programs: Sequence[Any]) -> None:
        if programs:
            self._entries[_KERNELS[function]] = programs[0].entry()

    def numbers(self, values: Sequence[Array]) -> list[int]:
        return [int(value) for value in values]

    def solve_triangular(self, a: Array, b: Array, out: Array, *, lower: bool, unit: bool) -> None:
        """NumPy has no such routine. Halving the triangle leaves nearly all of the work to matmul."""
        n = a.shape[-1]
        if n <= _LEAF:
            # Read backwards, a lower triangle is an upper one, in which the general solver swaps no rows.
            order = slice(None, None, -1 if lower else 1)
            upper = np.triu(a[..., order, order], int(unit)) + unit * np.eye(n, dtype=a.dtype)
            out[..., order, :] = np.linalg.solve(upper, b[..., order, :])
            return
        first, second = (slice(n // 2), slice(n // 2, n))[:: 1 if lower else -1]
        solve = functools.partial(self.solve_triangular, lower=lower, unit=unit)
        solve(a[..., first, first], b[..., first, :], out[..., first, :])
        rest = out[..., second, :]
        np.subtract(b[..., second, :], a[..., second, first] @ out[..., first, :], out=rest)
        solve(a[..., second, second], rest, rest)

    def transform(self, name: str, x: Array, out: Array, n: int, axis: int, norm: str) -> None:
        getattr(np.fft, name)(x, n, axis, norm, out=out)

    def take(self, x: Array, index: Array, axis: int, out: Array) -> None:
        # `take` is the faster, but copies the whole of an `x` that is not contiguous.
        if x.flags.c_contiguous:
            x.take(index, axis, out, mode="wrap")
        else:
            out[...] = x[(ALL,) * axis + (index,)]

    def put(self, x: Array, indices: Sequence[Array], axis: int, values: Array) -> None:
        """Assigns through vectors in range, for the axes from `axis` on. The last duplicate wins."""
        x[(ALL,) * axis + tuple(indices)] = values

    def add_at(self, x: Array, index: Array, axis: int, values: Array) -> None:
        """`np.add.at` is dozens of times slower for rows, and this adds in the same order."""
        if x.dtype.kind == "c":
            self.add_at(x.real, index, axis, values.real)
            self.add_at(x.imag, index, axis, values.imag)
            return
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        try:
            rows = x.reshape((outer, x.shape[axis], inner), copy=False)
        except ValueError:
            np.add.at(x.swapaxes(0, axis), index, values.swapaxes(0, axis))
            return
        values = values.reshape((outer, index.size, inner))
        addresses = (array.ctypes.data for array in (rows, values, index))
        steps = (stride // array.itemsize for array in (rows, values) for stride in array.strides)
        types = x.dtype.kind == "f", x.itemsize, values.itemsize
        self._entries["add_rows"](_add_rows_args(*addresses, *types, *rows.shape, index.size, *steps))

    def sum_at_once(self, x: Array, out: Array, carry: Array, axis: int) -> bool:
        """NumPy makes a call for each line, and is several times slower. This adds in the same order."""
        is_plain = x.dtype == out.dtype and x.dtype.kind in "fiu" and x.itemsize >= 4
        if not (is_plain and x.size and x.flags.c_contiguous and out.flags.c_contiguous):
            return False
        carry = None if carry is None else np.ascontiguousarray(carry)
        addresses = out.ctypes.data, x.ctypes.data, 0 if carry is None else carry.ctypes.data
        sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
        self._entries["running_sums"](_running_sums_args(*addresses, x.dtype.kind == "f", x.itemsize, *sizes))
        return True

    def accumulate(self, op: str, terms: Array, axis: int) -> Array:
        return getattr(np, op).accumulate(terms, axis, terms.dtype)

    def arrange(self, lines: Array, ranks: Array) -> None:
        if ranks is None or ranks.shape[-1] > min(lines.shape[-1] // _SELECTED_LENGTH, _SELECTED_RANKS):
            lines.sort()
            return
        for at in np.ndindex(lines.shape[:-1]):
            _partition(lines[at], np.unique(ranks[at]))

    def order(self, keys: Array, *, stable: bool) -> Array:
        if keys.itemsize == 4 and keys.shape[-1] <= 1 << 32:
            # NumPy vectorises only its unstable sort. With its position in it, no key has a tie.
            packed = keys.astype(np.uint64, order="C")
            packed <<= np.uint64(32)
            packed |= np.arange(keys.shape[-1], dtype=np.uint64)
            packed.sort()
            packed &= np.uint64(0xFFFF_FFFF)
            return packed.view(np.int64)
        return np.argsort(keys, stable=stable or keys.itemsize < 4)

    def sort_bytes(self, itemsize: int, *, is_float: bool) -> int:
        if is_float and itemsize < 4:
            return super().sort_bytes(itemsize, is_float=True)
        # The sorted copy, and either a radix sort's second or two masks and the zeros that they select.
        return 2 * itemsize + 2 * is_float

    def sort_integers(self, values: Array) -> Array:
        # For the narrow ones, the stable sort is a radix sort.
        return np.sort(values, stable=values.itemsize < 4)

    def sort_floats(self, bits: Array, dtype: str, *, descending: bool) -> Array:
        if bits.itemsize < 4:
            return None
        values = bits.view(dtype)
        ordered = np.sort(values)[..., :: -1 if descending else 1]
        result = ordered.view(bits.dtype)
        # Only zeros and NaNs can tie and yet differ, so putting those back in order makes the sort stable.
        result[ordered == 0] = bits[values == 0]
        if np.isnan(ordered[..., 0 if descending else -1]).any():
            result[np.isnan(ordered)] = bits[np.isnan(values)]
        return result


def _partition(line: Array, ranks: Array) -> None:
    """NumPy vectorises a partition only at a single rank. The ranks ascend."""
    if ranks.tolist() == [len(line) - 1]:  # As for the lower of two neighbours. `argmax` finds a NaN too.
        ends = [line.argmax(), -1]
        line[ends] = line[ends[::-1]]
    elif len(ranks):
        middle = len(ranks) // 2
        line.partition(rank := ranks[middle])
        _partition(line[:rank], ranks[:middle])
        _partition(line[rank + 1 :], ranks[middle + 1 :] - rank - 1)


@functools.cache
def _source(name: str) -> KernelSource:
    text = f"{render.prelude(render.C)}\n{render.packaged_text(__package__, f'{name}.c')}"
    return KernelSource(name, canonical.pack({}), text)
