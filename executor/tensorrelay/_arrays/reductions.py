"""Reductions and softmax. Each ends the chain of elementwise ops that feeds it."""

import builtins
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorrelay import _sharded
from tensorrelay._arrays import elementwise
from tensorrelay._arrays.axes import axes_of
from tensorrelay._core import chains, views
from tensorrelay._core.site import here
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.chain import TOTAL_WORDS
from tensorrelay_workers.protocol.dtypes import FLOATS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.signature import READ, WRITE

if TYPE_CHECKING:
    import tensorrelay._sharded.reductions  # noqa: F401

Axis = int | tuple[int, ...] | None

_WITHOUT_IDENTITY = ("min", "max", "argmin", "argmax")


class _Checked(NamedTuple):
    rule: chains.Rule
    sink: chains.Sink
    output: Layout


def reduce(
    site: str,
    op: str,
    x: Any,
    axis: Any,
    keepdims: bool,
    dtype: Any = None,
    correction: Any = None,
    result: str | None = None,
) -> Any:
    """The values are cast to `dtype` first. The result has that dtype too, unless `result` names one."""
    sharded = isinstance(x, ShardedTensor)
    layout = x._outline if sharded else checks.tensor(op, "x", x)._layout
    axes = tuple(sorted(axes_of(op, axis, layout.shape)))
    name = None if dtype is None else checks.dtype(op, dtype)
    checked = _check(op, layout.dtype, layout.shape, axes, bool(keepdims), name, result or name)
    if sharded:
        options = {"dtype": name, "correction": correction, "result": checked.output.dtype}
        return _sharded.reductions.reduce(site, x, op, axes, keepdims, **options)
    if correction is None:
        return _stage(site, x, checked)
    count = math.prod(layout.shape[axis] for axis in axes)
    return _stage(
        site, x, checked, builtins.max(count - float(checks.number(op, "correction", correction)), 0.0)
    )


@functools.lru_cache(checks.CHECKED)
def _check(
    op: str, given: str, shape: Shape, axes: Shape, keepdims: bool, dtype: str | None, result: str | None
) -> _Checked:
    if op in _WITHOUT_IDENTITY and 0 in (shape[axis] for axis in axes):
        raise UsageError(f"{op}: shape {shape} has no elements along the axes {axes}, so there is no {op}")
    if op == "mean" and dtype not in (None, *FLOATS):
        raise UsageError(f"mean: dtype must be a float dtype, got {dtype}")
    if op == "softmax":
        dtype = result = given if given in FLOATS else "float64"
        kept, sink = shape, chains.Sink("softmax", None, axes)
    else:
        kept, sink = reduced_shape(shape, axes, keepdims), chains.Sink("reduce", op, axes)
    result = result or result_dtype(op, given)
    views.require_sane(op, kept, result)
    return _Checked(elementwise.casting(dtype or given), sink, Layout.dense(result, kept))


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if at in axes else extent for at, extent in enumerate(shape) if keepdims or at not in axes)


def result_dtype(op: str, dtype: str) -> str:
    if op in ("argmin", "argmax", "any", "all"):
        return "int64" if op.startswith("arg") else "bool"
    if dtype in FLOATS or op in ("min", "max"):
        return dtype
    return "float64" if op in ("mean", "var", "std") else "uint64" if dtype.startswith("u") else "int64"


def _stage(site: str, x: DenseTensor, checked: _Checked, *scalars: float) -> DenseTensor:
    driver = x._buffer.driver
    with driver.lock:
        result = DenseTensor(driver.new_buffer(elementwise.admit(driver, site, (x,)).index), checked.output)
        driver.fusion.stage(
            site, checked.rule, (x._buffer, x._layout), x._layout, checked.sink, result, *scalars
        )
    return result


def totals(site: str, op: str, x: DenseTensor, axes: Shape, dtype: str | None) -> DenseTensor:
    """The partial state of a checked float reduction, which `finished` turns into its answers."""
    checked = _unfinished(op, dtype or x._layout.dtype, x.shape, axes)
    return _stage(site, x, checked, *[0.0] * (op in ("var", "std")))


@functools.lru_cache(checks.CHECKED)
def _unfinished(op: str, dtype: str, shape: Shape, axes: Shape) -> _Checked:
    output = Layout.dense("uint64", (math.prod(reduced_shape(shape, axes, False)), TOTAL_WORDS[op]))
    return _Checked(elementwise.casting(dtype), chains.Sink("reduce", op, axes, True), output)


def finished(
    site: str, op: str, totals: DenseTensor, answers: Layout, count: int, divisor: float
) -> DenseTensor:
    """`count` is the number of values behind each total, and `divisor` that of a variance."""
    driver = totals._buffer.driver
    out = DenseTensor(driver.new_buffer(totals.worker), answers)
    signature = _finishing(op, totals._layout, answers)
    driver.submit(site, None, signature, (totals, out), (out,), (float(count), divisor))
    return out


@functools.lru_cache(checks.CHECKED)
def _finishing(op: str, totals: Layout, answers: Layout) -> bytes:
    return checks.signature("totals", [("input", READ, totals), ("output", WRITE, answers)], (0, 1), op=op)


def sum(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Integers sum in 64 bits unless `dtype` says otherwise."""
    return reduce(here("sum"), "sum", x, axis, keepdims, dtype)


def prod(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Integers multiply in 64 bits unless `dtype` says otherwise."""
    return reduce(here("prod"), "prod", x, axis, keepdims, dtype)


def mean(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Of integers it is float64, and of nothing NaN."""
    return reduce(here("mean"), "mean", x, axis, keepdims, dtype)


def var(
    x: Any, /, axis: Axis = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Any:
    """The divisor is the count less `correction`, for which `ddof` is NumPy's name."""
    return reduce(here("var"), "var", x, axis, keepdims, None, _either("var", correction, ddof))


def std(
    x: Any, /, axis: Axis = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Any:
    """The square root of `var`."""
    return reduce(here("std"), "std", x, axis, keepdims, None, _either("std", correction, ddof))


def _either(op: str, correction: Any, ddof: Any) -> float:
    first, second = checks.number(op, "correction", correction), checks.number(op, "ddof", ddof)
    if first and second:
        raise UsageError(f"{op}: correction and ddof are two names for one thing. Give one of them")
    return first or second


def min(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """NaN passes on."""
    return reduce(here("min"), "min", x, axis, keepdims)


def max(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """NaN passes on."""
    return reduce(here("max"), "max", x, axis, keepdims)


def argmin(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The first NaN, or else the first of the least. Over several axes it counts in C order."""
    return reduce(here("argmin"), "argmin", x, axis, keepdims)


def argmax(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The first NaN, or else the first of the greatest. Over several axes it counts in C order."""
    return reduce(here("argmax"), "argmax", x, axis, keepdims)


def any(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Whether some element is not zero."""
    return reduce(here("any"), "any", x, axis, keepdims)


def all(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Whether no element is zero."""
    return reduce(here("all"), "all", x, axis, keepdims)


def softmax(x: Any, /, axis: Axis = -1) -> Any:
    """`exp(x − max) / sum` along the axes. Of integers it is float64."""
    return reduce(here("softmax"), "softmax", x, axis, False)
