"""Running sums and products."""

from collections.abc import Callable
from typing import Any

from tensorrelay._ir.site import here
from tensorrelay._ops import scans
from tensorrelay.numpy._base import asarray, into
from tensorrelay.numpy._host import asks_containers
from tensorrelay.numpy._masks import flat_or_along
from tensorrelay.numpy._reductions import without_nan

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "nancumprod", "nancumsum"]


def _standard(reduction: str) -> Callable[..., Any]:
    def running(
        x: Any,
        /,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Any:
        op = running.__name__
        return into(
            op, out, scans.scan(here(op), reduction, asarray(x), axis, dtype, bool(include_initial)), "unsafe"
        )

    running.__name__ = f"cumulative_{reduction}"
    return running


def _flattening(op: str, reduction: str, for_nan: int | None = None) -> Callable[..., Any]:
    def running(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = flat_or_along(op, a if for_nan is None else without_nan(a, for_nan), axis)
        return into(op, out, scans.scan(here(op), reduction, x, axis, dtype), "unsafe")

    running.__name__ = op
    return running


cumulative_sum, cumulative_prod = _standard("sum"), _standard("prod")
cumsum, cumprod = map(asks_containers, (_flattening("cumsum", "sum"), _flattening("cumprod", "prod")))
nancumsum, nancumprod = _flattening("nancumsum", "sum", 0), _flattening("nancumprod", "prod", 1)
