"""The channel between workers of different nodes."""

import socket
import threading
import tracemalloc

import numpy as np
import pytest

from tensorrelay._ops import transfer
from tensorrelay._passes.reshard import builder
from tensorrelay_workers.comm import connection, dialler
from tensorrelay_workers.protocol.collective import Loan
from tensorrelay_workers.runtime import mover, patterns
from tests.comm.rig import COLLECTIVE, End, descriptors, eventually, noise
from tests.faults.simulation import simulated

LARGE = 32 << 20
"""More than the sockets' buffers hold."""


def cut(one, other):
    for each in one.connections(other):
        each._socket.shutdown(socket.SHUT_RDWR)


def test_no_port_is_open_until_a_peer_has_a_message_and_that_does_not_wait_for_the_connection(ends):
    a, b = ends(2, "tcp", connected=False)
    assert a.gateway._switchboard._listeners == b.gateway._switchboard._listeners == {}
    a.send(b, 0, b"first")
    assert b.receive(a, 0) == [b"first"]
    eventually(lambda: a.connections(b) and b.connections(a))
    a.send(b, 1, b"there")
    b.send(a, 1, b"back")
    assert (b.receive(a, 1), a.receive(b, 1)) == ([b"there"], [b"back"])
    assert (len(a.calls_made), b.calls_made, a.gateway._switchboard._listeners) == (1, [], {})


def test_two_that_dial_each_other_at_once_send_on_one_connection(ends):
    a, b = ends(2, "tcp", connected=False)
    thaws = [end.freeze() for end in (a, b)]
    for one, other in (a, b), (b, a):
        one.host.post(one.channels._routes[other.index].dialler.dial)
    for thaw in thaws:
        thaw()
    eventually(lambda: len(a.connections(b)) == len(b.connections(a)) == 2)
    assert a.connections(b)[0]._socket.getsockname() == b.connections(a)[0]._socket.getpeername()


