"""The methods and attributes of a NumPy array, and the protocols by which other libraries take one."""

import math
import os
import sys
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from tensorrelay._api import conversion, dispatch
from tensorrelay._api.attributes import Flags, Flat
from tensorrelay._api.devices import Device
from tensorrelay._api.dispatch import method
from tensorrelay._api.operators import Operators
from tensorrelay._ir import views
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, elementwise, manipulation, orders, placing
from tensorrelay._ops.checkpoint_order import finish_uses
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import row_major

_STANDARDS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_HOST = (1, 0)
"""DLPack's name for the CPU, where an export goes."""


class Array(Operators):
    __slots__ = ()

    sum, prod, mean, var, std, min, max = map(method, ("sum", "prod", "mean", "var", "std", "min", "max"))
    argmin, argmax, any, all, trace, dot = map(method, ("argmin", "argmax", "any", "all", "trace", "dot"))
    argsort, argpartition, searchsorted = map(method, ("argsort", "argpartition", "searchsorted"))
    cumsum, cumprod, nonzero, repeat, choose = map(
        method, ("cumsum", "cumprod", "nonzero", "repeat", "choose")
    )
    clip, round, take, put = map(method, ("clip", "round", "take", "put"))
    diagonal, ravel, squeeze, swapaxes = map(method, ("diagonal", "ravel", "squeeze", "swapaxes"))
    __divmod__ = method("divmod")

    def __rdivmod__(self, other: Any) -> Any:
        return dispatch.namespace.divmod(other, self)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = self.reshape(shape, copy=False)
        with self._stream.lock:
            if type(view) is not type(self) or hasattr(self, "_shards") or self._stream.captures:
                raise Unsupported("shape: cannot be set in a capture, or on this split tensor. Use reshape")
            # The handles trade places, so each buffer keeps its count, and the view's end releases the old
            # one.
            self._buffer, view._buffer = view._buffer, self._buffer
            self._spec, view._spec = view._spec, self._spec

    @property
    def base(self) -> Any:
        """The tensor of which it is a view, for as long as that is held, and otherwise None."""
        return self._base and self._base()

    @property
    def flags(self) -> Flags:
        return Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        if write is not None:
            self.flags.writeable = write

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> Device:
        """Its executor, for the array API's `device=`."""
        return Device(self._stream)

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        Flat(self)[...] = value

    # Views and copies

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return self._view("T", views.permuted(self._spec, tuple(range(self.ndim)[::-1])))

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        if (rank := self.ndim) < 2:
            raise UsageError(f"mT: needs two dimensions, got shape {self.shape}")
        return self._view("mT", views.permuted(self._spec, (*range(rank - 2), rank - 1, rank - 2)))

    @property
    def real(self) -> Any:
        """A view."""
        return manipulation.part(here("real"), self, False)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        """A view, or of a real tensor zeros."""
        return manipulation.part(here("imag"), self, True)

    @imag.setter
    def imag(self, value: Any) -> None:
        if not self._spec.dtype.is_complex:
            raise Unsupported(f"imag: a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    def conj(self, out: Any = None) -> Any:
        """As in NumPy, that of a real tensor is the tensor itself."""
        return (
            self
            if out is None and not self._spec.dtype.is_complex
            else dispatch.namespace.conj(self, out=out)
        )

    conjugate = conj

    def view(self, dtype: Any = None) -> Any:
        """The same memory, as another dtype."""
        return manipulation.reinterpret(
            here("view"), self, self.dtype if dtype is None else checks.native_dtype("view", dtype)
        )

    def transpose(self, *axes: Any) -> Any:
        return dispatch.namespace.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        """A view if the strides allow one, and else a copy. `copy` insists on one or the other."""
        wanted = shape[0] if len(shape) == 1 else shape
        if order != "C":
            return dispatch.namespace.reshape(self, wanted, order, copy=copy)
        return manipulation.reshaped(here("reshape"), self, wanted, copy)

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, copy=True) if order == "C" else self.ravel(order).copy()

    def copy(self, order: str = "C") -> Self:
        """A copy in the same placement."""
        if order == "C":
            return cast(Self, placing.copy(here("copy"), self))
        return cast(Self, placing.in_order(here("copy"), self, order or "C", self, must_copy=True))

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, _: Any) -> Self:
        return self.copy("K")

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Self:
        """The same as `tr.astype`."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise Unsupported(
                f"astype: cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}"
            )
        result = elementwise.astype(here("astype"), self, checks.native_dtype("astype", dtype), copy=copy)
        return cast(Self, result if order == "K" else placing.in_order(here("astype"), result, order, self))

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return dispatch.namespace.compress(condition, self, axis)

    def to_device(self, device: Any, /, *, stream: None = None) -> Any:
        """Itself, or a copy on another executor by way of this process."""
        return dispatch.namespace.asarray(self, device=device)

    # In place

    def fill(self, value: Any) -> None:
        self[...] = value

    def set(self, arr: Any, stream: Any = None) -> None:
        """Uploads a NumPy array of its shape and dtype, as in CuPy."""
        _require_alike("set", "arr", arr, self)
        self[...] = arr

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        self[...] = dispatch.namespace.sort(self, axis)

    def partition(self, kth: Any, axis: int = -1, kind: str = "introselect") -> None:
        self[...] = dispatch.namespace.partition(self, kth, axis)

    # These download, and block.

    def get(
        self, stream: Any = None, order: Any = "C", out: Any = None, blocking: bool = True
    ) -> NDArray[Any]:
        """A NumPy array of its values, as in CuPy."""
        if out is None:
            return np.asarray(conversion.array(here("get"), self, None, None), order=order)
        _require_alike("get", "out", out, self)
        out[...] = conversion.array(here("get"), self, None, None)
        return cast(NDArray[Any], out)

    def tofile(self, fid: Any, sep: str = "", format: str = "%s") -> None:
        if isinstance(fid, str | bytes | os.PathLike):
            finish_uses(os.fsdecode(fid))
        conversion.array(here("tofile"), self, None, None).tofile(fid, sep, format)

    def item(self, *index: Any) -> Any:
        key = index[0] if len(index) == 1 else index
        picked = self if not index else self[key] if isinstance(key, tuple) else self.flat[key]
        return conversion.element(here("item"), picked)

    def tolist(self) -> Any:
        return conversion.array(here("tolist"), self, None, None).tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        order = orders.letter("tobytes", order)
        axes = orders.in_memory("tobytes", self, "C" if order == "K" else order)
        return conversion.array(here("tobytes"), self, None, None).transpose(axes).tobytes()

    def __bool__(self) -> bool:
        return bool(conversion.element(here("bool"), self))

    def __int__(self) -> int:
        return int(conversion.element(here("int"), self))

    def __float__(self) -> float:
        return float(conversion.element(here("float"), self))

    def __complex__(self) -> complex:
        return complex(conversion.element(here("complex"), self))

    def __index__(self) -> int:
        if self.shape or not self._spec.dtype.is_integer:
            raise Unsupported(f"only a 0-d tensor of integers can stand for an integer, got {self!r}")
        return int(conversion.element(here("index"), self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(conversion.element(here("round"), self), digits)

    def __floor__(self) -> int:
        return cast(int, math.floor(conversion.element(here("floor"), self)))

    def __ceil__(self) -> int:
        return cast(int, math.ceil(conversion.element(here("ceil"), self)))

    def __trunc__(self) -> int:
        return int(self)

    def is_integer(self) -> bool:
        return float(self).is_integer()

    def __hash__(self) -> int:
        """A scalar's is that of its value, so that sets and dictionaries find it. A NaN equals nothing."""
        value = conversion.element(here("hash"), self) if self._is_scalar else math.nan
        return hash(value) if value == value else object.__hash__(self)

    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __str__(self) -> str:
        return conversion.text(here("str"), self)

    def __format__(self, spec: str) -> str:
        if spec and self.shape:
            raise Unsupported(f"format: {spec!r} needs a 0-d tensor, got shape {self.shape}")
        return format(conversion.element(here("format"), self), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return conversion.array(here("asarray"), self, dtype, copy)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For Pillow's `fromarray` alone, which takes nothing else and, given strides, calls `tobytes`.

        NumPy would prefer it to `__array__`, and take it for a promise of memory in this process.
        """
        if sys._getframe(1).f_globals.get("__name__") != "PIL.Image":
            raise AttributeError("a tensor has no memory in this process. Download it with numpy.asarray(x)")
        strides = tuple(step * self.itemsize for step in row_major(self.shape))
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "strides": strides}

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """An export is a copy in this process."""
        host = conversion.array(here("from_dlpack"), self, None, copy)
        return host.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST

    # Other libraries' calls

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *_STANDARDS):
            raise UsageError(
                f"the array API's version must be one of {', '.join(_STANDARDS)}, got {api_version!r}"
            )
        return dispatch.namespace

    def __array_ufunc__(self, ufunc: np.ufunc, way: str, *operands: Any, **kwargs: Any) -> Any:
        return dispatch.ufunc(ufunc, way, operands, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.function(function, args, kwargs)


def _require_alike(op: str, role: str, host: Any, x: Array) -> None:
    if not isinstance(host, np.ndarray):
        raise Unsupported(f"{op}: {role} must be a NumPy array, got {type(host).__name__}")
    if (host.dtype, host.shape) != (x.dtype, x.shape):
        error = UsageError if host.dtype == x.dtype else Unsupported
        raise error(
            f"{op}: the tensor is {x.dtype} {x.shape} and {role} {host.dtype} {host.shape}; they must agree"
        )
