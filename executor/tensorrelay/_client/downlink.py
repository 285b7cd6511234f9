"""The driver's end of its link with one incarnation of a worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay._client.loop import Loop
from tensorrelay._client.transport import Peer, Transport
from tensorrelay_workers.comm.connection import Connection
from tensorrelay_workers.comm.dialler import Dialler
from tensorrelay_workers.comm.link import Link
from tensorrelay_workers.engine.session import Envelope
from tensorrelay_workers.protocol.host import MAX_RETRIES, RETRY_SECONDS, Then, Unreachable

OPEN_CALLS = 2
"""Of Ray's, with batches. Further batches gather behind them."""


class Downlink(Link):
    """Adds the Ray calls and the dialling, which only the loop thread does. All of it runs under the lock."""

    def __init__(self, loop: Loop, transport: Transport, peer: Peer, lost: Callable[[str], None]) -> None:
        """`lost` hears why the worker is to be given up."""
        super().__init__()
        self._loop = loop
        self._transport = transport
        self._peer = peer
        self._lost = lost
        self._dialler = Dialler(loop.host.now, self._connect, self._attach)
        self._open_calls = 0
        self._collected = 0
        self._is_closed = False
        self._collect()
        self._dialler.dial()

    def describe(self) -> tuple[str, str]:
        """What carries the batches, and if that is Ray, why. It needs no lock."""
        connection = self.connection
        return ("ray", self._dialler.refusal) if connection is None else (connection.kind, "")

    def tend(self) -> None:
        if self.fault:
            self._dialler.failed(f"the connection broke: {self.fault}")
            self.drop()
        if self.by_call and self._open_calls < OPEN_CALLS:
            self._open_calls += 1
            self._call("exchange", [*self.by_call], self._exchanged)
            self.by_call.clear()
            if self.connection is None:
                self._dialler.dial()

    def close(self) -> None:
        self._is_closed = True
        self.drop()
        self.by_call.clear()
        self.session.clear()

    def _connect(self, then: Then) -> None:
        def ended(connection: Connection | None, error: BaseException | None) -> None:
            with self._loop.lock:
                if not self._is_closed:
                    then(connection, error)
                elif connection is not None:
                    connection.close()

        self._transport.connect(self._peer, ended)

    def _attach(self, connection: Connection) -> None:
        assert self._transport.links is not None
        self.connection = connection
        connection.start(self._transport.links, self.read)

    def _exchanged(self, _: None) -> None:
        self._open_calls -= 1

    def _collect(self, envelopes: Sequence[Envelope] = ()) -> None:
        """Keeps one call open, for the reports that the connection cannot carry."""
        for envelope in envelopes:
            self.session.receive(*envelope)
        self._collected += len(envelopes)
        self._call("collect", self._collected, self._collect)

    def _call(self, method: str, argument: Any, answered: Callable[[Any], None], retries: int = 0) -> None:
        def ended(answer: Any, error: BaseException | None) -> None:
            if self._is_closed:
                return
            if error is None:
                answered(answer)
            elif isinstance(error, Unreachable) and (self.connection is not None or retries < MAX_RETRIES):
                # The worker knows a message by its number, so sending it again applies no op twice.
                # A call that stayed open for long had reached the worker, and starts the count afresh.
                count = 0 if self._loop.host.now() - began > MAX_RETRIES * RETRY_SECONDS else retries + 1
                again = partial(self._call, method, argument, answered, count)
                self._loop.host.later(RETRY_SECONDS, self._loop.locked(again))
            else:
                self._lost(str(error))

        if not self._is_closed:
            began = self._loop.host.now()
            self._transport.call(self._peer.actor, method, (argument,), self._loop.locked(ended))
