"""The built-in kernels as a registry lists them, and what a replacement of each must be."""

from typing import NamedTuple

from tensorrelay_workers.kernels.registry import KernelPrecision, KernelTarget, TensorKernelRegistry
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS


class Builtin(NamedTuple):
    method: str
    """The method of an executor that runs it."""
    flops: int
    """For an element of the output; in a matmul, for each step along k."""
    family: str
    dtypes: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    """With `outputs` and `sizes`, the parameters of a replacement. None of them: it cannot be replaced."""
    outputs: tuple[str, ...] = ()
    sizes: tuple[str, ...] = ()


_ALL = tuple(DTYPES)
_NUMBERS = tuple(dtype for dtype in REALS if dtype != "bool")
_BINARY = Builtin("tensor_op", 1, "elementwise", REALS, ("x", "y"), ("out",), ("n",))
_UNARY = _BINARY._replace(inputs=("x",))

BUILTINS = {
    **dict.fromkeys(("add", "mul", "min", "max"), _BINARY),
    "sqrt": _UNARY._replace(dtypes=FLOATS),
    "not": _UNARY,
    "matmul": Builtin("matmul", 2, "linalg", _NUMBERS, ("lhs", "rhs"), ("out",), ("batch", "m", "n", "k")),
    "matmul_mixed": Builtin("matmul", 2, "linalg", _NUMBERS),
    "topk": Builtin(
        "topk", 1, "selection", _NUMBERS, ("x",), ("values", "indices"), ("rows", "n", "k", "largest")
    ),
    "memcpy": Builtin("memcpy", 0, "memory", _ALL),
    "memset": Builtin("memset", 0, "memory", _ALL),
}


def install(registry: TensorKernelRegistry) -> None:
    # GENERIC is the last choice of every worker, so a newer version for any target that it runs wins.
    for name, builtin in BUILTINS.items():
        for dtype in builtin.dtypes:
            tags = ("builtin", builtin.family)
            registry.register(name, 1, KernelPrecision(dtype), KernelTarget.GENERIC, builtin.flops, tags)
