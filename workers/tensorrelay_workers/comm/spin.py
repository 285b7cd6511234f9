"""Looks for a message for a moment before sleeping, as waking an idle core takes longer than a hop."""

import os
import time
from collections.abc import Callable

WATCH_SECONDS = 100e-6
REST = 30
"""A look that yields to a busy process loses a whole time slice, where a sleeper would be woken at once. The
spinner then only sleeps, for this many times as long."""


class Spinner:
    def __init__(self) -> None:
        self._resting_until = 0.0

    def spin(self, look: Callable[[], object], seconds: float) -> bool:
        """Says whether a look found something. Whoever else wants the core gets it after each."""
        began = now = time.monotonic()
        while self._resting_until <= now < began + min(WATCH_SECONDS, seconds):
            if look():
                return True
            os.sched_yield()
            before, now = now, time.monotonic()
            if now - before > WATCH_SECONDS:
                self._resting_until = before + (now - before) * REST
        return False
