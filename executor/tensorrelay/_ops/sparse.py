"""Checks the calls of `spmv`, `spmm`, `sddmm` and `sparse @ dense`."""

from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, linalg, memory, promotion, sparse_formats, transfer
from tensorrelay._ops.bind import bind
from tensorrelay._ops.gathers import Gather
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._ops.sparse_memory import Rows, Sparse, Transposed, usable
from tensorrelay._ops.sparse_products import Product, Transpose, TransposedProduct
from tensorrelay._passes.capture import outside
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

Scalars = tuple[Any, Any]
Flips = tuple[bool, bool]


def product(
    stream: Stream, site: str, a: Any, given: dict[str, Any], scalars: Scalars, flips: Flips, after: Any
) -> Token[None]:
    """`given` holds the dense input and then the output, by role."""
    op, (in_role, out_role) = op_of(site), given
    matrix = usable(stream, op, "a", a)
    b, c = (checks.tensor(op, role, value) for role, value in given.items())
    if op != "matmul" and len(b.shape) != (1 if op == "spmv" else 2):
        wanted = "a vector. For a matrix, use spmm" if op == "spmv" else "a matrix. For a vector, use spmv"
        raise UsageError(f"{op}: {in_role} is {b.shape}, but must be {wanted}")
    _require_shape(op, {"a": a, in_role: b, out_role: c}, flips)
    layouts.require_writable(op, out_role, c._spec.view)
    scalars = _scalars(op, (matrix._rows.values, b, c), out_role, scalars)
    rows, reads, axis = matrix._placement, scalars[1] != 0, int(flips[1])
    if not flips[0]:
        direct = Product("spmm", rows, matrix._touched, matrix._canonical, reads, (axis, 0))
        return bind(site, direct, *matrix._rows, b, out=(c,), scalars=scalars, after=after).token

    def submit() -> Token[None]:
        checks.require_usable(stream, site, (b, c))
        primitive = TransposedProduct(rows, matrix._canonical, reads, axis)
        return bind(
            site, primitive, *_transposed(site, matrix), b, out=(c,), scalars=scalars, after=after
        ).token

    return stream.atomically(rows.workers, submit)


def sddmm(
    stream: Stream, site: str, a: Any, b: Any, c: Any, scalars: Scalars, flips: Flips, after: Any
) -> Token[None]:
    indptr, indices, values = usable(stream, "sddmm", "c", c)._rows
    a, b = checks.tensor("sddmm", "a", a), checks.tensor("sddmm", "b", b)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise UsageError(f"sddmm: a is {a.shape} and b is {b.shape}; both must be matrices. Reshape a vector")
    _require_shape("sddmm", {"a": a, "b": b, "c": c}, flips)
    scalars, axes = _scalars("sddmm", (a, b, values), "c", scalars), (1 - flips[1], int(flips[0]))
    primitive = Product("sddmm", c._placement, c._touched, c._canonical, scalars[1] != 0, axes)
    return bind(site, primitive, indptr, indices, b, a, out=(values,), scalars=scalars, after=after).token


def matmul(site: str, a: Sparse, b: Any) -> Tensor:
    stream = a._rows.values._stream
    usable(stream, "matmul", "a", a)
    if isinstance(b, Sparse) or sparse_formats.is_scipy(b):
        raise UsageError("matmul: both operands are sparse. The right one must be a dense vector or matrix")
    if not isinstance(b, Tensor):
        b = transfer.uploaded(stream, site, checks.host_array("matmul", b), a._placement.along(None))
    if len(b.shape) not in (1, 2):
        raise UsageError(
            f"matmul: b is {b.shape}, but a sparse matrix takes a vector or a matrix. Reshape it"
        )
    dtype = linalg.product_dtype(a._rows.values._spec.dtype, b._spec.dtype)
    out = memory.fresh(stream, "matmul", dtype, (a.shape[0], *b.shape[1:]), a._placement)
    product(stream, site, a, {"b": b, "the result": out}, (1, 0), (False, False), ())
    return out


