"""Products that make a new tensor, and the quantisation that `Executor.matmul` takes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import here
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks, elementwise, manipulation, promotion, reductions, transfer
from tensorrelay._ops import functions as fn
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import in_dtype
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.products import MatMul
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import axis_last

_QUANTISED = {"int8": 127.0, "float8_e4m3fn": 448.0}
"""The greatest value of each."""


def _tensors(site: str, op: str, x1: Any, x2: Any, inner: Callable[[int, int], int]) -> list[Tensor]:
    """Uploads a host array beside the other operand. `inner` takes an operand's position and rank, and gives
    the axis that the product sums over."""
    if isinstance(x1, Tensor) and isinstance(x2, Tensor):
        return [x1, x2]
    lead = elementwise.lead_of(op, (x1, x2))
    at, placement = int(lead is x1), lead._spec.placement
    if isinstance(host := manipulation.tensor_or_host(op, (x1, x2)[at]), Tensor):
        return [lead, host] if at else [host, lead]
    if placement.axis is not None:
        placement = _beside(lead, inner(1 - at, lead.ndim), host, inner(at, host.ndim))
    other = transfer.uploaded(lead._stream, site, host, placement)
    return [lead, other] if at else [other, lead]


def _beside(lead: Tensor, lead_inner: int, host: NDArray[Any], inner: int) -> Placement:
    """Split like `lead` along the inner axis; else whole on each worker, unless it is too large for that."""
    placement = lead._spec.placement
    if placement.axis == lead_inner and inner >= 0 and host.shape[inner:][:1] == (lead.shape[lead_inner],):
        return placement.along(inner)
    if host.nbytes <= binding.LARGE_BYTES:
        return placement.along(None)
    if host.shape == lead.shape:
        return placement
    axis = int(np.argmax(host.shape))
    return Placement.even(placement.workers, axis, host.shape[axis])


def matmul(x1: Any, x2: Any, /) -> Any:
    """`x1 @ x2`, as in NumPy, but int8 by int8 gives int32."""
    site = here("matmul")
    lhs, rhs = _tensors(site, "matmul", x1, x2, lambda at, rank: max(rank - 1 - at, 0))
    given = lhs._spec.dtype, rhs._spec.dtype
    dtype = product_dtype(*given)
    if dtype == "bool":
        return fn.not_equal(matmul(in_dtype(site, lhs, "int8"), in_dtype(site, rhs, "int8")), 0)
    # An integer product of uint64 and a signed dtype would wrap before it became NumPy's float64.
    mixed_signs = dtype.is_float and not (given[0].is_float or given[1].is_float)
    if mixed_signs or dtype.is_complex:
        lhs, rhs = in_dtype(site, lhs, dtype), in_dtype(site, rhs, dtype)
    elif "bool" in given:
        lhs, rhs = (in_dtype(site, x, dtype) if x._spec.dtype == "bool" else x for x in (lhs, rhs))
    product = bind(
        site, MatMul((), False, dtype), lhs, rhs, scalars=(1.0, 0.0) if dtype.is_inexact else (1, 0)
    ).result
    product._buffer.is_number = not product._spec.shape
    product._buffer.is_reordered &= len(product._spec.shape) > 2  # NumPy keeps the order of batch axes.
    return product


@functools.cache
def product_dtype(lhs: DType, rhs: DType) -> DType:
    if lhs == rhs == "int8":
        return DType.named("int32")
    return checks.dtype("matmul", np.matmul.resolve_dtypes((lhs.numpy, rhs.numpy, None))[-1])


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    """The sum of products along an axis, which each operand counts among its own. The others broadcast.

    A complex `x1` is conjugated.
    """
    site, axis = here("vecdot"), checks.integer("vecdot", "axis", axis)
    operands = _tensors(site, "vecdot", x1, x2, lambda _, rank: axis + rank * (axis < 0))
    lhs, rhs = (_to_last(each, axis) for each in operands)
    if lhs.shape[-1] != rhs.shape[-1]:
        raise UsageError(f"vecdot: the operands have {lhs.shape[-1]} and {rhs.shape[-1]} along axis {axis}")
    dtype = checks.dtype("vecdot", np.vecdot.resolve_dtypes((lhs.dtype, rhs.dtype, None))[-1])
    wide = dtype.accumulator if dtype.is_float else dtype
    products = elementwise.apply(site, "multiply", _conjugated(site, lhs, wide), in_dtype(site, rhs, wide))
    return reductions.reduce(site, "sum", products, -1, False, result=dtype)


def _conjugated(site: str, x: Tensor, dtype: DType) -> Tensor:
    return in_dtype(site, elementwise.apply(site, "conj", x) if x._spec.dtype.is_complex else x, dtype)


def _to_last(x: Tensor, axis: Any) -> Any:
    at = checks.axis("vecdot", axis, x.shape)
    return x if at == x.ndim - 1 else manipulation.permute_dims(x, axis_last(x.ndim, at))


def quantize(x: Any, /, *, axis: reductions.Axis, dtype: Any = "int8") -> tuple[Any, Any]:
    """`(q, scale)` with `x ≈ q * scale`, for "int8" or "float8_e4m3fn".

    The float32 `scale` has size 1 along `axis`. The greatest magnitude along it becomes the greatest value
    of the dtype, zeros stay zeros, and a NaN or an infinity makes its scale NaN.
    """
    name = (
        "float8_e4m3fn" if isinstance(dtype, str) and dtype == "float8" else checks.dtype("quantize", dtype)
    )
    if name not in _QUANTISED:
        raise UsageError(f"quantize: dtype must be {' or '.join(_QUANTISED)}, got {name}")
    x = checks.tensor("quantize", "an operand", x)
    promotion.require_real("quantize", x._spec.dtype)
    axes, top = checks.axes("quantize", axis, x.shape), _QUANTISED[name]
    wide = "float64" if x._spec.dtype == "float64" else "float32"
    peak = (reductions.max if x.size else reductions.sum)(fn.abs(fn.astype(x, wide)), axes, keepdims=True)
    # A subnormal scale has too few digits, and one of zero would give NaN.
    scale = fn.astype(fn.maximum(fn.divide(peak, top), float(np.finfo(np.float32).tiny)), "float32")
    scale = fn.where(fn.isfinite(scale), scale, np.nan)
    ratio = fn.clip(fn.divide(fn.astype(x, wide), scale), -top, top)
    return fn.astype(fn.round(fn.where(fn.isnan(ratio), 0, ratio)) if name == "int8" else ratio, name), scale
