"""Real channels, sockets and loops in one process. Only the remote call and the object store are doubles."""

import os
import threading
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from tensorrelay._client.transport import FIRST_LOSS, loss
from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.calls import CallChannels
from tensorrelay_workers.comm.gateway import Gateway, Listening
from tensorrelay_workers.comm.handshake import Credentials
from tensorrelay_workers.comm.reactor import Epoll
from tensorrelay_workers.comm.ring import Inbox
from tensorrelay_workers.comm.shared import SharedChannels
from tensorrelay_workers.comm.sockets import SystemSockets
from tensorrelay_workers.runtime.mailbox import Mailbox

COLLECTIVE = 7
SECRET = b"the executor's secret"
CHANNELS = ("shared memory", "tcp", "calls")


class Host(RayHost):
    def put(self, value):
        return value.detached()

    def fetch(self, ref, then):
        self.post(partial(then, ref, None))


class End:
    def __init__(self, index, channel="shared memory", *, number=None, ports=None, secret=SECRET):
        self.index, self.origin = index, FIRST_LOSS + (index if number is None else number)
        self.channel = channel
        self.crashes, self.calls_made, self.news, self.drivers = [], [], SimpleQueue(), SimpleQueue()
        self.host, self.reactor = Host({"op": 1, "sockets": 1}, self.crashes.append), Epoll()
        self.calls = CallChannels(self.host, self._deliver, loss(self.origin, "a worker", "it died"))
        own, listening = (
            Credentials(secret, self.origin),
            Listening("127.0.0.1" if channel == "tcp" else None, ports),
        )
        self.gateway = Gateway(
            self.host, self.reactor, SystemSockets(), own, listening, self._call, self.calls, self._attach
        )
        self.channels, self.inbox = self.calls if channel == "calls" else self.gateway.remote, None
        if channel == "shared memory":
            self.inbox = Inbox(self.origin - FIRST_LOSS)
            self.channels = SharedChannels(self.host, self.inbox, self.gateway.remote, self.calls)
        listeners = (partial(self._hear, kind) for kind in ("arrived", "opened", "failed"))
        self.mailbox = Mailbox(self.host, self.channels, index, self.origin, *listeners)
        self.mailbox.open(COLLECTIVE)
        self.address = Address(self, self.origin, self.inbox and self.inbox.door)
        self.host.listen("sockets", self.reactor)
        if self.inbox:
            self.channels.listen_to(self.reactor)
            self.host.listen("op", self.channels, self.reactor.mute)

    def _hear(self, *news):
        self.news.put(news)

    def _attach(self, connection, _):
        self.drivers.put(connection)

    def _call(self, actor, method, args, then):
        actor.host.post(lambda: self.host.post(partial(then, getattr(actor.gateway, method)(*args), None)))

    def _deliver(self, address, batch, then):
        def arrive():
            address.actor.calls.receive(batch)
            self.host.post(partial(then, None, None))

        self.calls_made.append(batch)
        address.actor.host.post(arrive)

    def do(self, action, *args):
        """On its loop."""
        future = Future()
        self.host.post(lambda: future.set_result(action(*args)))
        try:
            return future.result(20)
        finally:
            assert not self.crashes

    def meet(self, other):
        self.do(self.mailbox.introduce, other.index, other.address)

    def connect(self, other):
        """Unlike a first message, this makes no call that is counted."""
        if not self.connections(other):
            self.do(self.gateway.remote._routes[other.index].dialler.dial)
        eventually(lambda: self.connections(other) and other.connections(self))

    def connections(self, other):
        return [stream.connection for stream in self.gateway.remote._streams.get(other.origin, ())]

    def send(self, other, step, *payloads, loan=None):
        items = tuple(range(len(payloads)))
        self.do(self.mailbox.send, COLLECTIVE, other.index, (0, step), items, list(payloads), loan)

    def receive(self, other, step):
        message = eventually(lambda: self.do(self.mailbox.take, COLLECTIVE, other.index, (0, step)))
        assert list(message.items) == list(range(len(message.payloads)))
        return [bytes(payload) for payload in message.payloads]

    def freeze(self):
        """Occupies its loop, and gives what ends that."""
        frozen, thaw = threading.Event(), threading.Event()
        self.host.post(lambda: (frozen.set(), thaw.wait(60)))
        frozen.wait()
        return thaw.set

    def reserved(self):
        return os.fstat(self.inbox.memory).st_blocks * 512

    def close(self):
        self.host.stop(5)
        if self.inbox:
            self.channels.close()
        self.gateway.close()
        self.reactor.close()
        assert not self.crashes


def eventually(look):
    deadline = time.monotonic() + 20
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return found


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8).copy()


def descriptors(pid="self"):
    """What each open descriptor of a process names."""
    names = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        if path.exists():
            names.append(os.readlink(path))
    return sorted(names)
