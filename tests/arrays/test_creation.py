import math

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay._ops import sequences
from tensorrelay._ops.creation import Where
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, REALS, DType
from tests.support.twins import FULL, check, examples

# CuPy flushes float32 subnormals to zero.
bounds = st.integers(-100, 100) | st.floats(-100, 100).filter(lambda x: not 0 < abs(x) < 1e-15)


@pytest.mark.parametrize("dtype", [None, *(REALS if FULL else ["bool", "float8_e4m3fn", "uint64"])])
def test_constants_agree_with_numpy(ex, dtype):
    kind = dtype and DTYPES[dtype]
    for shape in (), (2, 0), 5:
        check(ex, ex.zeros(shape, dtype=dtype), np.zeros(shape, kind))
        check(ex, ex.ones(shape, dtype=dtype), np.ones(shape, kind))
        check(ex, ex.full(shape, 2.5, dtype=dtype), np.full(shape, 2.5, kind))


def test_full_takes_the_dtype_of_its_value_and_broadcasts_it(ex):
    for value in True, -3, 2**63, -0.0, np.nan, [1.5, 2]:
        check(ex, ex.full((3, 2), value), np.full((3, 2), value))
    check(ex, ex.full((3, 2), ex.arange(2.0)), np.full((3, 2), [0.0, 1.0]))


def test_a_tensor_like_another_has_its_shape_dtype_and_worker(ex):
    x = ex.zeros((2, 3), dtype="int64", on=1).T
    for made, expected in [
        (tr.zeros_like(x, dtype=bool), np.zeros((3, 2), bool)),
        (tr.ones_like(x), np.ones((3, 2), "int64")),
        (tr.full_like(x, 7.9), np.full((3, 2), 7)),
    ]:
        assert made.worker == 1
        check(ex, made, expected)


@examples(60)
@given(bounds, bounds, bounds, st.sampled_from([None, "float16", "float32", "int16", "int64"]))
@example(2**62, 2**62 + 3, 1, None)
@example(100, 200, 1, "int8")
@example(200, 0, -7, "uint8")
@example(0, 2, 1, "bool")
@example(0.1, 9, 0.3, "bfloat16")
def test_arange_is_numpys_to_the_bit(ex, start, stop, step, dtype):
    assume(step and abs((stop - start) / step) < 5000)
    check(
        ex, ex.arange(start, stop, step, dtype=dtype), np.arange(start, stop, step, dtype and DTYPES[dtype])
    )


@examples(40)
@given(bounds, bounds, st.integers(0, 50), st.booleans(), st.sampled_from([None, "float32", "int8"]))
@example(0, 1e-323, 9, True, None)
@example(-1, 1, 3, True, "bool")
def test_linspace_is_numpys_to_the_bit(ex, start, stop, num, endpoint, dtype):
    made = ex.linspace(start, stop, num, endpoint=endpoint, dtype=dtype)
    check(ex, made, np.linspace(start, stop, num, endpoint, dtype=dtype))


def test_a_seed_decides_the_values_whatever_the_shape_or_worker(ex):
    for draw in ex.random.uniform, ex.random.normal:
        values = ex.read(draw(size=12, seed=2**70)).result()
        check(ex, draw(size=(2, 3), seed=2**70, on=1), values[:6].reshape(2, 3))
        check(ex, draw(seed=2**70, dtype="float32"), values[0].astype("float32"))
        assert not {*ex.read(draw(size=12, seed=1)).result()} & {*values}


def philox(key, counter, position):
    """The two halves of Philox4x32-10, from its definition."""
    (b, a), (d, c), (high, low) = (divmod(each, 2**32) for each in (position, counter, key))
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a | b << 32, c | d << 32


def test_every_device_draws_the_same_philox_stream(ex, cpu_ex):
    assert philox(0, 0, 0) == (0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C)  # Its authors' known answer.
    draw, float64 = sequences.Draw(2**64 - 3, 2**40 + 1), DType.named("float64")
    target, on_cpu = (Where(0, 1).target(each._stream, "draw", (5, 41), ()) for each in (ex, cpu_ex))
    halves = np.array([philox(*draw, at) for at in range(205)], np.uint64).T.reshape(2, 5, 41)
    u, v = (halves >> np.uint64(11)) * 2.0**-53
    check(ex, sequences.random_bits(target, draw), halves[0])
    check(ex, sequences.uniform(target, float64, draw, 0.0, 1.0, 0.0, 1.0), u)
    normal = ex.read(sequences.normal(target, float64, draw, 0.0, 1.0)).result()
    assert np.abs(normal - np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * np.pi * v)).max() < 1e-14
    check(cpu_ex, sequences.normal(on_cpu, float64, draw, 0.0, 1.0), normal)


