"""Starts an executor's cluster side off the caller's thread, and ends it exactly once."""

import contextlib
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from tensorrelay._core import exits, unseen
from tensorrelay._core.driver import Driver
from tensorrelay._core.request import Request
from tensorrelay._core.token import Token, loop_event
from tensorrelay_workers.protocol.failure import Failure

logger = logging.getLogger("tensorrelay")

QUIET_SECONDS = 3.0
"""How long the end of the program waits for a save before it says so."""


def launch(request: Request) -> Driver:
    from tensorrelay._cluster.launch import launch  # It imports Ray, which `import tensorrelay` does not.

    return launch(request)


class Lifetime:
    _exit_interrupted = False
    """One SIGTERM, or one Ctrl-C during the interpreter's exit, stops the wait for every executor."""

    def __init__(self, owner: object, request: Request) -> None:
        self._start: Future[Driver] = Future()
        self._ending = threading.Lock()
        self._ended = False
        self._pid = os.getpid()
        self._withdrawn = request.withdrawn
        # Running a notebook's cell again drops the last executor, whose workers may hold every GPU.
        self._dropped = weakref.finalize(owner, self._let_go)
        self._dropped.atexit = False
        # Not a daemon: an interpreter that exits in the middle of Ray's start crashes or leaves processes.
        thread = threading.Thread(
            target=self._launch, args=(request,), name="tensorrelay-launch", daemon=False
        )
        try:
            thread.start()
        except BaseException:
            self.end()
            raise

    @property
    def running(self) -> bool:
        started = self._start.done() and not self._start.exception()
        return started and not self._out_of_reach() and not self._start.result().closed

    def _out_of_reach(self) -> bool:
        """A fork lacks the threads that do the work, and an interpreter that is finalising runs none."""
        return os.getpid() != self._pid or sys.is_finalizing()

    def driver(self) -> Driver:
        try:
            return self._start.result()
        except BaseException:
            self.end()
            raise

    async def started(self) -> None:
        wait, wake = loop_event()
        self._start.add_done_callback(wake)
        try:
            await wait()
        except BaseException:
            self._withdrawn.set()
            threading.Thread(target=self.end, name="tensorrelay-end").start()
            raise
        self._start.result()

    def end(self) -> None:
        """Cancels what is left. If the start is still under way, it is undone as soon as it is over."""
        self._withdrawn.set()
        self._dropped.detach()
        if self._ended or self._out_of_reach():
            return
        # On its own thread, so that Ctrl-C abandons only the wait: Ray does not survive half a shutdown.
        thread = threading.Thread(
            target=self._start.add_done_callback, args=(self._end,), name="tensorrelay-end", daemon=False
        )
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting.
            thread.run()
        else:
            thread.join()

    def end_after_saves(self) -> None:
        """Ends it now, or in the background if a save is unfinished."""
        if not self.running:
            self.end()
            return
        driver = self._start.result()
        with driver.lock:
            if (save := _unfinished_save(driver)) is not None:
                driver.listen(save, lambda _: _in_background(self.end_after_saves))
                return
        self.end()

    def _let_go(self) -> None:
        """Ends it once its work is done. A finaliser calls this, so it only enqueues."""

        def drain(driver: Driver) -> None:
            driver.listen(driver.barrier("the end of a dropped executor"), lambda _: _in_background(self.end))

        def started(start: Future[Driver]) -> None:
            if start.exception() is None:
                driver = start.result()
                driver.transport.host.post(partial(driver.locked(drain), driver))

        self._start.add_done_callback(started)

    def _at_exit(self) -> None:
        try:
            Lifetime._exit_interrupted |= exits.acknowledge_sigterm()
            if self.running and not Lifetime._exit_interrupted and not exits.script_has_failed():
                _await_saves(self._start.result())
        except KeyboardInterrupt:
            Lifetime._exit_interrupted = True
            raise
        finally:
            self.end()

    def _launch(self, request: Request) -> None:
        try:
            driver = launch(request)
        except BaseException as error:
            self._start.set_exception(error)
        else:
            # After Ray's own exit handlers are registered, so that this one runs before them.
            exits.register(self._at_exit)
            self._start.set_result(driver)

    def _end(self, start: Future[Driver]) -> None:
        if start.exception() is not None:
            return
        driver = start.result()
        with self._ending:
            driver.close(
                "the executor is closed",
                lambda token: Failure.cancelled(token._id, token._site, "was cancelled: its executor closed"),
            )
            with driver.lock:
                if (failure := driver.unseen.before(1 << 62)) is not None:
                    driver.unseen.see(failure)
                    unseen.log(failure, "an op failed and nobody saw it")
            driver.results.close()
            driver.transport.close()
            exits.unregister(self._at_exit)
            self._ended = True


def _unfinished_save(driver: Driver) -> Token[Any] | None:
    return next((token for token in driver.unsettled.values() if token._saves), None)


def _await_saves(driver: Driver) -> None:
    ended = threading.Semaphore(0)
    while True:
        with driver.lock:
            if (save := _unfinished_save(driver)) is None:
                return
            driver.listen(save, lambda _: ended.release())
        if not ended.acquire(timeout=QUIET_SECONDS):
            logger.warning("the program has ended, and waits for %s. Ctrl-C cancels it", save._site)
            ended.acquire()


def _in_background(end: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting, so `_at_exit` ends the executor.
        threading.Thread(target=end, name="tensorrelay-end").start()
