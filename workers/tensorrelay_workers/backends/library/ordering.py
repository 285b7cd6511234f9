"""Scans, searches and sorts. A sort is along the last axis, and `dtype` says what its bits stand for."""

from collections.abc import Iterator
from typing import Any

from tensorrelay_workers.backends.library.base import ALL, Array, Library
from tensorrelay_workers.protocol.dtypes import FLOATS, HIGHEST_NUMBER


def scan(library: Library, x: Array, out: Array, carry: Array = None, *, op: str, axis: int) -> None:
    """`op` names a ufunc. If `out` is the longer by one along the axis, it starts with that one's identity.

    `carry` is the result for what came before `x`. It has the dtype of `out`, and size 1 along the axis.
    """
    before = (ALL,) * axis
    if out.shape[axis] > x.shape[axis]:
        out[(*before, slice(1))].fill(int(op == "multiply"))
        out = out[(*before, slice(1, None))]
    if op == "add" and library.sum_at_once(x, out, carry, axis):
        return
    for piece in library.pieces(x.shape):
        terms, start = x[piece].astype(out.dtype), piece[axis].start
        if start or carry is not None:
            so_far, last = (out, start - 1) if start else (carry, 0)
            earlier, leading = (
                so_far[(*piece[:axis], slice(last, last + 1), *piece[axis + 1 :])],
                (*before, slice(1)),
            )
            terms[leading] = getattr(library.xp, op)(earlier, terms[leading])
        out[piece] = library.accumulate(op, terms, axis) if terms.shape[axis] > 1 else terms


def searchsorted(library: Library, ordered: Array, values: Array, out: Array, *, side: str) -> None:
    ordered = library.xp.ascontiguousarray(ordered)  # Or NumPy would copy it for each piece.
    for piece in library.pieces(out.shape):
        out[piece] = library.xp.searchsorted(ordered, values[piece], side)


def sort(library: Library, x: Array, out: Array, *, dtype: str, descending: bool) -> None:
    for rows in _rows(library, x, library.sort_bytes(x.itemsize, is_float=dtype in FLOATS)):
        bits = x[rows]
        if dtype not in FLOATS:
            ordered = library.sort_integers(bits if dtype == "bool" else bits.view(dtype)).view(bits.dtype)
            out[rows] = ordered[..., ::-1] if descending else ordered
        elif (ordered := library.sort_floats(bits, dtype, descending=descending)) is not None:
            out[rows] = ordered
        else:
            order = library.order(sort_keys(library.xp, bits, dtype, descending), stable=True)
            out[rows] = library.xp.take_along_axis(bits, order, -1)


def argsort(
    library: Library,
    x: Array,
    out: Array,
    *,
    dtype: str,
    descending: bool,
    stable: bool,
    permutes: bool = False,
) -> None:
    """With `permutes`, what `out` holds is put in that order, in place of the positions."""
    for rows in _rows(library, x, 3 * x.itemsize + 16):
        order = library.order(sort_keys(library.xp, x[rows], dtype, descending), stable=stable)
        out[rows] = library.xp.take_along_axis(out[rows], order, -1) if permutes else order


def _rows(library: Library, x: Array, spare_bytes: int) -> Iterator[tuple[int | slice, ...]]:
    """A row cannot be cut, so a long one needs temporaries that count: `spare_bytes` for each element."""
    if x.size:
        if x.shape[-1] > library.piece_size:
            library.require_room(spare_bytes * x.shape[-1])
        for piece in library.pieces(x.shape[:-1], x.shape[-1]):
            # CuPy sorts a vector by radix, and a matrix by comparisons, even if it has one row.
            yield tuple(each.start if each.stop - each.start == 1 else each for each in piece)


def sort_keys(xp: Any, bits: Array, dtype: str, descending: bool) -> Array:
    """Unsigned integers in the values' order. Both zeros get one key, and every NaN the highest."""
    typed = bits.dtype.type
    sign = 1 << 8 * bits.itemsize - 1
    keys = bits
    if dtype in FLOATS:
        size = bits & typed(sign - 1)
        keys = size | typed(sign)
        keys = xp.where(bits >= typed(sign), xp.subtract(typed(sign), size), keys)
        keys = xp.where(size > typed(HIGHEST_NUMBER[dtype]), typed(2 * sign - 1), keys)
    elif dtype.startswith("int"):
        keys = bits ^ typed(sign)
    return xp.invert(keys) if descending else keys
