"""Sparse matrices that are split by rows. A worker fetches only the range of columns that its rows touch."""

import functools
from typing import Any

from tensorrelay._arrays import library
from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._core.sparse import SparseMatrix
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import collectives, joins, sparse_formats, sparse_memory, sparse_parts, tensor_op
from tensorrelay._ops.sparse_parts import Call, Lines, Window
from tensorrelay._sharded import placing
from tensorrelay._sharded.align import overwriting, undivided
from tensorrelay._sharded.split import Split, along, misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import FLOATS

_THIN = 8
"""A halo this many times smaller than the worker's own part is kept apart, which saves copying that part."""


def shard(driver: Driver, site: str, matrix: Any) -> SparseMatrix:
    host = sparse_formats.by_rows(op_of(site), matrix)
    return sparse_memory.distributed(
        driver, site, host, Split.even(host[0].shape[0], range(len(driver.lanes))), ()
    )


def submit(
    call: Call, matrix: SparseMatrix, by_column: Lines, by_row: Lines, *, transposed: bool
) -> Token[None]:
    """As `sparse_parts.submit`. If `transposed`, the rows and columns meant are those of the transpose."""
    x, y = by_column.tensor, by_row.tensor
    if transposed:
        return _transposed(call.site, call, matrix, x, by_column.axis, y, by_row.axis)
    out = ShardedTensor([part.rows.values for part in matrix._parts], 0) if call.kind == "sddmm" else y
    return _direct(call.site, out, call, matrix, x, by_column.axis, y, by_row.axis)


@overwriting
def _direct(
    site: str,
    _: ShardedTensor,
    call: Call,
    matrix: SparseMatrix,
    x: ShardedTensor,
    x_axis: int,
    y: ShardedTensor,
    y_axis: int,
) -> Token[None]:
    """Its second argument is what it writes: `y`, or the matrix's values."""
    if y.axis is None and call.kind == "spmm" and len(y._shards) > 1:
        raise misfit(op_of(site), y, "the output is split like the matrix's rows", "0")
    rows, windows = _like_rows(site, matrix, y, y_axis), _windows(site, matrix, x, x_axis)
    tokens = [
        sparse_parts.submit(call, part.rows, columns, Lines(own, y_axis), window)
        for part, own, (columns, window) in zip(matrix._parts, rows, windows, strict=True)
    ]
    return joins.together(call.driver, site, tokens)


@functools.partial(undivided, target=4)
def _transposed(
    site: str, call: Call, matrix: SparseMatrix, x: ShardedTensor, x_axis: int, y: ShardedTensor, _: int
) -> Token[None]:
    """Each worker multiplies by its own rows, and the products are summed."""
    driver, (alpha, beta) = call.driver, call.scalars
    inputs = _like_rows(site, matrix, x, x_axis)
    _require_everywhere(site, matrix, y, 0)
    dtype = "float64" if "float64" in (matrix.dtype.name, x.dtype.name, y.dtype.name) else "float32"
    if y.dtype.name in FLOATS and y.dtype.name != dtype:
        # One worker's share may overflow a narrow output, or round away what the others' leave of it.
        wide = placing.blank(driver, site, dtype, y.shape, y.axis, y._split)
        if beta:
            wide[...] = y
        summed = _transposed(site, call, matrix, x, x_axis, wide, 0)
        y[...] = wide
        return joins.together(driver, site, [summed, y.token])

    def blank(like: DenseTensor, shape: tuple[int, ...]) -> DenseTensor:
        return library.blank(driver, site, like.worker, like._layout.dtype, shape)

    sums = [blank(each, each.shape) if beta else each for each in y._shards]
    partials = sums if y.axis is None else [blank(each, y.shape) for each in y._shards]
    tokens, own = [], call._replace(scalars=(alpha, type(beta)(0)))
    for partial in partials:
        rows = sparse_parts.transposed(site, matrix._parts[partial.worker], matrix.shape[1])
        tokens.append(sparse_parts.submit(own, rows, Lines(inputs[partial.worker], x_axis), Lines(partial)))
    if y.axis is None:
        tokens.append(collectives.all_reduce(driver, site, sums))
    else:
        tokens.append(collectives.reduce_scatter(driver, site, sums, partials))
    if beta:
        pairs = zip(sums, y._shards, strict=True)
        tokens += [
            tensor_op.tensor_op(driver, site, "add", new, old, old, 1, beta, 0, ()) for new, old in pairs
        ]
    return joins.together(driver, site, tokens)


def _require_everywhere(site: str, matrix: SparseMatrix, x: ShardedTensor, axis: int) -> None:
    if x.axis not in (None, axis):
        raise misfit(op_of(site), x, f"a sparse op takes it replicated or split along axis {axis}", f"{axis}")
    if len(x._shards) != len(matrix._parts):
        raise misfit(op_of(site), x, "the matrix is on every worker", f"{x.axis}")


def _like_rows(site: str, matrix: SparseMatrix, x: ShardedTensor, axis: int) -> list[DenseTensor]:
    """For each part of the matrix, the lines of `x` that go with its rows."""
    split = matrix._split
    assert split is not None
    _require_everywhere(site, matrix, x, axis)
    if x.axis is None:
        copies = sorted(x._shards, key=lambda each: each.worker)
        return [each[along(axis, *span)] for each, span in zip(copies, split.spans, strict=True)]
    if x._split != split:
        problem = f"the matrix's rows are split at {split.bounds} on workers {split.workers}"
        raise misfit(op_of(site), x, problem, f"{axis}")
    return list(x._shards)


def _windows(site: str, matrix: SparseMatrix, x: ShardedTensor, axis: int) -> list[tuple[Lines, Window]]:
    """For each part of the matrix, the lines of `x` that go with the columns it touches."""
    _require_everywhere(site, matrix, x, axis)
    if x.axis is None:
        return [(Lines(each, axis), Window()) for each in sorted(x._shards, key=lambda each: each.worker)]

    held = {each.worker: (each, *span) for each, span in zip(x._shards, x._split.spans, strict=True)}
    windows, moves, fetched = [], [], []
    for worker, part in enumerate(matrix._parts):
        (own, first, last), low, high = held[worker], part.touched.start, part.touched.stop
        shared = max(min(high, last) - max(low, first), 0)
        if shared == high - low:
            windows.append((Lines(own, axis), Window(first)))
            continue
        skip = shared if _THIN * (high - low - shared) <= shared else 0
        shape = (high - low - skip, *x.shape[:axis], *x.shape[axis + 1 :])
        fetched.append(halo := library.blank(x._driver, site, worker, own._layout.dtype, shape))
        for source, start, stop in held.values():
            begin, end = max(start, low), min(stop, high)
            if begin < end and not (skip and source is own):
                at = begin - low - skip * (begin >= first)
                lines = source[along(axis, begin - start, end - start)]
                moves.append((halo[at : at + end - begin], lines.T if axis else lines))
        windows.append(
            (Lines(own, axis), Window(first, halo, low, skip)) if skip else (Lines(halo), Window(low))
        )
    if fetched:
        collectives.exchange(x._driver, site, moves, filled=fetched)
    return windows
