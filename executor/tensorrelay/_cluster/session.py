"""One stretch of this process's life between a `ray.init` and its `ray.shutdown`.

A Ray call made during a shutdown can end the process, and one made after it starts a new Ray, and not
a quiet one. So a shutdown, whoever asks for it, first stops the executors and waits for their calls.
"""

import threading
from collections.abc import Callable
from typing import Any

from tensorrelay_workers.actors import ray_internals
from tensorrelay_workers.protocol.errors import UsageError

CALL_SECONDS = 10
"""How long a shutdown waits for calls that are under way."""


class Session:
    """`with session:` surrounds Ray calls that closing an executor does not wait for. It does not nest."""

    _current: "Session | None" = None

    def __init__(self) -> None:
        self.stoppers: set[Callable[[], None]] = set()
        """Called as a shutdown begins, while Ray still works."""
        self.ending = False
        self.over = threading.Event()
        self._callers: set[int] = set()
        self._change = threading.Condition()
        self._disconnect = ray_internals.disconnect.get()
        ray_internals.disconnect.set(self._end)

    @classmethod
    def current(cls) -> "Session":
        """Ray is running."""
        if cls._current is None or cls._current.ending:
            cls._current = cls()
        return cls._current

    def __enter__(self) -> None:
        with self._change:
            if self.over.is_set():
                raise UsageError(
                    "this executor's Ray has shut down. Ask for token.ref before the executor closes"
                )
            self._callers.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._change:
            self._callers.discard(threading.get_ident())
            self._change.notify_all()

    def _end(self, *args: Any, **kwargs: Any) -> None:
        self.ending = True
        try:
            while self.stoppers:
                self.stoppers.pop()()
        finally:
            with self._change:
                self.over.set()
                self._change.wait_for(lambda: self._callers <= {threading.get_ident()}, CALL_SECONDS)
            ray_internals.disconnect.set(self._disconnect)
            self._disconnect(*args, **kwargs)
