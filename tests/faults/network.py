"""The real driver and workers in one thread, on a seeded clock, over a transport that misbehaves."""

import ctypes
import functools
import heapq
import itertools
import pickle
import random
import weakref
from functools import partial

from tensorrelay._client.records import WorkerInfo
from tensorrelay._client.transport import FIRST_LOSS, Peer, loss
from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Copy, DeviceLostError, HostMemory
from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.tiers import Lease, Tiers
from tensorrelay_workers.comm import gateway
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.calls import CallChannels
from tensorrelay_workers.comm.handshake import DRIVER, Credentials
from tensorrelay_workers.comm.reactor import READ
from tensorrelay_workers.comm.ring import Inbox
from tensorrelay_workers.comm.shared import SharedChannels
from tensorrelay_workers.comm.switchboard import Switchboard
from tensorrelay_workers.comm.uplink import Uplink
from tensorrelay_workers.loading.loader import Loader
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.host import Unreachable
from tensorrelay_workers.runtime.paths import Seat
from tensorrelay_workers.runtime.worker import Worker
from tests.faults.gpus import Gpu
from tests.faults.wires import Reactor, Wires
from tests.support import kernels

MAX_EVENTS = 200_000
CHANNELS = ("ray", "one node", "many nodes")
"""Ray's calls alone; connections to the driver and shared memory between workers; connections everywhere."""
_SECRET = b"secret"


class Ref:
    def __init__(self, owner):
        self.owner, self.waiters, self.data = owner, [], None

    def resolve(self, value):
        self.data = pickle.dumps(value)
        while self.waiters:
            self.waiters.pop()()


class Process:
    """A simulated `Host`, and the calls under its channels."""

    def __init__(self, network, name):
        self.network, self.name, self.alive = network, name, True
        self.calls = []
        self.reactor, self.gateway, self.shared = Reactor(self), None, None
        self.gpu, self.asleep_until = None, 0
        self._free_at = {}

    def end(self):
        """Closes its files and sockets, as the system would."""
        if self.gpu is not None:
            self.gpu.switch_off()
        if self.gateway is not None:
            self.gateway.close()
            self.uplink.link.drop()
        if self.shared is not None:
            self.shared.close()
        self.reactor._watches.clear()
        self.worker = self.channels = self.uplink = self.gateway = self.shared = None

    # What Ray can call

    def exchange(self, envelopes, reply):
        reply(self.uplink.receive(envelopes))

    def collect(self, collected, reply):
        self.uplink.collect(collected, reply)

    def listen(self, is_local, reply):
        reply(self.gateway.listen(is_local))

    # As a `Host`

    def at(self, delay, label, callback):
        def run():
            try:
                if self.alive and self.now() < self.asleep_until:
                    self.at(self.asleep_until - self.now(), label, callback)
                elif self.alive:
                    callback()
            except DeviceLostError as error:
                self.network.crash(self, str(error.with_traceback(None)))

        self.network.schedule(delay, f"{self.name} {label}", run)

    def post(self, callback):
        self.at(self._in_turn("loop", self.network.delay() / 10), "post", callback)

    def now(self):
        return self.network.now

    def later(self, seconds, callback):
        self.at(seconds, "timer", callback)

    def background(self, pool, work, then):
        def run():
            if self.gpu is not None and pool in ("op", "transfers"):
                self.gpu.run(work, then)
                return
            try:
                self.post(partial(then, work(), None))
            except Exception as error:
                self.post(partial(then, None, error))

        delay = self.network.delay()
        self.at(self._in_turn(pool, delay) if pool in ("op", "fence") else delay, pool, run)

    def put(self, value):
        ref = Ref(self)
        ref.resolve(value)
        self.network.stored.add(ref)
        return ref

    def fetch(self, ref, then):
        def arrive():
            if ref.owner.alive:
                value = pickle.loads(ref.data)
                then(*((None, value) if isinstance(value, Exception) else (value, None)))
            elif self.network.random.random() < 0.5:  # Otherwise it hangs, as one from a dead node can.
                then(None, ConnectionError("the owner died"))

        def start():
            self.at(self.network.delay(), "fetch", arrive)

        start() if ref.data is not None else ref.waiters.append(start)

    def send(self, address, batch, then):
        network = self.network
        flaky = network.random.random() < network.flakiness
        for message in batch:
            network.on_message(self, address, message)
        for _ in range(network.random.choice([0, 1, 2]) if flaky else 1):
            # What the dead had yet to send may never leave.
            leaves = network.random.random() < 0.5
            address.at(
                network.delay(),
                "message",
                lambda leaves=leaves: (self.alive or leaves) and address.channels.receive(batch),
            )
        self.at(network.delay(), "sent", partial(then, None, Unreachable("timed out") if flaky else None))

    def _in_turn(self, queue, delay):
        self._free_at[queue] = max(self._free_at.get(queue, 0), self.network.now) + delay
        return self._free_at[queue] - self.network.now


