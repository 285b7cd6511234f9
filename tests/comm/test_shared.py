"""The channel between workers of one node."""

import errno
import os
import pickle
import resource
import stat
import subprocess
import sys

import pytest

from tensorrelay_workers.comm import ring, shared
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.writer import Writer
from tensorrelay_workers.protocol.messages import Message
from tests.comm.rig import COLLECTIVE, End, descriptors, eventually, noise
from tests.conftest import ROOT

LARGE = 1 << 20


@pytest.mark.parametrize("room", [0, ring.NARROW])
def test_a_message_goes_by_calls_while_shared_memory_is_short(ends, monkeypatch, room):
    def fallocate(descriptor, offset, length, real=os.posix_fallocate):
        if length > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor, offset, length)

    a, b = ends(2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fallocate)
        for step, nbytes in enumerate((10, LARGE)):
            a.send(b, step, noise(nbytes))
            assert b.receive(a, step) == [noise(nbytes).tobytes()]
    assert len(a.calls_made) == (1 if room else 2)
    assert a.channels.refusals()[b.index].endswith(": No space left on device")
    monkeypatch.setattr(shared, "SHORTAGE_SECONDS", 0)
    a.calls_made.clear()
    a.send(b, 2, noise(LARGE))
    assert b.receive(a, 2) == [noise(LARGE).tobytes()]
    assert (a.calls_made, a.channels.refusals()) == ([], {})


@pytest.mark.parametrize("change", ["node", "bell", "memory", "no door"])
def test_a_door_that_is_not_here_or_not_the_peers_is_left_alone(ends, change):
    a, b, c = ends(3)
    door = b.inbox.door
    if change == "node":
        door = door._replace(place="another")
    elif change == "no door":
        door = None
    else:  # As when its pid has passed to another process.
        stranger = getattr(c.inbox.door, change).descriptor
        door = door._replace(**{change: getattr(door, change)._replace(descriptor=stranger)})
    a.do(a.mailbox.introduce, b.index, Address(b, b.origin, door and door._replace(number=8)))
    a.send(b, 0, b"far")
    assert b.receive(a, 0) == [b"far"]
    assert (len(a.calls_made), b.reserved(), c.reserved()) == (1, 0, 0)


def test_an_inbox_has_no_name_no_socket_and_no_reader_but_its_user_and_closes_whole():
    before = descriptors()
    a, b = End(0), End(1)
    a.meet(b)
    a.send(b, 0, noise(LARGE))
    b.receive(a, 0)
    opened = set(descriptors()) - set(before)
    assert opened
    assert all(name.startswith(("/memfd:", "pipe:", "anon_inode:")) for name in opened)
    assert {stat.S_IMODE(os.fstat(each).st_mode) for each in (b.inbox.memory, b.inbox.bell)} == {0o600}
    a.close()
    b.close()
    assert not opened & set(descriptors())


def test_memory_stays_modest_among_many_neighbours(ends):
    a, *others = ends(9)
    for step, other in enumerate(others * 2):
        a.send(other, step, noise(LARGE, step))
        assert other.receive(a, step) == [noise(LARGE, step).tobytes()]
    pages = 2 * len(others) * (64 << 10)
    assert sum(map(End.reserved, others)) <= shared.WIDE_RINGS * ring.WIDE + len(others) * ring.NARROW + pages
    assert not a.calls_made


def test_memory_taken_for_a_burst_to_many_neighbours_goes_back(ends, monkeypatch):
    monkeypatch.setattr(shared, "SPARE_SECONDS", 0.01)
    a, *others = ends(7)
    thaws = [other.freeze() for other in others]
    for other in others:
        a.send(other, 0, noise(LARGE))
    assert all(other.reserved() >= ring.WIDE for other in others)
    for other, thaw in zip(others, thaws, strict=True):
        thaw()
        assert other.receive(a, 0) == [noise(LARGE).tobytes()]
    eventually(lambda: sum(other.reserved() >= ring.WIDE for other in others) == shared.WIDE_RINGS)


