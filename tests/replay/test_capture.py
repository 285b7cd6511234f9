"""What the driver makes of a capture, on a simulated cluster."""

import threading

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay_workers.protocol import messages
from tensorrelay_workers.runtime.replay import Replay
from tests.support.interpreter import interpreted


@pytest.fixture
def sim():
    with interpreted(workers=2) as pair:
        yield pair


@pytest.fixture
def ex(sim):
    return sim[0]


def test_a_replay_costs_one_small_instruction_a_worker_whatever_the_ops_and_iterations(sim, monkeypatch):
    ex, network = sim
    a, b = ex.zeros(4, dtype="int32"), ex.ones(4, dtype="int32", on=1)
    with ex.capture() as graph:
        for _ in range(50):
            ex.all_reduce([a, b], "max")
    graph.replay().result()
    network.run()
    sent = {}

    def spy(process, message):
        batch = messages.decode(messages.Batch, message)
        sent.update(((process.name, op_id), len(message)) for op_id in batch.op_ids if op_id)

    monkeypatch.setattr(network, "on_batch", spy)
    assert graph.replay(times=20).result() == 20
    assert len(sent) == 2
    assert max(sent.values()) < 100


def test_temporaries_share_memory_by_liveness_and_go_with_the_graph(ex):
    x = ex.ones(1000)
    with ex.capture() as graph:
        y = x
        for _ in range(20):
            y = (y + 1)[::-1]
        x[...] = y
        del y
    graph.replay(times=2)
    np.testing.assert_array_equal(x, np.full(1000, 41))
    stats = ex.stats().result()
    assert (stats.live_bytes, stats.launches) == (3 * 8000, 1 + 2 * 21)
    del graph
    assert ex.stats().result().live_bytes == 8000


def test_a_tensor_made_in_the_capture_starts_each_iteration_afresh(ex):
    total = ex.zeros(3)
    with ex.capture() as graph:
        own = ex.create_dn_tensor(shape=(3,), dtype="float64")
        own[1:] += 1
        total += own
    graph.replay(times=3)
    np.testing.assert_array_equal(total, [0, 3, 3])


def test_dropping_a_captured_input_is_an_error_that_says_so(ex):
    r, p = ex.ones(3), ex.ones(3)
    with (
        pytest.raises(tr.UsageError, match=r"add at .*test_capture.py.*dropped.*p\[\.\.\.\] ="),
        ex.capture(),
    ):
        p, r = r + 1, None
    r, p = ex.ones(3), ex.ones(3)
    with ex.capture() as graph:
        p[...] = r + p
    r = ex.zeros(3)
    with pytest.raises(tr.UsageError, match=r"replay: .* has been dropped"):
        graph.replay()


def test_rebinding_is_noticed_though_another_graph_keeps_the_tensor(ex):
    r = ex.ones(3)
    with ex.capture() as start:
        p = r * 2
    with ex.capture() as fed:
        q = p + 1
    with pytest.raises(tr.UsageError, match="rebound"), ex.capture():
        p = r + p
    start.replay()
    fed.replay()
    np.testing.assert_array_equal(q, [3, 3, 3])


def test_a_host_operand_is_held_once_unless_the_graph_writes_or_keeps_it(ex):
    host, x = np.arange(1000.0), ex.zeros(1000)
    with ex.capture() as graph:
        x += host
    graph.replay(times=2)
    assert ex.stats().result().live_bytes == 2 * host.nbytes
    with ex.capture() as graph:
        kept, written = ex.create_dn_tensor(host), ex.create_dn_tensor(host)
        written[1:] += host[1:]
        x += written
        del written
    graph.replay(times=2)
    np.testing.assert_array_equal([np.asarray(x), np.asarray(kept)], [6 * host, host])


def test_a_replay_does_not_trust_the_pace_of_an_earlier_one(ex, monkeypatch):
    x, intervals, interval = ex.zeros(3), [], Replay._interval
    monkeypatch.setattr(
        Replay,
        "_interval",
        lambda self, iterations: intervals.append(iterations) or interval(self, iterations),
    )
    with ex.capture() as graph:
        x += 1
    for _ in range(2):
        graph.replay(times=5).result()
    assert intervals == [1, 4, 1, 4]


