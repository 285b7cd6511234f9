"""The dtypes of an elementwise op. NumPy chooses them, so they cannot differ from its own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir.errors import Overflow, Unsupported
from tensorrelay._ir.program import Loop, loop
from tensorrelay._ir.spec import CACHED
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.dtypes import DTYPES, DType

SCALARS: dict[type, Any] = {int: int, float: float, complex: complex, bool: DTYPES["bool"]}
SCALARS |= {dtype.type: dtype for dtype in DTYPES.values()}
"""As NumPy's type resolution takes them. Python's int, float and complex adapt to the other operand."""
REAL_SCALARS = frozenset(SCALARS) - {complex, np.complex64, np.complex128}

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


@functools.lru_cache(CACHED)
def resolve(op: str, *kinds: DType | type) -> tuple[Loop, tuple[Any, ...]]:
    """Takes each tensor's dtype and each scalar's type.

    Gives the loop, and for each operand None or, for a scalar, what turns it into the kernel's numbers.
    """
    *takes, dtype = _dtypes(
        op, tuple(kind.numpy if isinstance(kind, DType) else SCALARS[kind] for kind in kinds)
    )
    taken, pairs, carriers = list[DType](), list[int](), list[Any]()
    for kind, each in zip(kinds, takes, strict=True):
        if isinstance(kind, DType):
            carriers.append(None)
        elif kind in REAL_SCALARS or not each.is_complex:
            carriers.append(_carrier(op, each))
        else:
            carriers.append(_parts)
            pairs.append(len(taken))
            taken.append(each)
        taken.append(each)
    name = "conj" if op == "conjugate" else op
    return loop(name, dtype, tuple(taken), *[tuple(pairs)] * bool(pairs)), tuple(carriers)


def _parts(number: Any) -> tuple[float, float]:
    return float(number.real), float(number.imag)


def require_real(op: str, *dtypes: DType) -> None:
    for dtype in dtypes:
        if dtype.is_complex:
            raise Unsupported(f"{op}: takes real tensors, got {dtype}. Pass tr.real(x), tr.imag(x) or abs(x)")


def common(*dtypes: Any) -> DType:
    """The dtype of their sum. Unlike `np.result_type`, that is defined for every pair of small floats."""
    return _dtypes("add", dtypes)[-1]


def joined(dtypes: Sequence[DType]) -> DType:
    """That of a tensor that holds them all."""
    # Pair by pair would give a wider dtype than NumPy's for int8, uint8 and float16.
    own = [dtype.numpy for dtype in dtypes if not dtype.is_foreign]
    each = [dtype for dtype in dtypes if dtype.is_foreign]
    each += [DType.named(np.result_type(*own).name)] if own else []
    return functools.reduce(lambda one, other: common(one.numpy, other.numpy), each)


def _dtypes(op: str, given: tuple[Any, ...]) -> list[DType]:
    """The dtype that each operand is cast to, then that of the result."""
    boolean = DType.named("bool")
    if op == "where":
        return [boolean, *[common(*given[1:])] * 3]
    if op.startswith("logical_"):
        return [boolean] * (len(given) + 1)
    if op in ("real", "imag"):
        return [own := checks.dtype(op, given[0]), own.real]
    if op == "complex":
        require_real(op, *(checks.dtype(op, each) for each in given))
        joined = common(common(*given).numpy, DTYPES["complex64"])
        return [joined.real, joined.real, joined]
    if op in ("erf", "erfc", "expit"):
        require_real(op, own := checks.dtype(op, given[0]))
        return [own if own.is_float else DType.named("float64")] * 2
    if op == "round" and not checks.dtype(op, given[0]).is_inexact:
        return [checks.dtype(op, given[0])] * 2
    if op in COMPARISONS and any(each is int for each in given):
        return [*[common(*given)] * 2, boolean]
    try:
        if op in ("mantissa", "exponent"):
            taken, *results = (
                checks.dtype(op, each) for each in np.frexp.resolve_dtypes((*given, None, None))
            )
            return [taken, results[op == "exponent"]]
        ufunc: np.ufunc = getattr(np, "rint" if op == "round" else op)
        return [checks.dtype(op, dtype) for dtype in ufunc.resolve_dtypes((*given, None))]
    except TypeError:
        names = " and ".join(getattr(each, "name", None) or f"a Python {each.__name__}" for each in given)
        raise Unsupported(f"{op}: is not defined on {names}. Convert with tr.astype") from None


def _carrier(op: str, dtype: DType) -> Callable[[Any], int | float]:
    if dtype.is_inexact:
        return float
    if not dtype.is_integer:
        return lambda value: int(bool(value))
    low, high = int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)

    def whole(value: Any) -> int:
        if not low <= (number := int(value)) <= high:
            raise Overflow(f"{op}: {number} does not fit {dtype}, which holds {low} to {high}")
        return number

    return whole


def beyond(value: Any) -> Any:
    """For a comparison: an integer that the tensor's dtype cannot hold is as good as an infinity."""
    return (math.inf if value > 0 else -math.inf) if type(value) is int else value