@pytest.mark.parametrize("percents", [(30, 22, 49, 49), (33, 33, 2, 33, 60)])
def test_a_reader_that_rests_on_its_last_frame_leaves_room_for_the_next(percents):
    """It gives room back only at its next read, for which only another frame would wake it."""
    inboxes = [ring.Inbox(number) for number in range(2)]
    writer = Writer(inboxes[0].door, inboxes[1].door)
    writer.widen()
    end = 0
    for at, percent in enumerate(percents):
        if at < len(percents) - 1:
            writer.wide.taken[0] = end
        size = ring.WIDE * percent // 100
        writer.send(Message(COLLECTIVE, 0, (0, 0), (0,), [bytes(size)]))
        while size > 0:
            # With no notice, the writer would wait for ever, and this raises.
            _, _, position, length, _ = ring.NOTICE.unpack(os.read(inboxes[1].bell, ring.NOTICE.size))
            writer.wide.taken[0], end, size = end, position + length, size - length
            writer.flush()
    for each in (writer, *inboxes):
        each.close()


def message_with_no_descriptor_left():
    a, b = End(0), End(1)
    a.meet(b)
    b.meet(a)
    thaw, data = b.freeze(), noise(LARGE)
    a.send(b, 0, data)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        thaw()
        there = b.receive(a, 0)
        b.send(a, 0, data)
        back = a.receive(b, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert there == back == [data.tobytes()]
    assert (len(a.calls_made), len(b.calls_made)) == (0, 1)


def test_a_worker_that_is_out_of_descriptors_still_gets_and_sends_messages():
    # In a process of its own, as the limit would starve Ray's threads in this one.
    code = "from tests.comm import test_shared; test_shared.message_with_no_descriptor_left()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_wait_takes_its_message_on_the_loop_and_tells_of_others_only_afterwards(ends):
    a, b = ends(2)
    b.send(a, 0)

    def wait():
        a.do(a.mailbox.resolve, (b.index, b.origin, 12, 0))
        a.host.later(0.01, lambda: a.mailbox.send(COLLECTIVE, b.index, (0, 0), (0,), [b"mine"]))
        return b.mailbox.wait(COLLECTIVE, a.index, (0, 0), patience=20).payloads, b.news.empty()

    assert b.do(wait) == ([b"mine"], True)
    assert b.news.get(timeout=20) == ("opened", 12, 0, None)


NEIGHBOUR = """
import pickle, sys
from tests.comm.rig import Address, End, noise
end = End(1)
end.do(end.mailbox.introduce, 0, Address(None, 0, pickle.load(sys.stdin.buffer)))
end.do(end.mailbox.send, 7, 0, (0, 0), (0,), [noise(1 << 20)])
end.freeze()
pickle.dump(end.inbox.door, sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


def test_all_that_was_held_for_a_neighbour_goes_when_it_is_killed(ends):
    (a,) = ends(1)
    before, pipe = descriptors(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdin=pipe, stdout=pipe, cwd=ROOT) as child:
        try:
            pickle.dump(a.inbox.door, child.stdin)
            child.stdin.flush()
            door = pickle.load(child.stdout)
            a.do(a.mailbox.introduce, 1, Address(None, 1, door))
            a.do(a.mailbox.send, COLLECTIVE, 1, (0, 0), (0,), [noise(2 * ring.WIDE)])
            eventually(lambda: a.mailbox._boxes[COLLECTIVE])
            assert a.channels._writers[1].backlog
            assert a.reserved() >= ring.WIDE
        finally:
            child.kill()
    eventually(lambda: not a.channels._writers and not a.reserved())
    assert a.do(a.mailbox.take, COLLECTIVE, 1, (0, 0)).payloads == [noise(LARGE).tobytes()]
    # The kernel frees a file with no name once nobody has it open or mapped.
    eventually(lambda: not set(descriptors()) - set(before))
    with open("/proc/self/maps") as maps:
        assert not [line for line in maps if line.split()[4] == str(door.memory.inode) and "memfd" in line]
