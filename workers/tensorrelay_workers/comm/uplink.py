"""A worker's end of its link with the driver."""

from collections.abc import Callable, Sequence

from tensorrelay_workers.comm.connection import Connection
from tensorrelay_workers.comm.link import Link
from tensorrelay_workers.comm.reactor import Reactor
from tensorrelay_workers.engine.session import Envelope, Reply
from tensorrelay_workers.protocol.messages import Encoded

Answer = Callable[[list[Envelope]], None]


class Uplink:
    """All of it runs on the host's loop."""

    def __init__(self, exchange: Callable[[Encoded, Reply], None]) -> None:
        """`exchange` gets each batch once, in order."""
        self.link = Link()
        self._exchange = exchange
        self._reports = 0
        self._collected = 0
        self._collector: Answer | None = None

    def attach(self, connection: Connection, reactor: Reactor) -> None:
        """It takes the place of any other."""
        self.link.drop()
        self.link.connection = connection
        connection.start(reactor, self._read)
        self._settle()

    def receive(self, envelopes: Sequence[Envelope]) -> None:
        """Takes batches that came by a Ray call."""
        for envelope in envelopes:
            self.link.session.receive(*envelope)
        self._take()

    def collect(self, collected: int, answer: Answer) -> None:
        """Answers once Ray has reports to carry. `collected` counts those that earlier answers have brought.

        A call that is reported as failed may have run, so reports stay until a later call has counted them.
        """
        if collected < self._collected:
            answer([])
            return
        while self._collected < collected:
            self.link.by_call.popleft()
            self._collected += 1
        if self._collector is not None:
            self._collector([])
        self._collector = answer
        self._settle()

    def _read(self) -> None:
        self.link.read()
        self._take()

    def _take(self) -> None:
        link = self.link
        while (batch := link.session.peek()) is not None:
            link.session.advance()
            self._exchange(batch, self._report)
        link.acknowledge()
        if link.fault:
            self._settle()

    def _report(self, report: Encoded) -> None:
        link = self.link
        link.send(self._reports, report)
        self._reports += 1
        if link.by_call:
            self._settle()

    def _settle(self) -> None:
        link = self.link
        if link.fault:
            link.drop()
        if link.by_call and self._collector is not None:
            answer, self._collector = self._collector, None
            answer(list(link.by_call))
