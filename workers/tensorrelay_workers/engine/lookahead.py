"""Decides whether to go on admitting ops while a small collective waits for a peer.

What follows one mostly depends on it, and tracking an op costs more than running it does. So the engine
pauses at first, and looks twice as far ahead with each tick for which the peer stays late. That bounds the
delay to an op that needs nothing of the collective.
"""

FIRST_STRIDE = 32
LAST_STRIDE = 4096
"""Ops that it tracks in a tick. After this there is no limit."""


class Lookahead:
    def __init__(self) -> None:
        self.allowance = 0
        """How many more ops it may track."""
        self._waiting: dict[int, int] = {}
        """The ranks, oldest first, with the tick after which each started."""
        self._ticks = 0

    @property
    def is_pausing(self) -> bool:
        return bool(self._waiting) and self.allowance <= 0 and self._stride() <= LAST_STRIDE

    def started(self, op_id: int) -> None:
        if not self._waiting:
            self.allowance = 0
        self._waiting[op_id] = self._ticks

    def ended(self, op_id: int) -> None:
        self._waiting.pop(op_id, None)

    def tick(self) -> None:
        """Comes at intervals while it pauses."""
        self._ticks += 1
        self.allowance = self._stride() if self._waiting else 0

    def _stride(self) -> int:
        # The first tick may come at once.
        age = self._ticks - next(iter(self._waiting.values()))
        return FIRST_STRIDE << age - 2 if age >= 2 else 0
