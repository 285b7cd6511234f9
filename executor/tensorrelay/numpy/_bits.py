"""Packing bools into the bits of bytes, and back."""

from typing import Any

import numpy as np

from tensorrelay._ir.errors import Unsupported
from tensorrelay.numpy import _creation
from tensorrelay.numpy._base import asarray
from tensorrelay.numpy._joining import concatenate
from tensorrelay.numpy._masks import flat_or_along
from tensorrelay.numpy._shapes import moveaxis
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["packbits", "unpackbits"]


def _shifts(op: str, bitorder: str) -> Any:
    if bitorder not in ("big", "little"):
        raise UsageError(f'{op}: bitorder must be "big" or "little", got {bitorder!r}')
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1]


def _with_length(lines: Any, length: int) -> Any:
    """Cut short, or padded with zeros."""
    if length <= lines.shape[-1]:
        return lines[..., :length]
    zeros = _creation.zeros((*lines.shape[:-1], length - lines.shape[-1]), lines.dtype, like=lines)
    return concatenate([lines, zeros], -1)


def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Any:
    x, axis = flat_or_along("packbits", a, axis)
    if x.dtype.kind not in "biu":
        raise Unsupported(f"packbits: takes bools or integers, got {x.dtype}")
    lines, count = moveaxis(asarray(x, bool), axis, -1), -(-x.shape[axis] // 8)
    bits = _with_length(lines, 8 * count).reshape((*lines.shape[:-1], count, 8)).astype("uint8")
    return moveaxis((bits << _shifts("packbits", bitorder)).sum(-1, "uint8"), -1, axis)


def unpackbits(a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Any:
    x, axis = flat_or_along("unpackbits", a, axis)
    if x.dtype != np.uint8:
        raise Unsupported(f"unpackbits: takes uint8, got {x.dtype}")
    lines, total = moveaxis(x, axis, -1), 8 * x.shape[axis]
    length = total if count is None else count + total * (count < 0)
    if length < 0:
        raise UsageError(f"unpackbits: count is {count}, but there are only {total} bits to leave out")
    bits = (lines[..., None] >> _shifts("unpackbits", bitorder) & 1).reshape((*lines.shape[:-1], total))
    return moveaxis(_with_length(bits, length), -1, axis)
