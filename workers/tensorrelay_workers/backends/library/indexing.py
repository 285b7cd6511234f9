"""Reading and writing through integer arrays.

The indexed axes of `x` are neighbours and start at `axis`. The indices are broadcast to one shape, which
stands in their place in `out` or `values`. `labels` has, for each index, the axis that an error names, or
None if the driver knows that it is in range.

The functions that take an `OnNumpy` run only on the CPU. A GPU has kernels for them.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tensorrelay_workers.backends.library.base import ALL, Array, Library, Piece
from tensorrelay_workers.backends.library.on_numpy import OnNumpy
from tensorrelay_workers.protocol.errors import UsageError

Labels = Sequence[int | None]


def gather(library: OnNumpy, x: Array, out: Array, *indices: Array, axis: int, labels: Labels) -> None:
    _require_in_range(library, indices, x.shape[axis:], labels)
    for piece in library.pieces(out.shape):
        part, picks = _cut(library, x, indices, axis, piece)
        if len(picks) == 1:
            library.take(part, picks[0], axis, out[piece])
        else:
            out[piece] = part[(ALL,) * axis + tuple(picks)]


def take_along(library: OnNumpy, x: Array, out: Array, index: Array, *, axis: int, labels: Labels) -> None:
    """`index` has the shape of `out`, and so has `x` but for that axis."""
    _require_in_range(library, [index], x.shape[axis:], labels)
    for piece in library.pieces(out.shape):
        part = x[(*piece[:axis], ALL, *piece[axis + 1 :])]
        out[piece] = np.take_along_axis(part, _wide(library, index[piece]), axis)


def scatter(library: OnNumpy, x: Array, values: Array, *indices: Array, axis: int, labels: Labels) -> None:
    _require_in_range(library, indices, x.shape[axis:], labels)
    for piece in library.pieces(values.shape):
        part, picks = _cut(library, x, indices, axis, piece)
        library.put(part, [pick.reshape(-1) for pick in picks], axis, _lined_up(values[piece], picks, axis))


def scatter_add(
    library: OnNumpy, x: Array, values: Array, index: Array, *, axis: int, labels: Labels
) -> None:
    _require_in_range(library, [index], x.shape[axis:], labels)
    for piece in library.pieces(values.shape):
        part, picks = _cut(library, x, [index], axis, piece)
        library.add_at(part, picks[0].reshape(-1), axis, _lined_up(values[piece], picks, axis))


def batch(
    function: Callable[..., None],
    library: OnNumpy,
    x: Array,
    rows: Array,
    index: Array,
    count: int,
    *,
    distinct: bool = False,
) -> None:
    """A gather or a scatter of the first `count` rows. `index` has a row in range for each leading axis.

    A scatter leaves out the rows whose first index is the length of `x`. `distinct` promises that no two
    rows have one place, which spares a GPU the search for them.
    """
    rows, index = rows[:count], index[:, :count]
    if function is scatter and not distinct and not (kept := index[0] < len(x)).all():
        rows, index = rows[kept], index[:, kept]
    function(library, x, rows, *index, axis=0, labels=[None] * len(index))


def bincount(library: Library, out: Array, x: Array, weights: Array = None) -> None:
    xp, bins = library.xp, out.shape[0]
    for value in _extremes(library, [x])[0]:
        if not 0 <= value < bins:
            raise ValueError(f"the value {value} has no bin: minlength is {bins}, and is the result's length")
    out.fill(0)
    for piece in library.pieces(x.shape):
        index = _wide(library, x[piece])
        amounts = xp.ones(index.shape, out.dtype) if weights is None else weights[piece].astype(out.dtype)
        library.add_at(out, index, 0, amounts)


def nonnegative(library: Library, x: Array, out: Array) -> None:
    if any(value < 0 for value in _extremes(library, [x])[0]):
        raise ValueError("integers to negative integer powers are not allowed")
    for piece in library.pieces(out.shape):
        out[piece] = x[piece]


def alike(library: Library, sums: Array, x: Array, *, message: str) -> None:
    """Fails unless the checksums of all the copies of `x` are equal."""
    if len(set(library.numbers([sums[at : at + 1].reshape(()) for at in range(len(sums))]))) > 1:
        raise UsageError(message)


def _cut(
    library: OnNumpy, x: Array, indices: Sequence[Array], axis: int, piece: Piece
) -> tuple[Array, list[Array]]:
    """The parts of `x` and of the indices that a piece of the result depends on."""
    inner = axis + indices[0].ndim
    part = x[piece[:axis] + (ALL,) * len(indices) + piece[inner:]]
    return part, [_wide(library, index[piece[axis:inner]]) for index in indices]


def _wide(library: Library, index: Array) -> Array:
    # CuPy does its arithmetic in the index's own dtype, and NumPy will not take by uint64.
    return library.xp.ascontiguousarray(index, "int64")


def _lined_up(values: Array, picks: Sequence[Array], axis: int) -> Array:
    """With the indices' axes as one. Only for vectors does NumPy promise an order of assignment."""
    return values.reshape((*values.shape[:axis], picks[0].size, *values.shape[axis + picks[0].ndim :]))


def _require_in_range(
    library: OnNumpy, indices: Sequence[Array], sizes: Sequence[int], labels: Labels
) -> None:
    unseen = [at for at, label in enumerate(labels) if label is not None]
    for at, extremes in zip(unseen, _extremes(library, [indices[at] for at in unseen]), strict=True):
        for value in extremes:
            require_index(value, sizes[at], labels[at])


def require_index(value: int, size: int, label: int | None) -> None:
    if not -size <= value < size:
        raise IndexError(f"index {value} is out of range for axis {label} of size {size}")


def _extremes(library: Library, arrays: Sequence[Array]) -> list[list[int]]:
    """Values of each array, among them its least and its greatest."""
    found = []
    for array in arrays:
        distinct = array[tuple(ALL if stride else slice(1) for stride in array.strides)]
        parts = [distinct[piece] for piece in library.pieces(distinct.shape)]
        found.append([extreme for part in parts for extreme in (part.min(), part.max())])
    return [library.numbers(values) for values in found]
