"""Makes an ordered, exactly-once stream of messages that may come by two paths, late, or twice."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tensorrelay_workers.protocol.messages import Encoded

Reply = Callable[[Encoded], None]
"""Takes a worker's reports, in order and whenever there is one."""


class Envelope(NamedTuple):
    number: int
    """Counts one direction's messages from 0."""
    acked: int
    """How many of the other direction's have been taken in."""
    message: Encoded


class Session:
    """One end of the stream between the driver and a worker.

    The driver's is also used on its callers' threads, so a method that Ctrl-C has stopped can be repeated.
    """

    def __init__(self) -> None:
        self.taken = 0
        self._ahead: dict[int, Encoded] = {}
        self._kept: deque[tuple[int, Encoded]] = deque()

    def keep(self, number: int, message: Encoded) -> None:
        """Holds a message that a broken connection could lose, until it is acknowledged."""
        self._kept.append((number, message))

    def acknowledge(self, count: int) -> None:
        kept = self._kept
        while kept and kept[0][0] < count:
            del kept[0]

    def unacknowledged(self) -> list[Envelope]:
        """Hands over what is kept, for another path to carry."""
        kept, self._kept = self._kept, deque()
        return [Envelope(number, self.taken, message) for number, message in kept]

    def receive(self, number: int, acked: int, message: Encoded) -> None:
        self.acknowledge(acked)
        if number >= self.taken:
            self._ahead[number] = message

    def peek(self) -> Encoded | None:
        """The message that is due, if it has come. It stays due until `advance`."""
        return self._ahead.get(self.taken)

    def advance(self) -> None:
        del self._ahead[self.taken]
        self.taken += 1

    def clear(self) -> None:
        self._ahead.clear()
        self._kept.clear()
