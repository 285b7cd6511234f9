"""The real `Host`: one loop thread, a few pools of daemon threads, and Ray's object store."""

import contextlib
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol

import ray

from tensorrelay_workers.protocol.host import Then

Job = Callable[[], None]


class Source(Protocol):
    """Something besides jobs that a thread can wait for."""

    def sleep(self, *, block: bool) -> bool:
        """Says whether there is something to attend to."""

    def rouse(self) -> None:
        """Ends the present `sleep`, or the next."""

    def attend(self) -> object:
        """Runs on the loop."""


class _Listener(NamedTuple):
    source: Source
    thread: int
    attended: SimpleQueue[None]


class RayHost:
    def __init__(self, pools: dict[str, int], crashed: Callable[[BaseException], None]) -> None:
        """`pools` gives the threads of each. `crashed` hears of an exception out of a callback."""
        self._crashed = crashed
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._bell = threading.Lock()
        """Released when the inbox may have something."""
        self._looping = threading.Lock()
        self._timers: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._pools: dict[str, SimpleQueue[Job | None]] = {name: SimpleQueue() for name in pools}
        self._listeners: dict[str, _Listener] = {}
        """By pool."""
        # Daemons, so that a function or a transfer that never ends cannot keep the process alive.
        self._threads = [
            (
                queue,
                threading.Thread(target=self._serve, args=(queue,), name=f"tensorrelay-{name}", daemon=True),
            )
            for name, queue in (("loop", self._inbox), *self._pools.items())
            for _ in range(pools.get(name, 1))
        ]
        for _, thread in self._threads:
            thread.start()

    def post(self, callback: Job) -> None:
        self._inbox.put(callback)
        self._ring()

    def _ring(self) -> None:
        try:  # noqa: SIM105
            self._bell.release()
        except RuntimeError:
            pass  # It has rung already.

    def run_soon(self, callback: Job) -> None:
        """Stands in for the loop thread if that is idle, which saves waking it."""
        if self._looping.acquire(blocking=False):
            try:
                self._run(callback)
            finally:
                self._looping.release()
        else:
            self.post(callback)

    now = staticmethod(time.monotonic)

    def later(self, seconds: float, callback: Job) -> None:
        timer = (time.monotonic() + seconds, next(self._order), callback)
        self.post(partial(heapq.heappush, self._timers, timer))

    def background(self, pool: str, work: Callable[[], Any], then: Then) -> None:
        def job() -> None:
            try:
                outcome = partial(then, work(), None)
            except BaseException as error:
                outcome = partial(then, None, error)
            (self.run_soon if pool in self._listeners else self.post)(outcome)

        self._pools[pool].put(job)
        if (listener := self._listeners.get(pool)) and listener.thread != threading.get_ident():
            listener.source.rouse()

    def listen(self, pool: str, source: Source, idle: Callable[[bool], None] = lambda _: None) -> None:
        """Has a pool's one thread wait on the source between its jobs, and stand in for the loop after each.

        So a message, the slow op that it lets go and the message that follows need no other thread to be
        woken. The pool must be given one job at a time, as its callbacks may overtake each other.
        `idle` hears whether the thread is now between jobs.
        """
        queue, started = self._pools[pool], threading.Event()
        attended: SimpleQueue[None] = SimpleQueue()

        def attend() -> None:
            try:
                source.attend()
            finally:
                attended.put(None)

        def serve() -> None:
            self._listeners[pool] = _Listener(source, threading.get_ident(), attended)
            idle(True)
            started.set()
            while True:
                if source.sleep(block=queue.empty()):
                    self.run_soon(attend)
                    # Whoever has the loop may be reading the source itself, undisturbed.
                    attended.get()
                if not queue.empty():
                    if (job := queue.get()) is None:
                        queue.put(None)
                        return
                    idle(False)
                    self._run(job)
                    idle(True)
                    del job  # An idle thread keeps nothing of its last job alive.

        queue.put(serve)
        started.wait()

    def fetch(self, ref: Any, then: Then) -> None:
        def arrived(future: Future[Any]) -> None:
            error = future.exception()
            self.post(partial(then, None if error else future.result(), error))

        try:
            ref.future().add_done_callback(arrived)
        except Exception as error:
            self.post(partial(then, None, error))

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def stop(self, patience: float) -> None:
        """Ends the threads, waiting up to `patience` seconds for work that has been given to them."""
        deadline = time.monotonic() + patience
        for queue, _ in self._threads:
            queue.put(None)
        self._ring()
        for source, _, attended in self._listeners.values():
            source.rouse()
            attended.put(None)  # The loop may end before it gets round to that.
        for _, thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self, queue: "SimpleQueue[Job | None]") -> None:
        # A call for each job, so that an idle thread keeps nothing of its last job alive.
        step = self._step_loop if queue is self._inbox else lambda: self._take(queue.get())
        while step():
            pass

    def _step_loop(self) -> bool:
        timers = self._timers
        wait = timers[0][0] - time.monotonic() if timers else -1
        if timers and wait <= 0:
            job: Job | None = heapq.heappop(timers)[2]
        elif self._inbox.empty():
            # In Python 3.11, SimpleQueue.get waits for ever if its timeout ends at the wrong moment.
            self._bell.acquire(timeout=wait)
            return True
        else:
            job = self._inbox.get()
        with contextlib.nullcontext() if job is None else self._looping:
            return self._take(job)

    def _take(self, job: Job | None) -> bool:
        if job is not None:
            self._run(job)
        return job is not None

    def _run(self, job: Job) -> None:
        try:
            job()
        except BaseException as error:
            self._crashed(error)
