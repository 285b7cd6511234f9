"""Messages by remote calls, which reach any worker but cost about a millisecond each."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tensorrelay_workers.protocol import messages
from tensorrelay_workers.protocol.collective import Loan, Receiver, Wiring
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import MAX_RETRIES, RETRY_SECONDS, Host, Then, Unreachable
from tensorrelay_workers.protocol.messages import Encoded, Message
from tensorrelay_workers.protocol.payload import ArrayPayload, Stored, ship

OPEN_CALLS = 2
"""To one peer. Messages gather behind them, so an idle channel sends at once and calls grow with load."""
CALL_BYTES = 4 << 20

Call = Callable[[Any, list[Encoded], Then], None]
"""Has the `CallChannels` at an address `receive` some messages. `Then` gets Unreachable if it is worth trying
again. A call on the dead counts as made, as it is for the driver to notice a death."""


@dataclass(slots=True)
class _Route:
    worker: int
    address: Any
    open_calls: int = 0
    waiting: deque[tuple[int, Encoded]] = field(default_factory=deque)
    """Each with the id that it is for."""


class CallChannels:
    def __init__(self, host: Host, call: Call, lost: Failure) -> None:
        """`lost` is what peers report when this worker takes a payload with it."""
        self._host = host
        self._call = call
        self._lost = lost
        self._routes: dict[int, _Route] = {}

    def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def introduce(self, worker: int, address: Any) -> None:
        self._routes[worker] = _Route(worker, address)

    def send(self, worker: int, message: Message, loan: Loan | None = None) -> None:
        shipped = [
            ship(ArrayPayload("uint8", (len(data),), data), self._host.put, self._lost)
            for data in message.payloads
        ]
        payloads = [each.data if isinstance(each, ArrayPayload) else each for each in shipped]
        route = self._routes[worker]
        route.waiting.append((message.collective, messages.encode(message._replace(payloads=payloads))))
        self._flush(route)

    def expect(self, collective: int, sender: int, step: tuple[int, int], memory: memoryview | None) -> None:
        pass

    def wait(self, worker: int, seconds: float) -> bool:
        return False

    def is_near(self, worker: int) -> bool:
        return False

    def lend(self, borrower: Callable[[Wiring], bytes]) -> None:
        pass

    def receive(self, batch: list[Encoded]) -> None:
        for encoded in batch:
            self._collect(messages.decode(Message, encoded))

    def _flush(self, route: _Route) -> None:
        while route.waiting and route.open_calls < OPEN_CALLS:
            batch, nbytes = [], 0
            while route.waiting and nbytes < CALL_BYTES:
                batch.append(route.waiting.popleft())
                encoded = batch[-1][1]
                nbytes += len(encoded[0] if isinstance(encoded, tuple) else encoded)
            route.open_calls += 1
            self._attempt(route, batch, 0)

    def _attempt(self, route: _Route, batch: list[tuple[int, Encoded]], retries: int) -> None:
        def ended(_: Any, error: BaseException | None) -> None:
            if self._routes[route.worker] is not route:
                return
            if isinstance(error, Unreachable) and retries < MAX_RETRIES:
                self._host.later(RETRY_SECONDS, partial(self._attempt, route, batch, retries + 1))
                return
            route.open_calls -= 1
            if error is not None:
                undelivered = dict.fromkeys(collective for collective, _ in (*batch, *route.waiting))
                route.waiting.clear()
                for collective in undelivered:
                    self._receiver.bounce(collective, route.worker, error)
            self._flush(route)

        self._call(route.address, [encoded for _, encoded in batch], ended)

    def _collect(self, message: Message) -> None:
        """Delivers the message once nothing of it is left in the object store."""
        for at, payload in enumerate(message.payloads):
            if isinstance(payload, Stored):
                self._host.fetch(payload.ref, partial(self._fetched, message, at))
                return
        self._receiver.deliver(message, False)

    def _fetched(self, message: Message, at: int, payload: Any, error: BaseException | None) -> None:
        if error is None:
            self._collect(
                message._replace(payloads=(*message.payloads[:at], payload.data, *message.payloads[at + 1 :]))
            )
        else:
            self._receiver.lose(message, message.payloads[at].lost)
