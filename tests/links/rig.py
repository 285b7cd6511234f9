"""Real links and loops in one process. Only the remote call and the object store are doubles."""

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
from tensorrelay_workers.links.calls import CallLinks
from tensorrelay_workers.links.ring import Inbox
from tensorrelay_workers.links.shared import Address, SharedLinks
from tensorrelay_workers.runtime.post import Post

COLLECTIVE = 7


class Host(RayHost):
    def put(self, value):
        return value.detached()

    def fetch(self, ref, then):
        self.post(partial(then, ref, None))


class End:
    def __init__(self, index, *, shared, number=None):
        self.index, self.origin = index, FIRST_LOSS + (index if number is None else number)
        self.crashes, self.calls_made, self.news = [], [], SimpleQueue()
        self.host = Host({"op": 1}, self.crashes.append)
        self.links = self.calls = CallLinks(self.host, self._call, loss(self.origin, "a worker", "it died"))
        self.inbox = Inbox(self.origin - FIRST_LOSS) if shared else None
        if shared:
            self.links = SharedLinks(self.host, self.inbox, self.calls)
        listeners = (partial(self._hear, kind) for kind in ("arrived", "opened", "failed"))
        self.post = Post(self.host, self.links, index, self.origin, *listeners)
        self.post.open(COLLECTIVE)
        self.address = Address(self, self.inbox and self.inbox.door)
        if shared:
            self.host.listen("op", self.links)

    def _hear(self, *news):
        self.news.put(news)

    def _call(self, address, batch, then):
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
        self.do(self.post.introduce, other.index, other.address)

    def send(self, other, step, *parcels):
        self.do(self.post.send, COLLECTIVE, other.index, (0, step), tuple(range(len(parcels))), list(parcels))

    def receive(self, other, step):
        mail = eventually(lambda: self.do(self.post.take, COLLECTIVE, other.index, (0, step)))
        assert list(mail.items) == list(range(len(mail.parcels)))
        return [bytes(parcel) for parcel in mail.parcels]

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
            self.links.close()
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
