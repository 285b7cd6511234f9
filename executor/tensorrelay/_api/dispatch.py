"""NumPy's own functions and ufuncs, called on a tensor, run as those of the namespace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay._ops import linalg

INSTEAD = (
    "Run it on one worker with ex.call(fn, x.to(0)), or on each worker's part with ex.map_shards(fn, x), or "
    "download with numpy.asarray(x) first"
)

namespace: Any = None
"""`tensorrelay.numpy`, which is built on the tensor classes and so names itself here."""


def method(name: str) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(namespace, name)(self, *args, **kwargs)

    call.__name__, call.__doc__ = name, f"The same as `tensorrelay.numpy.{name}`."
    return call


def ufunc(which: np.ufunc, way: str, operands: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """SciPy's too, where they have one of NumPy's names or of ours."""
    if which is np.matmul and way == "__call__" and not kwargs:  # This is also how `host @ tensor` comes.
        return linalg.matmul(*operands)
    ours = getattr(namespace, which.__name__, None)
    if not (isinstance(ours, namespace.ufunc) or which in (np.matmul, np.vecdot, *_NEWER_PRODUCTS)):
        raise Unsupported(f"the ufunc {which.__name__} does not run on a worker. {INSTEAD}")
    return getattr(ours, way)(*operands, **kwargs)


def function(which: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    package, *inner = which.__module__.split(".")
    ours = namespace if package == "numpy" else None
    for name in (*inner, which.__name__):
        ours = getattr(ours, name, None)
    if ours is None or ours is which:
        raise Unsupported(f"{which.__module__}.{which.__name__} does not run on a worker. {INSTEAD}")
    return ours(*args, **kwargs)


_NEWER_PRODUCTS = [getattr(np, name) for name in ("matvec", "vecmat") if hasattr(np, name)]
