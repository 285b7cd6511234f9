"""Elementwise ops that run as one kernel, as they travel in a signature."""

from typing import NamedTuple

INPUT = "input"
SCALAR = "scalar"

MAX_INPUTS = 12
MAX_SCALARS = 32
"""With these, the argument struct at the highest rank still fits CUDA's 4 KiB."""
MAX_OPS = 96

REDUCTIONS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")

TOTAL_WORDS = {"sum": 3, "mean": 3, "prod": 2, "var": 4, "std": 4}
"""The float reductions whose partial state, their *total*, can leave a kernel: as this many uint64 words."""


class Node(NamedTuple):
    """One value of a fused kernel. Each is rounded to its dtype, exactly as if it were stored."""

    op: str
    """INPUT for the next input tensor, SCALAR for the next scalar, or the op's name in the array API."""
    dtype: str
    """A scalar is float64, int64 or uint64."""
    operands: tuple[int, ...] = ()
    """The positions of earlier nodes."""
    takes: tuple[str, ...] = ()
    """The dtype that each operand is cast to first: NumPy's choice of loop."""
