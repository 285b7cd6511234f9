"""Starts an executor's cluster side off the caller's thread, and ends it exactly once."""

import atexit
import threading
import weakref
from concurrent.futures import Future
from functools import partial

from tensorrelay._core import unseen
from tensorrelay._core.driver import Driver
from tensorrelay._core.request import Request
from tensorrelay._core.token import loop_event
from tensorrelay_workers.protocol.failure import Failure


def launch(request: Request) -> Driver:
    from tensorrelay._cluster.launch import launch  # It imports Ray, which `import tensorrelay` does not.

    return launch(request)


class Lifetime:
    def __init__(self, owner: object, request: Request) -> None:
        self._start: Future[Driver] = Future()
        self._ending = threading.Lock()
        self._withdrawn = request.withdrawn
        # Running a notebook's cell again drops the last executor, whose workers may hold every GPU.
        self._dropped = weakref.finalize(owner, self._abandon)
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

    def _abandon(self) -> None:
        """Ends it once its work is done. A finaliser calls this, so it only enqueues."""

        def drain(driver: Driver) -> None:
            barrier = driver.barrier("the end of a dropped executor")
            driver.listen(
                barrier, lambda _: threading.Thread(target=self.end, name="tensorrelay-end").start()
            )

        def started(start: Future[Driver]) -> None:
            if start.exception() is None:
                driver = start.result()
                driver.transport.host.post(partial(driver.locked(drain), driver))

        self._start.add_done_callback(started)

    def _launch(self, request: Request) -> None:
        try:
            driver = launch(request)
        except BaseException as error:
            self._start.set_exception(error)
        else:
            # After Ray's own exit handlers are registered, so that this one runs before them.
            atexit.register(self.end)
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
            atexit.unregister(self.end)
