"""Matrix products and top-k across workers."""

from functools import partial
from typing import Any

import numpy as np

from tensorrelay._arrays import elementwise, indexing, library
from tensorrelay._arrays.axes import axis_of
from tensorrelay._core.driver import Driver
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, joins, matmul, topk
from tensorrelay._sharded import placing
from tensorrelay._sharded.align import Operand, agreed, is_split, line_up, require_equal, undivided
from tensorrelay._sharded.reductions import combined, reaching
from tensorrelay._sharded.split import Split, misfit
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.layout import Layout, Shape

Label = str | int
"""What an axis runs along: "m", "k", "n", or a batch axis counted back from the last."""


_MATRICES = {"lhs": ("m", "k"), "rhs": ("k", "n"), "lhs_scale": ("m", ""), "rhs_scale": ("", "n")}
_VECTORS = {"lhs": "k", "rhs": "k", "lhs_scale": "m", "rhs_scale": "n"}


def _labels(role: str, shape: Shape, lhs: Shape, rhs: Shape) -> list[Label]:
    if role == "out":
        last = ("m",) * (len(lhs) > 1) + ("n",) * (len(rhs) > 1)
    else:
        last = _MATRICES[role] if len(shape) > 1 else (_VECTORS[role],) * len(shape)
    return [*range(len(last) - len(shape), 0), *last]


def _operands(tensors: dict[str, Any]) -> tuple[Label | None, list[Operand]]:
    """What the product is split along, and each tensor's axis for that."""
    lhs, rhs = tensors["lhs"].shape, tensors["rhs"].shape
    labels = {role: _labels(role, each.shape, lhs, rhs) for role, each in tensors.items()}
    lead = next((role for role, each in tensors.items() if is_split(each)), None)
    if lead is None:
        return None, [(each, None) for each in tensors.values()]
    label = labels[lead][tensors[lead].axis]
    extents = [
        each.shape[labels[role].index(label)] for role, each in tensors.items() if label in labels[role]
    ]
    length = next((extent for extent in extents if extent != 1), 1)
    operands: list[Operand] = []
    for role, each in tensors.items():
        axis = labels[role].index(label) if label and label in labels[role] else None
        operands.append((each, axis if axis is not None and each.shape[axis] == length else None))
    return label, operands


def _check(tensors: dict[str, Any], *more: tuple[str, Layout]) -> None:
    """By the whole shapes, so that an error does not speak of shards."""
    for role, each in tensors.items():
        if not isinstance(each, ShardedTensor):
            checks.tensor("matmul", role, each)
    layouts = (*((role, each._outline) for role, each in tensors.items()), *more)
    matmul.signature(layouts, tuple(range(len(layouts))), False)


@undivided
def product(site: str, lhs: Any, rhs: Any, dtype: str, shape: Shape) -> Any:
    """A new tensor, split as the operands make it, or replicated after a product over the split axis."""
    _check({"lhs": lhs, "rhs": rhs}, ("out", Layout.dense(dtype, shape)))
    label, operands = _operands({"lhs": lhs, "rhs": rhs})
    rows = line_up(site, operands)
    if label == "k":
        return _summed(site, [{"lhs": a, "rhs": b} for a, b in rows], dtype, shape, 1, ()).astype(
            dtype, copy=False
        )
    axis = None if label is None else _labels("out", shape, lhs.shape, rhs.shape).index(label)
    parts = []
    for a, b in rows:
        parts.append(library.result(site, a, dtype, matmul.product_shape(a.shape, b.shape)))
        matmul.matmul(a._buffer.driver, site, {"lhs": a, "rhs": b, "out": parts[-1]}, 1, 0, ())
    result = ShardedTensor(parts, axis)
    return agreed(site, result) if dtype in FLOATS else result


