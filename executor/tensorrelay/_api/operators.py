"""Python's operators and NumPy's protocols, for any kind of tensor."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, cast

import numpy as np
from numpy.typing import NDArray

from tensorrelay._api import conversion
from tensorrelay._ir import views
from tensorrelay._ir.site import here
from tensorrelay._ops import elementwise, indexing, linalg, manipulation, placing, reductions
from tensorrelay._ops.handle import Tensor
from tensorrelay_workers.protocol.errors import UsageError

Unary = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]


def _unary(op: str) -> Unary:
    def method(self: Any) -> Any:
        return elementwise.apply(here(op), op, self)

    return method


def _forward(op: str) -> Binary:
    def method(self: Any, other: Any) -> Any:
        return elementwise.operator(here(op), op, self, other)

    return method


def _binary(op: str) -> tuple[Binary, Binary, Binary]:
    def reflected(self: Any, other: Any) -> Any:
        return elementwise.operator(here(op), op, other, self)

    def in_place(self: Any, other: Any) -> Any:
        if self._buffer.is_element and not self.shape:
            # As with NumPy's scalars, this is `self = self + other`.
            return elementwise.operator(here(op), op, self, other)
        return elementwise.update(here(op), op, self, self, other)

    return _forward(op), reflected, in_place


def _reduction(name: str) -> Callable[..., Any]:
    function = getattr(reductions, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `tr.{name}`."
    return method


class Operators(Tensor):
    __slots__ = ()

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
    def T(self) -> Any:
        """A view with the axes reversed."""
        return self._view("T", views.permuted(self._spec, tuple(range(self.ndim)[::-1])))

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        if (rank := self.ndim) < 2:
            raise UsageError(f"mT: needs two dimensions, got shape {self.shape}")
        return self._view("mT", views.permuted(self._spec, (*range(rank - 2), rank - 1, rank - 2)))

    def reshape(self, *shape: Any) -> Any:
        """A view. It is a UsageError if the strides allow none."""
        return manipulation.reshaped(here("reshape"), self, shape[0] if len(shape) == 1 else shape, False)

    def copy(self) -> Self:
        """A C-ordered copy in the same placement."""
        return cast(Self, placing.copy(here("copy"), self))

    __getitem__: Binary = indexing.getitem

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.setitem(here("assignment"), self, key, value)

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows to iterate over")
        return (self[row] for row in range(self.shape[0]))

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """The same as `tr.astype`."""
        return cast(Self, elementwise.astype(here("astype"), self, dtype, copy=copy))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __contains__(self, _: object) -> NoReturn:
        raise UsageError(
            f"{self!r} is not on this machine, so `in` would download it. Use tr.any(x == value)"
        )

    def __matmul__(self, other: Any) -> Any:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return linalg.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        elementwise.store(here("matmul"), self, linalg.matmul(self, other))
        return self

    def __bool__(self) -> bool:
        return bool(conversion.element(here("bool"), self))

    def __int__(self) -> int:
        return int(conversion.element(here("int"), self))

    def __float__(self) -> float:
        return float(conversion.element(here("float"), self))

    def __format__(self, spec: str) -> str:
        if spec:
            raise TypeError(f"formatting {self!r} would download it. Format float(tensor) instead")
        return repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return conversion.array(here("asarray"), self, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        return conversion.ufunc(ufunc, method, operands, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return conversion.function(function, args, kwargs)
