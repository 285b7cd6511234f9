"""Reading and writing through masks.

The mask covers the axes of `x` from `axis` on. In `out` or `values` one axis stands in their place, with a
position for each True. Only one piece's positions exist at a time, so they stay in the cache.
"""

from collections.abc import Iterator

from tensorrelay_workers.backends.library.base import ALL, Array, Library, Piece


def count(library: Library, mask: Array, out: Array) -> None:
    out.fill(0)
    for piece in library.pieces(mask.shape):
        out += library.xp.count_nonzero(mask[piece])


def positions(library: Library, mask: Array, out: Array, first: int) -> None:
    """Those of the True elements in C order, where the mask's first element has the position `first`."""
    for piece, index, rows in _selected(library, mask, mask, 0):
        out[rows] = index + first
        first += mask[piece].size


def compress(library: Library, x: Array, mask: Array, out: Array, *, axis: int) -> None:
    for piece, index, rows in _selected(library, x, mask, axis):
        if len(index):
            library.take(_merged(x[piece], axis, mask.ndim), index, axis, out[rows])


def expand(library: Library, values: Array, mask: Array, x: Array, *, axis: int) -> None:
    for piece, index, rows in _selected(library, x, mask, axis):
        if len(index):
            part = x[piece]
            packed = part if mask.ndim == 1 else library.xp.ascontiguousarray(part)
            _merged(packed, axis, mask.ndim)[(ALL,) * axis + (index,)] = values[rows]
            if packed is not part:
                x[piece] = packed


def _selected(library: Library, x: Array, mask: Array, axis: int) -> Iterator[tuple[Piece, Array, Piece]]:
    """Each piece of `x`, the flat positions that its part of the mask selects, and their rows."""
    stop, end = axis + mask.ndim, 0
    for piece in library.pieces(x.shape):
        if not any(each.start for each in piece[stop:]):
            start = end if any(each.start for each in piece[axis:stop]) else 0
            index = library.xp.flatnonzero(mask[piece[axis:stop]])
            end = start + len(index)
        yield piece, index, (*piece[:axis], slice(start, end), *piece[stop:])


def _merged(x: Array, axis: int, rank: int) -> Array:
    return x if rank == 1 else x.reshape((*x.shape[:axis], -1, *x.shape[axis + rank :]))
