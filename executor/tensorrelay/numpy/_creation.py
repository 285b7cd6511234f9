"""New arrays, and arrays from elsewhere."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrelay._api.ndarray import Array
from tensorrelay._ir import layouts
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, creation, elementwise, manipulation, orders, placing, sequences
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy._base import arrays, asarray, is_number, is_text, placed, stream_of
from tensorrelay_workers.files import dlpack
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "arange", "array", "asanyarray", "asarray", "asarray_chkfinite", "ascontiguousarray", "asfortranarray",
    "astype", "copy", "empty", "empty_like", "eye", "from_dlpack", "frombuffer", "fromfile", "fromfunction",
    "fromiter", "fromstring", "full", "full_like", "genfromtxt", "geomspace", "identity", "indices",
    "linspace", "loadtxt", "logspace", "meshgrid", "mgrid", "ndarray", "ogrid", "ones", "ones_like",
    "require", "tri", "vander", "zeros", "zeros_like",
]  # fmt: skip


class _AnyTensor(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Array)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, Array)


class ndarray(metaclass=_AnyTensor):
    """Every tensor is an instance. Calling it is `empty`."""

    def __new__(cls, shape: Any, dtype: Any = float, order: Any = None) -> Any:
        return empty(shape, dtype, order)

    def __class_getitem__(cls, _: Any) -> type:
        return cls


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
    """Text, such as the names of classes, is no work for a worker, and gives a NumPy array."""
    if dtype is None and is_text(object):
        return np.array(object, copy=copy, ndmin=ndmin)
    x = asarray(object, dtype, order, copy=copy, like=like)
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


asanyarray = asarray


def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1, like=like)


def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1, like=like)


def require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    x, wanted = asarray(a, dtype), {each.upper() for each in requirements or ()} - {"E", "ENSUREARRAY"}
    is_c, is_f = wanted & {"C", "C_CONTIGUOUS", "CONTIGUOUS"}, wanted & {"F", "F_CONTIGUOUS", "FORTRAN"}
    x = asarray(x, order=(order := "F" if is_f else "C" if is_c else "A"))
    return x if all(x.flags[each] for each in wanted) else x.copy(order)


def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    """It blocks."""
    if not elementwise.apply(here("isfinite"), "isfinite", x := asarray(a, dtype, order)).all():  # type: ignore[attr-defined]
        raise UsageError("asarray_chkfinite: the array has an infinity or a NaN")
    return x


def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return a.copy(order or "K") if isinstance(a, Array) else asarray(a, order=order)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    return asarray(x, dtype, device=device, copy=copy or None)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
    return asarray(x if isinstance(x, Tensor) else dlpack.imported(x), device=device, copy=copy)


def _parsed_here(function: Any) -> Callable[..., Any]:
    def parse(*args: Any, like: Any = None, **kwargs: Any) -> Any:
        return asarray(function(*args, **kwargs), like=like)

    parse.__name__ = function.__name__
    parse.__doc__ = f"`numpy.{function.__name__}` reads the values in this process, and they are uploaded."
    return parse


loadtxt, genfromtxt, fromfile = map(_parsed_here, (np.loadtxt, np.genfromtxt, np.fromfile))
fromiter, frombuffer, fromstring = map(_parsed_here, (np.fromiter, np.frombuffer, np.fromstring))


# Constants


def _where(op: str, dtype: Any) -> creation.Where:
    return creation.Where(0, None, 8 if dtype is None else checks.dtype(op, dtype).itemsize)


def _constant(op: str, shape: Any, value: Any, dtype: Any, order: Any, device: Any, like: Any) -> Any:
    dtype = None if dtype is None else checks.native_dtype(op, dtype)
    stream, where = stream_of(value, like, device=device), _where(op, dtype or getattr(value, "dtype", None))
    return _as_asked(op, creation.full(stream, here(op), shape, value, dtype, where, ()), order)


def _as_asked(op: str, new: Any, order: Any) -> Any:
    return new if order == "C" else placing.in_order(here(op), new, orders.letter(op, order, "FC"))


def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Any:
    return _constant("zeros", shape, 0.0, dtype, order, device, like)


def empty(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Any:
    return _constant("empty", shape, 0.0, dtype, order, device, like)


def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Any:
    return _constant("ones", shape, 1.0, dtype, order, device, like)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Any:
    return _constant("full", shape, fill_value, dtype, order, device, like)


def _like(op: str, x: Any, value: Any, dtype: Any, order: Any, shape: Any, device: Any) -> Any:
    x, dtype = manipulation.tensor_or_host(op, x), None if dtype is None else checks.native_dtype(op, dtype)
    is_beside = isinstance(x, Tensor) and stream_of(x, device=device) is x._stream
    if is_beside and shape is None and not x._spec.repeats:
        new = creation.like(here(op), x, value, dtype)
    else:
        dtype = x.dtype if dtype is None else dtype
        new = _constant(op, x.shape if shape is None else shape, value, dtype, "C", device, x)
    return placing.in_order(here(op), new, order, x)


def _filler(op: str, value: int) -> Callable[..., Any]:
    def like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        return _like(op, a, value, dtype, order, shape, device)

    like.__name__ = op
    return like


zeros_like, empty_like, ones_like = (
    _filler("zeros_like", 0),
    _filler("empty_like", 0),
    _filler("ones_like", 1),
)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return _like("full_like", a, fill_value, dtype, order, shape, device)


# Ranges


def _number(value: Any) -> Any:
    """A length depends on it, so a 0-d tensor is read."""
    return value.item() if isinstance(value, Array) else value


def arange(
    start: Any = 0,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    stream, bounds = (
        stream_of(start, stop, step, like, device=device),
        (start, stop, 1 if step is None else step),
    )
    start, stop, step = map(_number, bounds)
    return creation.arange(stream, here("arange"), start, stop, step, dtype, _where("arange", dtype), ())


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    stream, num = stream_of(start, stop, device=device), checks.integer("linspace", "num", num)
    gaps, site, where = num - bool(endpoint), here("linspace"), _where("linspace", dtype)
    is_plain = all(isinstance(end, int | float | np.integer) and math.isfinite(end) for end in (start, stop))
    if is_plain and (dtype is None or np.dtype(dtype).kind != "c"):
        values = creation.linspace(stream, site, start, stop, num, endpoint, dtype, where, ())
    else:
        ends = [end if is_number(end) else asarray(end, device=device) for end in (start, stop)]
        wide = np.result_type(*(getattr(end, "dtype", end) for end in ends), 1.0)
        steps: Any = creation.arange(stream, site, 0, num, 1, None, where, ())
        start, stop = (asarray(end, wide, device=steps.device) for end in ends)
        steps = steps.reshape(num, *[1] * max(start.ndim, stop.ndim))
        values = steps.astype(np.finfo(wide).dtype) * ((stop - start) / max(gaps, 1)) + start
        if endpoint and num > 1:
            values = elementwise.apply(site, "where", steps == gaps, stop, values)
        order = [*range(1, values.ndim)]
        order.insert(checks.axis("linspace", axis, values.shape), 0)
        values = values.transpose(order)
        if dtype is not None:
            is_whole = np.dtype(dtype).kind in "iu"
            values = asarray(elementwise.apply(site, "floor", values) if is_whole else values, dtype)
    if not retstep:
        return values
    return values, (stop - start) / np.float64(gaps) if gaps > 0 else math.nan


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    return asarray(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


def geomspace(start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    start, stop = _number(start), _number(stop)
    if not start * stop > 0:
        raise UsageError(f"geomspace: start and stop must have one sign and not be 0, got {start} and {stop}")
    values = math.copysign(1, start) * logspace(math.log10(abs(start)), math.log10(abs(stop)), num, endpoint)
    values[:1] = start
    if endpoint and num > 1:
        values[-1] = stop
    return asarray(values, dtype)


# Grids and matrices


def positions(op: str, shape: Any, itemsize: int = 8, device: Any = None) -> list[Any]:
    """For each axis of a new array, every element's position along it. They are fused, not stored."""
    stream, shape = stream_of(device=device), layouts.extents(op, shape)
    target = sequences.Target(stream, here(op), shape, placing.automatic(stream, shape, itemsize), ())
    return [sequences.position(target, axis) for axis in range(len(shape))]


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Any:
    rows, columns = positions("eye", (N, N if M is None else M), device=device)
    return _as_asked("eye", (columns - rows == k).astype(float if dtype is None else dtype), order)


