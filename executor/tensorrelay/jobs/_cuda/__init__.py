"""The jobs' CUDA C, in the files beside this one, which goes through the registry as a user's would."""

from functools import cache
from importlib import resources
from typing import Any

import tensorrelay as tr

C_TYPES = {"float32": "float", "float64": "double"}


def source(name: str, **macros: Any) -> str:
    return "".join(f"#define {macro} {value}\n" for macro, value in macros.items()) + _text(name)


def kernel(ex: tr.Executor, name: str, **macros: Any) -> int:
    """The id of the kernel in `name`.cu with these macros. An executor registers each variant once."""
    variant, precision = "_".join(map(str, ("jobs", name, *macros.values()))), tr.KernelPrecision.F64
    if known := ex.kernels.best_for(variant, precision):
        return known.kernel_id
    return ex.kernels.register(
        variant, 1, precision, tr.KernelTarget.GPU, 2, ["jobs"], source(name, **macros)
    )


@cache
def _text(name: str) -> str:
    return (resources.files(__name__) / f"{name}.cu").read_text(encoding="utf-8")
