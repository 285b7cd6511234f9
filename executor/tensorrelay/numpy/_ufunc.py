"""NumPy's ufunc: an elementwise function with `out=`, `where=` and `dtype=`, and its five methods."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._api import equality
from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import (
    blocking,
    checks,
    elementwise,
    indexing,
    manipulation,
    orders,
    placing,
    reductions,
    scans,
)
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation, _grouped, _host, _indexing
from tensorrelay.numpy._base import along, arrays, asarray, into, is_number, operand
from tensorrelay.numpy._joining import concatenate
from tensorrelay_workers.protocol.errors import UsageError

_REDUCTIONS = {"add": "sum", "multiply": "prod", "minimum": "min", "maximum": "max"}
_SCANS = _REDUCTIONS | {"logical_and": "min", "logical_or": "max"}
_REDUCTIONS |= {"logical_and": "all", "logical_or": "any"}
_ASSOCIATIVE = {*_REDUCTIONS, "fmin", "fmax", "gcd", "lcm", "hypot", "logaddexp", "logaddexp2", "logical_xor"}
_ASSOCIATIVE |= {"bitwise_and", "bitwise_or", "bitwise_xor"}
_EXTREMES = {"minimum", "maximum", "fmin", "fmax", "bitwise_and", "bitwise_or"}
_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}
_FEW_SEGMENTS = 16
"""Up to this many, a reduction for each is faster than a pass for all."""


class ufunc:
    def __init__(
        self, name: str, function: Callable[..., Any] | None = None, *, op: str = "", like: Any = None
    ) -> None:
        """With no function it is one fused op, `op` or its name. NumPy's ufunc `like` decides its dtypes."""
        self.__name__, self._op, self._is_op = name, op or name, function is None
        self._like: np.ufunc = like or getattr(np, name)
        self._function = function or self._apply
        self._is_numpys = like is None
        self.nin, self.nout, self.identity = self._like.nin, self._like.nout, self._like.identity
        self.nargs = self.nin + self.nout

    def _apply(self, *operands: Any) -> Any:
        return elementwise.apply(here(self.__name__), self._op, *operands)

    def __repr__(self) -> str:
        return f"<ufunc '{self.__name__}'>"

    def __call__(
        self,
        *args: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: Any = "same_kind",
        order: Any = "K",
        subok: bool = True,
    ) -> Any:
        """Of numbers alone it gives NumPy's scalar, as there is no array to compute on."""
        name, nin = self.__name__, self.nin
        if order != "K" and out is None and len(args) == nin:
            results = self(*args, where=where, dtype=dtype, casting=casting)
            return _in_order(name, results, order, args)
        if len(args) != nin:
            if not nin < len(args) <= self.nargs or out is not None:
                raise Unsupported(
                    f"{name}: takes {nin} operands and then its outputs, got {len(args)} arguments"
                )
            args, out = args[:nin], args[nin:]
        if out is None and where is True:
            if dtype is None and self._is_op and isinstance(args[0], Tensor) and is_plain(args[-1]):
                return elementwise.apply(here(name), self._op, *args)
            if self._is_numpys and all(map(is_number, args)):
                return self._like(*args, dtype=dtype, casting=casting)
            if self._is_numpys and dtype is None and _is_for_a_container(args):
                return self._like(*args)
        outs = out if isinstance(out, tuple) else (out,) * self.nout
        results = self._function(*self._operands(args, outs, dtype, casting))
        results = [*results] if self.nout > 1 else [results]
        for at, target in enumerate(outs):
            if where is not True:
                kept = target if isinstance(target, Tensor | np.ndarray) else results[at].dtype.type(0)
                results[at] = elementwise.apply(here(name), "where", where, results[at], kept)
            results[at] = into(name, target, results[at], casting, broadcasts=True)
        return tuple(results) if self.nout > 1 else results[0]

    def _operands(self, args: Sequence[Any], outs: Sequence[Any], dtype: Any, casting: Any) -> list[Any]:
        lead = next((each for each in (*args, *outs) if isinstance(each, Tensor)), None)
        given = [*args]
        if lead is None:
            at = next((at for at, each in enumerate(args) if not is_number(each)), 0)
            lead = given[at] = asarray(args[at])
        given = [operand(each, lead) for each in given]
        if dtype is None and self._is_op and any(isinstance(each, Tensor) for each in given):
            return given
        wanted = None if dtype is None else np.dtype(dtype)
        try:
            signature = (*[None] * self.nin, *[wanted] * self.nout)
            takes = self._like.resolve_dtypes(
                (*map(_kind, given), *[None] * self.nout), signature=signature, casting=casting
            )
        except TypeError as error:
            raise Unsupported(f"{self.__name__}: {error}") from None
        return [asarray(each, kind, like=lead) for each, kind in zip(given, takes, strict=False)]

    def _require_binary(self, way: str) -> str:
        if (self.nin, self.nout) != (2, 1):
            raise UsageError(f"{self.__name__}.{way}: needs a function of two operands and one result")
        return f"{self.__name__}.{way}"

    def _folded(self, x: Any, dtype: Any) -> Any:
        """In the dtype in which NumPy reduces it."""
        if dtype is None:
            dtype = self._like.reduce(np.ones(1, x.dtype)).dtype
        return asarray(x, dtype)

    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        op, name, x = self._require_binary("reduce"), self.__name__, asarray(array)
        axes = checks.axes(op, None if not x.shape and axis in (0, -1) else axis, x.shape)
        neutral = initial if self.identity is None else np.array(self.identity).astype(x.dtype)[()]
        if neutral is None and where is not True:
            raise UsageError(f"{op}: has no identity, so where= needs initial=")
        if where is not True:
            x = elementwise.apply(
                here(op),
                "where",
                where,
                x,
                asarray(neutral, x.dtype, like=x) if self.identity is None else neutral,
            )
        shape = reductions.reduced_shape(x.shape, axes, keepdims)
        if neutral is not None and 0 in (x.shape[at] for at in axes):
            result = self._folded(_creation.full(shape, neutral, x.dtype, like=x), dtype)
        elif name in _REDUCTIONS:
            result = reductions.reduce(here(op), _REDUCTIONS[name], x, axes, keepdims, dtype)
        else:
            if len(axes) > 1 and name not in _ASSOCIATIVE:
                raise UsageError(f"{op}: depends on the order, so it takes one axis")
            result = self._folded(x, dtype)
            for at in axes:
                result, initial = self._reduce_along(op, result, at, initial)
            result = result.reshape(shape, copy=True)
        if initial is not None:
            result = self(asarray(initial, result.dtype, like=x), result)
        return into(op, out, result, "unsafe")

    def _reduce_along(self, op: str, x: Any, axis: int, initial: Any) -> tuple[Any, Any]:
        """Also gives `initial`, unless that has been taken in."""
        if not x.shape[axis]:
            raise UsageError(f"{op}: there are no elements along axis {axis}, and it has no identity")
        if self.__name__ not in _ASSOCIATIVE:
            parts = [x[along(axis, slice(at, at + 1))] for at in range(x.shape[axis])]
            return functools.reduce(self, parts if initial is None else [initial, *parts]), None
        odd = []
        while (half := x.shape[axis] // 2) > 0:
            odd += [x[along(axis, slice(-1, None))]] * (x.shape[axis] % 2)
            x = self(x[along(axis, slice(half))], x[along(axis, slice(half, 2 * half))])
        return functools.reduce(self, odd, x), initial

    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        op, x = self._require_binary("accumulate"), asarray(array)
        axis = checks.axis(op, axis, x.shape)
        if self.__name__ in _SCANS and (x.dtype.kind != "c" or self.identity is not None):
            wanted = "bool" if self.__name__.startswith("logical") else dtype
            return into(op, out, scans.scan(here(op), _SCANS[self.__name__], x, axis, wanted), "unsafe")
        x = self._folded(x, dtype).copy()
        if self.__name__ in _ASSOCIATIVE:
            for shift in _grouped.doublings(x.shape[axis]):
                later = x[along(axis, slice(shift, None))]
                self(x[along(axis, slice(-shift))], later, out=later)
        else:
            for at in range(1, x.shape[axis]):
                self(x[along(axis, at - 1)], x[along(axis, at)], out=x[along(axis, at)])
        return into(op, out, x, "unsafe")

    def reduceat(self, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
        """It blocks, to check the indices."""
        op, (x, starts) = self._require_binary("reduceat"), arrays(array, indices)
        axis = checks.axis(op, axis, x.shape)
        if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
            raise UsageError(f"{op}: needs a vector of integers, got {starts.dtype} {starts.shape}")
        if not starts.size:
            return into(op, out, self._folded(x[along(axis, slice(0))], dtype).copy(), "unsafe")
        starts, size = asarray(starts, "int64"), x.shape[axis]
        stops = concatenate([starts[1:], [size]]).clip(starts + 1)
        limits = manipulation.stack([starts.min(), starts.max(), (stops - starts).max()])
        least, greatest, longest = blocking.read(here(op), limits).tolist()
        if least < 0 or greatest >= size:
            raise OutOfRange(f"{op}: the indices run from {least} to {greatest}, and the axis has {size}")
        if self.__name__ in _ASSOCIATIVE and len(starts) > _FEW_SEGMENTS:
            rows = self._folded(x, dtype).swapaxes(0, axis)
            result = _grouped.segments(self, rows, starts, stops, longest).swapaxes(0, axis)
            return into(op, out, asarray(result, order="C"), "unsafe")
        ends = blocking.read(here(op), manipulation.stack([starts, stops], 1)).tolist()
        parts = [self.reduce(x[along(axis, slice(*each))], axis, dtype) for each in ends]
        return into(op, out, manipulation.stack(parts, axis), "unsafe")

    def outer(self, A: Any, B: Any, /, **kwargs: Any) -> Any:
        self._require_binary("outer")
        first, second = arrays(A, B)
        return self(first[(..., *[None] * second.ndim)], second, **kwargs)

    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """In place, and once for each time that an element is named."""
        op, name, given = f"{self.__name__}.at", self.__name__, [] if b is None else [b]
        if (self.nin, self.nout) != (len(given) + 1, 1):
            raise UsageError(f"{op}: needs a function of one result, and `b` if it has two operands")
        if isinstance(a, np.ndarray):
            self._like.at(a, *_host.downloaded([indices, *given]))
            return
        x: Any = checks.tensor(op, "a", a)
        if type(b) is float and b.is_integer() and name in ("add", "subtract") and x.dtype.kind in "iu":
            b = int(b)
        values = None if b is None else operand(b, x)
        # Otherwise NumPy casts after each element, so their order matters.
        keeps_kind = b is not None and _KINDS[self._result_dtype(x, values).kind] == _KINDS[x.dtype.kind]
        if keeps_kind and name == "subtract":
            # A bool or an unsigned value has no negative of its own.
            name, values = "add", -asarray(values, self._result_dtype(x, values), like=x)
        is_sum = keeps_kind and name == "add"
        if is_sum and isinstance(indices, Tensor | np.ndarray) and indices.dtype.kind in "iu":
            indexing.scatter_add(x, indices, values)
            return
        flat = _indexing.flat_positions(x, indices)
        if b is None:
            _grouped.apply_at(here(op), self, x, flat.reshape(-1))
            return
        values = manipulation.broadcast_to(asarray(values, like=x), flat.shape).reshape(-1)
        if is_sum:
            _grouped.add_at(x, flat.reshape(-1), values)
        elif keeps_kind and name in _ASSOCIATIVE:
            values = asarray(values, self._result_dtype(x, values))
            is_extreme = name in _EXTREMES and values.dtype == x.dtype
            (_grouped.extreme_at if is_extreme else _grouped.combine_at)(self, x, flat.reshape(-1), values)
        else:
            _grouped.apply_at(here(op), self, x, flat.reshape(-1), values)

    def _result_dtype(self, *operands: Any) -> np.dtype[Any]:
        try:
            return self._like.resolve_dtypes((*map(_kind, operands), None))[-1]
        except TypeError as error:
            raise Unsupported(f"{self.__name__}: {error}") from None


class Equality(ufunc):
    """`equal` and `not_equal`, which also take None and other objects."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and equality.is_foreign(args[0]) != equality.is_foreign(args[1]):
            own, other = sorted(args[:2], key=equality.is_foreign)
            if is_number(own) and np.ndim(other) == 0 and len(args) == 2 and not kwargs:
                return self._like(*args)
            answer = equality.compare(here(self.__name__), self._op, asarray(own), other)
            if answer is not NotImplemented:
                args = (answer, self._op == "equal", *args[2:])
        return super().__call__(*args, **kwargs)


def _in_order(op: str, result: Any, order: Any, operands: Sequence[Any]) -> Any:
    if isinstance(result, tuple):
        return tuple(_in_order(op, each, order, operands) for each in result)
    if not (isinstance(result, Tensor) and result.ndim > 1):
        return result
    if (order := orders.letter(op, order)) == "A":
        matrices = [each for each in operands if isinstance(each, Tensor) and each.ndim > 1]
        order = "F" if matrices and all(map(orders.is_fortran, matrices)) else "K"
    return result if order == "K" else placing.in_order(here(op), result, order)


def _is_for_a_container(operands: Sequence[Any]) -> bool:
    return any(map(_host.is_container, operands)) and not any(isinstance(each, Tensor) for each in operands)


def _kind(operand: Any) -> Any:
    """As `resolve_dtypes` takes it."""
    return getattr(operand, "dtype", np.dtype(bool) if type(operand) is bool else type(operand))


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor | int | float)
