"""Starts an executor's cluster side off the caller's thread, and ends it exactly once."""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from concurrent.futures import Future
from functools import partial

from tensorrelay._core import exits, unseen
from tensorrelay._core.driver import Driver
from tensorrelay._core.request import Request
from tensorrelay._core.token import loop_event
from tensorrelay_workers.protocol.failure import Failure

logger = logging.getLogger("tensorrelay")

GRACE_SECONDS = 3.0
"""How long work is waited for where the program may or may not be failing."""


def launch(request: Request) -> Driver:
    from tensorrelay._cluster.launch import launch  # It imports Ray, which `import tensorrelay` does not.

    return launch(request)


class Lifetime:
    _exit_interrupted = False
    """One Ctrl-C during the interpreter's exit stops the wait for every executor."""

    def __init__(self, owner: object, request: Request) -> None:
        self._start: Future[Driver] = Future()
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self._pid = os.getpid()
        self._withdrawn = request.withdrawn
        # Running a notebook's cell again drops the last executor, whose workers may hold every GPU.
        self._dropped = weakref.finalize(owner, self.let_go)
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
        return self._start.done() and not self._start.exception() and not self._start.result().closed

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

    def let_go(self) -> None:
        """Ends it once its work is done. A finaliser calls this, so it only enqueues."""

        def drained(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting, so `_at_exit` ends it.
                threading.Thread(target=self.end, name="tensorrelay-end").start()

        def drain(driver: Driver) -> None:
            driver.listen(driver.barrier("the end of a dropped executor"), drained)

        def started(start: Future[Driver]) -> None:
            if start.exception() is None:
                driver = start.result()
                driver.transport.host.post(partial(driver.locked(drain), driver))

        self._start.add_done_callback(started)

    def linger(self) -> None:
        """After `let_go`: waits for the end, but only briefly."""
        self._ended.wait(GRACE_SECONDS)

    def _at_exit(self) -> None:
        try:
            failed = Lifetime._exit_interrupted or exits.script_has_failed()
            # A forked child has none of the threads that would do the work.
            if self.running and not failed and os.getpid() == self._pid:
                self._drain(self._start.result())
        except KeyboardInterrupt:
            Lifetime._exit_interrupted = True
            raise
        finally:
            self.end()

    def _drain(self, driver: Driver) -> None:
        """Waits for all work, unless the program has itself given up waiting for some of it."""
        drained = threading.Event()
        with driver.lock:
            if driver.closed:
                return
            driver.listen(driver.barrier("the end of the program"), lambda _: drained.set())
        if drained.wait(GRACE_SECONDS):
            return
        with driver.lock:
            left = list(driver.unsettled.values())
        # Such as on a timeout, or on a Ctrl-C that it caught and turned into `sys.exit`.
        if given_up := [token for token in left if token._abandoned]:
            logger.warning(
                "the program has ended without waiting out %s, so unfinished work is cancelled",
                given_up[0]._site,
            )
        elif left:
            logger.warning("the program has ended, and waits for %s. Ctrl-C cancels it", left[0]._site)
            drained.wait()

    def _launch(self, request: Request) -> None:
        try:
            driver = launch(request)
        except BaseException as error:
            self._start.set_exception(error)
        else:
            # After Ray's own exit handlers are registered, so that this one runs before them.
            atexit.register(self._at_exit)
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
            atexit.unregister(self._at_exit)
            self._ended.set()
