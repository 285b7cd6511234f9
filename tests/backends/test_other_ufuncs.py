"""The ufuncs of NumPy and SciPy that the array API standard lacks, and `nextafter`."""

import numpy as np
import pytest
import scipy.special

from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, INTEGERS
from tests.backends.test_fused import FULL, pairs
from tests.support.device import assert_same_bits
from tests.support.fused_kernels import Fused, each_of, edges

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", FLOATS[1:] if FULL else ["float16", "float64"])
def test_the_exact_ones_give_numpys_bits(backend, dtype):
    x, y = pairs(edges(dtype))
    powers = np.resize(np.array([0, 3, -7, 20, -1060, 1030, 1 << 30, -(1 << 30)], np.int32), len(x))
    program = Fused()
    a, b = program.input(x), program.input(y)
    cases = {
        **{op: (program.op(op, a, b), getattr(np, op)(x, y)) for op in ("nextafter", "fmod", "fmin", "fmax")},
        "spacing": (program.op("spacing", a), np.where(x == 0, np.spacing(abs(x)), np.spacing(x))),
        "ldexp": (program.op("ldexp", a, program.input(powers)), np.ldexp(x, powers)),
        "mantissa": (program.op("mantissa", a), np.frexp(x)[0]),
        "exponent": (program.op("exponent", a), np.frexp(x)[1]),
    }
    rows = each_of(backend, program, [value for value, _ in cases.values()], "float64")
    for (op, (_, expected)), actual in zip(cases.items(), rows, strict=True):
        # Between two zeros, NumPy's own loops differ.
        loose = (x == 0) & (y == 0) & (op in ("nextafter", "fmin", "fmax"))
        assert_same_bits(actual[~loose], expected.astype("float64")[~loose])


@pytest.mark.parametrize("dtype", INTEGERS if FULL else ["int8", "int64"])
def test_those_of_integers_wrap_as_numpys_do(backend, dtype):
    x, y = pairs(edges(dtype))
    program, ops = Fused(), ("gcd", "lcm", "fmod", "fmin", "fmax")
    a, b = program.input(x), program.input(y)
    values = [*(program.op(op, a, b) for op in ops), program.op("bitwise_count", a)]
    expected = [*(getattr(np, op)(x, y) for op in ops), np.bitwise_count(x).astype(dtype)]
    np.testing.assert_array_equal(each_of(backend, program, values, dtype), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_approximate_ones_are_within_a_few_ulp(backend, dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    spread = rng.standard_normal(2000) * 10 ** rng.uniform(-3, 3, 2000)
    x = np.concatenate([edges(dtype), np.arange(-50, 50) ** 3, np.arange(-9, 27, 1 / 8), spread]).astype(
        DTYPES[dtype]
    )
    wide = x.astype(np.longdouble)
    # SciPy's own erfc loses digits in the tail, by rounding the square.
    tail = scipy.special.erfcx(abs(x).astype("float64")) * np.exp(-wide * wide)
    expected = {
        "cbrt": np.cbrt(wide),
        "exp2": np.exp2(wide),
        "erfc": np.where(x < 0, 2 - tail, tail),
        "expit": 1 / (1 + np.exp(-wide)),
        "logaddexp2": np.logaddexp2(wide, 3),
    }
    program = Fused()
    a = program.input(x)
    values = [program.op(op, a, *[3] * (op == "logaddexp2")) for op in expected]
    rows = each_of(backend, program, values, dtype)
    for (op, wanted), actual in zip(expected.items(), rows, strict=True):
        np.testing.assert_allclose(actual, wanted.astype(dtype), 6 * limits.eps, limits.tiny, err_msg=op)
    if backend.name == "cpu":
        np.testing.assert_array_equal(rows[0][len(edges(dtype)) :][:100], np.arange(-50, 50))