@pytest.mark.parametrize(
    "refused",
    [
        lambda ex, x: ex.read(x),
        lambda ex, x: bool(x.sum() > 0),
        lambda ex, x: np.asarray(ex.replicate(x)),
        lambda ex, x: ex.call(print, x),
        lambda ex, x: ex.create_object(list),
        lambda ex, x: ex.random.normal(size=3),
        lambda ex, x: ex.synchronize(),
        lambda ex, x: ex.stats(),
        lambda ex, x: ex.recover(x),
        lambda ex, x: ex.save("nowhere", {"x": x}),
        lambda ex, x: ex.restore("nowhere"),
        lambda ex, x: ex.capture().__enter__(),
    ],
)
def test_what_cannot_be_captured_is_refused_at_that_line_and_the_rest_stands(ex, refused):
    x = ex.zeros(3)
    with ex.capture() as graph:
        x += 1
        with pytest.raises(tr.UsageError, match="cannot be captured"):
            refused(ex, x)
    graph.replay(times=2)
    np.testing.assert_array_equal(x, [2, 2, 2])


def test_nothing_of_a_capture_can_be_used_before_a_replay(ex):
    x = ex.ones(3)
    with ex.capture() as graph:
        y = x + 1
        token = ex.memset(x, 5, after=y.token)
        for use in token.result, token.cancel, lambda: token.ref, ex.wait(token).result:
            with pytest.raises(tr.UsageError, match="was captured"):
                use()
        with pytest.raises(tr.UsageError, match="do not nest"):
            graph.replay()
    with ex.capture() as second:
        z = y * 2
    assert not token.done()
    with pytest.raises(tr.UsageError, match="was captured"):
        ex.memset(x, 0, after=token)
    for use in lambda: ex.read(y), lambda: y + 1, lambda: ex.memset(y, 0), second.replay:
        with pytest.raises(tr.UsageError, match="has no values until"):
            use()
    graph.replay()
    second.replay()
    np.testing.assert_array_equal(z, [4, 4, 4])


def test_a_capture_that_raises_leaves_no_trace(ex):
    x, graph = ex.ones(3), ex.capture()

    def fail():
        with graph:
            x[...] = x * 2
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    with pytest.raises(tr.UsageError, match="without an error"):
        graph.replay()
    np.testing.assert_array_equal(x + 1, [2, 2, 2])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (lambda x, y: {"times": -1}, "times must be"),
        (lambda x, y: {"times": 1.5}, "times"),
        (lambda x, y: {"until": True}, "0-d tensor"),
        (lambda x, y: {"until": x}, "0-d tensor"),
        (lambda x, y: {"until": y}, "no captured op writes until"),
    ],
)
def test_a_replay_checks_its_arguments(ex, arguments, text):
    x, y = ex.ones(3), ex.ones(())
    with ex.capture() as graph:
        x += y
    with pytest.raises(tr.UsageError, match=text):
        graph.replay(**arguments(x, y))


def test_what_a_captured_op_comes_after_holds_back_the_replay(sim):
    ex, network = sim
    x, (ref, resolve) = ex.zeros(3), network.gate()
    with ex.capture() as graph:
        ex.memset(x, 1, after=ref)
    token = graph.replay()
    network.run()
    assert not token.done()
    resolve(None)
    np.testing.assert_array_equal(x, [1, 1, 1])


def test_another_threads_ops_run_and_are_not_captured(ex):
    x, y, made = ex.zeros(3), ex.zeros(3), []

    def meanwhile():
        made.append(x + 10)
        y[...] = y + 1
        ex.synchronize().result()

    with ex.capture() as graph:
        pending = x + 1
        thread = threading.Thread(target=meanwhile)
        thread.start()
        thread.join()
        x[...] = pending + made[0]
    graph.replay(times=2)
    np.testing.assert_array_equal([np.asarray(x), np.asarray(y)], [[22] * 3, [1] * 3])


@pytest.mark.parametrize(("source", "first", "expected"), [(1, "Pack", [4, 1]), (0, "Receive", [1, 1])])
def test_a_send_goes_ahead_of_a_receive_unless_it_needs_it(sim, source, first, expected):
    ex, network = sim
    here, there = ex.create_dn_tensor([1, 2]), ex.create_dn_tensor([3, 4], on=1)
    with ex.capture() as graph:
        ex.memcpy(there[0, ...], here[0, ...])
        ex.memcpy(here[1, ...], there[source, ...])
    graph.replay().result()
    assert [int(here[1]), int(there[0])] == expected
    (recording,) = network.workers[1].worker.store.recordings.values()
    assert type(recording.stages[0].actions[0]).__name__ == first
