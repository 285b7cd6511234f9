"""Dtypes, constants and what else tells of arrays without touching their values. Most are NumPy's own."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy import (
    False_,
    True_,
    base_repr,
    binary_repr,
    broadcast_shapes,
    complexfloating,
    dtype,
    dtypes,
    e,
    errstate,
    euler_gamma,
    exceptions,
    floating,
    format_float_positional,
    format_float_scientific,
    generic,
    get_printoptions,
    geterr,
    index_exp,
    inexact,
    inf,
    integer,
    isdtype,
    issubdtype,
    iterable,
    little_endian,
    nan,
    ndindex,
    newaxis,
    number,
    pi,
    printoptions,
    promote_types,
    s_,
    set_printoptions,
    seterr,
    signedinteger,
    typecodes,
    unsignedinteger,
)

from tensorrelay._api.devices import Device
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy._base import stream_of
from tensorrelay_workers.protocol.layout import MAX_RANK

__all__ = [
    "False_", "True_", "base_repr", "binary_repr", "broadcast", "broadcast_shapes", "can_cast", "common_type",
    "complexfloating", "dtype", "dtypes", "e", "errstate", "euler_gamma", "exceptions", "finfo", "floating",
    "format_float_positional", "format_float_scientific", "generic", "get_printoptions", "geterr", "iinfo",
    "index_exp", "inexact", "inf", "integer", "iscomplexobj", "isdtype", "isfortran", "isrealobj", "isscalar",
    "issubdtype", "iterable", "little_endian", "min_scalar_type", "nan", "ndim", "ndindex", "newaxis",
    "number", "pi", "printoptions", "promote_types", "result_type", "s_", "set_printoptions", "seterr",
    "shape", "signedinteger", "size", "typecodes", "unsignedinteger",
]  # fmt: skip


def outline(value: Any) -> Any:
    """For a tensor, a NumPy array of its shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if isinstance(value, Tensor) else value


def _of_outlines(function: Any) -> Callable[..., Any]:
    def describe(*args: Any, **kwargs: Any) -> Any:
        return function(*map(outline, args), **kwargs)

    describe.__name__, describe.__doc__ = (
        function.__name__,
        f"`numpy.{function.__name__}`. It reads no values.",
    )
    return describe


def shape(a: Any) -> tuple[int, ...]:
    if isinstance(a, list | tuple) and a and isinstance(a[0], Tensor):
        return len(a), *a[0].shape
    return tuple(np.shape(outline(a)))


def ndim(a: Any) -> int:
    return len(shape(a))


def size(a: Any, axis: Any = None) -> int:
    return np.size(np.broadcast_to(False, shape(a)), axis)


result_type = _of_outlines(np.result_type)
iscomplexobj, isrealobj, common_type = map(_of_outlines, (np.iscomplexobj, np.isrealobj, np.common_type))


def isfortran(a: Any) -> bool:
    return bool(a.flags.f_contiguous and not a.flags.c_contiguous)


def min_scalar_type(a: Any, /) -> Any:
    """That of a 0-d tensor depends on its value, so it blocks."""
    return np.min_scalar_type(np.asarray(a) if isinstance(a, Tensor) and not a.shape else outline(a))


class broadcast:
    """The shape that its operands broadcast to. To go through their elements, use `nditer`."""

    def __init__(self, *operands: Any) -> None:
        self.shape = broadcast_shapes(*map(shape, operands))
        self.ndim = self.nd = len(self.shape)
        self.size, self.numiter = math.prod(self.shape), len(operands)


def isscalar(element: Any) -> bool:
    """Also true of a 0-d tensor, which is what an element or a reduction gives here."""
    return not element.shape if isinstance(element, Tensor) else np.isscalar(element)


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    return np.can_cast(outline(from_), to, casting)


class finfo:
    """NumPy's, and of an array too. The standard asks for Python's floats, of which a float64 is one."""

    def __init__(self, type: Any, /) -> None:
        self._own = ml_dtypes.finfo(_dtype_of(type))  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_own"), name)
        is_narrow = isinstance(value, np.float32 | np.float16 | ml_dtypes.bfloat16 | ml_dtypes.float8_e4m3fn)
        return float(value) if is_narrow else value

    def __reduce__(self) -> tuple[Any, ...]:
        return finfo, (self.dtype,)

    def __repr__(self) -> str:
        return repr(self._own)


def iinfo(type: Any, /) -> Any:
    return np.iinfo(_dtype_of(type))


def _dtype_of(value: Any) -> Any:
    return value.dtype if isinstance(value, Tensor | np.ndarray) else value


class __array_namespace_info__:
    """The array API's inspection. A device is an executor, and all have the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return Device(stream_of())

    def devices(self) -> tuple[Device, ...]:
        return (self.default_device(),)

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        return dict(np.__array_namespace_info__().dtypes(kind=kind))
