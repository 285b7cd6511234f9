"""The element types that a tensor may have, by the names they travel under."""

from typing import Any

import ml_dtypes
import numpy as np


class DType(str):
    """An element type. It equals its name, and travels as that. `DType.named` gives the only instance."""

    numpy: np.dtype[Any]
    kind: str
    """"b", "i", "u", "f" or "c"."""
    itemsize: int

    @staticmethod
    def named(name: str) -> "DType":
        return _BY_NAME[name]

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def is_inexact(self) -> bool:
        """Whether it is a float or a complex type."""
        return self.kind in "fc"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def is_foreign(self) -> bool:
        """Whether it is not NumPy's own. An array library can move it, but may not compute with it."""
        return self in ("float8_e4m3fn", "bfloat16")

    @property
    def real(self) -> "DType":
        """That of each part of a complex number. Any other dtype gives itself."""
        return _BY_NAME[f"float{4 * self.itemsize}"] if self.is_complex else self

    @property
    def bits(self) -> "DType":
        """What its elements are moved as: the unsigned integer of its size, which complex128 alone lacks."""
        return _BY_NAME.get(f"uint{8 * self.itemsize}", self)

    @property
    def accumulator(self) -> "DType":
        """A type of 32 bits or more whose sums, cast back, are right for this one."""
        # Integers wrap alike at any width, and a float count of True never comes back to zero.
        return self if self.itemsize >= 4 else _BY_NAME["int32" if self.is_integer else "float32"]

    def __reduce__(self) -> tuple[Any, ...]:
        return DType.named, (str(self),)


def _made(name: str, kind: str) -> DType:
    dtype = DType(name)
    dtype.numpy = np.dtype(getattr(ml_dtypes, name, name))
    dtype.kind, dtype.itemsize = kind, dtype.numpy.itemsize
    return dtype


INTEGERS = tuple(_made(f"{sign}int{bits}", sign or "i") for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = tuple(_made(name, "f") for name in ("float8_e4m3fn", "bfloat16", "float16", "float32", "float64"))
REALS = (_made("bool", "b"), *INTEGERS, *FLOATS)
COMPLEXES = (_made("complex64", "c"), _made("complex128", "c"))
_BY_NAME: dict[str, DType] = {dtype: dtype for dtype in (*REALS, *COMPLEXES)}

DTYPES: dict[str, np.dtype[Any]] = {str(name): dtype.numpy for name, dtype in _BY_NAME.items()}
"""NumPy's dtype for each name."""

HIGHEST_NUMBER = {
    "float8_e4m3fn": 0x7E,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}
"""The bits of infinity, or of the largest value where there is none. Any greater magnitude is a NaN."""
