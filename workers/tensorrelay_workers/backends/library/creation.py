"""Tensors made from a few numbers.

`out` is a vector of one of NumPy's own dtypes. It holds the elements of a sequence from position `first` on,
and each depends on its position alone, so a tensor may be made in parts.
"""

from collections.abc import Iterator

import numpy as np

from tensorrelay_workers.backends.library.base import Array
from tensorrelay_workers.backends.library.on_numpy import OnNumpy


def arange(library: OnNumpy, out: Array, first: int, start: float, second: float) -> None:
    """The step is the difference of the first two elements, as in NumPy. Integers come as 64 bits."""
    whole = out.dtype.kind != "f"
    arithmetic = "uint64" if whole else "float64" if out.itemsize == 8 else "float32"
    for part, at in _parts(library, out, first):
        values = _positions(at, part.size, arithmetic)
        typed = values.dtype.type
        values *= typed((second - start) % (1 << 64)) if whole else typed(second) - typed(start)
        values += typed(start)
        part[...] = values
    for position, value in enumerate(() if whole else (start, second)):
        _pin(out, position - first, value)


def linspace(
    library: OnNumpy,
    out: Array,
    first: int,
    start: float,
    factor: float,
    divisor: int,
    last: int,
    stop: float,
) -> None:
    """`position / divisor * factor + start`, but `stop` at the position `last`."""
    for part, at in _parts(library, out, first):
        values = _positions(at, part.size, "float64")
        if divisor != 1:
            values /= float(divisor)
        values *= factor
        values += start
        _pin(values, last - at, stop)
        part[...] = np.floor(values) if out.dtype.kind in "iu" else values


def uniform(
    library: OnNumpy,
    out: Array,
    first: int,
    key: tuple[int, int],
    low: float,
    width: float,
    bounds: tuple[float, float],
) -> None:
    """The dtype holds both `bounds` exactly, so rounding takes no value beyond them."""
    for part, at in _parts(library, out, first):
        values = library.draws(False, key, at, part.size)
        values *= width
        values += low
        part[...] = np.clip(values, *bounds, out=values)


def normal(library: OnNumpy, out: Array, first: int, key: tuple[int, int], loc: float, scale: float) -> None:
    for part, at in _parts(library, out, first):
        values = library.draws(True, key, at, part.size)
        values *= scale
        values += loc
        part[...] = values


def _parts(library: OnNumpy, out: Array, first: int) -> Iterator[tuple[Array, int]]:
    """Views that cover `out`, each with the position of its first element."""
    return ((out[piece], first + piece.start) for (piece,) in library.pieces(out.shape))


def _positions(first: int, count: int, dtype: str) -> Array:
    return np.arange(first, first + count, dtype="int64").astype(dtype)


def _pin(values: Array, at: int, value: float) -> None:
    if 0 <= at < values.size:
        values[at] = value
