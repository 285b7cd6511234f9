"""`float32` and the other scalar types, which stand for NumPy's in all but identity.

NumPy's own would download a tensor in `np.float32(x)`, and offer no hook by which to keep it on the workers.
"""

import builtins
import functools
from typing import Any

import ml_dtypes
import numpy as np

from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy._base import asarray, scalar_if_0d

__all__ = [
    "bfloat16", "bool", "bool_", "byte", "cdouble", "complex64", "complex128", "csingle", "double",
    "float8_e4m3fn", "float16", "float32", "float64", "half", "int8", "int16", "int32", "int64", "int_",
    "intc", "intp", "long", "longlong", "short", "single", "ubyte", "uint", "uint8", "uint16", "uint32",
    "uint64", "uintc", "uintp", "ulong", "ulonglong", "ushort",
]  # fmt: skip


class _ScalarType(type):
    """Each subclasses NumPy's type, so that NumPy takes it as a dtype, and has no instances of its own."""

    _numpys: Any

    def __call__(cls, *args: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tensor | list | tuple | range):
            return scalar_if_0d(asarray(args[0], cls._numpys, copy=None))
        return cls._numpys(*args)

    def __instancecheck__(cls, instance: Any) -> builtins.bool:
        return isinstance(instance, cls._numpys)

    def __subclasscheck__(cls, subclass: type) -> builtins.bool:
        return issubclass(subclass, cls._numpys)

    def __eq__(cls, other: object) -> Any:
        return True if other is cls or other is cls._numpys else NotImplemented

    def __hash__(cls) -> int:
        return hash(cls._numpys)

    def __repr__(cls) -> str:
        return repr(cls._numpys)


@functools.cache
def _like(numpys: type) -> Any:
    return _ScalarType(
        numpys.__name__, (numpys,), {"_numpys": numpys, "__module__": __name__, "__slots__": ()}
    )


bool = bool_ = _like(np.bool)
int8, int16, int32, int64 = map(_like, (np.int8, np.int16, np.int32, np.int64))
uint8, uint16, uint32, uint64 = map(_like, (np.uint8, np.uint16, np.uint32, np.uint64))
float16, float32, float64 = half, single, double = [*map(_like, (np.float16, np.float32, np.float64))]
complex64, complex128 = csingle, cdouble = [*map(_like, (np.complex64, np.complex128))]
bfloat16, float8_e4m3fn = map(_like, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn))
byte, short, intc, long, longlong = map(_like, (np.byte, np.short, np.intc, np.long, np.longlong))
ubyte, ushort, uintc, ulong, ulonglong = map(_like, (np.ubyte, np.ushort, np.uintc, np.ulong, np.ulonglong))
int_, intp, uint, uintp = map(_like, (np.int_, np.intp, np.uint, np.uintp))
