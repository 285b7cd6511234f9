"""The driver's one lock, and the hand-over between callers' threads and the host's loop thread."""

import threading
from collections.abc import Callable
from typing import Any

from tensorrelay_workers.protocol.host import Host


class Loop:
    """Callers' threads only append to the command queues. The loop thread does the talking."""

    def __init__(self, host: Host, pump: Callable[[], None]) -> None:
        """`pump` sends what is due. It runs under the lock, after every callback."""
        self.lock = threading.RLock()
        self.host = host
        self.closed = ""
        """Why the executor takes no more ops."""
        self.is_awake = False
        self._pump = pump

    def wake(self) -> None:
        """Safe from any thread, and from a finaliser."""
        if not self.is_awake and not self.closed:
            try:
                self.is_awake = True
                self.host.post(self._run)
            except BaseException:  # Ctrl-C, which must not leave the flag up with nothing posted.
                self.is_awake = False
                raise

    def locked(self, callback: Callable[..., None]) -> Callable[..., None]:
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
            self.is_awake = False
            if not self.closed:
                self._pump()
