"""A worker's mail, kept until its collective takes it or is over. Mail may also open an op's gate."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.protocol.collective import Links, Wiring
from tensorrelay_workers.protocol.errors import OpError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.messages import Mail
from tensorrelay_workers.protocol.payload import Bytes
from tensorrelay_workers.runtime.tracer import Tracer

EAGER_SECONDS = 0.002
_TAGS = -(1 << 61)
"""A step is a tag and a count or, for a gate, its worker's origin and its number. Origins lie below this."""

Opening = tuple[int, int, Bytes | Failure | None]
"""An op's id, its gate, and what came for it."""


class Post:
    def __init__(
        self,
        host: Host,
        links: Links,
        index: int,
        origin: int,
        arrived: Callable[[int], None],
        opened: Callable[[int, int, Bytes | Failure | None], None],
        failed: Callable[[int, Failure], None],
    ) -> None:
        """`arrived` hears the id of a collective, `opened` that of an op with its gate and what came for it,
        and `failed` either kind of id. `origin` is that of this incarnation's loss."""
        self.addresses: dict[int, Any] = {}
        """By worker. None while its replacement starts."""
        self.tracer: Tracer | None = None
        self.sent_bytes = 0
        self._host = host
        self._links = links
        self.index = index
        self._origin = origin
        self._arrived = arrived
        self._opened = opened
        self._failed = failed
        self._boxes: dict[int, dict[tuple[int, tuple[int, int]], Mail]] = {}
        self._latest = 0
        """Collectives reach every worker in the order of their ids, so any up to here with no box is over."""
        self._lent: Mail | None = None
        self._waiting = 0
        """Not 0 while it blocks in the middle of the engine's work: the collective that waits, or -1."""
        self._openings: list[Opening] | None = None
        links.open(self)

    def introduce(self, worker: int, address: Any) -> None:
        self.addresses[worker] = address
        self._links.introduce(worker, address)

    def open(self, collective: int) -> None:
        self._latest = collective
        self._boxes.setdefault(collective, {})

    def close(self, collective: int) -> None:
        del self._boxes[collective]

    def send(
        self, collective: int, worker: int, step: tuple[int, int], items: Sequence[int], parcels: list[Any]
    ) -> None:
        """Copies the parcels, which are flat bytes."""
        if self.tracer is not None:
            self.tracer.mailed((collective, self.index, worker, step), sent=True)
        if step[0] >= 0:  # A negative tag is a replay's agreement, which holds no tensor data.
            self.count(collective, sum(map(len, parcels)))
        self._links.send(worker, Mail(collective, self.index, step, items, parcels))

    def open_gate(self, gate: Sequence[int], parcels: list[Any]) -> None:
        """Brings at most one parcel to a gate: a worker, its origin, an op's id and the gate's number."""
        worker, origin, op_id, number = gate
        if self.tracer is not None:
            self.tracer.mailed((op_id, self.index, worker, number), sent=True)
        if self.addresses.get(worker) is not None:
            self.count(op_id, len(parcels[0]) if parcels else 0)
            self._links.send(worker, Mail(op_id, self.index, (origin, number), (0,) * len(parcels), parcels))

    def count(self, op_id: int, nbytes: int) -> None:
        """Notes tensor data that has left for a peer."""
        self.sent_bytes += nbytes
        if self.tracer is not None and nbytes:
            self.tracer.sent_bytes[op_id] += nbytes

    def take(self, collective: int, sender: int, step: tuple[int, int], brief: bool = False) -> Mail | None:
        """With `brief`, its parcels last only until the caller next waits or steps aside."""
        mail = self._boxes[collective].pop((sender, step), None)
        if self.tracer is not None and mail is not None:
            self.tracer.mailed((collective, sender, self.index, step), sent=False)
        if mail is not None and mail is self._lent:
            self._lent = None
            return mail if brief else _kept(mail)
        return mail

    def wait(
        self,
        collective: int,
        sender: int,
        step: tuple[int, int],
        brief: bool = False,
        patience: float = EAGER_SECONDS,
    ) -> Mail | None:
        """`take`, after blocking for a moment if the mail may come by a link that is worth it."""
        box, key, seconds = self._boxes[collective], (sender, step), patience
        if patience and key not in box:
            self._waiting, deadline = collective, self._host.now() + seconds
            try:
                while seconds > 0 and self._links.wait(sender, seconds) and key not in box:
                    seconds = deadline - self._host.now()
            finally:
                self._waiting = 0
            if self.tracer is not None:
                self.tracer.waited(sender, deadline - patience)
        return self.take(collective, sender, step, brief)

    def lend(self, collective: int, borrower: Callable[[Wiring], bytes]) -> None:
        """`Links.lend`, unless the borrower would wait for mail that is here already, or go undrawn."""
        is_drawn = self.tracer is not None and self.tracer.draws
        if not (is_drawn or any(tag >= 0 for _, (tag, _) in self._boxes[collective])):
            self._waiting = collective
            try:
                self._links.lend(borrower)
            finally:
                self._waiting = 0

    def await_openings(self, sender: int) -> list[Opening]:
        """Blocks for a moment, and gives what has come for gates instead of telling `opened`."""
        openings: list[Opening] = []
        self._waiting, self._openings = -1, openings
        try:
            self._links.wait(sender, EAGER_SECONDS)
        finally:
            self._waiting, self._openings = 0, None
        return openings

    # As the links' `Mailbox`

    def deliver(self, mail: Mail, lent: bool) -> None:
        collective, sender, step, _, parcels = mail
        if step[0] < _TAGS:
            self._open(mail, bytes(parcels[0]) if parcels else None)
        elif (box := self._boxes.get(collective)) is not None:
            box[sender, step] = mail
            self._lent = mail if lent else self._lent
            if collective != self._waiting:
                self._tell(self._arrived, collective)
        elif collective > self._latest:
            self._boxes[collective] = {(sender, step): _kept(mail) if lent else mail}

    def reclaim(self) -> None:
        mail, self._lent = self._lent, None
        if mail is not None and (box := self._boxes.get(mail.collective)) is not None:
            box[mail.sender, mail.step] = _kept(mail)

    def lose(self, mail: Mail, failure: Failure) -> None:
        if mail.step[0] < _TAGS:
            self._open(mail, failure)
        else:
            self._failed(mail.collective, failure)

    def bounce(self, collective: int, worker: int, error: BaseException) -> None:
        why = f"worker {self.index} cannot reach worker {worker} with data that it needs: {error}"
        self._failed(collective, Failure(collective, OpError, why))

    def _open(self, mail: Mail, value: Bytes | Failure | None) -> None:
        origin, gate = mail.step
        if origin != self._origin:
            return
        if self._openings is not None:
            self._openings.append((mail.collective, gate, value))
        else:
            self._tell(self._opened, mail.collective, gate, value)

    def _tell(self, listener: Callable[..., None], *news: Any) -> None:
        if self._waiting:
            self._host.post(partial(listener, *news))
        else:
            listener(*news)


def _kept(mail: Mail) -> Mail:
    return mail._replace(parcels=[*map(bytes, mail.parcels)])
