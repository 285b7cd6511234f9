"""What the cache has done for one worker."""

import logging
import threading
from typing import Literal

logger = logging.getLogger("tensorrelay")


class Counters:
    """Any thread may count. The names are fields of `Stats`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = {"compiles": 0, "cache_hits": 0, "cache_faults": 0}

    def snapshot(self) -> dict[str, int]:
        return dict(self._counts)

    def add(self, name: Literal["compiles", "cache_hits", "cache_faults"]) -> int:
        with self._lock:
            self._counts[name] += 1
            return self._counts[name]

    def fault(self, what: str) -> None:
        """A broken disk fails every kernel alike, so only the first fault is a warning."""
        level = logging.WARNING if self.add("cache_faults") == 1 else logging.DEBUG
        logger.log(level, "kernel cache: %s. This costs only time", what)
