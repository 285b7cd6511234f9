"""LAPACK's and cuSOLVER's routines, on stacks of matrices. All operands have the same leading axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorrelay_workers.backends.library.base import Array, Library, Piece
from tensorrelay_workers.protocol.errors import LinAlgError

_SINGULAR = "Singular matrix"
_FAULTS = {"cholesky": "Matrix is not positive definite", "inv": _SINGULAR, "solve": _SINGULAR}
"""NumPy's words, where CuPy gives only a status."""
_LEAST_ASPECT = 8
"""A block of a tall matrix has at least this many rows for each column, so that its R is much smaller."""


def linalg(library: Library, *arrays: Array, name: str, inputs: int, **options: Any) -> None:
    """Calls that function of `linalg` on the first arrays, and puts its results in the others."""
    given, outputs = arrays[:inputs], arrays[inputs:]
    for piece in _stacks(library, given, outputs):
        try:
            with library.raising_linalg_errors():
                results = getattr(library.xp.linalg, name)(*(x[piece] for x in given), **options)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(_FAULTS.get(name, str(error))) from None
        for out, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            out[piece] = result


def solve_triangular(library: Library, a: Array, b: Array, out: Array, *, lower: bool, unit: bool) -> None:
    """It reads one triangle of `a`, and with `unit` not its diagonal."""
    if out.size and not unit and library.numbers([(a.diagonal(0, -2, -1) == 0).sum()]) != [0]:
        raise LinAlgError(_SINGULAR)
    for piece in _stacks(library, [a, b], [out]):
        library.solve_triangular(a[piece], b[piece], out[piece], lower=lower, unit=unit)


def _stacks(library: Library, given: Sequence[Array], outputs: Sequence[Array]) -> Iterator[Piece]:
    """A matrix cannot be cut, so the libraries' working copy and results of a large one count."""
    if any(out.size for out in outputs):
        batch, arrays = given[0].shape[:-2], (*given, *outputs)
        size = max(each.size for each in arrays) // math.prod(batch)
        if size > library.piece_size:
            library.require_room(sum(each.nbytes for each in arrays) // math.prod(batch))
        yield from library.pieces(batch, max(size, 1))


def compress(library: Library, x: Array, short: Array, q: Array = None, *, kept: int) -> None:
    """Keeps the first rows of `x`, and replaces the others by their R. Their Q goes to those rows of `q`."""
    if len(short) == len(x):
        short[...] = x
    else:
        short[:kept] = x[:kept]
        _thin_qr(library, x[kept:], short[kept:], None if q is None else q[kept:])


def expand(library: Library, short: Array, q: Array, *, kept: int) -> None:
    """Takes a matrix with the rows of what `compress` gave back to the rows of `x`, in place of `q`."""
    if len(short) == len(q):
        q[...] = short
    else:
        q[:kept] = short[:kept]
        for rows in _blocks(library, q[kept:]):
            block = q[kept:][rows]
            block[...] = block @ short[kept:]


def _blocks(library: Library, x: Array) -> list[slice]:
    m, n = x.shape
    count = max(m // max(library.piece_size // n, _LEAST_ASPECT * n), 1)
    return [slice(*ends) for ends in itertools.pairwise(m * at // count for at in range(count + 1))]


def _thin_qr(library: Library, x: Array, r: Array, q: Array) -> None:
    """By blocks of rows, which bounds the temporaries and keeps Householder's many passes in the cache."""
    xp, blocks, n = library.xp, _blocks(library, x), x.shape[1]
    if len(blocks) == 1:
        if q is None:
            linalg(library, x, r, name="qr", inputs=1, mode="r")
        else:
            linalg(library, x, q, r, name="qr", inputs=1)
        return
    stack = xp.empty((len(blocks) * n, n), x.dtype)
    for at, rows in enumerate(blocks):
        _thin_qr(library, x[rows], stack[at * n : (at + 1) * n], None if q is None else q[rows])
    _thin_qr(library, stack, r, None if q is None else stack)
    if q is not None:
        for at, rows in enumerate(blocks):
            q[rows] = q[rows] @ stack[at * n : (at + 1) * n]