def identity(n: int, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, device: Any = None) -> Any:
    rows, columns = positions("tri", (N, N if M is None else M), device=device)
    return (columns - rows <= k).astype(dtype)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if (x := asarray(x)).ndim != 1:
        raise UsageError(f"vander: x must have one dimension, got shape {x.shape}")
    powers = arange(len(x) if N is None else N, device=x.device)
    return x[:, None] ** (powers if increasing else powers[::-1])


def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    if sparse:
        return meshgrid(*(arange(size, dtype=dtype) for size in dimensions), indexing="ij", sparse=True)
    return manipulation.stack([each.astype(dtype) for each in positions("indices", dimensions)])


def fromfunction(function: Callable[..., Any], shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*[each.astype(dtype) for each in positions("fromfunction", shape)], **kwargs)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise UsageError(f'meshgrid: indexing must be "xy" or "ij", got {indexing!r}')
    axes = [*range(len(xi))]
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [
        x.reshape([x.size if at == axis else 1 for at in range(len(xi))])
        for x, axis in zip(arrays(*xi), axes, strict=True)
    ]
    if not sparse:
        shape = np.broadcast_shapes(*(grid.shape for grid in grids))
        grids = [manipulation.broadcast_to(grid, shape) for grid in grids]
    return tuple(map(placed, grids) if copy else grids)


def spelt_range(item: slice, device: Any = None) -> Any:
    """`start:stop:step`, where an imaginary step is a count that includes the end."""
    start, step = item.start or 0, 1 if item.step is None else item.step
    if isinstance(step, complex):
        return linspace(start, item.stop, int(abs(step)), device=device)
    return arange(start, item.stop, step, device=device)


class _Grid:
    def __init__(self, *, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            return spelt_range(key)
        ranges = [*map(spelt_range, key)]
        dtype = np.result_type(*(each.dtype for each in ranges))
        ranges = [asarray(each, dtype) for each in ranges]
        grids = meshgrid(*ranges, indexing="ij", sparse=self._sparse)
        return grids if self._sparse else manipulation.stack(grids)


mgrid, ogrid = _Grid(sparse=False), _Grid(sparse=True)
