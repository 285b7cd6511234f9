"""Collectives keep the rules of any op, between real workers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tests.support.usage import baseline


def ones(ex, shape=4):
    return [ex.create_dn_tensor(np.ones(shape, np.int32), on=on) for on in range(2)]


def test_threads_that_issue_collectives_in_opposite_orders_do_not_deadlock(cpu_ex):
    x, y = ones(cpu_ex), ones(cpu_ex, 300_000)

    def issue(first, second):
        for _ in range(10):
            cpu_ex.wait(cpu_ex.all_reduce(first), cpu_ex.all_reduce(second)).result(60)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(issue, [x, y[::-1]], [y, x[::-1]]))
    assert all((cpu_ex.read(each).result(60) == 2**20).all() for each in x + y)


def test_a_collective_behind_a_gate_delays_no_other(ex, gate):
    x, y, (closed, resolve) = ones(ex), ones(ex), gate()
    held = ex.all_reduce(x, after=[closed])
    ex.all_reduce(y).result(60)
    assert ex.read(y[1]).result(60).tolist() == [2] * 4
    assert not any(token.done() for token in (held, x[0].token, x[1].token))
    resolve()
    assert ray.get(held.ref, timeout=60) is None
    assert ex.read(x[1]).result(60).tolist() == [2] * 4


def test_a_failed_input_fails_every_participant_and_a_whole_write_clears_it(ex):
    before, x = baseline(ex), ones(ex)
    ex.call(lambda _: 1 / 0, x[1], writes=[x[1]])
    for token in (ex.all_reduce(x), x[0].token, x[1].token):
        with pytest.raises(tr.OpError, match="ZeroDivisionError"):
            token.result(60)
    ex.recover(x[0])
    ex.broadcast(x)
    assert ex.read(x[1]).result(60).tolist() == [1] * 4
    assert baseline(ex).live_bytes == before.live_bytes + 32


@pytest.mark.slow
def test_a_killed_worker_fails_every_participant_and_its_replacement_takes_part(cluster, gate):
    with tr.Executor(2, device="cpu") as ex:
        x, (closed, _) = ones(ex), gate()
        ex.all_reduce(x).result(60)
        tokens = [ex.all_reduce(x[::-1], after=[closed]), x[0].token, x[1].token]
        ex.stats().result(60)
        os.kill(ex.workers[1].pid, signal.SIGKILL)
        for token in (*tokens, ex.all_reduce(x)):
            with pytest.raises(tr.WorkerLostError, match="worker 1"):
                token.result(60)
        y = ones(ex)
        ex.all_reduce(y)
        assert [ex.read(each).result(60).tolist() for each in y] == [[2] * 4] * 2


MISTAKES = {
    "must be a list with an entry for each worker involved, got DenseTensor": lambda ex, a, b: ex.all_reduce(
        a
    ),
    "got none": lambda ex, a, b: ex.broadcast([]),
    "each of tensors must be a DenseTensor, got ndarray": lambda ex, a, b: ex.all_reduce([a, np.ones(4)]),
    r"a worker of their own, got workers \[0, 0\]": lambda ex, a, b: ex.all_reduce([a, a]),
    r"tensors\[1\] is int32 \(2,\) and tensors\[0\] is int32 \(4,\)": lambda ex, a, b: ex.all_reduce(
        [a, b[:2]]
    ),
    "op must be one of sum, .* got 'mean'": lambda ex, a, b: ex.all_reduce([a, b], "mean"),
    "'any' takes bool tensors": lambda ex, a, b: ex.reduce_scatter([a[:2], b[2:]], [a, b], "any"),
    "from 0 to 1, got 2": lambda ex, a, b: ex.broadcast([a, b], 2),
    "is a broadcast view": lambda ex, a, b: ex.all_reduce([tr.broadcast_to(a[:1], (4,)), b]),
    "got 1 for 2": lambda ex, a, b: ex.all_gather([a], [a, b]),
    "same order of workers": lambda ex, a, b: ex.all_gather([a, b], [b[:2], a[:2]]),
    "the inputs, joined along axis 0, must make": lambda ex, a, b: ex.all_gather([a, b], [a, b]),
    "has no axis 1": lambda ex, a, b: ex.all_gather([a, b], [a[:2], b[2:]], 1),
    "does not split evenly in 2": lambda ex, a, b: ex.all_to_all([a[:3], b[:3]], [a, b]),
    "must be 2 tensors on one worker": lambda ex, a, b: ex.all_to_all([[a, b], [a, b]], [a, b]),
    r"outputs\[0\]\[0\] is int32 \(1,\)": lambda ex, a, b: ex.all_to_all([a[:2], b[:2]], [a, b]),
    "Did you mean its .token": lambda ex, a, b: ex.all_reduce([a, b], after=[a]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_at_the_call_and_submits_nothing(cpu_ex, message):
    x = ones(cpu_ex)
    tokens = [each.token for each in x]
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex, *x)
    assert [each.token for each in x] == tokens
