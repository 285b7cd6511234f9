"""What the plans for `reduce` and `softmax` share on any device: the formula, and the fewest dims."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Plan
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.kernels import fused
from tensorrelay_workers.kernels import reduction as kernel
from tensorrelay_workers.kernels.reduction import Formula
from tensorrelay_workers.protocol.fused import INPUT, Node, positions
from tensorrelay_workers.protocol.layout import Layout, row_major
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature


class Dim(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """Each input's, then the output's. Where the output lacks the dim, that is the step in position."""


class Problem(NamedTuple):
    formula: Formula
    inputs: int
    kept: list[Dim]
    reduced: list[Dim]
    """Both lists start with the dim along which the inputs are best read. Either may be empty."""
    along: bool
    """Whether the best dim of all is reduced."""
    operands: Callable[[Sequence[Block], Sequence[Any]], bytes]
    """Packs the start of the kernel's struct."""


def size(dims: Sequence[Dim]) -> int:
    return math.prod(dim.extent for dim in dims)


def words(dims: Sequence[Dim]) -> list[int]:
    return [word for dim in dims for word in (dim.extent, *dim.strides)]


def checksum(layout: Layout) -> Signature:
    """The op that sums a tensor's bits, by their positions, into a uint64 buffer of one element."""
    bits = layout.unsigned
    operands = Operand("input", READ, 0, bits), Operand("output", WRITE, 1, Layout.dense("uint64", ()))
    params = {"nodes": (Node(INPUT, bits.dtype),), "op": "checksum", "reduced": len(bits.shape)}
    return Signature("reduce", operands, params)


def prepare(backend: Backend, signature: Signature, plan: Callable[[Problem], Plan]) -> Plan:
    if signature.operands[-1].layout.size == 0:
        return NOTHING
    return with_staging(backend, signature, lambda safe: plan(_problem(safe)))


def _problem(signature: Signature) -> Problem:
    *stored, output = (operand.layout for operand in signature.operands)
    counted = positions(signature.params)
    inputs = [*stored, *counted]
    nodes = fused.parse(signature.params["nodes"])
    op, unfinished = signature.params.get("op", signature.kind), signature.params.get("unfinished", False)
    formula = Formula(nodes, op, "float64" if unfinished else output.dtype, unfinished)
    shape = inputs[0].shape
    split = len(shape) - signature.params["reduced"]
    last = row_major(shape[:split]) if unfinished else output.strides
    if signature.kind == "reduce":
        gone = shape[split:]
        last += row_major(gone) if kernel.REDUCTIONS[formula.op].locates else (0,) * len(gone)
    dims = [Dim(extent, (*(x.strides[at] for x in inputs), last[at])) for at, extent in enumerate(shape)]
    kept, reduced = _fewest(dims[:split]), _fewest(dims[split:])
    along = bool(reduced) and (not kept or _cost(reduced[0]) <= _cost(kept[0]))
    pack = kernel.operands(formula).pack
    starts, origins = [layout.byte_offset for layout in (*stored, output)], [each.offset for each in counted]

    def operands(blocks: Sequence[Block], scalars: Sequence[Any]) -> bytes:
        firsts = [block.address + start for block, start in zip(blocks, starts, strict=True)]
        firsts[-1:-1] = origins
        return pack(*firsts, *scalars)

    return Problem(formula, len(inputs), kept, reduced, along, operands)


def _cost(dim: Dim) -> tuple[int, int, int]:
    """Of reading along it. Which of two dims wins does not change with the sizes of the tensors."""
    steps = [abs(stride) for stride in dim.strides[:-1]]
    return not any(steps), sum(step > 1 for step in steps) - steps.count(1), sum(steps)


def _fewest(dims: Sequence[Dim]) -> list[Dim]:
    merged: list[Dim] = []
    for dim in sorted((dim for dim in reversed(dims) if dim.extent != 1), key=_cost):
        if merged and dim.strides == tuple(step * merged[-1].extent for step in merged[-1].strides):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * dim.extent)
        else:
            merged.append(dim)
    return merged
