"""Making, copying, filling and reading tensors."""

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_travels_through_both_workers_unchanged(ex, dtype):
    for shape in [(), (0, 3), (3, 5), (600, 500)]:
        host = np.random.default_rng(0).integers(0, 9, shape).astype(DTYPES[dtype])
        back = ex.read(ex.create_dn_tensor(host).to(1)).result(60)
        assert (back.dtype, back.shape, back.tobytes()) == (host.dtype, host.shape, host.tobytes())
        assert back.flags.writeable


@pytest.mark.parametrize("size", [6, 600])
@pytest.mark.parametrize("copy", [True, False])
def test_byte_order_and_memory_order_do_not_matter(ex, size, copy):
    host = np.arange(size * size, dtype="float32").reshape(size, size)
    for variant in (host.astype(">f4"), np.asfortranarray(host), np.repeat(host, 2, 1)[:, ::2]):
        np.testing.assert_array_equal(
            ex.read(ex.create_dn_tensor(variant, copy=copy)).result(), host, strict=True
        )


@pytest.mark.parametrize("size", [4, 100_000])
def test_host_data_is_taken_as_it_was_at_the_call(ex, gate, size):
    ref, resolve = gate()
    host = np.ones(size)
    x, y = ex.create_dn_tensor(host, after=[ref]), ex.create_dn_tensor(shape=size, dtype=float)
    ex.memcpy(y, host, after=[ref])
    summed = ex.call(np.sum, host, after=[ref])
    host[:] = 2
    resolve()
    assert ex.read(x).result(60).sum() == ex.read(y).result(60).sum() == summed.result(60) == size


def test_a_read_is_a_snapshot(ex):
    x = ex.create_dn_tensor(np.ones(100_000))
    first = ex.read(x)
    ex.memset(x, 2)
    first.result()[0] = 5
    assert (first.result()[1], ex.read(x).result()[0]) == (1, 2)


def test_creation_casts_and_reshapes_host_data_and_defaults_to_float32_zeros(ex):
    x = ex.create_dn_tensor([1, 2, 3, 4], shape=(2, -1), dtype="bfloat16")
    assert ex.read(x).result().tolist() == [[1, 2], [3, 4]]
    np.testing.assert_array_equal(
        ex.read(ex.create_dn_tensor(shape=3)).result(), np.zeros(3, "float32"), strict=True
    )


def test_a_copy_is_dense_and_stays_on_its_sources_worker(ex):
    x = ex.create_dn_tensor(np.arange(6).reshape(2, 3), on=1)
    y = ex.create_dn_tensor(x.T, shape=6)
    ex.memset(x, 0)
    assert (y.worker, y.strides, ex.read(y).result().tolist()) == (1, (1,), [0, 3, 1, 4, 2, 5])


def test_a_ref_that_holds_something_else_fails_the_tensor(ex):
    x = ex.create_dn_tensor(ray.put(np.ones((2, 3))), shape=(3, 2), dtype="float64")
    with pytest.raises(tr.OpError, match=r"holds float64 \(2, 3\).*declared as float64 \(3, 2\)"):
        ex.read(x).result(60)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint64", 2**64 - 1),
        ("int8", -128),
        ("bool", True),
        ("float16", -0.0),
        ("bfloat16", 1.5),
        ("float64", np.inf),
    ],
)
def test_memset_stores_the_exact_value(ex, dtype, value):
    x = ex.create_dn_tensor(shape=5, dtype=dtype)
    ex.memset(x, value)
    assert ex.read(x).result().tobytes() == np.full(5, value, DTYPES[dtype]).tobytes()
