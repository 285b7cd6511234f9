"""Tokens that stand for other tokens. They live on the driver, so they wait behind no worker's work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from numpy.typing import NDArray

from tensorrelay._client.token import Token
from tensorrelay._passes.capture import Captured
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.payload import ArrayPayload, Assembled, Plain


def wait(
    stream: Stream, site: str, parts: Sequence[Any], result: Callable[[], Plain | None] = lambda: None
) -> Token[Any]:
    table, lacking = stream.table, len(parts) + 1
    first: Failure | None = None
    sources: list[int | str | None] = [part._id if isinstance(part, Token) else str(part) for part in parts]

    def ended(failure: Failure | None) -> None:
        nonlocal lacking, first
        lacking -= 1
        if failure is not None:
            first = earliest(first, failure)
        if lacking == 0 or (failure is not None and failure.urgent):
            table.settle(token, first or result())

    def resolved(at: int, _: Any, error: BaseException | None) -> None:
        sources[at] = None
        ended(None if error is None else Failure.of(error, token._id, site, foreign=True))

    with stream.lock, stream.client.withdrawing():
        if (capture := stream.capture()) is not None and Captured in map(type, parts):
            capture.follow(site, parts)
            return capture.token(site)
        token: Token[Any] = stream.client.token(site)
        token._sources = sources
        for at, part in enumerate(parts):
            if isinstance(part, Token):
                table.listen(part, lambda source: ended(source._failure))
                table.hurry(part)
            else:
                table.waits_outside(token, on_ref=True)
                stream.loop.host.fetch(part, stream.loop.locked(partial(resolved, at)))
        ended(None)
    return token


def together(stream: Stream, site: str, tokens: Sequence[Token[Any]]) -> Token[Any]:
    """One token for the ops of a call. Cancelling it stops those that have not started, and so fails it."""
    if len(tokens) > 1 and Captured in map(type, tokens):
        return wait(stream, site, tokens) if stream.capture() else tokens[0]
    left = [each for each in tokens if not each._done or each._failure] or tokens[:1]
    if len(left) == 1:
        return left[0]
    with stream.lock:
        token = wait(stream, site, left)
        token._parts = left
        stream.table.listen(token, lambda _: setattr(token, "_parts", ()))
    return token


def assembled(
    stream: Stream, site: str, reads: Sequence[Token[Any]], make: Callable[[list[NDArray[Any]]], Any]
) -> Token[Any]:
    """Under the lock: a token for what `make` builds from the reads' arrays, sharing no memory with them."""
    table, loop = stream.table, stream.loop

    def arrived(whole: Token[Any]) -> None:
        if whole._failure or token._done:
            table.settle(token, whole._failure)
        else:
            arrays = [cast(ArrayPayload, read._fetched or read._payload).view() for read in reads]
            payload = Assembled(partial(make, arrays))
            # Off the loop thread and outside the lock: the parts may be gigabytes.
            loop.host.background("transfer", payload.open, loop.locked(partial(made, payload)))

    def made(payload: Assembled, value: Any, error: BaseException | None) -> None:
        if error is not None:
            table.settle(token, Failure.of(error, token._id, site))
        elif not token._done:
            token._opened = Plain(value)
            table.settle(token, payload)

    def ended(_: Token[Any]) -> None:
        for read in reads:
            table.abort(read, Failure.cancelled(read._id, site))

    for read in reads:
        read._internal = True
    whole = wait(stream, site, reads)
    token: Token[Any] = stream.client.token(site)
    token._sources = (whole._id,)
    table.listen(whole, arrived)
    table.listen(token, ended)
    return token
