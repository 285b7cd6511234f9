"""Complex tensors through the driver: real kernels on each device, and every placement in the interpreter."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import elementwise
from tests.support.device import assert_same_bits, sample
from tests.support.interpreter import interpreted
from tests.support.values import awkward

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def three():
    with interpreted(workers=3) as (ex, network):
        network.flakiness = 0
        yield ex
        ex.synchronize().result()


def close(tensor, expected):
    actual = np.asarray(tensor)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, 1e-4 if expected.real.dtype == "float32" else 1e-12)


def test_reductions_merge_the_parts_of_split_tensors(ex):
    host = sample("complex128", (9, 20))
    x = ex.shard(host)
    for axis in None, 1:
        close(tr.sum(x, axis), host.sum(axis))
    close(tr.prod(x, 0), host.prod(0))
    close(tr.max(x, 0), host.max(0))


def test_products_go_to_the_library_even_with_nothing_to_sum(ex):
    a, b = sample("complex128", (2, 5, 6)), sample("complex128", (6, 3), 1)
    x, y = ex.create_dn_tensor(a), ex.create_dn_tensor(b)
    close(x @ y, a @ b)
    close(x[0, ::-1] @ y[:, 1], a[0, ::-1] @ b[:, 1])
    close(x[..., :0] @ y[:0], a[..., :0] @ b[:0])
    out = ex.create_dn_tensor(a @ b)
    ex.matmul(x, y, out, alpha=2, beta=-3)
    ex.matmul(x[..., :0], y[:0], out, beta=2)
    close(out, -2 * (a @ b))


def test_indices_move_and_add_both_parts(ex):
    host, picks = sample("complex128", (6, 3)), np.array([5, 0, 5, 2])
    x = ex.shard(host)
    tr.scatter_add(x, picks, x[picks])
    np.add.at(host, picks, host[picks])
    close(tr.cumulative_sum(x, 1), host.cumsum(1))


def test_a_replay_takes_complex_scalars_and_stops_at_an_imaginary_flag(ex):
    z = ex.full((), complex(-0.0, -0.0))
    count = ex.create_dn_tensor(np.array(0j))
    with ex.capture() as graph:
        count += 1j
        z[...] = tr.where(count == 3j, 2j, z)
    assert graph.replay(10, until=z).result() == 3


def test_a_loop_whose_complex_scalar_changes_is_replayed_with_each_value(three):
    host = sample("complex64", 7)
    x = three.shard(host)
    for step in range(60):
        turn = complex(np.cos(step), np.sin(step))
        x, host = (turn * each + 0.5 - step * 1j for each in (x, host))
    close(x, host)


@pytest.mark.parametrize("axis", [0, 1])
def test_composites_agree_with_numpy_along_and_across_the_split(three, axis):
    host, real = sample("complex64", (2, 5)), sample("float64", (5, 2))
    x = three.shard(host)
    for name in "sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all":
        close(getattr(tr, name)(x, axis), getattr(np, name)(host, axis))
    close(tr.vecdot(x, x[::-1], axis=axis), np.vecdot(host, host[::-1], axis=axis))
    close(tr.cumulative_sum(x, axis), host.cumsum(axis))
    close(tr.concat([x, tr.real(x)], axis), np.concatenate([host, host.real], axis))
    close(x.T @ x if axis else x @ real, host.T @ host if axis else host @ real)


def test_a_sort_is_lexical_with_nans_last(three):
    host = awkward("complex128", 200)
    np.testing.assert_array_equal(np.asarray(tr.argsort(three.shard(host))), np.argsort(host, stable=True))


def test_fills_keep_both_parts(three):
    x = three.full((4, 2), 1 - 2j, shard=0)
    x[0], x[1], x[2, 1] = 3, complex(-0.0, np.inf), np.complex64(5j)
    expected = [[3, 3], [complex(-0.0, np.inf)] * 2, [1 - 2j, 5j], [1 - 2j] * 2]
    assert_same_bits(np.asarray(x), np.array(expected))


def test_replicas_that_differ_in_an_imaginary_part_are_caught(three):
    x = three.replicate(np.zeros(3, complex))
    for at, shard in enumerate(x.shards):
        shard[1] = at * 1j
    with pytest.raises(tr.OpError, match="differ"):
        np.asarray(x + 1)
    three.recover(x)


def test_a_cast_to_a_real_dtype_warns(three):
    x = three.shard(np.array([1 + 2j, 3j]))
    with pytest.warns(np.exceptions.ComplexWarning, match="discards"):
        close(tr.astype(x, "float32"), np.array([1, 0], "float32"))


@pytest.mark.parametrize(
    "call",
    [
        lambda ex, x: tr.softmax(x),
        lambda ex, x: tr.erf(x),
        lambda ex, x: tr.floor(x),
        lambda ex, x: tr.quantize(x, axis=0),
        lambda ex, x: ex.topk(x, 1),
        lambda ex, x: ex.tensor_op("add", x, x, x),
        lambda ex, x: ex.matmul(tr.real(x), x, x),
        lambda ex, x: ex.matmul(x, x, x.T),
        lambda ex, x: tr.scatter_add(tr.real(x), [0], x[:1]),
        lambda ex, x: elementwise.apply("complex", "complex", x, x),
    ],
)
def test_an_op_for_real_numbers_says_so(three, call):
    with pytest.raises(tr.UsageError, match="complex"):
        call(three, three.create_dn_tensor(np.ones((2, 2), complex)))
