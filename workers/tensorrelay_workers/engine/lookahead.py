"""Decides whether to wait a moment for a receive's message, or to go on admitting what follows it.

In a stream of ops and copies, what follows a receive mostly depends on it, and tracking all of that
costs more than the ops do. So the engine looks further ahead only as waits come to nothing. After a few it
stops waiting, which bounds the delay to an op that shares nothing with the receive.
"""

from collections import OrderedDict

from tensorrelay_workers.engine.op import Op

STRIDES = (8, 64, 512)
"""How many more instructions are admitted after each wait in vain."""


class Lookahead:
    def __init__(self) -> None:
        self.receives: OrderedDict[int, Op] = OrderedDict()
        """Those that are held, from the oldest that may still lack its message."""
        self._in_vain = 0
        self._next_wait = 0

    def awaited(self) -> Op | None:
        while (oldest := next(iter(self.receives.values()), None)) and 0 not in oldest.unresolved:
            del self.receives[oldest.id]
        return oldest

    def should_wait(self, admitted: int, queued: int) -> bool:
        return self._in_vain < len(STRIDES) and admitted >= self._next_wait and queued > 1

    def came(self) -> None:
        self._in_vain = 0

    def missed(self, admitted: int) -> None:
        self._next_wait = admitted + STRIDES[self._in_vain]
        self._in_vain += 1
