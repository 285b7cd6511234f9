"""What every channel between workers promises."""

import pytest

from tests.comm.rig import CHANNELS, COLLECTIVE, End, eventually, noise


@pytest.fixture(params=[*CHANNELS, "tls"])
def trio(request, ends):
    if request.param == "tls":
        request.getfixturevalue("tls")
    made = ends(3, request.param.replace("tls", "tcp"))
    assert all(each.kind == request.param for each in made[0].connections(made[1]))
    yield made
    assert any(end.calls_made for end in made) == (request.param == "calls")


def test_a_message_of_any_size_arrives_as_it_was_when_it_was_sent(trio):
    a, b, _ = trio
    shapes = [(), (0,), (1,), (63, 0, 65), (32 << 10,), (256 << 10, 1), (3 << 20,), (7, 12 << 20), [3] * 300]
    for step, sizes in enumerate(shapes):
        payloads = [noise(size, step) for size in sizes]
        expected = [payload.tobytes() for payload in payloads]
        a.send(b, step, *payloads)
        for payload in payloads:
            payload[:] = 0
        assert b.receive(a, step) == expected


def test_a_message_that_is_not_taken_is_not_overwritten_by_a_later_one(trio):
    a, b, _ = trio
    for step in range(12):
        a.send(b, step, noise(1 << 20, step))
    for step in reversed(range(12)):
        assert b.receive(a, step) == [noise(1 << 20, step).tobytes()]


@pytest.mark.parametrize(("count", "nbytes"), [(12_000, 0), (300, 5000), (20, 700_000)])
def test_senders_never_wait_for_a_busy_peer_and_nothing_is_lost(trio, count, nbytes):
    *senders, busy = trio
    data = noise(nbytes + count + 1)

    def flood(end):
        for step in range(count):
            end.mailbox.send(COLLECTIVE, busy.index, (0, step), (0,), [data[step + end.index :][:nbytes]])

    def take(end):
        return [
            bytes(busy.mailbox.take(COLLECTIVE, end.index, (0, step)).payloads[0]) for step in range(count)
        ]

    thaw = busy.freeze()
    for end in senders:
        end.do(flood, end)
    thaw()
    eventually(lambda: len(busy.mailbox._boxes[COLLECTIVE]) == 2 * count)
    for end in senders:
        assert busy.do(take, end) == [data[step + end.index :][:nbytes].tobytes() for step in range(count)]


def test_a_message_waits_for_a_collective_that_has_yet_to_open_and_is_dropped_for_one_that_is_over(trio):
    a, b, _ = trio
    for collective in (COLLECTIVE - 1, COLLECTIVE + 1):
        a.do(a.mailbox.send, collective, b.index, (0, 0), (0,), [noise(100_000)])
    a.send(b, 0, noise(100_000, 1))
    b.receive(a, 0)
    assert b.mailbox._boxes.keys() == {COLLECTIVE, COLLECTIVE + 1}
    b.do(b.mailbox.open, COLLECTIVE + 1)
    assert b.do(b.mailbox.take, COLLECTIVE + 1, a.index, (0, 0)).payloads[0] == noise(100_000).tobytes()


def test_a_message_resolves_a_dependency_only_of_the_incarnation_that_it_is_for(trio):
    a, b, _ = trio
    a.do(a.mailbox.resolve, (b.index, b.origin + 5, 11, 0))
    a.do(a.mailbox.resolve, (b.index, b.origin, 12, 0))
    a.do(a.mailbox.resolve, (b.index, b.origin, 13, 2))
    assert [b.news.get(timeout=20) for _ in range(2)] == [
        ("opened", 12, 0, None),
        ("opened", 13, 2, None),
    ]


def test_a_replacement_gets_the_messages_from_then_on_and_can_answer(trio):
    a, b, _ = trio
    a.send(b, 0, b"old")
    b.send(a, 0, b"old")
    assert a.receive(b, 0) == b.receive(a, 0) == [b"old"]
    b.calls._call = lambda *_: None  # It counts as dead.
    heir = End(b.index, b.channel, number=9)
    try:
        a.meet(heir)
        heir.meet(a)
        if b.channel == "tcp":
            a.connect(heir)
        a.send(heir, 1, b"new")
        heir.send(a, 1, b"answer")
        assert (heir.receive(a, 1), a.receive(heir, 1)) == ([b"new"], [b"answer"])
        assert not b.mailbox._boxes[COLLECTIVE]
    finally:
        a.calls._call = lambda *_: None  # The heir's end breaks their connection.
        heir.close()


def test_a_wait_for_a_message_that_does_not_come_ends(trio):
    a, b, _ = trio
    a.send(b, 0)
    b.receive(a, 0)
    assert b.do(b.mailbox.wait, COLLECTIVE, a.index, (0, 1)) is None
