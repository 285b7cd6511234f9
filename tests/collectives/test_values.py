"""Collectives between real workers give NumPy's values, along the tree and round the ring."""

import os

import numpy as np
import pytest

from tensorrelay._passes.reshard import builder
from tensorrelay_workers.protocol.dtypes import REALS
from tests.support.values import LAYOUTS, assert_close, awkward

FUNCTIONS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
REDUCTIONS = [("sum", "bfloat16"), ("prod", "int8"), ("min", "float32"), ("max", "uint64"), ("sum", "bool")]
if os.environ.get("TENSORRELAY_TEST_FULL"):
    REDUCTIONS = [(op, dtype) for op in FUNCTIONS for dtype in REALS]


@pytest.fixture(params=["tree", "ring"])
def _both(request, monkeypatch):
    if request.param == "ring":
        monkeypatch.setattr(builder, "SMALL_BYTES", -1)


both = pytest.mark.usefixtures("_both")


def spread(ex, arrays):
    return [ex.create_dn_tensor(array, on=on) for on, array in enumerate(arrays)]


def assert_hold(ex, tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_close(ex.read(tensor).result(60), np.asarray(array), ulps=1)


@pytest.mark.parametrize(("op", "dtype"), REDUCTIONS)
def test_a_reduction_follows_numpy_and_gives_everyone_the_same_bits(ex, op, dtype):
    hosts = [awkward(dtype, (67,), seed) for seed in range(2)]
    x = spread(ex, hosts)
    assert ex.all_reduce(x, op).result(60) is None
    with np.errstate(all="ignore"):
        assert_hold(ex, x, [FUNCTIONS[op](*hosts)] * 2)
    assert len({ex.read(each).result(60).tobytes() for each in x}) == 1


def test_any_and_all_combine_bools(cpu_ex):
    hosts = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    for op in ("any", "all"):
        x = spread(cpu_ex, hosts)
        cpu_ex.all_reduce(x, op)
        assert_hold(cpu_ex, x, [getattr(np, op)(hosts, 0)] * 2)


@both
def test_views_of_any_layout_are_reduced_and_broadcast_in_place(ex):
    hosts = [awkward("int32", (6, 6), seed) for seed in range(2)]
    x = spread(ex, hosts)
    for name in ("reversed", "column", "0-d", "empty"):
        cut = LAYOUTS[name]
        ex.all_reduce([cut(x[1]), cut(x[0].T)])
        cut(hosts[1])[...] = cut(hosts[0].T)[...] = cut(hosts[1]) + cut(hosts[0].T)
        assert_hold(ex, x, hosts)
        ex.broadcast([cut(x[0]), cut(x[1])], root=1)
        cut(hosts[0])[...] = cut(hosts[1])
        assert_hold(ex, x, hosts)


@both
@pytest.mark.parametrize(("axis", "cut"), [(0, 0), (-1, 2)])
def test_uneven_pieces_are_scattered_and_gathered_within_the_buffers_that_they_come_from(ex, axis, cut):
    hosts = [awkward("int32", (5, 7), seed) for seed in range(2)]
    x = spread(ex, hosts)
    keys = [np.s_[:cut], np.s_[cut:]] if axis == 0 else [np.s_[:, :cut], np.s_[:, cut:]]
    own = [each[key] for each, key in zip(x, keys, strict=True)]
    ex.reduce_scatter(own, x, axis=axis)
    ex.all_gather(x, own, axis)
    assert_hold(ex, x, [sum(hosts)] * 2)
    # Now each piece lies across the other's place.
    crossed = [each[::-1, ::-1][key] for each, key in zip(x, keys, strict=True)]
    ex.reduce_scatter(crossed, x, axis=axis)
    ex.all_gather(x, crossed, axis)
    assert_hold(ex, x, [sum(hosts) * 2] * 2)


@both
def test_all_to_all_takes_tensors_or_lists_and_works_in_place(ex):
    hosts = np.arange(24, dtype=np.int32).reshape(2, 4, 3)
    x = spread(ex, hosts)
    ex.all_to_all(x, x)
    assert_hold(ex, x, hosts.reshape(2, 2, 2, 3).swapaxes(0, 1).reshape(2, 4, 3))
    x, y = spread(ex, hosts), [ex.zeros((rows, 3), dtype="int32", on=on) for on, rows in enumerate((1, 7))]
    ex.all_to_all([[y[0][:1], y[0][1:]], [y[1][:3], y[1][3:]]], [[x[0][:1], x[0][1:]], [x[1][:0], x[1]]])
    assert_hold(ex, y, [hosts[0, :1], np.concatenate([hosts[0, 1:], hosts[1]])])


def test_one_participant_keeps_its_values_and_a_pending_result_is_launched(ex):
    host = np.arange(6, dtype=np.int32)
    x, y = ex.create_dn_tensor(host, on=1) + 1, ex.zeros(6, dtype="int32", on=1)
    ex.all_reduce([x])
    ex.broadcast([x])
    ex.all_gather([y], [x])
    ex.reduce_scatter([x], [y])
    assert_hold(ex, [x, y], [host + 1] * 2)


def test_tensors_of_over_a_chunk_pass_through_the_object_store(ex):
    host = np.arange(11_000_003, dtype=np.int32)
    x = spread(ex, [host, host[::-1]])
    ex.all_reduce(x)
    for each in x:
        assert (ex.read(each).result(60) == len(host) - 1).all()
    ex.memcpy(x[1], host)
    ex.broadcast(x, 1)
    assert (ex.read(x[0]).result(60) == host).all()
