"""Simulated sockets and a reactor, on which the real handshake, framing and channels run."""

import errno
import itertools
import select
from functools import partial

from tensorrelay_workers.comm.reactor import READ, WRITE
from tensorrelay_workers.comm.sockets import Endpoint


class Reactor:
    """Watches simulated sockets and reactors, whose descriptors are negative, and shared memory's real pipes.

    Handlers run in the order of their watches, as the numbers of real descriptors differ between runs.
    """

    def __init__(self, process):
        self._process, self._watches, self._is_due = process, {}, False

    def nested(self):
        wires, inner = self._process.network.wires, Reactor(self._process)
        inner._descriptor = next(wires.descriptors)
        wires.files[inner._descriptor] = inner
        return inner

    def fileno(self):
        return self._descriptor

    def watch(self, descriptor, events, handler):
        self._watches[descriptor] = events, handler

    def unwatch(self, descriptor):
        self._watches.pop(descriptor, None)

    def attend(self):
        ready = list(self._ready())
        for descriptor in ready:
            if descriptor in self._watches:
                self._watches[descriptor][1]()
        return bool(ready)

    def wait(self, seconds):
        return bool(self.events())

    def rouse(self):
        pass

    def events(self):
        return READ * any(True for _ in self._ready())

    def look(self):
        """Between two events of the simulation."""

        def attend():
            self._is_due = False
            self.attend()

        if not self._is_due and self.events():
            self._is_due = True
            self._process.at(self._process.network.delay(), "ready", attend)

    def _ready(self):
        for descriptor, (events, _) in self._watches.items():
            if descriptor < 0:
                is_ready = events and self._process.network.wires.files[descriptor].events() & events
            else:
                poll = select.poll()
                poll.register(descriptor, events)
                is_ready = poll.poll(0)
            if is_ready:
                yield descriptor


class Socket:
    """Moves a random number of bytes at a time, through a small buffer."""

    def __init__(self, wires):
        self._wires, self._descriptor = wires, next(wires.descriptors)
        self.other, self.incoming, self.callers = None, bytearray(), []
        self.is_cut = self.is_closed = False
        self.error = 0
        wires.files[self._descriptor] = self

    def events(self):
        if self.error or self.other is None:
            return READ | WRITE if self.error else READ * bool(self.callers)
        if self.is_cut:
            return 0
        has_room = self.other.is_closed or len(self.other.incoming) < self._wires.buffer
        return READ * bool(self.incoming or self.other.is_closed) | WRITE * has_room

    def fileno(self):
        return self._descriptor

    def getsockopt(self, *_):
        return self.error

    def send(self, data, flags):
        self._check()
        if self.is_cut:
            return len(data)
        if self.other.is_closed:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        count = self._some(min(len(data), self._wires.buffer - len(self.other.incoming)))
        self.other.incoming += data[:count]
        return count

    def sendmsg(self, buffers, ancillary, flags):
        return self.send(b"".join(buffers), flags)

    def recv(self, nbytes):
        self._check()
        if self.other.is_closed and not (self.incoming or self.is_cut):
            return b""
        data = bytes(self.incoming[: self._some(0 if self.is_cut else min(nbytes, len(self.incoming)))])
        del self.incoming[: len(data)]
        return data

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def shutdown(self, how):
        pass

    def close(self):
        self.is_closed = True
        for caller in self.callers:
            caller.close()

    def _check(self):
        assert not self.is_closed
        if self.error:
            raise OSError(self.error, "the link is down")

    def _some(self, most):
        if not most:
            raise BlockingIOError
        return (
            most if self._wires.random.random() < self._wires.whole else self._wires.random.randint(1, most)
        )


class Wires:
    """The `Sockets` of all processes."""

    def __init__(self, network):
        self._network, self.random = network, network.random
        self.buffer = self.random.choice([256, 1 << 20])
        self.whole = 0.8
        """The chance that a call moves all that it could."""
        self.descriptors, self.files = itertools.count(-1, -1), {}
        self._listeners, self._dialled = [], []

    def listen(self, host, ports):
        self._listeners.append(Socket(self))
        return self._listeners[-1], Endpoint(host, len(self._listeners) - 1)

    def accept(self, listener):
        if not listener.callers:
            raise BlockingIOError
        return listener.callers.pop(0)

    def connect(self, endpoint):
        near, port = Socket(self), endpoint.port
        if self._listeners[port].is_closed or self.random.random() < self._network.flakiness:
            near.error = errno.ECONNREFUSED
        else:
            near.other = far = Socket(self)
            far.other = near
            self._dialled.append(near)
            self._listeners[port].callers.append(far)
        return near

    def cut(self):
        """Loses all that is in flight on one connection. Each end learns of that in its own time."""
        if whole := [each for each in self._dialled if not (each.is_closed or each.is_cut)]:
            victim = self.random.choice(whole)
            for end in victim, victim.other:
                end.is_cut = True
                timed_out = partial(setattr, end, "error", errno.ETIMEDOUT)
                self._network.schedule(self._network.delay() * 5, "a connection times out", timed_out)
