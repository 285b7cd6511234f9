"""The transcendental functions: within 4 ulp, right at the special values, and vectorised on a CPU."""

import math
import os
import re

import numpy as np
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cpu.compiler import CCompiler
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support.device import assert_same_bits
from tests.support.fused_kernels import Fused, each_of, edges

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FULL = os.environ.get("TENSORRELAY_TEST_FULL") == "1"

UNARY = [
    *("exp", "expm1", "log", "log1p", "log2", "log10", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
BINARY = ["pow", "atan2", "hypot"]
# Of all float64 and all float32, these come closest to a multiple of pi / 2. The C library,
# which stands in for CUDA's, is 8 ulp out at the first.
HARDEST_ANGLES = [6381956970095103 * 2.0**797, 16367173 * 2.0**72]


def operands(dtype, count, angles=()):
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def draw():
        ranges = [
            rng.uniform(-1, 1, count),
            rng.uniform(-7, 7, count),
            rng.uniform(-1.2, 1.1, count) * np.log(info.max),
            1 + rng.normal(size=count) * 2 ** rng.uniform(-info.nmant, 0, count),
            np.pi / 2 * np.rint(2 ** rng.uniform(0, 30, count)),
            np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        ]
        drawn = np.concatenate(ranges, dtype=dtype)
        # The C library tells a signalling NaN from a quiet one.
        return np.where(np.isnan(drawn), np.nan, drawn)

    x, y = draw(), draw()
    # Powers over the whole range, some of them whole.
    y[::2] = (rng.uniform(-1.1, 1, len(x)) * np.log(info.max) / np.log(abs(x)))[::2]
    y[::6] = np.rint(y[::6])
    special = np.concatenate([edges(dtype), angles, [np.log(info.max)]], dtype=dtype)
    return np.r_[np.repeat(special, len(special)), x], np.r_[np.tile(special, len(special)), y]


def precisely(op, x, y):
    if op == "erf":
        return np.array([math.erf(each) for each in x.tolist()])
    wide = np.longdouble if x.dtype == np.float64 else np.float64
    return getattr(np, op)(*(each.astype(wide) for each in (x, y)[: 1 + (op in BINARY)]))


def ulps(actual, exact):
    """Infinite where a NaN or a sign is wrong."""
    rounded = exact.astype(actual.dtype)
    error = abs(actual - exact) / np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 1.5))
    error[np.isinf(rounded) & (actual == rounded)] = 0
    error[np.isnan(error) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    return np.where(np.isnan(actual) & np.isnan(rounded), 0, error)


def every_function(x, y):
    program = Fused()
    a, b = program.input(x), program.input(y)
    return program, [*(program.op(op, a) for op in UNARY), *(program.op(op, a, b) for op in BINARY)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_is_within_4_ulp_over_its_whole_domain(backend, dtype):
    on_cpu = backend.name == "cpu"
    x, y = operands(dtype, 50_000 if FULL else 3000, HARDEST_ANGLES) if on_cpu else operands(dtype, 100)
    beyond = []
    for op, actual in zip(UNARY + BINARY, each_of(backend, *every_function(x, y), dtype), strict=True):
        error = ulps(actual, precisely(op, x, y))
        worst = error.argmax()
        # CUDA's functions have bounds of their own, against a result that is already rounded.
        if not error[worst] <= (4 if on_cpu else 5):
            beyond.append(f"{op}({x[worst]!r}, {y[worst]!r}) = {actual[worst]!r}")
    assert not beyond


@pytest.mark.parametrize("dtype", ["float16", "float64", *["bfloat16", "float32"] * FULL])
def test_logaddexp_neither_overflows_nor_makes_nan_of_infinities(backend, dtype):
    x, y = edges(dtype)[:, None], edges(dtype)
    program = Fused()
    program.op("logaddexp", program.input(x), program.input(y))
    tolerance = {2: 1e-2, 4: 1e-6, 8: 1e-15}[DTYPES[dtype].itemsize]
    actual, expected = program.run(backend).astype(float), np.logaddexp(x, y).astype(float)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_and_logarithms_that_fit_are_exact_on_a_cpu(dtype):
    fitting = [(b, n) for b in range(2, 200) for n in range(60) if b**n < 2 ** np.finfo(dtype).nmant]
    x, y = np.array(fitting, dtype).T.copy()
    program = Fused()
    power = program.op("pow", program.input(x), program.input(y))
    values = [power, program.op("log2", power), program.op("log10", power)]
    powers, twos, tens = each_of(open_backend("cpu", threads=1, memory_limit=None), program, values, dtype)
    assert_same_bits(powers, np.array([b**n for b, n in fitting], dtype))
    assert_same_bits(twos[x == 2], y[x == 2])
    assert_same_bits(tens[x == 10], y[x == 10])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_loop_over_every_function_vectorises(dtype):
    x = np.zeros(8, dtype)
    program, (total, *others) = every_function(x, x)
    for value in *others, program.op("pow", total, 3.0):
        total = program.op("add", total, value)
    *_, source = (
        open_backend("cpu", threads=1, memory_limit=None).prepare(program.signature(program.output())).kernels
    )
    assembly = CCompiler("x86_64_v3").compile(source._replace(options=(*source.options, "-S"))).decode()
    assert re.search(r"vfmadd\d+p[sd]\s.*ymm", assembly)