def _summed(
    site: str, rows: list[dict[str, Any]], dtype: str, shape: Shape, alpha: Any, after: Any
) -> ShardedTensor:
    parts = []
    for row in rows:
        parts.append(
            library.result(site, row["lhs"], library.accumulator(dtype) if dtype in FLOATS else dtype, shape)
        )
        # The signature takes the scales after these three.
        given = {"lhs": row["lhs"], "rhs": row["rhs"], "out": parts[-1]}
        matmul.matmul(parts[-1]._buffer.driver, site, given | row, alpha, 0, after)
    return combined(site, parts, "sum")


@partial(undivided, target=2, unread=2)
def matmul_into(site: str, *given: Any, alpha: Any, beta: Any, after: Any) -> Token[None]:
    """`Executor.matmul`. `given` holds lhs, rhs, out and the two scales."""
    roles = ("lhs", "rhs", "out", "lhs_scale", "rhs_scale")
    tensors = {
        role: each for role, each in zip(roles, given, strict=True) if each is not None or role in roles[:3]
    }
    _check(tensors)
    out, (label, operands) = tensors["out"], _operands(tensors)
    driver: Driver = next(each for each in given if isinstance(each, ShardedTensor))._driver
    after = driver.dependencies(site, after)
    if isinstance(out, ShardedTensor) and checks.number("matmul", "beta", beta):
        require_equal(site, out)
    if label != "k":
        target = out if isinstance(out, ShardedTensor) and (label is None or is_split(out)) else None
        if label is not None and isinstance(out, ShardedTensor) and not is_split(out):
            raise misfit("matmul", out, "the product is split", f"{operands[2][1]}")
        rows = [dict(zip(tensors, row, strict=True)) for row in line_up(site, operands, target)]
        tokens = [matmul.matmul(driver, site, row, alpha, beta, after) for row in rows]
        if out.dtype.name in FLOATS:
            agreed(site, out)
        return joins.together(driver, site, tokens)

    beta = checks.scalar("matmul", "beta", beta, out.dtype.name)
    del tensors["out"], operands[2]
    rows = [dict(zip(tensors, row, strict=True)) for row in line_up(site, operands)]
    total = reaching(_summed(site, rows, out.dtype.name, out.shape, alpha, after), out)
    factor = np.array(beta).astype(total.dtype)  # An integer wraps, as it does in the kernels.
    elementwise.assign(site, out, total + factor * out.astype(total.dtype) if beta else total)
    return out.token  # type: ignore[no-any-return]


@undivided
def best(site: str, x: ShardedTensor, k: Any, axis: Any, largest: bool, after: Any) -> tuple[Any, Any]:
    """`Executor.topk`. Along the split axis, every worker picks again from the best of each."""
    driver = x._driver
    k, axis = checks.integer("topk", "k", k), checks.integer("topk", "axis", axis)
    topk.signature(x._outline, k, axis, bool(largest))
    axis, after = axis_of("topk", axis, x.shape), driver.dependencies(site, after)
    found = [
        topk.topk(driver, site, part, min(k, part.shape[axis]), axis, largest, after) for part in x._shards
    ]
    values = ShardedTensor([pair[0] for pair in found], x.axis)
    if axis != x.axis:
        return values, ShardedTensor([pair[1] for pair in found], x.axis)
    indices = ShardedTensor(
        [pair[1] + start for pair, start in zip(found, x._split.bounds, strict=False)], axis
    )
    # The candidates lie in the order of their shards, so a tie still goes to the lowest index.
    candidates, places = (everywhere(site, each) for each in (values, indices))
    chosen = [topk.topk(driver, site, part, k, axis, largest, ()) for part in candidates._shards]
    picked = [
        indexing.taken_along(site, part, pair[1], axis)
        for part, pair in zip(places._shards, chosen, strict=True)
    ]
    return ShardedTensor([pair[0] for pair in chosen], None), ShardedTensor(picked, None)


def everywhere(site: str, x: ShardedTensor) -> ShardedTensor:
    """Replicated on its own workers."""
    return placing.moved(site, x, None, Split(x._split.workers))
