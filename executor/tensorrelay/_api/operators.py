"""Python's operators, for any kind of tensor."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from tensorrelay._api import equality
from tensorrelay._ir.site import here
from tensorrelay._ops import assignment, elementwise, indexing, linalg, manipulation
from tensorrelay._ops.handle import Tensor

Unary = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]


def _unary(op: str) -> Unary:
    def method(self: Any) -> Any:
        return elementwise.apply(here(op), op, self)

    return method


def _forward(op: str) -> Binary:
    def method(self: Any, other: Any) -> Any:
        if type(other) is list or type(other) is tuple:
            if _repeats(op, self):
                return NotImplemented
            other = manipulation.tensor_or_host(op, other)
        return elementwise.operator(here(op), op, self, other)

    return method


def _equality(op: str) -> Binary:
    def method(self: Any, other: Any) -> Any:
        if equality.is_foreign(other):
            return equality.compare(here(op), op, self, other)
        if type(other) is list or type(other) is tuple:
            other = manipulation.tensor_or_host(op, other)
        return elementwise.operator(here(op), op, self, other)

    return method


def _repeats(op: str, x: Tensor) -> bool:
    """Whether it repeats a list, as in `[0] * counts.max()`. Python then takes it as an index."""
    return op == "multiply" and x._is_scalar and x._spec.dtype.is_integer


def _binary(op: str) -> tuple[Binary, Binary, Binary]:
    def reflected(self: Any, other: Any) -> Any:
        if type(other) is list or type(other) is tuple:
            if _repeats(op, self):
                return NotImplemented
            other = manipulation.tensor_or_host(op, other)
        return elementwise.operator(here(op), op, other, self)

    def in_place(self: Any, other: Any) -> Any:
        if type(other) is list or type(other) is tuple:
            other = manipulation.tensor_or_host(op, other)
        buffer = self._buffer
        # As with NumPy's scalars this is `self = self + other`, but a graph's input cannot be rebound.
        if not self._spec.shape and (
            buffer.is_element or (buffer.is_number and self._stream.capture() is buffer.capture)
        ):
            return elementwise.operator(here(op), op, self, other)
        return assignment.update(here(op), op, self, self, other)

    return _forward(op), reflected, in_place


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
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __hash__ = object.__hash__

    __getitem__: Binary = indexing.getitem

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.setitem(here("assignment"), self, key, value)

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows to iterate over")
        return (self[row] for row in range(self.shape[0]))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __matmul__(self, other: Any) -> Any:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return linalg.matmul(other, self)

    def __imatmul__(self, other: Any) -> Self:
        assignment.store(here("matmul"), self, linalg.matmul(self, other))
        return self