def test_a_lent_payload_goes_to_where_it_is_expected_with_no_copy(ends):
    a, b = ends(2, "tcp")
    data, target, returned = noise(LARGE), np.zeros(LARGE, np.uint8).data, threading.Event()
    b.do(b.mailbox.expect, COLLECTIVE, a.index, (0, 0), target)
    tracemalloc.start()
    try:
        a.send(b, 0, data, loan=Loan(returned.set))
        assert returned.wait(20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert b.do(b.mailbox.take, COLLECTIVE, a.index, (0, 0)).payloads[0] is target
    assert np.array_equal(target, data)
    assert peak < LARGE // 16


def test_a_payload_that_is_recalled_arrives_as_it_was(ends):
    a, b = ends(2, "tcp")
    data, loan, thaw = noise(LARGE), Loan(lambda: None), b.freeze()
    a.send(b, 0, data, loan=loan)
    a.do(loan.recall)
    data[:] = 0
    thaw()
    assert b.receive(a, 0) == [noise(LARGE).tobytes()]


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_memory_may_be_offered_or_withdrawn_while_its_payload_is_on_the_way(ends, is_withdrawn):
    a, b = ends(2, "tcp")
    data, target, thaw = noise(LARGE), np.zeros(LARGE, np.uint8), b.freeze()
    a.send(b, 0, data)
    resume = a.freeze()
    thaw()
    eventually(lambda: b.connections(a)[0].head)
    b.do(b.mailbox.expect, COLLECTIVE, a.index, (0, 0), target.data)
    if is_withdrawn:
        b.do(b.mailbox.expect, COLLECTIVE, a.index, (0, 0), None)
        target[:] = 0
    resume()
    assert b.receive(a, 0) == [data.tobytes()]
    assert np.array_equal(target, data * (not is_withdrawn))


def test_what_a_broken_connection_held_goes_by_calls_and_the_next_message_remakes_it(ends, monkeypatch):
    monkeypatch.setattr(dialler, "REDIAL_SECONDS", (0, 0))
    a, b = ends(2, "tcp")
    data, returned, thaw = noise(LARGE), threading.Event(), b.freeze()
    a.send(b, 0, data, loan=Loan(returned.set))
    a.send(b, 1, b"behind it")
    cut(a, b)
    assert returned.wait(20)
    data[:] = 0
    assert a.channels.refusals()[b.index].startswith("the connection broke")
    thaw()
    assert (b.receive(a, 0), b.receive(a, 1)) == ([noise(LARGE).tobytes()], [b"behind it"])
    eventually(lambda: not b.connections(a))
    a.send(b, 2)
    eventually(lambda: a.connections(b))
    a.calls_made.clear()
    a.send(b, 3, b"direct")
    assert (b.receive(a, 3), a.calls_made, a.channels.refusals()) == ([b"direct"], [], {})


def test_a_sender_keeps_little_though_nothing_comes_back(ends):
    a, b = ends(2, "tcp")
    most = connection.ACK_BYTES // connection.FRAME_WEIGHT + 1
    a.do(lambda: [a.mailbox.send(COLLECTIVE, b.index, (0, step), (), []) for step in range(4 * most)])
    eventually(lambda: len(a.channels._streams[b.origin][0].kept) <= most)


@pytest.mark.parametrize(
    ("channel", "options", "why"),
    [
        ("calls", {}, "an embedded executor opens no port"),
        ("tcp", {"ports": "none"}, "TENSORRELAY_PORTS is none on 127.0.0.1"),
        ("tcp", {"ports": "9-1"}, "TENSORRELAY_PORTS must be a range"),
        ("tcp", {"secret": b"another"}, "cannot connect to 127.0.0.1:"),
    ],
)
def test_calls_carry_on_where_no_connection_can_be_made_and_the_reason_is_kept(ends, channel, options, why):
    (a,), b = ends(1, "tcp"), End(1, channel, **options)
    try:
        a.meet(b)
        a.send(b, 0, b"one")
        assert eventually(a.channels.refusals)[b.index].startswith(why)
        a.send(b, 1, b"two")
        assert (b.receive(a, 0), b.receive(a, 1), b.connections(a)) == ([b"one"], [b"two"], [])
    finally:
        b.close()


def test_closing_leaves_no_descriptor():
    before, a, b = descriptors(), End(0, "tcp"), End(1, "tcp")
    a.meet(b)
    a.connect(b)
    opened = {name for name in descriptors() if name.startswith("socket:")} - set(before)
    a.close()
    b.close()
    assert len(opened) == 3
    assert not opened & set(descriptors())


@pytest.mark.parametrize("seed", range(6))
def test_large_collectives_use_the_tensors_own_memory_and_survive_cuts(seed, monkeypatch):
    limits = {
        transfer: {"INLINE_BYTES": 0},
        builder: {"SMALL_BYTES": 0},
        patterns: {"CHUNK_BYTES": 512},
        mover: {"DIRECT_BYTES": 1},
        connection: {"SMALL": 64},
    }
    receive_into, in_place = mover.Mover._receive_into, []

    def counted(*args):
        in_place.append((yield from receive_into(*args)))
        return in_place[-1]

    monkeypatch.setattr(mover.Mover, "_receive_into", counted)
    host = np.arange(3 * 1024, dtype=np.int32).reshape(3, -1)
    with simulated(seed, 3, limits=limits, channels="many nodes") as (ex, network):
        network.flakiness = 0
        parts, reads = [ex.create_dn_tensor(row, on=on) for on, row in enumerate(host)], []
        for _ in range(4):
            ex.all_reduce(parts)
            reads.append(ex.read(parts[0].to(1).to(2)))
            network.run(network.random.randrange(600))
            network.wires.cut()
        network.run()
        for count, read in enumerate(reads):
            np.testing.assert_array_equal(read.result(0), host.sum(0) * 3**count)
        assert any(in_place) or network.workers[0].backend.asynchronous
