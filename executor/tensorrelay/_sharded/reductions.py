"""Reductions: each shard's own, then an all-reduce if the split axis is among those that go."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._arrays import creation, elementwise, library
from tensorrelay._arrays import functions as fn
from tensorrelay._arrays import reductions as dense
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import collectives
from tensorrelay._sharded.align import agreed, line_up, undivided, unprotected
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.layout import Layout, Shape

_NOWHERE = np.iinfo(np.int64).max


def combined(site: str, parts: Sequence[DenseTensor], op: str) -> ShardedTensor:
    """Reduces new tensors across their workers, in place."""
    if len(parts) > 1 and parts[0].size:
        with unprotected(parts):
            collectives.all_reduce(parts[0]._buffer.driver, site, parts, op, ())
    return ShardedTensor(parts, None)


def reaching(total: ShardedTensor, target: Any) -> ShardedTensor:
    """A replicated result, spread further if the tensor that it goes into has workers that it has not."""
    workers = target._split.workers if isinstance(target, ShardedTensor) else (target.worker,)
    return total if set(workers) <= set(total._split.workers) else total.reshard(None)


@undivided
def reduce(site: str, x: ShardedTensor, op: str, axes: Shape, keepdims: bool, **options: Any) -> Any:
    """The call has been checked. `options` are the `dtype`, `correction` and `result` of a dense one."""
    if x.axis is None or x.axis not in axes:
        parts = [
            dense.reduce(site, op, part, axes, keepdims, **options)
            for (part,) in line_up(site, [(x, x.axis)])
        ]
        axis = x.axis
        if axis is not None and not keepdims and op != "softmax":
            axis -= sum(at < axis for at in axes)
        total = ShardedTensor(parts, axis, slack=x._slack)
        return agreed(site, total) if options["result"] in FLOATS else total

    dtype, result = options["dtype"] or x.dtype.name, options["result"]
    count = math.prod(x.shape[axis] for axis in axes)
    if op in ("min", "max", "any", "all"):
        parts = [_extreme(site, op, part, axes, keepdims) for part in x._shards]
        return combined(site, parts, "min" if op in ("min", "all") else "max")
    if op in ("argmin", "argmax"):
        return _position(site, x, op, axes, keepdims)
    if op == "softmax":
        wide = x.astype(library.accumulator(result), copy=False)
        grown = fn.exp(wide - dense.max(wide, axes, keepdims=True)) if count else wide
        return (grown / dense.sum(grown, axes, keepdims=True)).astype(result, copy=False)
    if result not in FLOATS:
        return combined(
            site, [partial(site, op, part, axes, keepdims, dtype, result) for part in x._shards], op
        )
    if op in ("sum", "mean") and result != "float64":
        # The total of narrower floats is one float64, which a plain all-reduce adds up.
        sums = [partial(site, "sum", part, axes, keepdims, dtype, "float64") for part in x._shards]
        total = combined(site, sums, "sum")
        return (total / count if op == "mean" else total).astype(result)
    answers = Layout.dense(result, dense.reduced_shape(x.shape, axes, keepdims))
    divisor = max(count - float(options["correction"] or 0), 0.0)
    totals = [_totals(site, op, part, axes, dtype) for part in x._shards]
    if len(totals) > 1 and answers.size:
        collectives.merge_totals(x._driver, site, totals, op)
    return ShardedTensor([dense.finished(site, op, each, answers, count, divisor) for each in totals], None)


def _totals(site: str, op: str, part: DenseTensor, axes: Shape, dtype: str) -> DenseTensor:
    """A shard's partial state: what one worker's kernel would keep for these values."""
    totals = dense.totals(site, op, part, axes, dtype)
    part._buffer.driver.fusion.hasten(part.worker)
    return totals


def partial(site: str, op: str, part: DenseTensor, axes: Shape, keepdims: bool, *dtypes: Any) -> DenseTensor:
    dtype, result = dtypes or (None, None)
    with part._buffer.driver.lock:
        own: DenseTensor = dense.reduce(site, op, part, axes, keepdims, dtype, None, result)
        part._buffer.driver.fusion.hasten(part.worker)
    return own


def _extreme(site: str, op: str, part: DenseTensor, axes: Shape, keepdims: bool) -> Any:
    if op in ("any", "all") or all(part.shape[axis] for axis in axes):
        return partial(site, op, part, axes, keepdims)
    dtype = part.dtype.name
    if dtype in FLOATS:
        high = 448.0 if dtype == "float8_e4m3fn" else math.inf  # That format has no infinity.
        low: Any = -high
    else:
        low, high = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    shape = dense.reduced_shape(part.shape, axes, keepdims)
    return creation.full(
        part._buffer.driver, site, shape, high if op == "min" else low, dtype, part.worker, ()
    )


def _position(site: str, x: ShardedTensor, op: str, axes: Shape, keepdims: bool) -> ShardedTensor:
    """The best value first; then the lowest position among the shards that have it."""
    assert x.axis is not None
    own = [_extreme(site, op[3:], part, axes, keepdims) for part in x._shards]
    best = combined(site, [each.copy() for each in own], op[3:])
    inner = math.prod(x.shape[axis] for axis in axes if axis > x.axis)
    candidates = []
    for part, mine, winner, (start, stop) in zip(x._shards, own, best._shards, x._split.spans, strict=True):
        if start == stop:
            candidates.append(creation.like(site, mine, _NOWHERE, "int64"))
            continue
        at, run = dense.reduce(site, op, part, axes, keepdims), (stop - start) * inner
        overall = at // run * (x.shape[x.axis] * inner) + at % run + start * inner
        candidates.append(
            elementwise.apply(site, "where", (mine == winner) | (mine != mine), overall, _NOWHERE)
        )
        del overall
    return combined(site, candidates, "min")
