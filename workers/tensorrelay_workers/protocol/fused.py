"""Elementwise ops that run as one kernel, as they travel in a signature."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorrelay_workers.protocol.layout import Layout

INPUT = "input"
POSITION = "position_input"
SCALAR = "scalar"

SEQUENCES = frozenset(("position", "arange", "linspace", "bits", "uniform", "normal"))
"""The ops whose first operand is a POSITION, and whose others are scalars. See kernels/sequences.py."""

MAX_INPUTS = 12
MAX_SCALARS = 32
"""With these, the argument struct at the highest rank still fits CUDA's 4 KiB. Positions count as inputs."""
MAX_OPS = 96

REDUCTIONS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all")

TOTAL_WORDS = {"sum": 3, "mean": 3, "prod": 2, "var": 4, "std": 4}
"""The float reductions whose partial state, their *total*, can leave a kernel: as this many uint64 words."""


class Node(NamedTuple):
    """One value of a fused kernel. Each is rounded to its dtype, exactly as if it were stored."""

    op: str
    """INPUT for the next input tensor, POSITION for the next of the positions, which follow all inputs,
    SCALAR for the next scalar, or the op's name. The op `complex` joins two parts, as of a complex scalar."""
    dtype: str
    """A scalar is float64, int64 or uint64."""
    operands: tuple[int, ...] = ()
    """The positions of earlier nodes."""
    takes: tuple[str, ...] = ()
    """The dtype that each operand is cast to first: NumPy's choice of loop."""


def positions(params: Mapping[str, Any]) -> list[Layout]:
    """A signature's int64 inputs that have no memory: the value of each element is its own offset."""
    return [Layout(*fields) for fields in params.get("positions", ())]
