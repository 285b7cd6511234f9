"""Cholesky factors and triangular solves. A split matrix stays split, and goes a block at a time."""

import itertools
from typing import Any

from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import op_of
from tensorrelay._ops import assignment, elementwise, memory, routines
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.linalg import matmul
from tensorrelay._ops.manipulation import permute_dims, view

BLOCK = 512
"""The most rows in a block. One worker factorises each diagonal block, while the others wait."""


def _blocks(placement: Placement) -> list[slice]:
    """None of them lies on two workers."""
    bounds = (at for span in placement.spans.values() for at in range(*span, BLOCK))
    return [slice(*ends) for ends in itertools.pairwise((*bounds, placement.bounds[-1]))]


def _is_blocked(x: Tensor) -> bool:
    return x.ndim == 2 and x.size > 1 and routines.is_spread(x)


def _conjugated(site: str, x: Tensor) -> Tensor:
    return elementwise.apply(site, "conj", x) if x._spec.dtype.is_complex else x


def cholesky(site: str, a: Tensor) -> Any:
    """The lower factor, from the lower triangle.

    Each column of blocks takes the updates of all before it in one product, for which one row of blocks
    goes to every worker.
    """
    op, dtype = op_of(site), a._spec.dtype
    if not _is_blocked(a):
        return routines.linalg(site, "cholesky", [a], [(dtype, a.shape)])[0]
    by_rows = a._spec.placement.along(0)
    factor, everywhere = memory.zeros(a._stream, site, dtype, a.shape, by_rows, ()), by_rows.along(None)
    for block in _blocks(by_rows):
        before, rest, size = slice(block.start), slice(block.start, None), block.stop - block.start
        target = view(op, factor, (rest, block))
        panel = memory.copied(site, view(op, a, (rest, block)), target._spec.placement)
        if block.start:
            row = _conjugated(site, memory.copied(site, view(op, factor, (block, before)), everywhere))
            known = matmul(view(op, factor, (rest, before)), permute_dims(row, (1, 0)))
            panel = elementwise.apply(site, "subtract", panel, known)
        top = view(op, panel, slice(size))
        (corner,) = routines.linalg(site, "cholesky", [top], [(dtype, top.shape)], [everywhere])
        assignment.assign(site, view(op, target, slice(size)), corner)
        if block.stop < a.shape[0]:
            below = permute_dims(view(op, panel, slice(size, None)), (1, 0))
            solved = _substituted(site, _conjugated(site, corner), below, True, False)
            assignment.assign(site, view(op, target, slice(size, None)), permute_dims(solved, (1, 0)))
    return factor


def solve(site: str, a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Any:
    """For stacks of matrices with the same leading axes and dtype. Only blocks of the solution travel."""
    if not (_is_blocked(a) and b.size):
        return _substituted(site, a, b, lower, unit)
    op, by_rows = op_of(site), a._spec.placement.along(0)
    x, is_by_columns = memory.copied(site, b, by_rows), a._spec.placement.axis == 1
    for block in _blocks(by_rows)[:: 1 if lower else -1]:
        above, below = slice(block.start), slice(block.stop, None)
        done, waiting = (above, below) if lower else (below, above)
        own = view(op, x, block)
        # A worker that holds columns adds their terms to this block. One that holds rows updates those.
        if is_by_columns and (known := view(op, x, done)).size:
            assignment.update(site, "subtract", own, own, matmul(view(op, a, (block, done)), known))
        where = own._spec.placement if is_by_columns else by_rows.along(None)
        solved = _substituted(site, view(op, a, (block, block)), own, lower, unit, where)
        assignment.assign(site, own, solved)
        if not is_by_columns and (rest := view(op, x, waiting)).size:
            assignment.update(site, "subtract", rest, rest, matmul(view(op, a, (waiting, block)), solved))
    wanted = routines.placement_for([a], (b._spec.dtype, b.shape))
    return memory.copied(site, x, wanted) if wanted.axis is None else x


def _substituted(
    site: str, a: Tensor, b: Tensor, lower: bool, unit: bool, placement: Placement | None = None
) -> Any:
    params, outline = {"lower": lower, "unit": unit}, (b._spec.dtype, b.shape)
    return routines.run(
        site, "solve_triangular", params, [a, b], [outline], by_columns=True, placements=[placement]
    )[0]
