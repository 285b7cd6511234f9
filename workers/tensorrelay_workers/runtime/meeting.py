"""How the ranks of a collective agree to start transfers on their devices. The lowest worker leads.

NCCL needs all ranks to issue in one order, and a device that waits for a peer holds up all behind it, whereas
the engine lets independent ops pass and may start a long one at any time. So the ranks commit in two phases.
From its vote until the decision a rank's worker starts nothing else. Two collectives that share a worker thus
cannot be committed at once, which gives one order, and no device waits for a peer that is busy elsewhere.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgpack
import numpy as np

from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.mover import Mover

VOTE_SECONDS = 0.025
"""For how long a leader waits for votes, and so about the longest that a late rank holds up other work."""

_TAG = -(1 << 60)
"""Below those of a replay's agreements."""
_LATE = object()


class Meeting:
    """Every rank makes the same calls. Each is a coroutine that steps aside whenever it has to wait."""

    def __init__(
        self,
        host: Host,
        mailbox: Mailbox,
        mover: Mover,
        members: Sequence[int],
        pin: Callable[[bool], None],
        number: int,
    ) -> None:
        """`pin` hears whether the engine must now go on with this rank alone. `number` tells the meeting from
        the rank's others."""
        self.workers = tuple(sorted(members))
        self.rank = self.workers.index(mailbox.index)
        self.mover = mover
        self._host = host
        self._mailbox = mailbox
        self._pin = pin
        self._tag = _TAG - number
        self._step = 0

    def gather(self, value: Any) -> Generator[None, None, list[Any]]:
        """The leader gets every rank's value, and the others none."""
        step, values = self._next(), [value]
        if self.rank:
            yield from self._send(self.workers[0], step, value)
            return []
        for worker in self.workers[1:]:
            values.append((yield from self._receive(worker, step)))
        return values

    def announce(self, value: Any) -> Generator[None, None, Any]:
        """Every rank gets the leader's value."""
        step = self._next()
        if self.rank:
            return (yield from self._receive(self.workers[0], step))
        for worker in self.workers[1:]:
            yield from self._send(worker, step, value)
        return value

    def share(self, value: Any) -> Generator[None, None, list[Any]]:
        """Every rank gets every rank's value."""
        values: list[Any] = yield from self.announce((yield from self.gather(value)))
        return values

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within it the worker starts nothing else, so the rank may wait only for a bounded time."""
        self._pin(True)
        try:
            yield
        finally:
            self._pin(False)

    def commit(self, is_able: Callable[[], bool]) -> Generator[None, None, bool | None]:
        """True if all are able and idle: each must then issue before it next steps aside. False if one is
        not able, and None if one was late."""
        votes: dict[int, Any] = {}
        if self.rank:
            yield from self.announce(None)
        with self.alone():
            if not self.mover.backend.is_idle():
                yield from self.mover.fence()
            if self.rank:
                yield from self._send(self.workers[0], step := self._next(), is_able())
            else:
                yield from self.announce(None)
                step, deadline = self._next(), self._host.now() + VOTE_SECONDS
                self._host.later(VOTE_SECONDS, self.mover.wake)
                for worker in self.workers[1:]:
                    votes[worker] = yield from self._receive(worker, step, deadline)
            late = [worker for worker, vote in votes.items() if vote is _LATE]
            decision: bool | None = yield from self.announce(
                None if late else all(votes.values()) and is_able()
            )
        for worker in late:  # There is no use in asking again before it can answer.
            yield from self._receive(worker, step)
        return decision

    def _next(self) -> tuple[int, int]:
        self._step += 1
        return self._tag, self._step

    def _send(self, worker: int, step: tuple[int, int], value: Any) -> Generator[None, None, None]:
        while self._mailbox.addresses.get(worker) is None:
            yield
        payload = np.frombuffer(msgpack.packb(value), np.uint8)
        self._mailbox.send(self.mover.collective, worker, step, (0,), [payload])

    def _receive(
        self, worker: int, step: tuple[int, int], deadline: float = float("inf")
    ) -> Generator[None, None, Any]:
        mailbox, collective = self._mailbox, self.mover.collective
        message = mailbox.wait(collective, worker, step)
        while message is None:
            if self._host.now() >= deadline:
                return _LATE
            yield
            message = mailbox.take(collective, worker, step)
        return msgpack.unpackb(message.payloads[0])
