"""`numpy.fft`, and the array API standard's `fft`."""

import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrelay._api import dispatch
from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay._ir.site import here
from tensorrelay._ops import checks, fourier, manipulation
from tensorrelay.numpy._base import asarray, inexact, into
from tensorrelay.numpy._creation import arange
from tensorrelay.numpy._indexing import where
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _norm(op: str, norm: str | None) -> str:
    if norm is not None and norm not in _OPPOSITE:
        raise UsageError(f"{op}: norm must be 'backward', 'ortho' or 'forward', got {norm!r}")
    return norm or "backward"


def _along(op: str, name: str, a: Any, n: Any, axis: Any, norm: str) -> Any:
    x = inexact(asarray(a))
    if name == "rfft" and x.dtype.kind == "c":
        raise Unsupported(f"{op}: needs real values, got {x.dtype}. Did you mean the complex transform?")
    x = x.astype("float32") if x.itemsize < 4 else x
    x = asarray(x, np.result_type(x.dtype, "complex64")) if name == "irfft" else x
    axis = checks.axis(op, axis, x.shape)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if name == "irfft" else x.shape[axis]
    if (n := checks.integer(op, "n", n)) < 1:
        raise UsageError(f"{op}: needs one point or more along axis {axis}, got {n}")
    return fourier.transform(here(op), name, x, n, axis, norm)


def _over(op: str, name: str, a: Any, s: Any, axes: Any, norm: str) -> Any:
    """A real transform is along the last of the axes, and the complex ones may come in any order."""
    x = asarray(a)
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [checks.axis(op, axis, x.shape) for axis in axes]
    if s is not None and len(s) != len(axes):
        raise UsageError(f"{op}: s has {len(s)} lengths, for {len(axes)} axes")
    sizes = [None] * len(axes) if s is None else s
    steps = [(axis, x.shape[axis] if n == -1 else n) for axis, n in zip(axes, sizes, strict=True)]
    is_real = name in ("rfft", "irfft")
    if is_real and not steps:
        raise OutOfRange(f"{op}: needs an axis, got shape {x.shape}")
    last, last_n = steps.pop() if is_real else (None, None)
    if name == "rfft":
        x = _along(op, name, x, last_n, last, norm)
    # With the split axis last, one all-to-all is enough.
    split = x._spec.placement.axis
    steps.reverse()
    for axis, n in sorted(steps, key=lambda step: step[0] == split):
        x = _along(op, name.replace("r", ""), x, n, axis, norm)
    return _along(op, name, x, last_n, last, norm) if name == "irfft" else x


def _one(name: str) -> Callable[..., Any]:
    def transform(
        a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
    ) -> Any:
        return into(name, out, _along(name, name, a, n, axis, _norm(name, norm)))

    transform.__name__ = name
    return transform


def _several(op: str, default: Sequence[int] | None) -> Callable[..., Any]:
    def transform(
        a: Any, s: Any = None, axes: Any = default, norm: str | None = None, out: Any = None
    ) -> Any:
        return into(op, out, _over(op, op[:-1], a, s, axes, _norm(op, norm)))

    transform.__name__ = op
    return transform


fft, ifft, rfft, irfft = map(_one, ("fft", "ifft", "rfft", "irfft"))
fft2, ifft2, rfft2, irfft2 = (_several(op, (-2, -1)) for op in ("fft2", "ifft2", "rfft2", "irfft2"))
fftn, ifftn, rfftn, irfftn = (_several(op, None) for op in ("fftn", "ifftn", "rfftn", "irfftn"))


def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    signal = _along("hfft", "irfft", inexact(asarray(a)).conj(), n, axis, _OPPOSITE[_norm("hfft", norm)])
    return into("hfft", out, signal)


def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
    return into("ihfft", out, _along("ihfft", "rfft", a, n, axis, _OPPOSITE[_norm("ihfft", norm)]).conj())


def _points(op: str, n: Any) -> int:
    if (count := checks.integer(op, "n", n)) < 1:
        raise UsageError(f"{op}: n must be 1 or more, got {count}")
    return count


def fftfreq(n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Any:
    n = _points("fftfreq", n)
    steps = arange(n, device=device, like=d)
    return asarray(where(steps < (n + 1) // 2, steps, steps - n) * (1.0 / (n * d)), dtype)


def rfftfreq(n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Any:
    n = _points("rfftfreq", n)
    return asarray(arange(n // 2 + 1, device=device, like=d) * (1.0 / (n * d)), dtype)


def _shifted(op: str, a: Any, axes: Any, sign: int) -> Any:
    x = asarray(a)
    axes = checks.axes(op, axes, x.shape)
    return manipulation.roll(x, tuple(sign * (x.shape[axis] // 2) for axis in axes), axes)


def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted("ifftshift", x, axes, -1)


def __getattr__(name: str) -> typing.NoReturn:
    raise AttributeError(f"tensorrelay.numpy.fft has no {name}. {dispatch.INSTEAD}")
