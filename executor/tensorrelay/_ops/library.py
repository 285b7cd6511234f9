"""Kernels that a worker leaves to NumPy or CuPy. `backends/library` says what each function takes."""

from typing import Any

from tensorrelay._ir.primitive import Kernel, Use


def kernel(function: str, *uses: Use, **params: Any) -> Kernel:
    """No operand of such a function is 0-d."""
    rows = [
        (role, access, each if each.layout.shape else each.viewed(each.layout.broadcast_to((1,))))
        for role, access, each in uses
    ]
    return Kernel("library", rows, {"function": function, **params})
