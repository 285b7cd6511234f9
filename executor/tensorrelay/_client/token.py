"""The handle to an op's outcome."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from tensorrelay._client.queue import CommandQueue
from tensorrelay_workers.protocol.errors import OpError, UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Payload, Plain, Serialized, Stored

T_co = TypeVar("T_co", covariant=True)

EXPLAIN_SECONDS = 1.0

Listener = Callable[["Token[Any]"], None]


class Owner(Protocol):
    """What a token asks of the client that made it."""

    def cancel(self, token: "Token[Any]") -> bool: ...

    def block(self, token: "Token[Any]", seconds: float, timed_out: Callable[[], None]) -> None: ...

    def wait(self, token: "Token[Any]") -> Awaitable[None]: ...

    def see(self, failure: Failure) -> None: ...

    def explain(self, token: "Token[Any]", patience: float) -> str: ...

    def ref(self, token: "Token[Any]") -> Any: ...

    def get(self, ref: Any) -> Any: ...


class Token(Generic[T_co]):
    """Stands for one op. Await it, ask for its `result()`, or pass it to another op's `after=`."""

    # Most tokens are never looked at, so all that can be is a class default.
    _failure: Failure | None = None
    _payload: Payload | None = None
    _fetched: Serialized | None = None
    """A large result as its worker sent it. It stands in for `_payload` once the worker has let go."""
    _opened: Plain | None = None
    """What `result()` gives. The user may write to it, so no ref or op is ever served from it."""
    _internal = False
    """Whether its result is only a part of another token's, and so is never opened."""
    _listeners: list[Listener] | None = None
    _waiters = 0
    _abandoned = False
    _ref: Any = None
    _promise = 0
    """The number by which the transport knows its ref."""
    _whole: "GlobalToken | None" = None
    """While it is unfinished, the op on several workers of which it stands for one rank."""
    _is_collective = False
    _landing: int | None = None
    """For a small copy between workers, the one that it goes to."""
    _is_counted = False
    """Whether a failure of its own has been counted among the unseen."""
    _behind: "Sequence[Token[Any]]" = ()
    """Ops that it comes after, whose workers tell its own directly, and which may yet be reported later."""
    _parts: "Sequence[Token[Any]]" = ()
    """The ops of one call that it stands for, to which a cancellation goes."""
    _sources: Sequence[int | str | None] = ()
    """For explaining: the op id or ObjectRef behind each external dependency, or what a join waits for."""
    _stands = False
    """Whether it stands even if the call during which it was launched is interrupted."""
    _saves = False
    """Whether it ends with a save's last work on the disk, so that the end of the program waits for it."""

    def __init__(self, owner: Owner, op_id: int, queue: CommandQueue | None, site: str, weight: int) -> None:
        self._owner = owner
        self._id = op_id
        self._queue = queue
        self._site = site
        self._weight = weight
        self._done = False

    @classmethod
    def finished(cls, owner: Owner, site: str) -> "Token[Any]":
        """Internal: the token of an op that had nothing to do."""
        token = cls(owner, 0, None, site, 0)
        token._done = True
        return token

    def done(self) -> bool:
        """Whether the op has completed or failed."""
        return self._done

    def cancel(self) -> bool:
        """Asks that the op not run: it either completes whole or fails with OpCancelledError.

        Gives False if it had already ended.
        """
        return self._owner.cancel(self)

    def explain(self) -> str:
        """What the op is waiting for, down to the root. It asks the workers, for up to a second."""
        return self._owner.explain(self, EXPLAIN_SECONDS)

    def result(self, timeout: float | None = None) -> T_co:
        """Blocks until the op ends. A TimeoutError abandons only this wait."""
        if not self._done:
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)

            def timed_out() -> None:
                # A caller that polls should not wait much longer than it asked to.
                why = self._owner.explain(self, seconds and min(max(seconds, 0.25), EXPLAIN_SECONDS))
                if not self._done:
                    raise TimeoutError(f"{self._site} is not done after {timeout} s; it goes on\n  {why}")

            self._owner.block(self, seconds, timed_out)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._wait().__await__()

    @property
    def ref(self) -> Any:
        """A `ray.ObjectRef` with the same result or error."""
        return self._owner.ref(self)

    def __repr__(self) -> str:
        state = "pending" if not self._done else self._failure.error.__name__ if self._failure else "done"
        return f"<Token {self._site}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Token does not pickle. Give a Ray task token.ref, or ex.call the token itself")

    def _on(self, worker: int) -> "Token[Any]":
        """The token of one worker's share."""
        return self

    def _waits_on(self) -> Sequence[CommandQueue]:
        return () if self._done or self._queue is None else (self._queue,)

    async def _wait(self) -> T_co:
        if self._done:
            await anyio.lowlevel.checkpoint()
        else:
            await self._owner.wait(self)
        if self._opened is None and isinstance(self._payload, Stored):
            return await anyio.to_thread.run_sync(self._outcome, abandon_on_cancel=True)
        return self._outcome()

    def _outcome(self) -> T_co:
        if self._failure is not None:
            self._owner.see(self._failure)
            raise self._failure.exception()
        if self._opened is None and (payload := self._payload) is not None:
            value = self._load(payload)
            self._opened = self._opened or Plain(value)
        return cast(T_co, self._opened and self._opened.value)

    def _load(self, payload: Payload) -> Any:
        try:
            return self._owner.get(payload.ref) if isinstance(payload, Stored) else payload.open()
        except Exception as error:
            raise OpError(f"the result of {self._site} cannot be loaded here: {error!r}") from error


