"""A replay's native loop and the channels' Python use the same rings, and can hand over anywhere."""

import numpy as np
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cpu.express import CpuExpress
from tensorrelay_workers.comm import ring
from tensorrelay_workers.protocol.replay import Hop, Stretch
from tests.comm.rig import COLLECTIVE, eventually, noise


@pytest.fixture(scope="module")
def loop():
    backend = open_backend("cpu", threads=1, memory_limit=None)
    (source,) = backend.recorder().kernels
    return backend.load(source, backend.compiler.compile(source)).function("_express")


@pytest.fixture
def trio(ends):
    """Each has messaged the others, so that all rings are there."""
    made = ends(3)
    for one in made:
        for other in made:
            if other is not one:
                one.send(other, -1)
                other.receive(one, -1)
    return made


def hop(sends, peer, *arrays):
    spans = [(item, array.nbytes, array.ctypes.data) for item, array in enumerate(arrays)]
    return Hop(sends, peer.index, 0, 0, spans)


def run(loop, end, hops, iteration, iterations, before=lambda: None):
    """Gives where it stopped. `before` runs on the loop, which meanwhile reads nothing."""
    way, express = (
        Stretch(COLLECTIVE, iteration, 0, iteration + iterations, 10, 0.02),
        CpuExpress(loop, hops, end.index, 1),
    )
    end.do(lambda: (before(), end.mailbox.lend(COLLECTIVE, lambda wiring: express.run(way, wiring))))
    return way.iteration, way.at


def message(sender, receiver, iteration, *payloads):
    items = tuple(range(len(payloads)))
    sender.do(sender.mailbox.send, COLLECTIVE, receiver.index, (iteration, 0), items, list(payloads))


def take(receiver, sender, iteration):
    taken = eventually(lambda: receiver.do(receiver.mailbox.take, COLLECTIVE, sender.index, (iteration, 0)))
    return [bytes(payload) for payload in taken.payloads]


@pytest.mark.parametrize("sizes", [(), (1,), (3, 20_001, 64)])
def test_either_end_reads_what_the_other_writes_all_round_the_ring(loop, trio, sizes):
    a, b, _ = trio
    for iteration in range(0, 40, 2):
        sent, landed = (
            [noise(size, iteration) for size in sizes],
            [np.zeros(size, np.uint8) for size in sizes],
        )
        expected = [each.tobytes() for each in sent]
        assert run(loop, a, [hop(True, b, *sent)], iteration, 1) == (iteration + 1, 0)
        assert take(b, a, iteration) == expected
        arrive = lambda iteration=iteration, sent=sent: message(a, b, iteration + 1, *sent)  # noqa: E731
        assert run(loop, b, [hop(False, a, *landed)], iteration + 1, 1, arrive) == (iteration + 2, 0)
        assert [each.tobytes() for each in landed] == expected


def test_it_stops_at_a_full_ring_and_never_overtakes_a_backlog(loop, trio):
    (a, b, _), data = trio, noise(30_000)
    thaw = b.freeze()
    stopped, _ = run(loop, a, [hop(True, b, data)], 0, 100)
    assert stopped == ring.NARROW // len(data)
    message(a, b, stopped, data)
    assert run(loop, a, [hop(True, b, data[:1])], stopped + 1, 1) == (stopped + 1, 0)
    thaw()
    assert all(take(b, a, iteration) == [data.tobytes()] for iteration in range(stopped + 1))


@pytest.mark.parametrize(
    ("iteration", "sizes"), [(1, (8,)), (0, (7,)), (0, (8, 0)), (0, (ring.NARROW,))], ids=str
)
def test_a_message_that_is_not_the_one_it_expects_is_left_whole_to_python(loop, trio, iteration, sizes):
    (a, b, _), landed, sent = trio, np.zeros(8, np.uint8), [noise(size) for size in sizes]
    assert run(loop, b, [hop(False, a, landed)], 0, 1, lambda: message(a, b, iteration, *sent)) == (0, 0)
    assert not landed.any()
    assert take(b, a, iteration) == [each.tobytes() for each in sent]


@pytest.mark.parametrize(("early", "stopped"), [(5, (1, 0)), (200, (0, 0))])
def test_another_neighbours_message_is_kept_while_it_waits(loop, trio, early, stopped):
    (a, b, c), landed = trio, np.zeros(8, np.uint8)

    def arrive():
        for iteration in range(early):
            message(c, b, iteration, noise(8, iteration))
        message(a, b, 0, noise(8, 999))

    assert run(loop, b, [hop(False, a, landed)], 0, 1, arrive) == stopped
    assert ([landed.tobytes()] if stopped[0] else take(b, a, 0)) == [noise(8, 999).tobytes()]
    assert all(take(b, c, iteration) == [noise(8, iteration).tobytes()] for iteration in range(early))


def test_it_stops_at_a_peer_that_has_no_ring_or_has_gone(loop, trio):
    (a, b, c), data = trio, noise(8)
    hops = [hop(True, c, data), hop(True, b, data)]
    assert run(loop, a, hops, 0, 2) == (2, 0)
    a.do(a.mailbox.introduce, b.index, None)
    assert run(loop, a, hops, 2, 2) == (2, 1)
    assert run(loop, a, [hop(False, b, data)], 0, 1) == (0, 0)
