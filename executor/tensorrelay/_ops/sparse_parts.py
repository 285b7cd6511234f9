"""The instructions of the sparse ops, on what one worker holds of a matrix."""

import functools
from typing import Any, NamedTuple

from tensorrelay._arrays import indexing, ordering
from tensorrelay._core.capture import outside
from tensorrelay._core.driver import Driver
from tensorrelay._core.sparse import Part, Rows, Transposed
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE

_ROLES = ("indptr", "indices", "values", "by_column", "by_row", "halo")


class Call(NamedTuple):
    """A checked op, but for its operands."""

    driver: Driver
    site: str
    kind: str
    scalars: tuple[float, float]
    after: list[Any]


class Lines(NamedTuple):
    """A dense operand, with a line along `axis` for each row or column of the matrix."""

    tensor: Any
    axis: int = 0


class Window(NamedTuple):
    """Which columns of the matrix a worker has the lines of: see kernels/sparse.h."""

    first: int = 0
    halo: DenseTensor | None = None
    low: int = 0
    skip: int = 0


_WHOLE = Window()


def submit(call: Call, rows: Rows, by_column: Lines, by_row: Lines, window: Window = _WHOLE) -> Token[None]:
    first, halo, low, skip = window
    handles = (*rows[:3], by_column.tensor, by_row.tensor, *(() if halo is None else (halo,)))
    signature = _signature(
        call.kind,
        tuple(each._layout for each in handles),
        (by_column.axis, by_row.axis),
        checks.aliases(handles),
        call.scalars[1] != 0,
        (("canonical", rows.canonical), ("first", first), ("low", low), ("skip", skip)),
    )
    output = rows.values if call.kind == "sddmm" else by_row.tensor
    return call.driver.submit(call.site, None, signature, handles, (output,), call.scalars, call.after)


@functools.lru_cache(checks.CHECKED)
def _signature(
    kind: str,
    layouts: tuple[Layout, ...],
    axes: tuple[int, int],
    aliases: tuple[int, ...],
    reads_output: bool,
    params: tuple[tuple[str, Any], ...],
) -> bytes:
    dense = (_as_lines(layout, axis) for layout, axis in zip(layouts[3:], (*axes, 0), strict=False))
    output = "values" if kind == "sddmm" else "by_row"
    operands = [
        (role, WRITE | READ * reads_output if role == output else READ, layout)
        for role, layout in zip(_ROLES, (*layouts[:3], *dense), strict=False)
    ]
    return checks.signature(kind, operands, aliases, **dict(params))


def _as_lines(layout: Layout, axis: int) -> Layout:
    if len(layout.shape) == 1:
        return layout._replace(shape=(*layout.shape, 1), strides=(*layout.strides, 1))
    return layout.permute((axis, 1 - axis))


def transposed(site: str, part: Part, columns: int) -> Rows:
    """Made on the worker at first use, and kept.

    Adding each entry into its column instead would take atomic adds, whose order differs from run to run.
    """
    rows, known = part.rows, part.transposed
    if (capture := rows.values._buffer.driver.capture()) is not None:
        if rows.indices._buffer.capture is not None:  # It has no pattern until it is replayed.
            indptr, indices, order = _transposed_pattern(site, rows, columns)
        else:
            # The values may change between replays. The pattern cannot.
            with capture.driver.lock:
                indptr, indices = outside(lambda: transposed(site, part, columns))[:2]
            assert part.transposed is not None
            order = part.transposed.order
            capture.constants += indptr, indices, order
        return Rows(indptr, indices, indexing.taken(site, rows.values, order, 0), rows.canonical)
    written = rows.values.token
    if known is None or any(each.token._failure for each in (*known.rows[:2], known.order)):
        indptr, indices, order = _transposed_pattern(site, rows, columns)
    elif known.written is not written or known.rows.values.token._failure:
        indptr, indices, order = *known.rows[:2], known.order
    else:
        return known.rows
    flipped = Rows(indptr, indices, indexing.taken(site, rows.values, order, 0), rows.canonical)
    part.transposed = Transposed(flipped, order, written)
    return flipped


def _transposed_pattern(site: str, rows: Rows, columns: int) -> tuple[DenseTensor, DenseTensor, DenseTensor]:
    count, index = rows.indices.size, rows.indices.dtype
    order = ordering.ordered(site, "argsort", rows.indices, 0, descending=False, stable=True)
    indptr = ordering.accumulated(site, indexing.counted(site, rows.indices, None, columns), 0, index, True)
    # An entry's row is the number of later rows that start at or before it.
    starts = indexing.counted(site, rows.indptr[1:], None, count + 1)[:count]
    return indptr, indexing.taken(site, ordering.accumulated(site, starts, 0, index, False), order, 0), order
