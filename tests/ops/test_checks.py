"""A mistake raises at the call, says what is wrong, and leaves nothing behind."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tests.faults.simulation import simulated


@pytest.fixture
def t(cpu_ex):
    def zeros(*shape, dtype="float32", on=0):
        return cpu_ex.create_dn_tensor(shape=shape, dtype=dtype, on=on)

    dead = zeros(2, 3)
    cpu_ex.destroy_dn_tensor(dead)
    return SimpleNamespace(
        a=zeros(2, 3), square=zeros(2, 2), ints=zeros(2, 3, dtype="int32"), far=zeros(2, 3, on=1), dead=dead
    )


MISTAKES = [
    (lambda ex, t: ex.tensor_op("sub", t.a, t.a, t.a), "op must be one of add, mul"),
    (
        lambda ex, t: ex.tensor_op("add", np.ones(3), t.a, t.a),
        "input_1 must be a DenseTensor.*create_dn_tensor",
    ),
    (lambda ex, t: ex.tensor_op("add", t.a, None, t.a), "input_2 must be a DenseTensor"),
    (lambda ex, t: ex.tensor_op("sqrt", t.a, t.a, t.a), "Pass None"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a.T, t.a), r"input_2 is \(3, 2\).*\(2, 3\)"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a, t.a[0]), "does not broadcast"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.ints, t.a), "int32 and output is float32"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.far, t.a), r"on worker 1.*\.to\(0\)"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.dead, t.a), "ended by destroy_dn_tensor at .*test_checks.py"),
    (lambda ex, t: ex.tensor_op("sqrt", t.ints, None, t.ints), "needs a float dtype"),
    (lambda ex, t: ex.tensor_op("add", t.ints, t.ints, t.ints, beta=0.5), "whole numbers"),
    (lambda ex, t: ex.tensor_op("add", t.ints, t.ints, t.ints, beta=t.a[0, 0]), "whole numbers"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a, t.a, alpha_1="2"), "alpha_1 must be a real number"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a, t.a, alpha_1=10**400), "too large"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a, t.a, alpha_1=t.a), "0-d tensor"),
    (lambda ex, t: ex.tensor_op("add", t.a, t.a, t.a, after=[t.a]), r"Did you mean its \.token"),
    (lambda ex, t: ex.matmul(t.a, t.a, t.square), r"inner sizes must agree\. Did you mean rhs\.T"),
    (lambda ex, t: ex.matmul(t.a, t.a.T, t.a), r"out must be \(2, 2\), got \(2, 3\)"),
    (lambda ex, t: ex.matmul(t.a, t.a.T, t.ints[:, :2]), "Use a float dtype"),
    (lambda ex, t: ex.matmul(t.a[0, 0], t.a, t.a), "need a dimension"),
    (lambda ex, t: ex.matmul(t.a, t.a.T, t.square, lhs_scale=t.a[0]), "one for each row of lhs"),
    (lambda ex, t: ex.matmul(t.a, t.a.T, t.square, rhs_scale=t.a[:, :1]), "one for each column of rhs"),
    (lambda ex, t: ex.matmul(t.a, t.a.T, t.square, rhs_scale=t.ints[:, 0]), "must be float32"),
    (lambda ex, t: ex.topk(t.a, 4), "k is 4, but must be from 0 to 3"),
    (lambda ex, t: ex.topk(t.a, 1, axis=2), "no axis 2"),
    (lambda ex, t: ex.topk(t.a, 1, after=[3]), "tokens and ObjectRefs"),
    (lambda ex, t: ex.memcpy(t.a, t.ints), "neither casts nor broadcasts"),
    (lambda ex, t: ex.memcpy(t.a, np.ones(3, "float32")), "neither casts nor broadcasts"),
    (lambda ex, t: ex.memcpy(np.ones(3), t.a), r"ex\.read"),
    (lambda ex, t: ex.memcpy(t.far, t.dead), "ended by"),
    (lambda ex, t: ex.memcpy(t.far, t.a, after=["x"]), "tokens and ObjectRefs"),
    (lambda ex, t: ex.memset(t.ints, 2**31), "does not fit int32"),
    (lambda ex, t: ex.read(t.a.token), "Ops give tokens"),
    (lambda ex, t: ex.destroy_dn_tensor(t.dead), "ended by"),
    (lambda ex, t: ex.create_dn_tensor(), "needs data, or a shape"),
    (lambda ex, t: ex.create_dn_tensor(["a"]), "is not supported"),
    (lambda ex, t: ex.create_dn_tensor([1j], dtype="float32"), "float32 cannot hold complex numbers"),
    (lambda ex, t: ex.create_dn_tensor([[1], [2, 3]]), "cannot make a host array"),
    (lambda ex, t: ex.create_dn_tensor([300], dtype="int8"), "out of bounds"),
    (lambda ex, t: ex.create_dn_tensor(np.ma.array([1], mask=True)), "no mask"),
    (lambda ex, t: ex.create_dn_tensor([1], on=2), "no worker 2"),
    (lambda ex, t: ex.create_dn_tensor([1, 2], shape=3), "do not fill"),
    (lambda ex, t: ex.create_dn_tensor(ray.put([1]), shape=1), "shape= and dtype="),
    (lambda ex, t: ex.create_dn_tensor(t.a, copy=False, on=1), "stays on worker 0"),
    (lambda ex, t: ex.create_dn_tensor(t.a, dtype="int32"), "never cast"),
    (lambda ex, t: ex.create_dn_tensor(shape=(2, -3)), "negative"),
    (lambda ex, t: ex.create_dn_tensor(shape=(2.5,)), "made of integers"),
    (
        lambda ex, t: ex.create_dn_tensor(shape=(1 << 40, 1 << 40)),
        "over the limit of 281,474,976,710,656 bytes",
    ),
    (lambda ex, t: ex.create_dn_tensor(shape=(0, 10**5000)), "over the limit"),
    (lambda ex, t: ex.create_dn_tensor(shape=(1,) * 1_000_000), "over the limit of 32"),
    (lambda ex, t: ex.create_dn_tensor(shape=range(10**15)), "over the limit of 32"),
    (lambda ex, t: ex.call(3), "expected a function"),
    (lambda ex, t: ex.call(id, threading.Lock()), "an argument cannot be sent"),
    (lambda ex, t: ex.call(lambda: t.a), "Pass it to ex.call as an argument"),
    (lambda ex, t: ex.call(id, [t.a, t.far]), r"\.to\(0\)"),
    (lambda ex, t: ex.call(id, t.a, on=1), r"\.to\(1\)"),
    (lambda ex, t: ex.call(id, t.a, writes=[t.ints]), "not among the arguments"),
    (lambda ex, t: t.a.T.reshape(6, copy=False), r"Reshape tensor\.copy\(\)"),
    (lambda ex, t: t.a[2], "2 is out of range for axis 0"),
    (lambda ex, t: t.a[[0.5, 1]], "indices must be integers"),
    (lambda ex, t: t.a[1.0], "a view takes integers"),
    (lambda ex, t: t.a[(None,) * 40], "over the limit of 32"),
    (lambda ex, t: t.dead.T, "ended by"),
]


@pytest.mark.parametrize(("mistake", "text"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_raises_at_the_call_and_submits_nothing(cpu_ex, t, mistake, text):
    before = [queue.submitted for queue in cpu_ex._stream.client.pool.queues]
    with pytest.raises(tr.UsageError, match=text):
        mistake(cpu_ex, t)
    assert [queue.submitted for queue in cpu_ex._stream.client.pool.queues] == before


def test_another_executors_handles_and_tokens_are_refused(cpu_ex, t):
    with simulated(0, 3) as (other, _):
        x = other.create_dn_tensor(np.ones((2, 3), "float32"), on=2)
        for mistake in (
            lambda: cpu_ex.read(x),
            lambda: cpu_ex.memset(x, 1),
            lambda: cpu_ex.memcpy(t.a, x),
            lambda: cpu_ex.call(id, x),
            lambda: cpu_ex.call(id, x.token),
            lambda: cpu_ex.wait(x.token),
        ):
            with pytest.raises(tr.UsageError, match="another executor"):
                mistake()


@pytest.mark.parametrize(
    "arguments",
    [{"workers": 0}, {"workers": 1.5}, {"device": "gpu"}, {"memory_limit": "1GB"}, {"cache_dir": 3}],
)
def test_bad_executor_arguments_are_refused_before_anything_starts(arguments):
    with pytest.raises(tr.UsageError, match=next(iter(arguments))):
        tr.Executor(**arguments)
