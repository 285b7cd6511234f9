"""`out = alpha·(lhs·lhs_scale) @ (rhs·rhs_scale) + beta·out`, batched and broadcast as in NumPy."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from tensorrelay._core import views
from tensorrelay._core.driver import Driver
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, dispatch
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.signature import READ, WRITE

_LARGEST = {"int8": 128, "uint8": 255}


def matmul(
    driver: Driver, site: str, given: dict[str, Any], alpha: Any, beta: Any, after: Any
) -> Token[None]:
    """`given` holds the tensors by role."""
    operands = {
        role: checks.tensor("matmul", role, value)
        for role, value in given.items()
        if value is not None or not role.endswith("_scale")
    }
    out, handles = operands["out"], tuple(operands.values())
    scalars = tuple(
        checks.scalar("matmul", *pair, out._layout.dtype) for pair in (("alpha", alpha), ("beta", beta))
    )
    layouts = tuple((role, handle._layout) for role, handle in operands.items())
    packed = signature(layouts, checks.aliases(handles), scalars[1] != 0)
    plain = len(layouts) == 3 and layouts[0][1].dtype == layouts[1][1].dtype == out._layout.dtype
    packed = dispatch.routed("matmul", "matmul" if plain else "matmul_mixed", operands["rhs"], packed)
    return driver.submit(site, None, packed, handles, (out,), scalars, after)


@functools.lru_cache(checks.CHECKED)
def signature(layouts: tuple[tuple[str, Layout], ...], aliases: tuple[int, ...], reads_out: bool) -> bytes:
    (_, lhs), (_, rhs), (_, out), *scales = layouts
    accumulator = _accumulator(
        lhs.dtype, rhs.dtype, out.dtype, math.prod(lhs.shape[-1:]), scaled=bool(scales)
    )
    shapes = f"lhs is {lhs.shape} and rhs is {rhs.shape}"
    if not lhs.shape or not rhs.shape:
        raise UsageError(f"matmul: {shapes}; both need a dimension. Scale with * instead")

    rows, columns = lhs.shape[-2:-1], rhs.shape[1:][-1:]
    lhs = lhs if rows else views.indexed(lhs, None)
    rhs = rhs if columns else views.indexed(rhs, (..., None))
    (m, k), (rhs_k, n) = lhs.shape[-2:], rhs.shape[-2:]
    if k != rhs_k:
        fitting = "rhs" if columns and n == k else "lhs" if rows and m == rhs_k else None
        hint = f" Did you mean {fitting}.T?" if fitting else ""
        raise UsageError(f"matmul: {shapes}; the inner sizes must agree.{hint}")
    try:
        batch = np.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    except ValueError:
        raise UsageError(f"matmul: {shapes}; the leading dimensions do not broadcast") from None
    if out.shape != (*batch, *rows, *columns):
        raise UsageError(f"matmul: {shapes}, so out must be {(*batch, *rows, *columns)}, got {out.shape}")

    whole = slice(None)
    out = views.indexed(out, (..., whole if rows else None, whole if columns else None))
    operands = [
        ("lhs", READ, lhs.broadcast_to((*batch, m, k))),
        ("rhs", READ, rhs.broadcast_to((*batch, k, n))),
        ("out", WRITE | READ * reads_out, out),
        *(
            (role, READ, _scale(role, layout, batch, m if role == "lhs_scale" else n))
            for role, layout in scales
        ),
    ]
    return checks.signature("matmul", operands, aliases, accumulator=accumulator)


def product_shape(lhs: Shape, rhs: Shape) -> Shape:
    """Of operands that may not fit each other: `signature` says why they do not."""
    pairs = itertools.zip_longest(lhs[-3::-1], rhs[-3::-1], fillvalue=1)
    return (*reversed([other if one == 1 else one for one, other in pairs]), *lhs[-2:-1], *rhs[1:][-1:])


def _accumulator(lhs: str, rhs: str, out: str, k: int, *, scaled: bool) -> str:
    if "bool" in (lhs, rhs, out):
        raise UsageError("matmul: bool tensors are not supported; use int8")
    integers = lhs not in FLOATS and rhs not in FLOATS
    if out not in FLOATS and (scaled or not integers):
        product = "a scaled product" if integers else f"{lhs} by {rhs}"
        raise UsageError(f"matmul: out is {out}, which cannot hold {product}. Use a float dtype for out")
    if integers:
        if not (lhs in _LARGEST and rhs in _LARGEST):
            return "int64"
        # Wrapping at 32 bits is right only for an integer output that is no wider.
        wraps_alike = out not in FLOATS and DTYPES[out].itemsize <= 4
        return "int32" if wraps_alike or k * _LARGEST[lhs] * _LARGEST[rhs] < 1 << 31 else "int64"
    return "float64" if "float64" in (lhs, rhs, out) else "float32"


def _scale(role: str, scale: Layout, batch: Shape, count: int) -> Layout:
    """As (*batch, count). It may come flat, or shaped to broadcast against its operand."""
    if scale.dtype != "float32":
        raise UsageError(f"matmul: {role} must be float32, got {scale.dtype}")
    by_row = role == "lhs_scale"
    flat = scale
    if scale.size == 1:
        flat = scale._replace(shape=(), strides=())
    elif len(scale.shape) >= 2:
        kept = scale.shape[-1 if by_row else -2] == 1
        if not kept:
            raise _bad_scale(role, scale, batch, count)
        flat = views.indexed(scale, (..., 0) if by_row else (..., 0, slice(None)))
    if not checks.broadcasts(flat.shape, (*batch, count)):
        raise _bad_scale(role, scale, batch, count)
    return flat.broadcast_to((*batch, count))


def _bad_scale(role: str, scale: Layout, batch: Shape, count: int) -> UsageError:
    each, shape = (
        ("row of lhs", (*batch, count, 1)) if role == "lhs_scale" else ("column of rhs", (*batch, 1, count))
    )
    return UsageError(
        f"matmul: {role} is {scale.shape}; it must have one element, or one for each {each}: "
        f"{(count,)} or {shape}"
    )