class Binaries(dict):
    """Stands for both the disk and the cluster, and lasts from one run to the next."""

    def get(self, key):
        if key not in self and (entry := kernels.disk().get(key)) is not None:
            self[key] = entry
        return super().get(key)

    def put(self, entry):
        self[entry.key] = entry
        kernels.disk().put(entry)

    offer = put

    def claim(self, key, stalled):
        return self.get(key) or Lease(lambda entry: None)


_BINARIES = Binaries()
_PROGRAMS = {}


class _Host(HostMemory):
    """A GPU's share of host memory. A block that it restores is filled only when the copy is settled."""

    def __init__(self, room):
        self.room = room

    def save(self, block, share):
        return _InHost(self, block) if block.nbytes <= self.room else None


class _InHost(Copy):
    is_asynchronous = True

    def __init__(self, host, block):
        super().__init__(block.nbytes)
        self._host, self._bytes, self._target = host, ctypes.string_at(block.address, block.nbytes), None
        host.room -= self.nbytes

    def restore(self, block):
        self._target = block

    def settle(self):
        if self._target is not None:
            assert self._target.owner is not None, "a block was freed while a copy was filling it"
            ctypes.memmove(self._target.address, self._bytes, self.nbytes)
            self._target = None

    def release(self):
        self.settle()
        self._host.room += self.nbytes


@functools.cache
def _backend_class():
    class Simulated(type(open_backend("cpu", threads=1, memory_limit=None))):
        """The CPU back end, which can also report through fences and be lost, as a GPU does."""

        lost = False
        host = None

        def host_memory(self):
            return self.host

        def _release(self, block):
            # Whatever still uses the address then gives a wrong number.
            if self.scribbles and not self.is_shared(block):
                ctypes.memset(block.address, 0xA5, block.nbytes)
            super()._release(block)

        def load(self, source, binary):
            if binary not in _PROGRAMS:
                _PROGRAMS[binary] = super().load(source, binary)
            return _PROGRAMS[binary]

        def download(self, block, layout):
            values = super().download(block, layout)
            return values.copy() if self.asynchronous else values

        def fence(self):
            return self.check

        def check(self):
            if self.lost:
                raise DeviceLostError("an illegal memory access was encountered")

    return Simulated


