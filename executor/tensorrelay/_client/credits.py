"""Bounds the bytes of large transfers in flight.

A transfer asks only when each of its halves lacks nothing else, so one that holds credit never waits
for another op, a peer or the user, and credit always comes back. Among those asking the oldest goes
first. Each route has its own budget, so a busy worker delays only transfers that involve it.

Asking costs a trip to the driver, so copies between workers first draw on an *advance*, when they are
submitted. That is a second budget, for which nothing ever waits.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

BUDGET = 256 << 20
"""Bytes in flight on one route. A larger transfer goes alone."""


@dataclass(order=True)
class Transfer:
    op_id: int
    halves: Sequence[Hashable] = field(compare=False)
    """The token of each worker's end."""
    route: Hashable = field(compare=False)
    nbytes: int = field(compare=False)
    start: Callable[[], None] | None = field(compare=False)
    """None for one that goes on the advance."""
    advanced: bool = field(default=False, compare=False)
    asked: int = field(default=0, compare=False)
    granted: bool = field(default=False, compare=False)


class Credits:
    def __init__(self) -> None:
        self._halves: dict[Hashable, Transfer] = {}
        self._asking: defaultdict[Hashable, list[Transfer]] = defaultdict(list)
        self._in_flight: defaultdict[Hashable, int] = defaultdict(int)
        self._advanced: defaultdict[Hashable, int] = defaultdict(int)

    def can_advance(self, route: Hashable, nbytes: int) -> bool:
        return self._advanced[route] + nbytes <= BUDGET

    def add(self, transfer: Transfer) -> None:
        if transfer.start is None:
            transfer.advanced = True
            self._advanced[transfer.route] += transfer.nbytes
        self._halves.update(dict.fromkeys(transfer.halves, transfer))

    def ask(self, half: Hashable) -> None:
        if transfer := self._halves.get(half):
            transfer.asked += 1
            if transfer.asked == len(transfer.halves):
                heapq.heappush(self._asking[transfer.route], transfer)
                self._grant(transfer.route)

    def end(self, transfer: Transfer) -> None:
        for half in transfer.halves:
            self._halves.pop(half, None)
        if transfer.advanced:
            self._advanced[transfer.route] -= transfer.nbytes
        transfer.start = None
        if transfer.granted:
            self._in_flight[transfer.route] -= transfer.nbytes
        self._grant(transfer.route)

    def _grant(self, route: Hashable) -> None:
        asking = self._asking[route]
        while asking:
            oldest, in_flight = asking[0], self._in_flight[route]
            if oldest.start and in_flight and in_flight + oldest.nbytes > BUDGET:
                return
            heapq.heappop(asking)
            if oldest.start:
                oldest.granted = True
                self._in_flight[route] += oldest.nbytes
                oldest.start()
