"""Joins the parts of the driver that face the workers, and holds back callers that run too far ahead.

The client tracks no hazards: each worker orders its own ops by their buffers. It tracks only what leaves a
worker (see externals.py).
"""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorrelay._client import commands, explain
from tensorrelay._client.commands import Commands
from tensorrelay._client.loop import Loop
from tensorrelay._client.pool import WorkerPool
from tensorrelay._client.queue import CommandQueue
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import Token, on_event_loop
from tensorrelay._client.transport import Peer, Transport
from tensorrelay._client.waits import Waits
from tensorrelay._ir.site import op_of
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.questions import Question

START_TRACE = (Control.ASK, 0, Question.START_TRACE, None)

_Token = TypeVar("_Token", bound=Token[Any])


class Client:
    def __init__(self, transport: Transport, peers: list[Peer]) -> None:
        self.transport = transport
        self.loop = Loop(transport.host, self._pump)
        self.lock = self.loop.lock
        self.table = TokenTable(self.loop)
        self.collect_garbage: Callable[[], None] = lambda: None
        self.launch_pending: Callable[[], None] = lambda: None
        self.catch_up: Callable[[], None] = lambda: None
        """The layer above puts its own in place of these three."""
        self.barriers: deque[Token[Any]] = deque()
        self.wanting_capacity: list[Token[Any]] = []
        self._capacity = threading.Condition(self.lock)
        with self.lock:
            self.pool = WorkerPool(self.loop, transport, self.table, peers)
            self.commands = Commands(self, self.loop, self.table, self.pool)
            self.waits = Waits(self.loop, transport, self.table, self)
            self.pool.on_loss.append(self._replace)

    def require_open(self, site: str) -> None:
        if self.loop.closed:
            raise UsageError(f"{op_of(site)}: {self.loop.closed}. Make a new Executor")

    # Tokens that belong to no worker

    def token(self, site: str, kind: type[_Token] = Token) -> _Token:  # type: ignore[assignment]
        """For the caller to settle."""
        self.require_open(site)
        token = kind(self, self.table.last_id + 1, None, site, 0)
        self.table.last_id += 1
        self.table.unsettled[token._id] = token
        self.loop.wake()
        return token

    def cancelled(self, site: str) -> Token[None]:
        """That of an op which was still pending when the executor closed."""
        token: Token[None] = Token.finished(self, site)
        token._failure = Failure.cancelled(0, site, "was cancelled: its executor closed")
        return token

    def barrier(self, site: str) -> Token[None]:
        """A token that ends when all earlier work has."""
        self.launch_pending()
        with self.withdrawing():
            token: Token[None] = self.token(site)
            self.barriers.append(token)
        return token

    @contextmanager
    def withdrawing(self) -> Iterator[None]:
        """Cancels what the block has submitted if it fails, as when Ctrl-C comes before an external
        dependency is connected.

        The caller takes the lock itself, as Ctrl-C could leave this generator suspended with it.
        """
        mark = self.table.last_id
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit):
            self.withdraw(mark)
            raise

    def withdraw(self, mark: int) -> None:
        for op_id in range(mark + 1, self.table.last_id + 1):
            if (token := self.table.unsettled.get(op_id)) and not token._stands:
                self.table.abort(token, Failure.cancelled(op_id, token._site, "was interrupted"))

    # As the owner of its tokens

    def cancel(self, token: Token[Any]) -> bool:
        with self.lock:
            if token._done:
                return False
            self.table.abort(token, Failure.cancelled(token._id, token._site))
            return True

    def block(self, token: Token[Any], seconds: float, timed_out: Callable[[], None]) -> None:
        self.waits.block(token, seconds, timed_out)

    def wait(self, token: Token[Any]) -> Awaitable[None]:
        return self.waits.wait(token)

    def see(self, failure: Failure) -> None:
        with self.lock:
            self.table.unseen.see(failure)

    def explain(self, token: Token[Any], patience: float) -> str:
        explainer = explain.Explainer(self.table, [*self.barriers, *self.wanting_capacity])
        return explainer.explain(token, self.loop, self.pool, patience)

    def ref(self, token: Token[Any]) -> Any:
        return self.pool.results.ref(token)

    def get(self, ref: Any) -> Any:
        return self.transport.get(ref)

    # Backpressure

    def has_capacity(self, queue: CommandQueue) -> bool:
        # While nothing waits on the user, every op in flight ends by itself, and so all of them count.
        return (
            queue.submitted - max(queue.settled, queue.admitted if self.table.outside else 0) < commands.LIMIT
        )

    def wait_for_capacity(self, workers: Iterable[int]) -> None:
        """Under the lock, which it lets go of while it waits."""
        workers = [worker for worker in workers if worker < len(self.pool.queues)]
        while not (
            self.loop.closed
            or all(self.has_capacity(self.pool.queues[at]) for at in workers)
            or on_event_loop()
        ):
            self.waits.take_back()
            self._capacity.wait()
        self.commands.is_congested = any(
            queue.submitted - queue.settled >= commands.LIMIT for queue in self.pool.queues
        )

    def close(self, why: str, failure: Callable[[Token[Any]], Failure]) -> None:
        with self.lock:
            if not self.loop.closed:
                self.catch_up()
                self.loop.closed = why
                self.table.fail_all(failure)
                self.commands.forget()
                for queue in self.pool.queues:
                    queue.discard()
                    self.pool.questions.give_up(queue)
                self.table.wake_waiters()
                self.waits.close()
                self._capacity.notify_all()

    def _replace(self, successor: CommandQueue) -> None:
        self.commands.forget()
        if self.commands.traced is not None:
            successor.controls.append(START_TRACE)

    def _pump(self) -> bool:
        table = self.table
        self.pool.take_reports()
        table.wake_waiters()
        table.announce()
        self.collect_garbage()
        if self.wanting_capacity and all(map(self.has_capacity, self.pool.queues)):
            while self.wanting_capacity:
                table.settle(self.wanting_capacity.pop(0), None)
        while self._is_barrier_due():
            barrier = self.barriers.popleft()
            table.settle(barrier, table.unseen.before(barrier._id))
        self._capacity.notify_all()
        return self.pool.flush()

    # The parts of the pump's work that Ctrl-C may stop at any call. Each says whether no other part is due.

    def send(self) -> bool:
        self.collect_garbage()
        return self.pool.send() and (not self.barriers or self.skim())

    def skim(self) -> bool:
        table, barriers = self.table, self.barriers
        is_all = self.pool.skim_reports()
        while is_all and barriers and self._is_barrier_due():
            first = barriers[0]._id
            if is_all := table.unseen.before(first) is None and table.skim(None, (first,)):
                del barriers[0]
        table.wake_waiters()
        return is_all and not (self.wanting_capacity or self.commands.is_congested)

    def _is_barrier_due(self) -> bool:
        barriers = self.barriers
        return bool(barriers) and (barriers[0]._done or next(iter(self.table.unsettled)) == barriers[0]._id)
