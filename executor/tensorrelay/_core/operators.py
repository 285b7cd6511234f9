"""Python's operators and NumPy's protocols, for any kind of tensor."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tensorrelay import _arrays
from tensorrelay._core.site import here
from tensorrelay_workers.protocol.errors import UsageError

# The functions are written in terms of the tensors, so they are looked up when they are called.
from tensorrelay_workers.protocol.layout import Layout

if TYPE_CHECKING:
    import tensorrelay._arrays.conversion
    import tensorrelay._arrays.elementwise
    import tensorrelay._arrays.linalg
    import tensorrelay._arrays.reductions  # noqa: F401

Unary = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]


def _unary(op: str) -> Unary:
    def method(self: Any) -> Any:
        return _arrays.elementwise.apply(here(op), op, self)

    return method


def _forward(op: str) -> Binary:
    def method(self: Any, other: Any) -> Any:
        return _arrays.elementwise.operator(here(op), op, self, other)

    return method


def _binary(op: str) -> tuple[Binary, Binary, Binary]:
    def reflected(self: Any, other: Any) -> Any:
        return _arrays.elementwise.operator(here(op), op, other, self)

    def in_place(self: Any, other: Any) -> Any:
        if self._is_element and not self.shape:
            # As with NumPy's scalars, this is `self = self + other`.
            return _arrays.elementwise.operator(here(op), op, self, other)
        return _arrays.elementwise.update(here(op), op, self, self, other)

    return _forward(op), reflected, in_place


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(_arrays.reductions, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `tr.{name}`."
    return method


class Operators:
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def dtype(self) -> np.dtype[Any]: ...

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("subtract")
    __mul__, __rmul__, __imul__ = _binary("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide")
    __mod__, __rmod__, __imod__ = _binary("remainder")
    __pow__, __rpow__, __ipow__ = _binary("pow")
    __and__, __rand__, __iand__ = _binary("bitwise_and")
    __or__, __ror__, __ior__ = _binary("bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary("bitwise_right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __hash__ = object.__hash__

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    var, std, min, max = _reduction("var"), _reduction("std"), _reduction("min"), _reduction("max")
    argmin, argmax = _reduction("argmin"), _reduction("argmax")
    any, all = _reduction("any"), _reduction("all")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _outline(self) -> Layout:
        """For checks that know nothing of strides or shards."""
        return Layout.dense(self.dtype.name, self.shape)

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """The same as `tr.astype`."""
        result: Self = _arrays.elementwise.astype(here("astype"), self, dtype, copy=copy)
        return result

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __contains__(self, _: object) -> NoReturn:
        raise UsageError(
            f"{self!r} is not on this machine, so `in` would download it. Use tr.any(x == value)"
        )

    def __matmul__(self, other: Any) -> Any:
        return _arrays.linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _arrays.linalg.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        _arrays.elementwise.store(here("matmul"), self, _arrays.linalg.matmul(self, other))
        return self

    def __bool__(self) -> bool:
        return bool(_arrays.conversion.element(here("bool"), self))

    def __int__(self) -> int:
        return int(_arrays.conversion.element(here("int"), self))

    def __float__(self) -> float:
        return float(_arrays.conversion.element(here("float"), self))

    def __format__(self, spec: str) -> str:
        if spec:
            raise TypeError(f"formatting {self!r} would download it. Format float(tensor) instead")
        return repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return _arrays.conversion.array(here("asarray"), self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        return _arrays.conversion.ufunc(ufunc, method, operands, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return _arrays.conversion.function(function, args, kwargs)
