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

from tensorrelay._api import exits
from tensorrelay._api.tensor import DenseTensor, ShardedTensor
from tensorrelay._client import unseen
from tensorrelay._client.client import Client
from tensorrelay._client.request import Request
from tensorrelay._client.token import Token, loop_event
from tensorrelay._ops import progress
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.failure import Failure

logger = logging.getLogger("tensorrelay")

QUIET_SECONDS = 3.0
"""How long the end of the program waits for a save before it says so."""


def launch(request: Request) -> Client:
    from tensorrelay._cluster.launch import launch  # It imports Ray, which `import tensorrelay` does not.

    return launch(request)


class Lifetime:
    _exit_interrupted = False
    """One SIGTERM, or one Ctrl-C during the interpreter's exit, stops the wait for every executor."""

    def __init__(self, owner: object, request: Request, min_shard_bytes: int) -> None:
        self._min_shard_bytes = min_shard_bytes
        self._start: Future[Stream] = Future()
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
        return started and not self._out_of_reach() and not self._start.result().loop.closed

    def _out_of_reach(self) -> bool:
        """A fork lacks the threads that do the work, and an interpreter that is finalising runs none."""
        return os.getpid() != self._pid or sys.is_finalizing()

    def stream(self) -> Stream:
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
        client = self._start.result().client
        with client.lock:
            if (save := _unfinished_save(client)) is not None:
                client.table.listen(save, lambda _: _in_background(self.end_after_saves))
                return
        self.end()

    def drain(self) -> None:
        """At a program's end, unless it has failed: finishes all work, and raises an unseen failure."""
        Lifetime._exit_interrupted |= exits.acknowledge_sigterm()
        if self.running and not (Lifetime._exit_interrupted or exits.script_has_failed()):
            progress.synchronize(self._start.result(), "the end of the program").result()

    def _let_go(self) -> None:
        """Ends it once its work is done. A finaliser calls this, so it only enqueues."""

        def drain(client: Client) -> None:
            client.table.listen(
                client.barrier("the end of a dropped executor"), lambda _: _in_background(self.end)
            )

        def started(start: Future[Stream]) -> None:
            if start.exception() is None:
                client = start.result().client
                client.transport.host.post(partial(client.loop.locked(drain), client))

        self._start.add_done_callback(started)

    def _at_exit(self) -> None:
        try:
            Lifetime._exit_interrupted |= exits.acknowledge_sigterm()
            if self.running and not Lifetime._exit_interrupted and not exits.script_has_failed():
                _await_saves(self._start.result().client)
        except KeyboardInterrupt:
            Lifetime._exit_interrupted = True
            raise
        finally:
            self.end()

    def _launch(self, request: Request) -> None:
        try:
            stream = Stream(
                launch(request), request.memory_limit, self._min_shard_bytes, (DenseTensor, ShardedTensor)
            )
        except BaseException as error:
            self._start.set_exception(error)
        else:
            # After Ray's own exit handlers are registered, so that this one runs before them.
            exits.register(self._at_exit)
            self._start.set_result(stream)

    def _end(self, start: Future[Stream]) -> None:
        if start.exception() is not None:
            return
        client = start.result().client
        with self._ending:
            client.close(
                "the executor is closed",
                lambda token: Failure.cancelled(token._id, token._site, "was cancelled: its executor closed"),
            )
            with client.lock:
                if (failure := client.table.unseen.before(1 << 62)) is not None:
                    client.table.unseen.see(failure)
                    unseen.log(failure, "an op failed and nobody saw it")
            client.pool.results.close()
            client.transport.close()
            exits.unregister(self._at_exit)
            self._ended = True


def _unfinished_save(client: Client) -> Token[Any] | None:
    return next((token for token in client.table.unsettled.values() if token._saves), None)


def _await_saves(client: Client) -> None:
    ended = threading.Semaphore(0)
    while True:
        with client.lock:
            if (save := _unfinished_save(client)) is None:
                return
            client.table.listen(save, lambda _: ended.release())
        if not ended.acquire(timeout=QUIET_SECONDS):
            logger.warning("the program has ended, and waits for %s. Ctrl-C cancels it", save._site)
            ended.acquire()


def _in_background(end: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting, so `_at_exit` ends the executor.
        threading.Thread(target=end, name="tensorrelay-end").start()
