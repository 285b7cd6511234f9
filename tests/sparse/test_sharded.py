"""Matrices that are split by rows, on a simulated cluster."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp

import tensorrelay as tr
from tests.sparse.matrices import FORMATS, assert_identical, banded, numbers, sampled, untidy
from tests.support.interpreter import interpreted

WORKERS = (1, 2, 3, 5)


def same(ex, tensor, expected):
    np.testing.assert_array_equal(ex.read(tensor).result(), expected, strict=True)


def hosts():
    far = sp.csr_array(np.fliplr(np.eye(13)))
    return [*map(untidy, FORMATS), banded(101), far, untidy("csr", (3, 4), count=5), sp.csr_array((4, 2))]


def placed(ex, host, axis):
    return ex.replicate(host) if axis is None else ex.shard(host, axis=axis)


@pytest.mark.parametrize("workers", WORKERS)
def test_products_do_not_depend_on_the_number_of_workers(workers):
    with interpreted(workers, workers) as (ex, _):
        for host in hosts():
            a, (m, n) = ex.shard(host), host.shape
            assert (a.shape, a.nnz, a.format, a.worker) == (host.shape, host.nnz, host.format, None)
            assert_identical(ex.read(a).result(), host)
            b, c = numbers((n, 3), seed=1), numbers((m, 3), seed=2)
            for axis in (0, None):
                y = ex.shard(c[:, 0])
                ex.spmv(a, placed(ex, b[:, 0], axis), y, alpha=2, beta=-1)
                same(ex, y, 2 * (host @ b[:, 0]) - c[:, 0])
                same(ex, a @ placed(ex, b, axis), host @ b)
            out = ex.shard(np.full_like(c, np.nan))
            ex.spmm(a, ex.shard(b.T, axis=1), out, transpose_b=True)
            same(ex, out, host @ b)

            for axis, beta in itertools.product((0, None), (0, 3)):
                out = placed(ex, b if beta else np.full_like(b, np.nan), axis)
                ex.spmm(a, placed(ex, c, 0 if beta else None), out, alpha=2, beta=beta, transpose_a=True)
                for each in out.shards if axis is None else [out]:
                    same(ex, each, 2 * (host.T @ c) + beta * b)

            ex.sddmm(ex.shard(c), ex.shard(b.T, axis=1), a, beta=2)
            ex.sddmm(ex.replicate(c.T), ex.shard(b), a, beta=1, transpose_a=True, transpose_b=True)
            assert_identical(ex.read(a).result(), sampled(host, c @ b.T, 2, 2))
            ex.destroy_sp_mat(a).result()


def test_the_input_may_be_the_output_or_be_split_anywhere():
    host, x = banded(90), numbers(90)
    with interpreted(0, 3) as (ex, _):
        a, y = ex.shard(host), ex.shard(x)
        ex.spmv(a, y, y)
        ex.spmv(a, y, y, transpose_a=True, beta=1)
        same(ex, y, host.T @ (host @ x) + host @ x)
        same(ex, a @ x, host @ x)
        cuts = zip(np.split(x, [31, 31]), (0, 2, 1), strict=True)
        uneven = ex.from_shards([ex.create_dn_tensor(part, on=worker) for part, worker in cuts], 0)
        same(ex, a @ uneven, host @ x)
        ex.spmv(a, ex.shard(x), uneven, transpose_a=True)
        same(ex, uneven, host.T @ x)


@pytest.mark.parametrize(
    ("large", "given", "out"), [(1e5, "float32", "float16"), (1e9, "float64", "float32")]
)
def test_the_workers_shares_of_a_transposed_product_are_summed_before_they_are_rounded(large, given, out):
    host = sp.csr_array(np.array([[large + 1, 2], [-large, 3]], given))
    with interpreted(0, 2) as (ex, _):
        for axis, beta in ((0, 0), (None, 2)):
            y = placed(ex, np.ones(2, out), axis)
            ex.spmv(ex.shard(host), ex.shard(np.ones(2, given)), y, beta=beta, transpose_a=True).result()
            same(ex, y, np.array([1, 5], out) + beta)


def test_a_banded_matrix_moves_only_its_halo():
    with interpreted(0, 3) as (ex, _):
        a, x = ex.shard(banded(300)), ex.shard(numbers(300))
        same(ex, a @ x, banded(300) @ numbers(300))
        assert [each.sent_bytes // x.dtype.itemsize for each in ex.stats().result().workers] == [2, 3, 1]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_product_takes_its_dense_operands_in_any_placement(is_sharded):
    host, values = banded(6), np.arange(36.0).reshape(6, 6) % 7
    with interpreted(0, 3) as (ex, _):
        places = [
            ex.shard,
            ex.replicate,
            ex.create_dn_tensor,
            lambda x: ex.shard(x, 1),
            lambda x: ex.from_shards([ex.create_dn_tensor(x[:1], on=2), ex.create_dn_tensor(x[1:], on=0)]),
        ]
        for first, second in itertools.product(places, repeat=2):
            a, b = (ex.shard if is_sharded else ex.create_sp_mat)(host), first(values)
            for flip_a, flip_b, beta in (
                (False, False, 0),
                (False, True, 2),
                (True, False, 2),
                (True, True, 0),
            ):
                ex.spmm(a, b, c := second(values), beta=beta, transpose_a=flip_a, transpose_b=flip_b)
                same(ex, c, (host.T if flip_a else host) @ (values.T if flip_b else values) + beta * values)
            ex.sddmm(b, second(values), a)
            assert np.array_equal(ex.read(a).result().data, (values @ values)[host.tocoo().coords])


def test_cancelling_a_sharded_product_cancels_every_part():
    with interpreted(0, 3) as (ex, _):
        a, x, y = ex.shard(banded(30)), ex.shard(numbers(30)), ex.shard(np.ones(30))
        ex.synchronize().result()
        assert ex.spmv(a, x, y).cancel()
        for part in y.shards:
            with pytest.raises(tr.OpCancelledError):
                ex.read(part).result()
        ex.recover(y)
        same(ex, y, np.ones(30))


def test_a_sharded_product_runs_on_every_back_end(ex):
    for host in (banded(101), untidy("coo", (101, 101), count=400)):
        a, x = ex.shard(host), numbers(101)
        y = a @ ex.shard(x)
        same(ex, y, host @ x)
        ex.spmv(a, y, y, transpose_a=True)
        same(ex, y, host.T @ (host @ x))
