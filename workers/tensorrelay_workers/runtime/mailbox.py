"""Keeps a message until its collective takes it or is over. Others resolve an op's external dependency."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.protocol.collective import Channels, Loan, Wiring
from tensorrelay_workers.protocol.errors import OpError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Message
from tensorrelay_workers.runtime.tracer import Tracer

EAGER_SECONDS = 0.002
_TAGS = -(1 << 61)
"""A step is a tag and a count; or an incarnation, which lies below this, and an external's number."""


class Mailbox:
    def __init__(
        self,
        host: Host,
        channels: Channels,
        index: int,
        incarnation: int,
        arrived: Callable[[int], None],
        opened: Callable[[int, int, Failure | None], None],
        failed: Callable[[int, Failure], None],
    ) -> None:
        """`arrived` hears the id of a collective, `opened` that of an op with the dependency's number and
        what came for it, and `failed` either kind of id. `incarnation` is that of this incarnation's loss."""
        self.addresses: dict[int, Any] = {}
        """By worker. None while its replacement starts."""
        self.tracer: Tracer | None = None
        self.sent_bytes = 0
        self._host = host
        self._channels = channels
        self.index = index
        self._incarnation = incarnation
        self._arrived = arrived
        self._opened = opened
        self._failed = failed
        self._boxes: dict[int, dict[tuple[int, tuple[int, int]], Message]] = {}
        self._latest = 0
        """Collectives reach every worker in the order of their ids, so any up to here with no box is over."""
        self._lent: Message | None = None
        self._waiting = 0
        """Not 0 while it blocks in the middle of the engine's work: the collective that waits, or -1."""
        self.expect, self.is_near = channels.expect, channels.is_near
        channels.open(self)

    def introduce(self, worker: int, address: Any) -> None:
        self.addresses[worker] = address
        self._channels.introduce(worker, address)

    def open(self, collective: int) -> None:
        self._latest = collective
        self._boxes.setdefault(collective, {})

    def close(self, collective: int) -> None:
        del self._boxes[collective]

    def pass_over(self, collective: int) -> None:
        """All collectives up to this one have ended here, some of them without having been opened."""
        self._latest = max(self._latest, collective)
        for ended in [each for each in self._boxes if each <= collective]:
            del self._boxes[ended]

    def send(
        self,
        collective: int,
        worker: int,
        step: tuple[int, int],
        items: Sequence[int],
        payloads: list[Any],
        loan: Loan | None = None,
    ) -> None:
        """Copies the payloads, which are flat bytes, unless a channel takes the loan."""
        if self.tracer is not None:
            self.tracer.messaged((collective, self.index, worker, step), sent=True)
        # A negative tag is an agreement, and a negative first item is a routine's counts. Neither is tensor
        # data.
        if step[0] >= 0 and items:
            self.count(collective, sum(map(len, payloads[1:] if items[0] < 0 else payloads)))
        self._channels.send(worker, Message(collective, self.index, step, items, payloads), loan)

    def resolve(self, external: Sequence[int]) -> None:
        """Takes a worker, its incarnation, an op's id and the number of a dependency of that op."""
        worker, incarnation, op_id, number = external
        if self.tracer is not None:
            self.tracer.messaged((op_id, self.index, worker, number), sent=True)
        if self.addresses.get(worker) is not None:
            self._channels.send(worker, Message(op_id, self.index, (incarnation, number), (), ()))

    def count(self, op_id: int, nbytes: int) -> None:
        """Notes tensor data that has left for a peer."""
        self.sent_bytes += nbytes
        if self.tracer is not None and nbytes:
            self.tracer.sent_bytes[op_id] += nbytes

    def take(
        self, collective: int, sender: int, step: tuple[int, int], brief: bool = False
    ) -> Message | None:
        """With `brief`, its payloads last only until the caller next waits or steps aside."""
        message = self._boxes[collective].pop((sender, step), None)
        if self.tracer is not None and message is not None:
            self.tracer.messaged((collective, sender, self.index, step), sent=False)
        if message is not None and message is self._lent:
            self._lent = None
            return message if brief else _kept(message)
        return message

    def wait(
        self,
        collective: int,
        sender: int,
        step: tuple[int, int],
        brief: bool = False,
        patience: float = EAGER_SECONDS,
    ) -> Message | None:
        """`take`, after blocking for a moment if the message may come by a channel that is worth it."""
        box, key, seconds = self._boxes[collective], (sender, step), patience
        if patience and key not in box:
            self._waiting, deadline = collective, self._host.now() + seconds
            try:
                while seconds > 0 and self._channels.wait(sender, seconds) and key not in box:
                    seconds = deadline - self._host.now()
            finally:
                self._waiting = 0
            if self.tracer is not None:
                self.tracer.waited(sender, deadline - patience)
        return self.take(collective, sender, step, brief)

    def lend(self, collective: int, borrower: Callable[[Wiring], bytes]) -> None:
        """`Channels.lend`, unless the borrower would wait for what is here already, or go undrawn."""
        is_drawn = self.tracer is not None and self.tracer.draws
        if not (is_drawn or any(tag >= 0 for _, (tag, _) in self._boxes[collective])):
            self._waiting = collective
            try:
                self._channels.lend(borrower)
            finally:
                self._waiting = 0

    def borrow(self, borrower: Callable[[Wiring], bytes]) -> bool:
        """`Channels.lend`, for a borrower that knows of the `arrivals`. Says whether it was called."""
        is_called = False

        def call(wiring: Wiring) -> bytes:
            nonlocal is_called
            is_called = True
            return borrower(wiring)

        self._waiting = -1
        try:
            self._channels.lend(call)
        finally:
            self._waiting = 0
        return is_called

    def arrivals(self) -> list[tuple[int, int, int]]:
        """The collective, the sender and the step of each message that is kept here."""
        return [
            (collective, sender, step) for collective, box in self._boxes.items() for sender, (_, step) in box
        ]

    # As the channels' `Receiver`

    def deliver(self, message: Message, lent: bool) -> None:
        collective, sender, step, _, _ = message
        if step[0] < _TAGS:
            self._open(message, None)
        elif (box := self._boxes.get(collective)) is not None:
            box[sender, step] = message
            self._lent = message if lent else self._lent
            if collective != self._waiting:
                self._tell(self._arrived, collective)
        elif collective > self._latest:
            self._boxes[collective] = {(sender, step): _kept(message) if lent else message}

    def reclaim(self) -> None:
        message, self._lent = self._lent, None
        if message is not None and (box := self._boxes.get(message.collective)) is not None:
            box[message.sender, message.step] = _kept(message)

    def lose(self, message: Message, failure: Failure) -> None:
        if message.step[0] < _TAGS:
            self._open(message, failure)
        else:
            self._failed(message.collective, failure)

    def bounce(self, collective: int, worker: int, error: BaseException) -> None:
        why = f"worker {self.index} cannot reach worker {worker} with data that it needs: {error}"
        self._failed(collective, Failure(collective, OpError, why))

    def _open(self, message: Message, value: Failure | None) -> None:
        incarnation, external = message.step
        if incarnation != self._incarnation:
            return
        self._tell(self._opened, message.collective, external, value)

    def _tell(self, listener: Callable[..., None], *news: Any) -> None:
        if self._waiting:
            self._host.post(partial(listener, *news))
        else:
            listener(*news)


def _kept(message: Message) -> Message:
    return message._replace(payloads=[*map(bytes, message.payloads)])