def test_positions_along_axes_fuse_with_tensors_and_reductions_on_any_split(ex):
    host = np.arange(300 * 7).reshape(300, 7).T
    x, target = ex.create_dn_tensor(host.T).T, Where(0, 1).target(ex._stream, "tri", host.shape, ())

    def upper():
        return tr.where(sequences.position(target, 0) * 40 < sequences.position(target, 1), x, 0)

    expected = np.where(np.arange(7)[:, None] * 40 < np.arange(300), host, 0)
    check(ex, upper(), expected)
    for axis in 0, 1:
        check(ex, upper().sum(axis), expected.sum(axis))


def test_calls_without_a_seed_draw_from_a_stream_that_can_be_restarted(ex):
    def two():
        ex.random.seed(5)
        return [ex.read(ex.random.normal(size=4)).result().tolist() for _ in range(2)]

    first, second = two()
    assert two() == [first, second]
    assert not {*first} & {*second}


def test_draws_follow_their_distribution_and_are_independent(ex):
    count = 200_000
    uniform, normal = ex.random.uniform(-1, 3, count, seed=0), ex.random.normal(2, 3, count, seed=0)
    erf = np.vectorize(math.erf)
    for tensor, cdf in (uniform, lambda x: (x + 1) / 4), (normal, lambda x: (1 + erf((x - 2) / 18**0.5)) / 2):
        levels = cdf(ex.read(tensor).result())
        assert np.abs(np.sort(levels) - np.arange(count) / count).max() < 2 / count**0.5
        assert abs(np.corrcoef(levels[1:], levels[:-1])[0, 1]) < 4 / count**0.5
        assert len(np.unique(levels)) == count


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_stays_within_its_bounds_after_rounding(ex, dtype):
    one = DTYPES[dtype].type(1)
    gap = float(np.nextafter(one, one + one)) - 1
    low = 1 + gap / 4
    values = ex.read(ex.random.uniform(low, 1 + 3 * gap, 500, seed=0, dtype=dtype)).result()
    assert values.dtype == DTYPES[dtype]
    assert {*values.astype(float)} == {value for value in (1, 1 + gap, 1 + 2 * gap) if value >= low}


def test_creation_waits_for_after(cpu_ex, gate):
    ref, resolve = gate()
    made = [cpu_ex.ones(2, after=ref), cpu_ex.arange(2, after=ref), cpu_ex.random.normal(after=ref)]
    cpu_ex.arange(2).token.result()
    assert not any(tensor.token.done() for tensor in made)
    resolve()
    check(cpu_ex, made[1], [0, 1])


MISTAKES = {
    "zeros: shape .* has a negative size": lambda ex: ex.zeros(-1),
    "there is no worker 2": lambda ex: ex.ones(1, on=2),
    "300 out of bounds for int8": lambda ex: ex.full(1, 300, dtype="int8"),
    "fill_value must be a number": lambda ex: ex.full(1, None, dtype=float),
    "does not broadcast": lambda ex: ex.full(3, [1, 2]),
    "x must be a DenseTensor": lambda ex: tr.zeros_like(np.ones(2)),
    "step must not be 0": lambda ex: ex.arange(0, 1, 0),
    "stop must be finite": lambda ex: ex.arange(np.inf),
    "over the limit": lambda ex: ex.arange(0, 1e300, 1e-300),
    "at most 2 elements": lambda ex: ex.arange(3, dtype=bool),
    "-1 out of bounds for uint8": lambda ex: ex.arange(-1, 1, dtype="uint8"),
    "linspace: shape .* has a negative size": lambda ex: ex.linspace(0, 1, -1),
    "num must be an integer": lambda ex: ex.linspace(0, 1, 2.0),
    "200 out of bounds for int8": lambda ex: ex.linspace(0, 200, dtype="int8"),
    "high - low must be finite and not negative": lambda ex: ex.random.uniform(1, 0),
    "low must be a real number": lambda ex: ex.random.uniform((2, 3)),
    "float16 holds up to": lambda ex: ex.random.uniform(0, 1e5, dtype="float16"),
    "bfloat16 has no value": lambda ex: ex.random.uniform(1.001, 1.002, dtype="bfloat16"),
    "dtype must be one of": lambda ex: ex.random.normal(dtype=int),
    "scale must not be negative": lambda ex: ex.random.normal(0, -1),
    "seed must not be negative": lambda ex: ex.random.seed(-1),
    "seed must be an integer": lambda ex: ex.random.normal(seed=1.5),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_the_call(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex)
