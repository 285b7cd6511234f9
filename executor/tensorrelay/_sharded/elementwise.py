"""Elementwise ops and assignment, shard by shard."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay._arrays import elementwise, promotion
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks
from tensorrelay._sharded.align import (
    agreed,
    broadcast_axis,
    hosted,
    is_split,
    line_up,
    overwriting,
    overwritten,
    require_equal,
    shape_of,
    slack_of,
    undivided,
)
from tensorrelay._sharded.split import misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError

_APPROXIMATE = frozenset(
    "exp expm1 log log1p log2 log10 logaddexp pow hypot "  # noqa: SIM905
    "sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh".split()
)
"""The ops that each back end computes with a math library of its own."""


@undivided
def apply(site: str, op: str, operands: Sequence[Any]) -> Any:
    operands = [hosted(op, each) for each in operands]
    lead = next(filter(is_split, operands), None)
    if (
        lead is None
        and (dense := next((x for x in operands if isinstance(x, DenseTensor)), None)) is not None
    ):
        return elementwise.apply(site, op, *[local(site, dense, each) for each in operands])
    shape = promotion.broadcast(op, [*map(shape_of, operands)])
    axis = None if lead is None else lead.axis + len(shape) - lead.ndim
    rows = line_up(site, [(each, broadcast_axis(each, shape, axis)) for each in operands])
    result = ShardedTensor(
        [elementwise.apply(site, op, *row) for row in rows], axis, slack=slack_of(operands)
    )
    return agreed(site, result) if _is_approximate(op, operands) else result


def _is_approximate(op: str, operands: Sequence[Any]) -> bool:
    return op in _APPROXIMATE and not (op == "pow" and type(operands[1]) in (int, float) and operands[1] == 2)


def local(site: str, like: DenseTensor, value: Any) -> Any:
    """For an op on one worker: a replicated tensor as its copy there."""
    if not isinstance(value, ShardedTensor):
        return value
    copy = value._on(like.worker) if value.axis is None else None
    if copy is None:
        raise misfit(op_of(site), value, f"worker {like.worker} needs all of it", "None")
    require_equal(site, value)
    return copy


@undivided
def astype(site: str, x: ShardedTensor, dtype: Any, copy: bool) -> ShardedTensor:
    if not copy and checks.dtype(op_of(site), dtype) == x.dtype.name:
        return x
    parts = [elementwise.astype(site, part, dtype) for (part,) in line_up(site, [(x, x.axis)])]
    return ShardedTensor(parts, x.axis, slack=x._slack)


def _rows(site: str, dst: ShardedTensor, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    op = op_of(site)
    for each in operands:
        if not checks.broadcasts(shape_of(each), dst.shape):
            raise UsageError(f"{op}: got shape {shape_of(each)}, which does not broadcast to {dst.shape}")
    pairs = [(each, broadcast_axis(each, dst.shape, dst.axis)) for each in operands]
    return line_up(site, [(dst, dst.axis), *pairs], dst)


@overwriting
def assign(site: str, dst: ShardedTensor, value: Any) -> None:
    if not isinstance(value, ShardedTensor | DenseTensor) and value is not None:
        value = checks.host_array(op_of(site), value, dst.dtype.name)
    while len(shape_of(value)) > dst.ndim and value.shape[0] == 1:
        value = value[0, ...]
    for part, given in _rows(site, dst, [value]):
        elementwise.assign(site, part, given)
    overwritten(dst)


@partial(undivided, target=1, unread=1)
def update(site: str, op: str, dst: ShardedTensor, operands: Sequence[Any]) -> None:
    for part, *row in _rows(site, dst, [hosted(op, each) for each in operands]):
        # The result must be on this worker even if only host data goes into it.
        if not any(isinstance(each, DenseTensor) for each in row):
            row[0] = elementwise.beside(site, part, row[0])
        elementwise.update(site, op, part, *row)
    overwritten(dst)
    if _is_approximate(op, operands):
        agreed(site, dst)
