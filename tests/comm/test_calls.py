"""Ray's calls, which carry workers' messages where no direct channel can."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._ops import transfer
from tensorrelay._passes.reshard import builder
from tensorrelay_workers.comm import calls
from tensorrelay_workers.protocol import payload
from tensorrelay_workers.protocol.host import Unreachable
from tensorrelay_workers.runtime import patterns, schedule
from tests.faults.simulation import simulated


def test_small_messages_to_one_peer_share_a_call(ends):
    a, b = ends(2, "calls")
    thaw = b.freeze()
    for step in range(50):
        a.send(b, step, bytes([step]))
    thaw()
    assert [b.receive(a, step) for step in range(50)] == [[bytes([step])] for step in range(50)]
    assert [*map(len, a.calls_made)] == [1] * calls.OPEN_CALLS + [50 - calls.OPEN_CALLS]


def test_a_large_copy_goes_in_chunks_with_several_but_few_in_flight():
    limits = {
        transfer: {"INLINE_BYTES": 0},
        payload: {"INLINE_BYTES": 0},
        builder: {"SMALL_BYTES": 0},
        patterns: {"CHUNK_BYTES": 256},
    }
    with simulated(0, 2, limits=limits) as (ex, network):
        network.flakiness, host = 0, np.arange(4096, dtype=np.int32)
        x = ex.create_dn_tensor(host)
        network.run()
        y, most = x.to(1), 0
        while network.step():
            most = max(most, len(network.stored))
        assert 1 < most <= 2 * schedule.WINDOW
        result = ex.read(y)
        network.run()
        np.testing.assert_array_equal(result.result(0), host)


def test_a_channel_that_stays_down_fails_a_copy_but_not_an_after():
    with simulated(0, 2) as (ex, network):
        cut = network.workers[0]
        cut.send = lambda _, __, then: cut.post(lambda: then(None, Unreachable("no route")))
        x = ex.create_dn_tensor([1])
        copy, later = x.to(1), ex.create_dn_tensor([2], on=1, after=[x.token])
        network.run()
        with pytest.raises(tr.OpError, match=r"worker 0 cannot reach worker 1.*no route"):
            copy.token.result(0)
        assert later.token.result(0) is None
        assert not any(queue.lost for queue in ex._stream.client.pool.queues)
