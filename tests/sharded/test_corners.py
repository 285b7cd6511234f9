"""Where a split could show through: halos, keys, partial sums and errors."""

import threading

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import transfer
from tests.sharded.test_expressions import put
from tests.support.interpreter import interpreted

HOST = np.arange(48.0).reshape(12, 2, 2) ** 2 % 17


@pytest.fixture
def three():
    with interpreted(0, 3) as (ex, network):
        network.flakiness = 0
        yield ex


def upwind(u):
    u[1:] -= 0.5 * (u[1:] - u[:-1])
    u[:-1] = (u[1:] * 2).astype("float32")[:, ::-1]
    u[2:, 0] += u[:-2].sum(axis=1)
    return u


OFF_CENTRE = {
    "take": lambda u: np.take(u[2:], [2, 6, 9], 0),
    "take along": lambda u: np.take_along_axis(u[:-2], np.arange(10)[:, None, None], 0),
    "one-sided stencil": upwind,
    "mask": lambda u: put(u[2:], u[2:] > 4, 0),
    "beside a copy": lambda u: u[2:] * 2 + u[2:].copy(),
}


@pytest.mark.parametrize("name", OFF_CENTRE)
def test_a_slice_off_the_centre_of_a_halo_gives_numpys_result(many, name):
    found = OFF_CENTRE[name](many.shard(HOST, halo=2))
    np.testing.assert_array_equal(np.asarray(found), OFF_CENTRE[name](HOST.copy()))


KEYS = {
    "periodic boundary": lambda x: put(x, 0, x[-1]),
    "row by indices": lambda x: put(x, np.s_[0, [1, 0]], x[-1]),
    "mask and integer": lambda x: put(x, (x[:, 0, 0] > 4, 1), [7, 8]),
    "mask behind a slice": lambda x: put(x, np.s_[:, x.sum(axis=0) > 90], np.arange(12)[:, None]),
    "host mask with values": lambda x: put(x, np.arange(12) % 5 == 0, HOST[:3]),
    "spare axes": lambda x: put(x, [0, 11], HOST[None, :2]),
    "row by a replicated index": lambda x: x[11, x.sum(axis=0).argmax(axis=0)],
    "an array apart from an integer": lambda x: x[:, [0], ..., 0],
    "two arrays": lambda x: x[[0, 11, 5], [1, 0, 1]],
    "far shift": lambda x: put(x, np.s_[5:], x[:-5]),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_key_means_what_it_does_in_numpy_on_any_number_of_workers(many, name):
    np.testing.assert_array_equal(np.asarray(KEYS[name](many.shard(HOST))), KEYS[name](HOST.copy()))


@pytest.mark.parametrize(
    ("dtype", "values"), [("float16", [0.5, 0.25, 2049]), ("bool", [1, -1, 0]), ("float32", [1, 2, 3])]
)
def test_partial_sums_of_a_scatter_give_the_bits_of_one_worker(three, dtype, values):
    start, at = np.array([0, 1, -0.0]).astype(dtype), [0, 0, 1]
    ours = tr.scatter_add(three.replicate(start), three.shard(at), three.shard(values))
    alone = tr.scatter_add(three.create_dn_tensor(start), at, values)
    assert np.asarray(ours).tobytes() == np.asarray(alone).tobytes()


def test_a_sum_on_some_workers_reaches_a_target_on_all(three):
    at = three.from_shards([three.ones(2, dtype="int64", on=2), three.ones(1, dtype="int64", on=1)])
    sums, square = tr.scatter_add(three.replicate([0, 0]), at, 2), three.replicate(0)
    three.matmul(at, at, square)
    assert [np.asarray(copy).tolist() for copy in (*sums.shards, *square.shards)] == [[0, 6]] * 3 + [3] * 3


def test_no_other_threads_op_comes_between_the_uploads_to_replicas(three, monkeypatch):
    w, upload = three.replicate([1.0]), transfer.upload

    def double_if_let_in():
        if w._stream.lock.acquire(blocking=False):
            w._stream.lock.release()
            w.__imul__(2)

    def interrupted(*args):
        (thread := threading.Thread(target=double_if_let_in)).start()
        thread.join()
        return upload(*args)

    monkeypatch.setattr(transfer, "upload", interrupted)
    three.memcpy(w, [5.0])
    assert [float(copy) for copy in w.shards] == [5, 5, 5]


@pytest.mark.parametrize("where", [{}, {"shard": 0}])
def test_a_tensor_full_of_an_array_fails_with_its_after(three, where):
    passed, failed = three.zeros(1).token, tr.take(three.zeros(1), three.full(1, 7)).token
    assert np.asarray(three.full((3, 2), [1, 2], after=passed, **where)).tolist() == [[1, 2]] * 3
    with pytest.raises(tr.OpError, match="index 7"):
        three.full((3, 2), [1, 2], after=failed, **where).token.result()


ERRORS = [
    ("x must be a DenseTensor", lambda ex, x, at: tr.take(HOST, at, 0)),
    ("x must be a DenseTensor", lambda ex, x, at: tr.bincount([0] * 12, at, 3)),
    ("axis must be an integer", lambda ex, x, at: tr.sort(x.to(0), axis=at)),
    ("must be a list or tuple", lambda ex, x, at: tr.stack(x)),
    (r"is \(12, 2, 2\) and arrays\[1\] is \(11, 2, 2\)", lambda ex, x, at: tr.stack([x, x[1:]])),
    (r"got float64 \(12, 2, 2\)", lambda ex, x, at: tr.bincount(x, minlength=3)),
    (r"x is \(12, 2, 2\)", lambda ex, x, at: tr.cumulative_sum(x)),
    (r"got shape \(12,\)", lambda ex, x, at: at.mT),
    (r"mask is \(3,\).*\(12,\)", lambda ex, x, at: x[np.ones(3, bool)]),
    ("got None", lambda ex, x, at: put(x, x > 0, None)),
    ("x is bool and cannot", lambda ex, x, at: tr.scatter_add(ex.replicate([True]), at, 0.5)),
    ("was ended", lambda ex, x, at: [ex.destroy_dn_tensor(x), tr.zeros_like(x)]),
]


@pytest.mark.parametrize(("message", "call"), ERRORS)
def test_an_error_speaks_of_the_whole_tensor_and_of_a_remedy_that_helps(three, message, call):
    with pytest.raises(tr.UsageError, match=message):
        call(three, three.shard(HOST), three.shard([0] * 12))
