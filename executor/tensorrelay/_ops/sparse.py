"""Checks the calls of `spmv`, `spmm`, `sddmm` and `sparse @ dense`."""

from typing import Any

from tensorrelay._arrays import library, linalg
from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._core.sparse import SparseMatrix
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, memory, sparse_formats, sparse_parts
from tensorrelay._ops.sparse_memory import usable
from tensorrelay._ops.sparse_parts import Call, Lines
from tensorrelay._sharded import placing
from tensorrelay._sharded import sparse as sharded
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
"""`dtype.name` takes microseconds."""

Scalars = tuple[Any, Any]
Flips = tuple[bool, bool]


def product(
    driver: Driver, site: str, a: Any, given: dict[str, Any], scalars: Scalars, flips: Flips, after: Any
) -> Token[None]:
    """`given` holds the dense input and then the output, by role."""
    op, (in_role, out_role) = op_of(site), given
    a = usable(driver, op, "a", a)
    b, c = (_dense(op, role, value, a) for role, value in given.items())
    if op != "matmul" and len(b.shape) != (1 if op == "spmv" else 2):
        wanted = "a vector. For a matrix, use spmm" if op == "spmv" else "a matrix. For a vector, use spmv"
        raise UsageError(f"{op}: {in_role} is {b.shape}, but must be {wanted}")
    _require_shape(op, {"a": a, in_role: b, out_role: c}, flips)
    for each in (c,) if a._split is None else c._shards:
        checks.require_writable(op, out_role, each._layout)
    call = _call(driver, site, "spmm", (a, b, c), out_role, scalars, after)
    source = Lines(b, int(flips[1]))
    if a._split is not None:
        return sharded.submit(call, a, source, Lines(c), transposed=flips[0])
    (part,) = a._parts
    if not flips[0]:
        return sparse_parts.submit(call, part.rows, source, Lines(c))
    with driver.lock, driver.turn(site, part.rows.values):
        driver.check(site, part.rows.values.worker, (b, c))
        return sparse_parts.submit(call, sparse_parts.transposed(site, part, a.shape[1]), source, Lines(c))


def sddmm(
    driver: Driver, site: str, a: Any, b: Any, c: Any, scalars: Scalars, flips: Flips, after: Any
) -> Token[None]:
    c = usable(driver, "sddmm", "c", c)
    a, b = _dense("sddmm", "a", a, c), _dense("sddmm", "b", b, c)
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise UsageError(f"sddmm: a is {a.shape} and b is {b.shape}; both must be matrices. Reshape a vector")
    _require_shape("sddmm", {"a": a, "b": b, "c": c}, flips)
    call = _call(driver, site, "sddmm", (a, b, c), "c", scalars, after)
    by_row, by_column = Lines(a, int(flips[0])), Lines(b, 1 - flips[1])
    if c._split is not None:
        return sharded.submit(call, c, by_column, by_row, transposed=False)
    return sparse_parts.submit(call, c._parts[0].rows, by_column, by_row)


def matmul(site: str, a: SparseMatrix, b: Any) -> Any:
    driver = a._driver
    usable(driver, "matmul", "a", a)
    if isinstance(b, SparseMatrix) or sparse_formats.is_scipy(b):
        raise UsageError("matmul: both operands are sparse. The right one must be a dense vector or matrix")
    workers = [part.rows.values.worker for part in a._parts]
    if not isinstance(b, DenseTensor | ShardedTensor):
        host = checks.host_array("matmul", b)
        b = (
            placing.shard(driver, site, host, None, 0)
            if a._split
            else memory.create(driver, site, host, on=a.worker)
        )
    if len(b.shape) not in (1, 2):
        raise UsageError(
            f"matmul: b is {b.shape}, but a sparse matrix takes a vector or a matrix. Reshape it"
        )
    dtype = linalg.product_dtype(a.dtype, b.dtype)
    heights = (part.rows.indptr.size - 1 for part in a._parts)
    shards = [
        library.blank(driver, site, worker, dtype, (height, *b.shape[1:]))
        for worker, height in zip(workers, heights, strict=True)
    ]
    out = shards[0] if a._split is None else ShardedTensor(shards, 0)
    product(driver, site, a, {"b": b, "the result": out}, (1, 0), (False, False), ())
    return out


def _dense(op: str, role: str, value: Any, matrix: SparseMatrix) -> Any:
    if isinstance(value, ShardedTensor):
        if matrix._split is None:
            raise UsageError(
                f"{op}: {role} is {value!r}, but the matrix is on one worker. Make it with ex.shard(matrix)"
            )
        return value
    if matrix._split is not None:
        raise UsageError(
            f"{op}: the matrix is sharded, so {role} must be a ShardedTensor, got {type(value).__name__}. "
            f"Use ex.shard({role}) or ex.replicate({role})"
        )
    return checks.tensor(op, role, value)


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


def _call(
    driver: Driver, site: str, kind: str, operands: tuple[Any, ...], role: str, scalars: Scalars, after: Any
) -> Call:
    op, (lhs, rhs, out) = op_of(site), (_NAMES[each.dtype] for each in operands)
    if out == "bool" or (out not in FLOATS and (lhs in FLOATS or rhs in FLOATS)):
        raise UsageError(f"{op}: {role} is {out}, which cannot hold {lhs} by {rhs}. Use a wider dtype for it")
    alpha, beta = (checks.scalar(op, *pair, out) for pair in zip(("alpha", "beta"), scalars, strict=True))
    return Call(driver, site, kind, (alpha, beta), driver.dependencies(site, after))
