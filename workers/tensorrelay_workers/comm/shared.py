"""Messages through shared memory to workers on this node, and by other channels where that cannot be had."""

import contextlib
import io
import os
import select
from collections.abc import Callable

from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.reactor import Reactor
from tensorrelay_workers.comm.remote import RemoteChannels
from tensorrelay_workers.comm.ring import NOTICE, Door, Inbox, Ring
from tensorrelay_workers.comm.sockets import describe
from tensorrelay_workers.comm.spin import REST, WATCH_SECONDS, Spinner
from tensorrelay_workers.comm.writer import Writer, parse
from tensorrelay_workers.protocol.collective import Channels, Loan, Receiver, Wiring
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Message

WIDE_RINGS = 3
"""How many a worker keeps for its next large message. Any more go back to the system when they are empty."""
SPARE_SECONDS = 1.0
"""Between two looks at whether those are."""
RETRY_SECONDS = (0.0005, 0.02)
"""The least and the most between two tries of a backlog."""
SHORTAGE_SECONDS = 1.0
"""For how long after a refusal it does not ask again."""
_ROUND = 256
_ROUND_BYTES = 8 << 20
"""The frames and the bytes that it reads before it lets go of the loop."""


class SharedChannels:
    """`sleep`, `rouse` and `refusals` are for other threads. The rest runs on the host's loop."""

    def __init__(self, host: Host, inbox: Inbox, far: RemoteChannels, calls: Channels) -> None:
        """`calls` reach a neighbour that refuses its memory. They are those that `far` falls back on."""
        self._host = host
        self._inbox = inbox
        self._far = far
        self._calls = calls
        self._cores = len(os.sched_getaffinity(0))
        self._read = io.FileIO(inbox.bell, closefd=False).read
        self._doorbell = select.poll()
        self._doorbell.register(inbox.bell, select.POLLIN)
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._events = select.epoll()
        for descriptor in (inbox.bell, self._alarm):
            self._events.register(descriptor, select.EPOLLIN)

        self._doors: dict[int, Door] = {}
        """By worker, of those on this node."""
        self._writers: dict[int, Writer] = {}
        self._widened: dict[int, Writer] = {}
        """The writers that have a wide ring, from the one that got it first."""
        self._refused: dict[int, tuple[float, str]] = {}
        """When and why."""
        self._retrying = self._trimming = False

        self._rings: dict[int, Ring] = {}
        """By number, those that it reads."""
        self._pieces: dict[int, bytearray] = {}
        self._read_up_to: dict[Ring, int] = {}
        """Room that is yet to be given back."""
        self._lent = False
        self._spinner = Spinner()
        self._wiring: Wiring | None = None

        self._lives: dict[int, int] = {}
        """By a neighbour's number, a descriptor that becomes readable when it dies."""
        self._gone: set[int] = set()
        self._bereaved = False
        self._sockets: Reactor | None = None
        self._sockets_descriptor = -1
        self._are_sockets_ready = False

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._far.open(receiver)

    def close(self) -> None:
        for number in {door.number for door in self._doors.values()} | self._lives.keys():
            self._forget(number)
        self._events.close()
        os.close(self._alarm)
        self._inbox.close()

    def introduce(self, worker: int, address: Address | None) -> None:
        self._far.introduce(worker, address)
        door = address.door if address else None
        if (old := self._doors.get(worker)) != door:
            if old is not None:
                self._forget(old.number)
            if door is not None and door.place == self._inbox.door.place and door.number not in self._gone:
                self._doors[worker], self._wiring = door, None

    # Sending

    def send(self, worker: int, message: Message, loan: Loan | None = None) -> None:
        if worker not in self._doors:
            self._far.send(worker, message, loan)
            return
        try:
            writer = self._writers.get(worker) or self._connect(worker)
            if writer is None or not (writer.send(message) or (self._widen(worker) and writer.send(message))):
                self._calls.send(worker, message)
            elif writer.backlog and not self._retrying:
                self._retry_in(RETRY_SECONDS[0])
        except BrokenPipeError:
            self._hang_up(worker)

    def refusals(self) -> dict[int, str]:
        """By neighbour, why some of its messages go by calls."""
        return {worker: why for worker, (_, why) in self._refused.copy().items()}

    def _connect(self, worker: int) -> Writer | None:
        if self._may_ask(worker):
            door = self._doors[worker]
            try:
                self._writers[worker], self._wiring = Writer(self._inbox.door, door), None
            except OSError as error:
                self._refuse(worker, "its shared memory cannot be opened", error)
            else:
                self._refused.pop(worker, None)
                self._watch(door.number, door.pid)
        return self._writers.get(worker)

    def _refuse(self, worker: int, what: str, error: OSError) -> None:
        self._refused[worker] = self._host.now(), f"{what}: {describe(error)}"

    def _widen(self, worker: int) -> bool:
        if not self._may_ask(worker):
            return False
        self._trim(WIDE_RINGS - 1)
        try:
            self._writers[worker].widen()
        except OSError as error:
            self._refuse(worker, "there is no shared memory for large messages", error)
            return False
        self._refused.pop(worker, None)
        self._widened[worker] = self._writers[worker]
        self._trim_later()
        return True

    def _trim(self, most: int) -> None:
        for worker, writer in list(self._widened.items()):
            if len(self._widened) > most and writer.narrow():
                del self._widened[worker]

    def _trim_later(self) -> None:
        def trim() -> None:
            self._trimming = False
            self._trim(WIDE_RINGS)
            self._trim_later()

        if len(self._widened) > WIDE_RINGS and not self._trimming:
            self._trimming = True
            self._host.later(SPARE_SECONDS, trim)

    def _may_ask(self, worker: int) -> bool:
        return worker not in self._refused or self._host.now() > self._refused[worker][0] + SHORTAGE_SECONDS

    def _retry_in(self, seconds: float) -> None:
        def retry() -> None:
            moved, self._retrying = False, False
            for worker, writer in list(self._writers.items()):
                try:
                    moved |= writer.flush()
                except BrokenPipeError:
                    self._hang_up(worker)
            if any(writer.backlog for writer in self._writers.values()):
                self._retry_in(RETRY_SECONDS[0] if moved else min(2 * seconds, RETRY_SECONDS[1]))

        self._retrying = True
        self._host.later(seconds, retry)

    def _hang_up(self, worker: int) -> None:
        self._wiring = None
        self._widened.pop(worker, None)
        if (writer := self._writers.pop(worker, None)) is not None:
            writer.close()

    # Receiving

    def expect(self, collective: int, sender: int, step: tuple[int, int], memory: memoryview | None) -> None:
        self._far.expect(collective, sender, step, memory)

    def wait(self, worker: int, seconds: float) -> bool:
        # A backlog moves only while the loop is free, and the answer may depend on it.
        if (door := self._doors.get(worker)) is None:
            return not self._retrying and self._far.wait(worker, seconds)
        if door.number not in self._lives or self._retrying or self._far.has_backlog():
            return False
        if self._watch_seconds() and self._spinner.spin(self._receive, seconds):
            return True
        return bool(self._doorbell.poll(seconds * 1000)) and self._receive() > 0

    def _watch_seconds(self) -> float:
        """It spins only if each worker of the node has a core."""
        return WATCH_SECONDS if len(self._doors) < self._cores else 0

    def is_near(self, worker: int) -> bool:
        return worker in self._doors

    def lend(self, borrower: Callable[[Wiring], bytes]) -> None:
        # Nothing may overtake a backlog, or hold it up.
        if not self._doors or self._retrying or self._far.has_backlog():
            return
        self._settle()
        if self._wiring is None:
            rings = {worker: self._rings.get(2 * door.number) for worker, door in self._doors.items()}
            incoming = {worker: ring.wire(-1) for worker, ring in rings.items() if ring}
            outgoing = {worker: writer.wire() for worker, writer in self._writers.items()}
            own = self._inbox
            self._wiring = Wiring(own.door.pid, own.bell, self._watch_seconds(), REST, outgoing, incoming)
        if notices := borrower(self._wiring):
            for notice in NOTICE.iter_unpack(notices):
                if self._lent:
                    self._reclaim()
                self._take(*notice)
            self._settle()

    def _settle(self) -> None:
        """Gives back the room of all that it has taken in, without a read."""
        if self._lent:
            self._reclaim()
        if self._read_up_to:
            self._doorbell.poll(0)  # Giving up the GIL and taking it back orders memory, as a read does.
            self._give_room()

    def listen_to(self, sockets: Reactor) -> None:
        """Has `sleep` and `attend` serve those too."""
        self._sockets, self._sockets_descriptor = sockets, sockets.fileno()
        self._events.register(self._sockets_descriptor, select.EPOLLIN)

    def sleep(self, *, block: bool) -> bool:
        """Says whether there is something to `attend` to. Only `rouse` ends it otherwise."""
        due = False
        for descriptor, _ in self._events.poll(-1 if block else 0, 8):
            if descriptor == self._alarm:
                os.eventfd_read(descriptor)
            elif descriptor == self._sockets_descriptor:
                due = self._are_sockets_ready = True
            else:
                due = True
                self._bereaved |= descriptor != self._inbox.bell
        return due

    def rouse(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def attend(self) -> None:
        if self._are_sockets_ready and self._sockets is not None:
            self._are_sockets_ready = False
            self._sockets.attend()
        budget = _ROUND_BYTES
        while budget > 0 and (length := self._receive()):
            budget -= max(length, _ROUND_BYTES // _ROUND)
        # Messages from the dead are still good, and come first.
        if self._bereaved and budget > 0:
            self._bereaved = False
            ended = {descriptor for descriptor, _ in self._events.poll(0)}
            for number in [number for number, life in self._lives.items() if life in ended]:
                self._forget(number)

    def _receive(self) -> int:
        """Takes in one frame, and gives its length; 0 if there is none."""
        if self._lent:
            self._reclaim()
        notice = self._read(NOTICE.size)
        if self._read_up_to:
            self._give_room()
        return self._take(*NOTICE.unpack(notice)) if notice else 0

    def _give_room(self) -> None:
        while self._read_up_to:
            ring, end = self._read_up_to.popitem()
            ring.taken[0] = end

    def _take(self, number: int, pid: int, position: int, length: int, whole: int) -> int:
        ring = self._rings.get(number)
        if ring is None:
            if number // 2 in self._gone:
                return 1
            ring = self._rings[number] = Ring(self._inbox.memory, number)
            self._wiring = None
            self._watch(number // 2, pid)
        self._read_up_to[ring], start = position + length, position % ring.capacity
        frame = ring.data[start : start + length]
        if length == whole:
            # A large message is most often landed at once, straight from the ring.
            lend = self._lent = number % 2 == 1
            self._receiver.deliver(parse(frame, lend=lend), lend)
        else:
            pieces = self._pieces.setdefault(number, bytearray())
            pieces += frame
            if len(pieces) == whole:
                self._receiver.deliver(parse(memoryview(self._pieces.pop(number)), lend=True), False)
        return length

    def _reclaim(self) -> None:
        self._lent = False
        self._receiver.reclaim()

    # Deaths

    def _watch(self, number: int, pid: int) -> None:
        if number not in self._lives:
            self._lives[number] = -1
            # Where the kernel has no pidfd, the driver's word comes a little later.
            with contextlib.suppress(OSError, AttributeError):
                self._lives[number] = os.pidfd_open(pid)
                self._events.register(self._lives[number], select.EPOLLIN)

    def _forget(self, number: int) -> None:
        self._gone.add(number)
        if (life := self._lives.pop(number, -1)) >= 0:
            # A child that a user's function has forked would keep it registered.
            with contextlib.suppress(OSError):
                self._events.unregister(life)
            os.close(life)
        for worker in [worker for worker, door in self._doors.items() if door.number == number]:
            del self._doors[worker]
            self._refused.pop(worker, None)
            self._hang_up(worker)
        if self._lent:
            self._reclaim()
        self._read_up_to = {ring: end for ring, end in self._read_up_to.items() if ring.number // 2 != number}
        for each in (2 * number, 2 * number + 1):
            self._pieces.pop(each, None)
            # A ring may be reserved and never written.
            with contextlib.suppress(OSError):
                (self._rings.pop(each, None) or Ring(self._inbox.memory, each)).release(for_good=True)
