"""The driver's one lock, and the hand-over between callers' threads and the host's loop thread."""

import threading
from collections.abc import Callable
from typing import Any

from tensorrelay_workers.protocol.host import Host

TICK_SECONDS = 0.001


class Loop:
    """Callers' threads append to the command queues, and the loop thread sends what they have appended.

    The first op after a pause wakes it. While ops keep coming it stays awake and sends once a tick, so that
    batches grow with load and an op costs no wake-up. A caller that waits does not wait for the tick: it
    sends and reads for itself (see waits.py).
    """

    def __init__(self, host: Host, pump: Callable[[], bool]) -> None:
        """`pump` does what is due, and says whether it sent anything. It runs under the lock, after every
        callback."""
        self.lock = threading.RLock()
        self.host = host
        self.closed = ""
        """Why the executor takes no more ops."""
        self.is_awake = False
        """Whether the pump is sure to run again."""
        self.is_relieved = False
        """Whether a caller that waits has done the pump's work since the last tick."""
        self.take_back: Callable[[], None] = lambda: None
        """Called after a tick in which none has."""
        self._pump = pump
        self._is_ticking = False

    def wake(self) -> None:
        """Safe from any thread, and from a finaliser."""
        if not self.is_awake and not self.closed:
            try:
                self.is_awake = True
                self.host.post(self._run)
            except BaseException:  # Ctrl-C, which must not leave the flag up with nothing posted.
                self.is_awake = False
                raise

    def hand_over(self) -> None:
        """Has the pump run without waiting for the tick."""
        self.host.post(self._run)

    def locked(self, callback: Callable[..., object]) -> Callable[..., None]:
        """Wraps a callback for the host's loop."""

        def run(*args: Any) -> None:
            with self.lock:
                if not self.closed:
                    self.is_awake = True
                    callback(*args)
                    self._run()

        return run

    def _run(self) -> None:
        with self.lock:
            self.is_awake = self._is_ticking
            if not self.closed and (self._pump() or self.is_relieved) and not self._is_ticking:
                self.is_awake = self._is_ticking = True
                self.host.later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        if self.is_relieved:
            self.is_relieved = False
            self.host.later(TICK_SECONDS, self._tick)
            return
        with self.lock:
            self._is_ticking = False
            if not self.closed:
                self.take_back()
                self._run()
