"""Tells a slow compile from a stalled one: the slow one uses a processor."""

import contextlib
import threading
import time

import psutil

STALL_SECONDS = 10.0
"""How long a compile may go without using a processor."""
LONGEST_SECONDS = 120.0
"""Past this it counts as stalled even if it spins."""


class Progress:
    """Watches the thread that makes it, and the child processes, one of which may be its compiler."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()
        self._began = self._moved = time.monotonic()
        self._spent = 0.0

    def has_stalled(self) -> bool:
        now = time.monotonic()
        # Listing processes takes milliseconds, and most compiles are over before it matters.
        if now - self._began > STALL_SECONDS / 5 and (spent := self._processor_seconds()) != self._spent:
            self._spent, self._moved = spent, now
        return now - self._moved > STALL_SECONDS or now - self._began > LONGEST_SECONDS

    def _processor_seconds(self) -> float:
        process, spent = psutil.Process(), 0.0
        with contextlib.suppress(psutil.Error):
            spent += sum(each.user_time for each in process.threads() if each.id == self._thread)
            for child in process.children(recursive=True):
                spent += sum(child.cpu_times()[:2])
        return spent
