"""The handle to an op's outcome."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from tensorrelay_workers.protocol.errors import OpError, UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Parcel, Payload, Plain, Stored

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver
    from tensorrelay._core.group import Group
    from tensorrelay._core.lane import Lane

T_co = TypeVar("T_co", covariant=True)

EXPLAIN_SECONDS = 1.0

Listener = Callable[["Token[Any]"], None]


class Token(Generic[T_co]):
    """Stands for one op. Await it, ask for its `result()`, or pass it to another op's `after=`."""

    # Most tokens are never looked at, so all that can be is a class default.
    _failure: Failure | None = None
    _payload: Payload | None = None
    _fetched: Parcel | None = None
    """A large result as its worker sent it. It stands in for `_payload` once the worker has let go."""
    _opened: Plain | None = None
    """What `result()` gives. The user may write to it, so no ref or op is ever served from it."""
    _internal = False
    """Whether its result is only a part of another token's, and so is never opened."""
    _listeners: list[Listener] | None = None
    _waiters = 0
    _abandoned = False
    _ref: Any = None
    _group: "Group | None" = None
    """The unfinished collective that it stands for, or for a part of."""
    _feeds = 0
    """For the send of a copy, the id of its receive."""
    _source: "Token[Any] | None" = None
    """For the receive of a copy, its send."""
    _behind: "Sequence[Token[Any]]" = ()
    """Ops that it comes after, whose workers tell its own directly, and which may yet be reported later."""
    _parts: "Sequence[Token[Any]]" = ()
    """The ops of one call that it stands for, to which a cancellation goes."""
    _kin: dict[str, int] | None = None
    """Shared by the ops of one call on several workers: for each site, the first of them to fail."""
    _sources: Sequence[int | str | None] = ()
    """For explaining: the op id or ObjectRef behind each gate, or what a join waits for."""
    _whole = False
    """Whether it stands even if the call during which it was launched is interrupted."""
    _saves = False
    """Whether it ends with a save's last work on the disk, so that the end of the program waits for it."""

    def __init__(self, driver: "Driver", op_id: int, lane: "Lane | None", site: str, weight: int) -> None:
        self._driver = driver
        self._id = op_id
        self._lane = lane
        self._site = site
        self._weight = weight
        self._done = False

    @classmethod
    def finished(cls, driver: "Driver", site: str) -> "Token[Any]":
        """Internal: the token of an op that had nothing to do."""
        token = cls(driver, 0, None, site, 0)
        token._done = True
        return token

    def done(self) -> bool:
        """Whether the op has completed or failed."""
        return self._done

    def cancel(self) -> bool:
        """Asks that the op not run: it either completes whole or fails with OpCancelledError.

        Gives False if it had already ended.
        """
        with self._driver.lock:
            if self._done:
                return False
            self._driver.abort(self, Failure.cancelled(self._id, self._site))
            return True

    def explain(self) -> str:
        """What the op is waiting for, down to the root. It asks the workers, for up to a second."""
        return self._driver.explain(self, EXPLAIN_SECONDS)

    def result(self, timeout: float | None = None) -> T_co:
        """Blocks until the op ends. A TimeoutError abandons only this wait."""
        if not self._done:
            signal = threading.Lock()
            signal.acquire()
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)

            def wake(_: object) -> None:
                signal.release()

            self._driver.begin_wait(self, wake)
            try:
                if not signal.acquire(timeout=seconds) and not self._done:
                    # A caller that polls should not wait much longer than it asked to.
                    why = self._driver.explain(self, seconds and min(max(seconds, 0.25), EXPLAIN_SECONDS))
                    if not self._done:
                        raise TimeoutError(f"{self._site} is not done after {timeout} s; it goes on\n  {why}")
            except BaseException:
                self._driver.give_up(self, wake)
                raise
        return self._outcome()

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._wait().__await__()

    @property
    def ref(self) -> Any:
        """A `ray.ObjectRef` with the same result or error."""
        return self._driver.results.ref(self)

    def __repr__(self) -> str:
        state = "pending" if not self._done else self._failure.error.__name__ if self._failure else "done"
        return f"<Token {self._site}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Token does not pickle. Give a Ray task token.ref, or ex.call the token itself")

    async def _wait(self) -> T_co:
        if self._done:
            await anyio.lowlevel.checkpoint()
        else:
            wait, wake = loop_event()
            self._driver.begin_wait(self, wake)
            try:
                await wait()
            except BaseException:
                self._driver.give_up(self, wake)
                raise
        if self._opened is None and isinstance(self._payload, Stored):
            return await anyio.to_thread.run_sync(self._outcome, abandon_on_cancel=True)
        return self._outcome()

    def _outcome(self) -> T_co:
        if self._failure is not None:
            with self._driver.lock:
                self._driver.unseen.see(self._failure)
            raise self._failure.exception()
        if self._opened is None and (payload := self._payload) is not None:
            value = self._load(payload)
            self._opened = self._opened or Plain(value)
        return cast(T_co, self._opened and self._opened.value)

    def _load(self, payload: Payload) -> Any:
        try:
            return self._driver.transport.get(payload.ref) if isinstance(payload, Stored) else payload.open()
        except Exception as error:
            raise OpError(f"the result of {self._site} cannot be loaded here: {error!r}") from error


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
