"""Linear systems, inverses and least squares."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay._ir import layouts
from tensorrelay._ir.errors import BadMatrix
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, routines, tall, triangular
from tensorrelay.numpy._base import arrays, asarray, is_number, on_one_worker
from tensorrelay.numpy._indexing import where
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._shapes import broadcast_to
from tensorrelay.numpy.linalg._operands import adjoint, epsilon, floating, matrices, squared, squares
from tensorrelay_workers.protocol.errors import UsageError

_TRANSPOSES = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}
_UNSET: Any = object()


def _solved(op: str, a: Any, b: Any, solver: Callable[[Any, Any], Any]) -> Any:
    """`solver` gets two stacks of matrices with the same leading axes."""
    lhs, rhs = floating(op, a, b)
    columns = rhs[:, None] if rhs.ndim == 1 else rhs
    if columns.shape[-2:-1] != squares(op, lhs).shape[-1:]:
        raise UsageError(
            f"{op}: a is {lhs.shape}, so b must be ({lhs.shape[-1]},) or (..., {lhs.shape[-1]}, k), got "
            f"{rhs.shape}. For a stack of vectors, pass b[..., None]"
        )
    batch = layouts.broadcast_shapes(op, [lhs.shape[:-2], columns.shape[:-2]])
    x = solver(*(broadcast_to(each, (*batch, *each.shape[-2:])) for each in (lhs, columns)))
    return x[..., 0] if rhs.ndim == 1 else x


@on_one_worker
def solve(a: Any, b: Any) -> Any:
    def solver(lhs: Any, rhs: Any) -> Any:
        return routines.linalg(here("solve"), "solve", [lhs, rhs], [(rhs._spec.dtype, rhs.shape)])[0]

    return _solved("solve", a, b, solver)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    """As SciPy's, but `b` is never overwritten, and a NaN passes on unchecked."""
    op = "solve_triangular"
    if (way := _TRANSPOSES.get(trans)) is None:
        raise UsageError(f"{op}: trans must be 0, 1, 2, 'N', 'T' or 'C', got {trans!r}")
    a, b = arrays(a, b)
    if way != "N":
        a, lower = squares(op, a).mT if way == "T" else adjoint(squares(op, a)), not lower
    return _solved(op, a, b, partial(triangular.solve, here(op), lower=bool(lower), unit=bool(unit_diagonal)))


@on_one_worker
def inv(a: Any) -> Any:
    (x,) = floating("inv", squares("inv", a))
    return routines.linalg(here("inv"), "inv", [x], [(x._spec.dtype, x.shape)])[0]


@on_one_worker
def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Any:
    x, y = arrays(a, b)
    if axes is not None:
        last = checks.axes("tensorsolve", axes, x.shape)
        x = x.transpose([*(at for at in range(x.ndim) if at not in last), *last])
    shape = x.shape[y.ndim :]
    if x.size != math.prod(shape) ** 2:
        raise BadMatrix(
            f"tensorsolve: a is {x.shape}; its first {y.ndim} axes and the rest must be of one size"
        )
    return solve(x.reshape([math.prod(shape)] * 2), y.reshape(-1)).reshape(shape)


@on_one_worker
def tensorinv(a: Any, ind: int = 2) -> Any:
    if checks.integer("tensorinv", "ind", ind) <= 0:
        raise UsageError(f"tensorinv: ind must be positive, got {ind}")
    x = asarray(a)
    first, second = x.shape[:ind], x.shape[ind:]
    return inv(x.reshape(math.prod(second), -1)).reshape((*second, *first))


def above(s: Any, rtol: Any) -> Any:
    """Which singular values are over that share of the greatest. `rtol` has the stack's axes, or none."""
    return s > s[..., :1] * (rtol if is_number(rtol) else asarray(rtol, like=s)[..., None])


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Any:
    (x,) = floating("pinv", matrices("pinv", a))
    if rtol is _UNSET:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise UsageError("pinv: rcond and rtol mean the same; give only one")
    u, s, vh = tall.svd(here("pinv"), x, is_full=False)
    scales = where(above(s, max(x.shape[-2:]) * epsilon(x) if rtol is None else rtol), 1 / s, 0)
    # The smaller factor takes the scales.
    if x.shape[-2] < x.shape[-1]:
        return adjoint(vh) @ (scales[..., None] * adjoint(u))
    return (adjoint(vh) * scales[..., None, :]) @ adjoint(u)


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Any, Any, Any, Any]:
    """A tall `a` always has residuals. NumPy leaves them out at a lower rank, which it would take a wait to
    learn."""
    site, (lhs, given) = here("lstsq"), floating("lstsq", a, b)
    if lhs.ndim != 2 or given.ndim not in (1, 2) or len(lhs) != len(given):
        raise BadMatrix(f"lstsq: a must be (m, n) and b (m,) or (m, k), got {lhs.shape} and {given.shape}")
    (m, n), rhs = lhs.shape, given[:, None] if given.ndim == 1 else given
    if tall.is_tall(lhs) and rhs.shape[1] <= n and tall.is_tall(both := concatenate([lhs, rhs], 1)):
        # Rotating the rows of both alike changes neither the solution nor the residuals, and needs no Q.
        both = tall.Compressed(site, both).short
        lhs, rhs = both[:, :n], both[:, n:]
    u, s, vh = tall.svd(site, lhs, is_full=False)
    counts = above(s, epsilon(s) * max(m, n) if rcond is None else epsilon(s) if rcond < 0 else rcond)
    x = adjoint(vh) @ (where(counts, 1 / s, 0)[:, None] * (adjoint(u) @ rhs))
    residuals = squared(rhs - lhs @ x).sum(0) if m > n else s[:0].copy()
    return x[:, 0] if given.ndim == 1 else x, residuals, counts.sum(dtype="int32"), s
