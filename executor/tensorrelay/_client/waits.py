"""Lets a caller that waits send its own batch and read its own report, so that no other thread is woken.

While callers keep doing so the connections are *lent* to them, and the host does not watch them. It takes
them back after a tick with no new wait, so no report depends on a caller, who may be interrupted or block its
event loop at any time.
"""

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from tensorrelay._client.loop import TICK_SECONDS, Loop
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import Listener, Token, loop_event
from tensorrelay._client.transport import Transport
from tensorrelay_workers.comm.reactor import READ, Reactor
from tensorrelay_workers.protocol.errors import UsageError

READ_SECONDS = 2 * TICK_SECONDS
"""For how long a blocked thread reads. Beside a longer wait, a hand-over between threads costs nothing."""
GATHER = 16
"""Tasks whose ops share a batch, if they begin to wait in one round of their event loop."""


class _Watch:
    """An asyncio loop's watch on the connections. It stays between waits, as setting it up is slow."""

    def __init__(self, links: Reactor) -> None:
        # A number of its own, which cannot pass to another file while the event loop knows it.
        self.descriptor = os.dup(links.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.waiting = 0
        self.unsent = 0


class Pump(Protocol):
    """What a caller does in the loop's place. False says that the loop has more to do."""

    catch_up: Callable[[], None]
    """Puts in the command queues the ops that automatic replay has only written down."""

    def send(self) -> bool: ...

    def skim(self) -> bool:
        """Takes in the reports that have been read."""


class Waits:
    def __init__(self, loop: Loop, transport: Transport, table: TokenTable, pump: Pump) -> None:
        self._loop = loop
        self._table = table
        self._pump = pump
        self._pid = os.getpid()
        self._reactor, self._links = transport.reactor, transport.links
        self._is_lent = True
        self._reader: Listener | None = None
        """The blocked thread that reads."""
        self._sleepers: set[Listener] = set()
        """The waiters for whom somebody else has to read."""
        self._watches = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Watch]()
        loop.take_back = self.take_back
        self.take_back()

    def take_back(self) -> None:
        if self._is_lent and not self._loop.closed:
            self._let_host_watch(READ)
            self._is_lent = False

    def close(self) -> None:
        for event_loop in list(self._watches):
            with contextlib.suppress(RuntimeError):  # It has been closed.
                event_loop.call_soon_threadsafe(self._stop_watching, event_loop)

    # Under the lock, on a caller's thread. The loop goes on from wherever Ctrl-C stops them.

    def send(self) -> None:
        is_all = False
        try:
            is_all = bool(self._loop.closed) or self._pump.send()
        finally:
            if not is_all:
                self._loop.hand_over()

    def read(self) -> None:
        is_all = False
        try:
            is_all = (
                bool(self._loop.closed) or not (self._links and self._links.attend()) or self._pump.skim()
            )
        finally:
            if not is_all:
                self._loop.hand_over()

    # Threads

    def block(self, token: Token[Any], seconds: float, timed_out: Callable[[], None]) -> None:
        """-1 is for ever. `timed_out` may raise, which gives the wait up."""
        self._require_own_process()
        signal, thread, lock, links = threading.Lock(), threading.get_ident(), self._loop.lock, self._links
        signal.acquire()

        def wake(_: object) -> None:
            if signal.locked():
                signal.release()
            if self._reader is wake and links is not None and threading.get_ident() != thread:
                links.rouse()

        try:
            with lock:
                if self._begin(token, wake, may_read=self._reader is None and seconds != 0):
                    self._reader = wake
                self.send()
            if self._reader is wake and links is not None:
                began, most = time.monotonic(), READ_SECONDS if seconds < 0 else min(seconds, READ_SECONDS)
                while not token._done and (left := began + most - time.monotonic()) > 0 and links.wait(left):
                    with lock:
                        self.read()
                self._reader = None
                if not token._done:
                    seconds = seconds if seconds < 0 else max(began + seconds - time.monotonic(), 0)
                    with lock:
                        self._sleep(wake)
            if not (token._done or signal.acquire(timeout=seconds) or token._done):
                timed_out()
        except BaseException:
            with lock:
                self._table.give_up(token, wake)
            raise
        finally:
            if self._reader is wake:
                self._reader = None
            self._sleepers.discard(wake)

    # Event loops

    async def wait(self, token: Token[Any]) -> None:
        self._require_own_process()
        event_loop, watch = asyncio._get_running_loop(), None
        wait: Any
        if event_loop is not None and asyncio.current_task(event_loop) is not None:
            wait = event_loop.create_future()
            wake: Listener = partial(_resolve, event_loop, wait)
        else:
            event_loop, (wait, wake) = None, loop_event()
        try:
            with self._loop.lock:
                known = event_loop and self._watches.get(event_loop)
                if not (known and known.waiting):
                    self._pump.catch_up()
                if self._begin(token, wake, may_read=event_loop is not None) and event_loop is not None:
                    watch = known or self._start_watching(event_loop, wake)
                if watch is None or event_loop is None:
                    self.send()
                else:
                    watch.waiting += 1
                    watch.unsent += 1
                    if watch.waiting == 1 or watch.unsent >= GATHER:
                        self._send_gathered(watch)
                    elif watch.unsent == 1:
                        event_loop.call_soon(self._send_gathered, watch)
            await (wait() if event_loop is None else wait)
        except BaseException:
            with self._loop.lock:
                self._table.give_up(token, wake)
            raise
        finally:
            self._sleepers.discard(wake)
            if watch is not None:
                watch.waiting -= 1

    def _send_gathered(self, watch: _Watch) -> None:
        if watch.unsent:
            watch.unsent = 0
            with self._loop.lock:
                self._pump.catch_up()
                self.send()

    def _read_for(self, watch: _Watch) -> None:
        if watch.waiting:
            with self._loop.lock:
                self.read()
        else:
            self._stop_watching(asyncio.get_running_loop())

    def _start_watching(self, event_loop: asyncio.AbstractEventLoop, wake: Listener) -> _Watch | None:
        assert self._links is not None
        for closed in [each for each in self._watches if each.is_closed()]:
            del self._watches[closed]
        try:
            watch = _Watch(self._links)
            event_loop.add_reader(watch.descriptor, self._read_for, watch)
        except (OSError, NotImplementedError):
            self._sleep(wake)
            return None
        self._watches[event_loop] = watch
        return watch

    def _stop_watching(self, event_loop: asyncio.AbstractEventLoop) -> None:
        with self._loop.lock:
            if (watch := self._watches.pop(event_loop, None)) is not None:
                event_loop.remove_reader(watch.descriptor)

    # What all waiters share

    def _require_own_process(self) -> None:
        """A fork has the same sockets, and what it sent on them would pass for its parent's ops."""
        if os.getpid() != self._pid:
            raise UsageError(
                "a forked process cannot wait for its parent's executor. Make a new Executor in it"
            )

    def _begin(self, token: Token[Any], wake: Listener, *, may_read: bool) -> bool:
        """Under the lock. Says whether the waiter is to read."""
        loop = self._loop
        self._table.begin_wait(token, wake)
        if token._done:
            return False
        # A join is settled by listeners, which only the host runs.
        if not may_read or self._links is None or (token._sources and token._queue is None):
            self._sleep(wake)
            return False
        loop.is_relieved = True
        loop.wake()
        if not (self._is_lent or self._sleepers):
            self._is_lent = True
            self._let_host_watch(0)
        return True

    def _sleep(self, wake: Listener) -> None:
        self._sleepers.add(wake)
        self.take_back()

    def _let_host_watch(self, events: int) -> None:
        if self._reactor is not None and self._links is not None:
            self._reactor.watch(self._links.fileno(), events, self._loop.locked(self._links.attend))


def _resolve(event_loop: asyncio.AbstractEventLoop, future: asyncio.Future[None], _: object) -> None:
    if asyncio._get_running_loop() is not event_loop:
        with contextlib.suppress(RuntimeError):  # It has been closed.
            event_loop.call_soon_threadsafe(_resolve, event_loop, future, None)
    elif not future.done():
        future.set_result(None)
