"""C's order and Fortran's, for the few calls whose values depend on how a tensor lies in memory.

A result is C-ordered, where NumPy's lies as its operands do. So its buffer notes when the two may differ, and
a call that would show the difference is refused.
"""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tensorrelay._ir import views
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.windows import kin_of
from tensorrelay._ops.handle import Handle
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout


def letter(op: str, order: Any, allowed: str = "CFAK") -> str:
    """An `order=` in capitals. None is the last that is allowed."""
    if order is None:
        return allowed[-1]
    if not (isinstance(order, str) and order.upper() in (*allowed,)):
        raise UsageError(f"{op}: order must be one of {', '.join(allowed)}, got {order!r}")
    return order.upper()


def inherit(result: Handle, operands: Sequence[Handle]) -> None:
    """Notes whether NumPy might not have made this result C-ordered. One whole operand that is settles it."""
    shape, is_reordered = result._spec.shape, False
    for x in operands if len(shape) > 1 else ():
        spec = x._spec
        # This is `is_doubtful`, spelt out for the cost of a call.
        if spec.is_permuted or (x._buffer.is_reordered and len(spec.shape) > 1):
            is_reordered = True
        elif spec.shape == shape and not spec.repeats:
            return
    result._buffer.is_reordered = is_reordered


def is_doubtful(x: Handle | NDArray[Any]) -> bool:
    """Whether NumPy's copy of it might not be C-ordered."""
    if isinstance(x, Handle):
        return x._spec.is_permuted or (x._buffer.is_reordered and len(x._spec.shape) > 1)
    return not x.flags.c_contiguous and Layout("uint8", x.shape, x.strides, 0, 0).is_permuted


def is_fortran(x: Handle) -> bool:
    """Whether it is contiguous in Fortran's order, and not also in C's."""
    spec = kin_of(x._spec)
    return spec.is_permuted and views.permuted(spec, (*range(len(spec.shape)),)[::-1]).view.is_contiguous


def in_memory(op: str, x: Handle, order: Any) -> tuple[int, ...]:
    """The axes in the order in which a walk in that `order` nests them, outermost first."""
    order, view = letter(op, order), kin_of(x._spec).view
    axes = [*range(len(view.shape))]
    if order in "AK" and x._buffer.is_reordered and sum(extent > 1 for extent in view.shape) > 1:
        raise Unsupported(
            f'{op}: order "{order}" follows memory, and NumPy might lay this tensor out otherwise, as it '
            'comes from a transposed or Fortran-ordered one. Give the order "C" or "F"'
        )
    if order == "F" or (order == "A" and is_fortran(x)):
        return (*reversed(axes),)
    if order != "K":
        return (*axes,)
    # An axis that repeats has no place in memory, and keeps the one that it has.
    placed = iter(sorted((at for at in axes if view.strides[at]), key=lambda at: -abs(view.strides[at])))
    return tuple(next(placed) if view.strides[at] else at for at in axes)
