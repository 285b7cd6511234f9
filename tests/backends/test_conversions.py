"""Casts, through the same lowering as `tensor_op`, against NumPy and ml_dtypes."""

from unittest import mock

import numpy as np
import pytest

from tensorrelay_workers.backends import elementwise
from tensorrelay_workers.kernels import ir
from tensorrelay_workers.kernels.elementwise import Formula
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support import device
from tests.support.device import READ, WRITE, sample


def converted(backend, x, dtype, *, quiet=False):
    value = ir.cast(ir.Load(0, x.dtype.name), dtype, quiet=quiet)
    formula = Formula("convert", (x.dtype.name, dtype), (), 1, value)
    out = np.zeros(x.shape, DTYPES[dtype])
    # No op is a bare cast, so the formula travels in the place of a copy's.
    with mock.patch.dict(elementwise._FORMULAS, copy=lambda signature: formula):
        device.run(backend, "copy", {"src": (x, READ), "dst": (out, WRITE)})
    return out


def check(backend, x, dtype):
    with np.errstate(all="ignore"):
        expected = x.astype(DTYPES[dtype])
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(converted(backend, x, dtype).view(bits), expected.view(bits))
    device.assert_same_bits(converted(backend, x, dtype, quiet=True), expected)


def every(dtype):
    size = DTYPES[dtype].itemsize
    return np.arange(1 << 8 * size, dtype=f"u{size}").view(DTYPES[dtype])


def ties(dtype):
    """Every point halfway between neighbours, the one past the largest number included."""
    with np.errstate(invalid="ignore"):
        values = every(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values) & (values >= 0)])
    values = np.append(values, 2 * values[-1] - values[-2])
    halfway = (values[:-1] + values[1:]) / 2
    return np.concatenate([halfway, -halfway])


@pytest.mark.parametrize("dtype", ir.SMALL_FLOATS)
def test_every_small_float_widens_to_the_bit(backend, dtype):
    check(backend, every(dtype), "float32")


@pytest.mark.parametrize("dtype", ir.SMALL_FLOATS)
def test_narrowing_is_right_at_every_value_and_around_every_tie(backend, dtype):
    with np.errstate(invalid="ignore"):
        exact, halfway = (each.astype(np.float32).view(np.uint32) for each in (every(dtype), ties(dtype)))
    special = np.array([0x7F800000, 0x7F800001, 0x7F7FFFFF, 0x7FFFFFFF, 1], np.uint32)
    bits = [exact, halfway - 1, halfway, halfway + 1, special, special | 1 << 31, sample("uint32", 50_000)]
    check(backend, np.concatenate(bits).view(np.float32), dtype)


@pytest.mark.parametrize("dtype", ir.SMALL_FLOATS)
def test_float64_narrows_with_one_rounding(backend, dtype):
    halfway = ties(dtype)[::7]
    for nudge in (-1, 0, 1):
        # A nudge that float32 can hold decides a tie in the same way as one that it cannot.
        coarse = (halfway.astype(np.float32).view(np.int32) + nudge).view(np.float32)
        with np.errstate(over="ignore"):
            expected = coarse.astype(DTYPES[dtype])
        device.assert_same_bits(converted(backend, halfway * (1 + nudge * 2.0**-40), dtype), expected)