class Network:
    """A simulated `Transport`, and the clock."""

    def __init__(self, seed, *, memory_limit, spill_dir, after_each_event, channels, cards=None):
        """`channels` is one of CHANNELS. With `cards`, each worker is a GPU on the card of its letter."""
        self.random = random.Random(seed)
        self.now, self.trace = 0.0, []
        self.stored = weakref.WeakSet()
        self.host = Process(self, "driver")
        self.workers = []
        self.is_gated, self._excused_until = lambda: False, 0
        self.on_message = lambda sender, addressee, message: None
        self.on_batch = self.on_report = lambda process, message: None
        self.flakiness = self.random.choice([0, 0.05, 0.25])
        self._asynchronous = self.random.random() < 0.4 or cards is not None
        self._cards, self.communicators = cards, []
        self._memory_limit = memory_limit
        self._spill_dir = spill_dir
        self._after_each_event = after_each_event
        self._events, self._order = [], itertools.count()
        self._channels = channels
        self.wires = self.reactor = self.links = None
        if channels != "ray":
            self.wires = Wires(self)
            self.reactor, self.links = self.host.reactor, self.host.reactor.nested()
            self._switchboard = Switchboard(self.host, self.reactor, self.wires, Credentials(_SECRET, DRIVER))

    def delay(self):
        return self.random.expovariate(1000) * (100 if self.random.random() < 0.05 else 1)

    def schedule(self, delay, label, callback):
        heapq.heappush(self._events, (self.now + delay, next(self._order), label, callback))

    def step(self):
        if self.wires is not None:
            for process in self.host, *self.workers:
                if process.alive:
                    process.reactor.look()
        if not self._events:
            return False
        self.now, _, label, callback = heapq.heappop(self._events)
        self.trace.append((self.now, label))
        assert len(self.trace) < MAX_EVENTS, "the schedule does not come to rest"
        callback()
        self._after_each_event(label)
        return True

    def run(self, events=MAX_EVENTS):
        while events and self.step():
            events -= 1

    def gate(self):
        ref = Ref(self.host)
        return ref, ref.resolve

    def spawn(self, index, incarnation):
        process = Process(self, f"worker {index}.{len(self.workers)}")
        process.backend = _backend_class()(threads=1, memory_limit=self._memory_limit)
        process.backend.asynchronous = self._asynchronous
        process.backend.scribbles = self._spill_dir is not None
        if self._asynchronous and self._spill_dir is not None:
            process.backend.host = _Host(self._memory_limit // 2)
        if self._cards is not None:
            process.gpu = Gpu(process, self._cards[index])
        store = Store(process.backend, self._spill_dir)
        loader = Loader(process, process.backend, Tiers(_BINARIES, _BINARIES, Counters()))
        lost = loss(incarnation, process.name, "in transit")
        channels, door = self._open_channels(process, lost)
        seat = Seat(self._cards[index] if self._cards and self._channels == "many nodes" else "node")
        process.worker = Worker(process, channels, store, loader, index, lost, seat)
        self._watch_patience(process.worker.engine.admission)
        self.workers.append(process)
        info = WorkerInfo(index, "cuda" if self._cards else "cpu", "node", len(self.workers))
        return Peer(
            process,
            info,
            process.name,
            Address(process, incarnation, door),
            capacity=process.worker.capacity(),
        )

    def _open_channels(self, process, lost):
        def exchange(batch, reply):
            self.on_batch(process, batch)
            process.worker.exchange(batch, lambda report: (self.on_report(process, report), reply(report)))

        process.uplink = Uplink(exchange)
        process.channels = CallChannels(process, lambda to, *rest: process.send(to.actor, *rest), lost)
        if self.wires is None:
            return process.channels, None
        own, listening = Credentials(_SECRET, lost.origin), gateway.Listening("node", None)
        call, attach = partial(self.call, caller=process), process.uplink.attach
        process.gateway = gateway.Gateway(
            process, process.reactor, self.wires, own, listening, call, process.channels, attach
        )
        if self._channels == "many nodes":
            # Nobody else can run while it waits, so one look is enough.
            process.gateway.remote._spinner.spin = lambda look, _: look()
            return process.gateway.remote, None
        inbox = Inbox(lost.origin - FIRST_LOSS)
        shared = process.shared = SharedChannels(process, inbox, process.gateway.remote, process.channels)
        process.reactor.watch(inbox.bell, READ, shared.attend)
        shared.wait, shared.lend = lambda *_: shared._receive() > 0, lambda _: None
        return shared, inbox.door

    def _watch_patience(self, admission):
        lose_patience = admission.lose_patience

        def checked():
            # An op that waits for a later rank holds up other workers' too, whose time may run out just
            # after.
            admissions = (each.worker.engine.admission for each in self.workers if each.alive)
            if any(op < max(pins, default=0) for each in admissions for op, pins in each._crowded.items()):
                self._excused_until = self.now + 5
            assert self.is_gated() or self.now < self._excused_until, (
                "an op waited for memory that nothing held up"
            )
            lose_patience()

        admission.lose_patience = checked

    def break_a_worker(self):
        if living := [process for process in self.workers if process.alive]:
            victim = self.random.choice(living)
            if self._asynchronous and self.random.random() < 0.5:
                victim.backend.lost = True
            else:
                self.crash(victim, "killed")

    def crash(self, process, cause):
        process.alive = False
        process.end()
        process.backend.make_room = None  # It leads to all that the worker held.
        calls, process.calls = process.calls, []
        for call in calls:
            self.host.at(self.delay() * 10, "death", partial(call, cause))

    def replace(self, index, incarnation, then):
        def started():
            if self.random.random() < self.flakiness:
                then(None, TimeoutError("no room"))
            else:
                then(self.spawn(index, incarnation), None)

        self.host.at(self.delay() * 20, "replacement", started)

    def connect(self, peer, then):
        if self.wires is None:
            self.host.post(partial(then, None, OSError("this network has no connections")))
        else:
            gateway.connect(self._switchboard, self.call, self._channels == "one node", peer.address, then)

    def call(self, process, method, args, then, caller=None):
        caller, unanswered = caller or self.host, [then]

        def answer(reply, error):
            if unanswered and caller.alive:
                if died in process.calls:
                    process.calls.remove(died)
                unanswered.pop()(reply, error)

        def died(cause):
            answer(None, RuntimeError(cause))

        def reply(report):
            outcome = (
                (None, Unreachable("reply lost")) if self.random.random() < self.flakiness else (report, None)
            )
            caller.at(self.delay(), "reply", partial(answer, *outcome))

        self._watch(process, died)
        if self.random.random() < self.flakiness:
            caller.at(self.delay(), "timeout", partial(answer, None, Unreachable("timed out")))
            if self.random.random() < 0.5:
                return
        for _ in range(1 + (self.random.random() < self.flakiness)):
            process.at(self.delay(), method, lambda: getattr(process, method)(*args, reply))

    def watch(self, peer, died):
        self._watch(peer.actor, died)

    def _watch(self, process, died):
        process.calls.append(died)
        if not process.alive:
            self.crash(process, "already dead")

    def kill(self, peer):
        self.crash(peer.actor, "killed by the driver")

    def is_ref(self, value):
        return isinstance(value, Ref)

    def close(self):
        self._events.clear()
        for process in self.workers:
            process.end()
