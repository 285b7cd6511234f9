"""Calls a handler when its descriptor is ready."""

import contextlib
import os
import select
import threading
from collections.abc import Callable
from typing import Protocol

READ, WRITE = 1, 4
"""The bits of both poll and epoll."""

Handler = Callable[[], None]


class Reactor(Protocol):
    """A handler may find that there is nothing to do after all."""

    def watch(self, descriptor: int, events: int, handler: Handler) -> None:
        """Takes the place of an earlier watch of that descriptor."""

    def unwatch(self, descriptor: int) -> None:
        """Before the descriptor is closed."""

    def attend(self) -> bool:
        """Runs the handlers of the descriptors that are ready, and says whether there were any."""

    def wait(self, seconds: float) -> bool:
        """Blocks until a descriptor is ready. False after `rouse`, or if the time passes first."""

    def rouse(self) -> None:
        """From any thread: ends the present `wait`, or the next."""

    def fileno(self) -> int:
        """Readable while any of its descriptors is ready."""

    def nested(self) -> "Reactor":
        """Another, for descriptors that their owner also waits for by itself. The owner watches it here."""


class Epoll:
    """Also a `Source` for a host to listen to. Off Linux, making one raises AttributeError."""

    def __init__(self) -> None:
        self._events = select.epoll()
        self._handlers: dict[int, Handler] = {}
        self._nested: list[Epoll] = []
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._closing = threading.RLock()
        """Keeps another thread from using the alarm's number once it may be another file's."""
        # The alarm is not among the events, so it wakes nobody who watches this reactor from outside.
        self._sleeper = select.epoll()
        for descriptor in (self._events.fileno(), self._alarm):
            self._sleeper.register(descriptor, READ)

    def fileno(self) -> int:
        return self._events.fileno()

    def watch(self, descriptor: int, events: int, handler: Handler) -> None:
        (self._events.modify if descriptor in self._handlers else self._events.register)(descriptor, events)
        self._handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None) is not None:
            with contextlib.suppress(OSError):  # A TLS handshake that fails may close its socket.
                self._events.unregister(descriptor)

    def attend(self) -> bool:
        ready = self._events.poll(0, 64)
        for descriptor, _ in ready:
            if (handler := self._handlers.get(descriptor)) is not None:
                handler()
        return bool(ready)

    def wait(self, seconds: float) -> bool:
        try:
            ready = self._sleeper.poll(seconds, 2)
        except (ValueError, OSError):  # Another thread has closed it.
            return False
        if (self._alarm, READ) not in ready:
            return bool(ready)
        with self._closing, contextlib.suppress(OSError):
            os.eventfd_read(self._alarm)
        return False

    def sleep(self, *, block: bool) -> bool:
        return self.wait(-1 if block else 0)

    def mute(self, is_muted: bool) -> None:
        """Keeps its descriptors from ending a `wait`, while another thread watches `fileno`."""
        self._sleeper.modify(self._events.fileno(), 0 if is_muted else READ)

    def rouse(self) -> None:
        with self._closing:
            if self._alarm >= 0:
                os.eventfd_write(self._alarm, 1)

    def nested(self) -> "Epoll":
        self._nested.append(Epoll())
        return self._nested[-1]

    def close(self) -> None:
        """Closes those nested in it too."""
        while self._nested:
            self._nested.pop().close()
        with self._closing:
            alarm, self._alarm = self._alarm, -1
            os.close(alarm)
        self._handlers.clear()
        self._sleeper.close()
        self._events.close()