def _transposed(site: str, matrix: Sparse) -> Rows:
    """Each worker's rows, transposed at first use and kept.

    Adding each entry into its column instead would take atomic adds, whose order differs from run to run.
    """
    rows, known = matrix._rows, matrix._transposed
    if (capture := rows.values._stream.capture()) is not None:
        if rows.indices._buffer.capture is not None:  # It has no pattern until it is replayed.
            return _with_values(site, matrix, *_transposed_pattern(site, matrix))
        # The values may change between replays. The pattern cannot.
        indptr, indices, _ = outside(lambda: _transposed(site, matrix))
        assert matrix._transposed is not None
        capture.constants += indptr, indices, matrix._transposed.order
        return _with_values(site, matrix, indptr, indices, matrix._transposed.order)
    written = rows.values.token
    if known is None or any(each.token._failure for each in (*known.rows[:2], known.order)):
        indptr, indices, order = _transposed_pattern(site, matrix)
    elif known.written is not written or known.rows.values.token._failure:
        indptr, indices, order = *known.rows[:2], known.order
    else:
        return known.rows
    matrix._transposed = Transposed(_with_values(site, matrix, indptr, indices, order), order, written)
    return matrix._transposed.rows


def _transposed_pattern(site: str, matrix: Sparse) -> tuple[Tensor, Tensor, Tensor]:
    (indptr, indices, _), placement, length = matrix._rows, matrix._placement, matrix.shape[1] + 1
    stream, count, spec = indices._stream, len(placement.workers), indices._spec
    starts = placement if placement.is_dense else Placement.even(placement.workers, 0, count * length)
    pattern = (
        memory.fresh(stream, op_of(site), spec.dtype, (count * length,), starts),
        blank(stream, spec),
        blank(stream, Spec.fresh("int64", spec.shape, spec.placement)),
    )
    bind(site, Transpose(), indptr, indices, out=pattern)
    return pattern


def _with_values(site: str, matrix: Sparse, indptr: Tensor, indices: Tensor, order: Tensor) -> Rows:
    given = matrix._rows.values
    values = blank(given._stream, given._spec)
    bind(site, Gather(0, (None,), order.shape, True), given, order, out=(values,))
    return Rows(indptr, indices, values)


def _require_shape(op: str, operands: dict[str, Any], flips: Flips) -> None:
    (lhs_role, lhs), (rhs_role, rhs), (out_role, out) = operands.items()
    (rows, inner), (other, *columns) = _flipped(lhs.shape, flips[0]), _flipped(rhs.shape, flips[1])
    if inner == other and out.shape == (rows, *columns):
        return
    shapes = " and ".join(
        f"{role}{'.T' * flip} is {_flipped(each.shape, flip)}"
        for role, each, flip in ((lhs_role, lhs, flips[0]), (rhs_role, rhs, flips[1]))
    )
    if inner == other:
        raise UsageError(f"{op}: {shapes}, so {out_role} must be {(rows, *columns)}, got {out.shape}")
    hint = ""
    if op != "matmul" and (columns == [inner] or rows == other):
        name, flip = ("b", flips[1]) if columns == [inner] else ("a", flips[0])
        hint = f" Did you mean transpose_{name}={not flip}?"
    raise UsageError(f"{op}: {shapes}; the inner sizes must agree.{hint}")


def _flipped(shape: Shape, flip: bool) -> Shape:
    return shape[::-1] if flip else shape


def _scalars(op: str, operands: tuple[Tensor, ...], role: str, scalars: Scalars) -> Scalars:
    lhs, rhs, out = (each._spec.dtype for each in operands)
    promotion.require_real(op, lhs, rhs, out)
    if out == "bool" or (not out.is_float and (lhs.is_float or rhs.is_float)):
        raise UsageError(f"{op}: {role} is {out}, which cannot hold {lhs} by {rhs}. Use a wider dtype for it")
    return checks.scalar(op, "alpha", scalars[0], out), checks.scalar(op, "beta", scalars[1], out)