class GlobalToken(Token[Any]):
    """Stands for an op on several workers, or for a collective. A rank gets a token only if one is needed."""

    _ranks: Mapping[int, Token[Any]] = {}
    _stall: Failure | None = None
    """The earliest reason that a rank of a collective has given for not going on."""
    _unanswered = 0
    """The mask of the ranks that have yet to answer the poll that follows a stall."""

    def __init__(
        self,
        owner: Owner,
        op_id: int,
        queues: Mapping[int, CommandQueue],
        mask: int,
        site: str,
        weight: int,
        is_collective: bool,
    ) -> None:
        super().__init__(owner, op_id, None, site, weight)
        self._queues = queues
        self._waiting = mask
        """The mask of the workers that have not reported."""
        self._is_collective = is_collective

    def _on(self, worker: int) -> Token[Any]:
        if (rank := self._ranks.get(worker)) is None:
            rank = Token(self._owner, self._id, self._queues[worker], self._site, self._weight)
            # A rank that failed got a token then, so one that has ended without a token has succeeded.
            rank._done = not self._waiting >> worker & 1
            rank._whole = None if rank._done else self
            self._ranks = {**self._ranks, worker: rank}
        return rank

    def _waits_on(self) -> Sequence[CommandQueue]:
        return [queue for queue in self._queues.values() if self._waiting & queue.bit]

    def _unfinished(self) -> list[Token[Any]]:
        return [self._on(queue.index) for queue in self._waits_on()]


def loop_event() -> tuple[Callable[[], Awaitable[object]], Callable[[object], None]]:
    """A wait on the running loop, and a callback by which any thread ends it without blocking."""
    event: Any
    schedule: Any
    if (loop := asyncio._get_running_loop()) is not None and asyncio.current_task(loop) is not None:
        event, schedule = asyncio.Event(), loop.call_soon_threadsafe
    else:
        trio_token: Any = anyio.lowlevel.current_token().native_token
        event, schedule = anyio.Event(), trio_token.run_sync_soon

    def wake(_: object) -> None:
        try:  # noqa: SIM105
            schedule(event.set)
        except RuntimeError:
            pass  # The loop has ended.

    return event.wait, wake


def on_event_loop() -> bool:
    trio = sys.modules.get("trio")
    return asyncio._get_running_loop() is not None or (trio is not None and trio.lowlevel.in_trio_run())
