"""Time-slices a worker among the replays that are running on it.

A replay is fast only while all of its workers run it at once. Left to themselves, two workers
can each block for the replay that the other has just left, at every hop. So the replays are ranked afresh in
each time slice, from their ids and the node's clock alone, and the first in priority is the first on all of
its workers with no message sent. Only that one blocks for a message or keeps the worker for long.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

TIME_SLICE_SECONDS = 0.05
RUN_SECONDS = 0.025
PATIENCE = 0.01
ON_DEVICE_SECONDS = 0.05
CROWDED_SECONDS = 0.01
"""Well within the time for which the leader of another collective waits for this worker's vote."""


class Share(NamedTuple):
    seconds: float
    """Between two looks at the outside, each of which wakes other threads."""
    patience: float
    """Seconds for which it blocks for a neighbour's message before it steps aside."""
    on_device: float
    """Seconds for an interval that a device runs by itself, during which the worker starts nothing else."""


class Scheduler:
    def __init__(self, now: Callable[[], float]) -> None:
        self.replays: set[int] = set()
        """The collectives of those that are under way."""
        self.ranks: set[int] = set()
        """All collectives that are under way, replays included."""
        self._now = now

    def share(self, collective: int) -> Share:
        on_device = CROWDED_SECONDS if len(self.ranks) > 1 else ON_DEVICE_SECONDS
        if len(self.replays) > 1:
            time_slice = int(self._now() / TIME_SLICE_SECONDS)
            if collective != max(self.replays, key=partial(_priority, time_slice)):
                # All the others together are done before the first one's neighbours give up on it.
                return Share(PATIENCE / 2 / len(self.replays), 0, on_device)
        return Share(RUN_SECONDS, PATIENCE, on_device)


@lru_cache(1024)
def _priority(time_slice: int, collective: int) -> bytes:
    # The hash of a tuple mixes too little: some replays would seldom come first.
    return hashlib.blake2b(b"%d %d" % (time_slice, collective)).digest()
