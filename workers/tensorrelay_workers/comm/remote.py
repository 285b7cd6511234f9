"""Messages over connections to workers on other nodes, and by another channel while there is none.

A sender keeps each message until it is acknowledged. When a connection breaks, the other channel carries what
was kept, so a message may come twice but is never lost. The next message asks for a new connection.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack

from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.connection import ACK_BYTES, FRAME_WEIGHT, Connection
from tensorrelay_workers.comm.dialler import Dialler
from tensorrelay_workers.comm.reactor import READ, Reactor
from tensorrelay_workers.comm.sockets import describe
from tensorrelay_workers.comm.spin import Spinner
from tensorrelay_workers.protocol.collective import Channels, Loan, Receiver, Wiring
from tensorrelay_workers.protocol.host import Host, Then
from tensorrelay_workers.protocol.messages import Message

Connect = Callable[[Address, Then], None]
"""Gives a Connection to the worker at an address, or an error."""


class _Kept(NamedTuple):
    message: Message
    loan: Loan | None
    """Set while its payloads are borrowed."""


class _Destination(NamedTuple):
    sender: int
    step: tuple[int, int]
    memory: memoryview


class _Stream:
    """One connection, which carries messages both ways.

    A frame's head is msgpack: how many messages its sender has received, and unless it is only an
    acknowledgement, whether one is awaited, the message's first four fields, and its payloads' sizes.
    """

    def __init__(self, connection: Connection, incarnation: int) -> None:
        self.connection = connection
        self.incarnation = incarnation
        self.kept: deque[_Kept] = deque()
        self.acknowledged = 0
        self.received = 0
        self.owed = 0
        """The weight of what it has received and not acknowledged."""


class _Route(NamedTuple):
    address: Address
    dialler: Dialler


class RemoteChannels:
    """All of it but `refusals` runs on the host's loop."""

    def __init__(
        self, host: Host, reactor: Reactor, incarnation: int, connect: Connect, calls: Channels
    ) -> None:
        self._host = host
        # Apart from the driver's connection, so that a wait in the middle of an op takes in no batch.
        self._reactor = reactor.nested()
        reactor.watch(self._reactor.fileno(), READ, self._attend)
        self._incarnation = incarnation
        self._connect = connect
        self._calls = calls
        self._pack = msgpack.Packer().pack
        self._spinner = Spinner()
        self._routes: dict[int, _Route] = {}
        """By worker."""
        self._streams: dict[int, list[_Stream]] = {}
        """By incarnation. Two workers that dial each other at once have two, and both send on the first."""
        self._arrived: deque[Message] = deque()
        self._destinations: dict[int, _Destination] = {}
        self._landing: dict[int, tuple[Connection, memoryview]] = {}
        """By collective, the connection that is writing to its destination, and that memory."""

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._calls.open(receiver)

    def close(self) -> None:
        for stream in self._all_streams():
            self._close(stream)

    def introduce(self, worker: int, address: Address | None) -> None:
        self._calls.introduce(worker, address)
        if (old := self._routes.get(worker)) is not None:
            if address is not None and address.incarnation == old.address.incarnation:
                return
            del self._routes[worker]
            for stream in list(self._streams.get(old.address.incarnation, ())):
                self._break(stream, "its worker was lost")
        if address is not None:
            made = partial(self._dialled, worker, address)
            dialler = Dialler(self._host.now, partial(self._connect, address), made)
            self._routes[worker] = _Route(address, dialler)

    def refusals(self) -> dict[int, str]:
        """By worker, why its messages go by the other channel. Any thread may ask."""
        return {
            worker: route.dialler.refusal
            for worker, route in self._routes.copy().items()
            if route.dialler.refusal and route.address.incarnation not in self._streams
        }

    # Connections

    def accept(self, incarnation: int, connection: Connection) -> None:
        self._add(incarnation, connection, is_preferred=incarnation < self._incarnation)

    def _dialled(self, worker: int, address: Address, connection: Connection) -> None:
        if worker in self._routes and self._routes[worker].address is address:
            self._add(address.incarnation, connection, is_preferred=self._incarnation < address.incarnation)
        else:
            connection.close()

    def _add(self, incarnation: int, connection: Connection, *, is_preferred: bool) -> None:
        stream, streams = _Stream(connection, incarnation), self._streams.setdefault(incarnation, [])
        streams.insert(0 if is_preferred else len(streams), stream)
        connection.place = partial(self._place, connection)
        connection.start(self._reactor, partial(self._read, stream))

    def _all_streams(self) -> list[_Stream]:
        return [stream for streams in self._streams.values() for stream in streams]

    def _close(self, stream: _Stream) -> None:
        stream.connection.close()
        self._streams[stream.incarnation].remove(stream)
        if not self._streams[stream.incarnation]:
            del self._streams[stream.incarnation]
        self._landing = {key: each for key, each in self._landing.items() if each[0] is not stream.connection}

    def _break(self, stream: _Stream, why: str) -> None:
        self._close(stream)
        for worker, route in self._routes.items():
            if route.address.incarnation == stream.incarnation:
                route.dialler.failed(f"the connection broke: {why}")
                for message, _ in stream.kept:
                    self._calls.send(worker, message)
        self._acknowledge(stream, stream.acknowledged + len(stream.kept))

    # Sending

    def send(self, worker: int, message: Message, loan: Loan | None = None) -> None:
        address, dialler = self._routes[worker]
        if (streams := self._streams.get(address.incarnation)) is None:
            dialler.dial()
            self._calls.send(worker, message)
            return
        stream, (collective, sender, step, items, payloads) = streams[0], message
        if loan is None:
            message = Message(collective, sender, step, items, [*map(bytes, payloads)])
        else:
            loan.recall = partial(self._recall, stream, loan)
        stream.kept.append(_Kept(message, loan))
        stream.owed = 0
        fields = stream.received, loan is not None, collective, sender, step, items, [*map(len, payloads)]
        try:
            stream.connection.send(self._pack(fields), *message.payloads)
        except OSError as error:
            self._break(stream, describe(error))

    def has_backlog(self) -> bool:
        return bool(self._streams) and any(stream.connection.backlog for stream in self._all_streams())

    def _recall(self, stream: _Stream, loan: Loan) -> None:
        at = next(at for at, each in enumerate(stream.kept) if each.loan is loan)
        message, loan.recall = stream.kept[at].message, None
        for payload in message.payloads:
            stream.connection.detach(payload)
        stream.kept[at] = _Kept(message._replace(payloads=[*map(bytes, message.payloads)]), None)

    def _acknowledge(self, stream: _Stream, count: int) -> None:
        while stream.acknowledged < count:
            stream.acknowledged += 1
            if (loan := stream.kept.popleft().loan) is not None:
                loan.recall = None
                self._host.post(loan.returned)

    # Receiving

    def expect(self, collective: int, sender: int, step: tuple[int, int], memory: memoryview | None) -> None:
        if collective in self._landing:
            self._landing.pop(collective)[0].redirect(None)
        if memory is None:
            self._destinations.pop(collective, None)
            return
        self._destinations[collective] = _Destination(sender, step, memory)
        # The payload may have begun to come.
        if (route := self._routes.get(sender)) is not None:
            for stream in self._streams.get(route.address.incarnation, ()):
                connection = stream.connection
                if connection.head is not None and self._place(connection, connection.head):
                    connection.redirect(memory)

    def wait(self, worker: int, seconds: float) -> bool:
        if (route := self._routes.get(worker)) is None or route.address.incarnation not in self._streams:
            return False
        if not (self._arrived or self._spinner.spin(self._reactor.attend, seconds)):
            if not self._reactor.wait(seconds):
                return False
            self._reactor.attend()
        self._deliver()
        return True

    def is_near(self, worker: int) -> bool:
        return False

    def lend(self, borrower: Callable[[Wiring], bytes]) -> None:
        pass

    def _attend(self) -> None:
        self._reactor.attend()
        self._deliver()

    def _deliver(self) -> None:
        # The receiver may `wait` for a later one of these before it returns.
        while self._arrived:
            self._receiver.deliver(self._arrived.popleft(), False)

    def _place(self, connection: Connection, head: bytes) -> memoryview | None:
        _, _, collective, sender, step, _, sizes = msgpack.unpackb(head, use_list=False)
        wanted = self._destinations.get(collective)
        if wanted is None or (sender, step, sizes) != (wanted.sender, wanted.step, (len(wanted.memory),)):
            return None
        del self._destinations[collective]
        self._landing[collective] = connection, wanted.memory
        return wanted.memory

    def _read(self, stream: _Stream) -> None:
        connection = stream.connection
        try:
            for head, body in connection.receive():
                acknowledged, *fields = msgpack.unpackb(head, use_list=False)
                self._acknowledge(stream, acknowledged)
                if fields:
                    is_awaited, collective, sender, step, items, sizes = fields
                    if collective in self._landing and self._landing[collective][1] is body:
                        del self._landing[collective]
                    self._arrived.append(Message(collective, sender, step, items, _split(body, sizes)))
                    stream.received += 1
                    stream.owed += len(body) + FRAME_WEIGHT + ACK_BYTES * is_awaited
            if stream.owed > ACK_BYTES:
                stream.owed = 0
                connection.send(self._pack((stream.received,)))
        except OSError as error:
            self._break(stream, describe(error))


def _split(body: Any, sizes: Sequence[int]) -> list[Any]:
    if len(sizes) == 1:
        return [body]
    payloads, at = [], 0
    for size in sizes:
        payloads.append(bytes(body[at : at + size]))  # A copy is aligned for any dtype.
        at += size
    return payloads
