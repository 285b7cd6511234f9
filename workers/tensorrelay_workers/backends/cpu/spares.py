"""Large blocks that a program frees and asks for again.

The system zeroes a new mapping page by page, which takes almost as long as a simple kernel that fills it.
"""

import mmap
import threading
import time
import weakref
from collections import deque
from typing import NamedTuple

from tensorrelay_workers.backends.cpu.memory import HUGE, HostBlock, has_room

MAX_BLOCKS = 8
MAX_BYTES = 512 << 20
KEPT_SECONDS = 1.0


class Spare(NamedTuple):
    nbytes: int
    mapping: mmap.mmap
    deadline: float


class Spares:
    """A size is kept only once it has been freed and a similar one then wanted, and never for long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._freed: deque[int] = deque(maxlen=4 * MAX_BLOCKS)
        self._recurring: deque[int] = deque(maxlen=4 * MAX_BLOCKS)
        self._kept: list[Spare] = []
        """Oldest first."""
        self._watched = False

    @property
    def nbytes(self) -> int:
        return sum(spare.nbytes for spare in self._kept)

    def take(self, nbytes: int) -> Spare | None:
        """The nearest in size, and of those the latest, which is the likeliest to be in the cache."""
        with self._lock:
            if nbytes not in self._recurring and any(_are_similar(nbytes, each) for each in self._freed):
                self._recurring.append(nbytes)
            suitable = [
                spare
                for spare in reversed(self._kept)
                if _are_similar(spare.nbytes, nbytes) and has_room(spare.mapping, nbytes)
            ]
            if not suitable:
                return None
            self._kept.remove(best := min(suitable, key=lambda spare: abs(spare.nbytes - nbytes)))
            return best

    def release(self, block: HostBlock) -> None:
        """Takes the memory from a mapped block. It is reused only if no array over it is left."""
        nbytes, mapping, owner = block.nbytes, block.mapping, weakref.ref(block.owner)
        block.mapping = block.owner = None
        with self._lock:
            if nbytes not in self._freed:
                self._freed.append(nbytes)
            if mapping is None or owner() is not None or nbytes > MAX_BYTES:
                return
            if any(_are_similar(nbytes, each) for each in self._recurring):
                self._kept.append(Spare(nbytes, mapping, time.monotonic() + KEPT_SECONDS))
                while len(self._kept) > MAX_BLOCKS or self.nbytes > MAX_BYTES:
                    del self._kept[0]
                self._watch()

    def clear(self) -> None:
        with self._lock:
            self._kept = []

    def _watch(self) -> None:
        if self._kept and not self._watched:
            timer = threading.Timer(self._kept[0].deadline - time.monotonic(), self._expire)
            timer.daemon = True
            try:
                timer.start()
                self._watched = True
            except RuntimeError:
                # The process is ending, or has too many threads.
                self._kept = []

    def _expire(self) -> None:
        with self._lock:
            now, self._watched = time.monotonic(), False
            self._kept = [each for each in self._kept if each.deadline > now]
            self._watch()


def _are_similar(first: int, second: int) -> bool:
    """Uneven shards, transforms and selections give sizes that differ a little."""
    least, most = sorted((first, second))
    return least == most or (least >= HUGE and 4 * most <= 5 * least)
