"""Tokens that stand for other tokens. They live on the driver, so they wait behind no worker's work."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from numpy.typing import NDArray

from tensorrelay._core.capture import Captured
from tensorrelay._core.driver import Driver
from tensorrelay._core.records import Stats
from tensorrelay._core.token import Token
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.failure import Failure, earliest
from tensorrelay_workers.protocol.payload import ArrayParcel, Assembled, Plain

_STATS = {drains: checks.signature("stats", [], drains=drains) for drains in (False, True)}


def wait(
    driver: Driver, site: str, parts: list[Any], result: Callable[[], Plain | None] = lambda: None
) -> Token[Any]:
    lacking = len(parts) + 1
    first: Failure | None = None
    sources: list[int | str | None] = [part._id if isinstance(part, Token) else str(part) for part in parts]

    def ended(failure: Failure | None) -> None:
        nonlocal lacking, first
        lacking -= 1
        if failure is not None:
            first = earliest(first, failure)
        if lacking == 0 or (failure is not None and failure.urgent):
            driver.settle(token, first or result())

    def resolved(at: int, _: Any, error: BaseException | None) -> None:
        sources[at] = None
        ended(None if error is None else Failure.of(error, token._id, site, foreign=True))

    with driver.lock, driver.turn(site):
        if (capture := driver.capture()) is not None and Captured in map(type, parts):
            return capture.follow(site, parts)
        token = driver.token(site)
        token._sources = sources
        for at, part in enumerate(parts):
            if isinstance(part, Token):
                driver.listen(part, lambda source: ended(source._failure))
                driver.hurry(part)
            else:
                driver.waits_outside(token, on_ref=True)
                driver.transport.host.fetch(part, driver.locked(partial(resolved, at)))
        ended(None)
    return token


def together(driver: Driver, site: str, tokens: list[Token[Any]]) -> Token[Any]:
    """One token for the ops of a call. Cancelling it stops those that have not started, and so fails it."""
    if Captured in map(type, tokens):
        return wait(driver, site, tokens)
    left = [each for each in tokens if not each._done or each._failure] or tokens[:1]
    if len(left) == 1:
        return left[0]
    with driver.lock:
        token = wait(driver, site, left)
        token._parts = left
        driver.listen(token, lambda _: setattr(token, "_parts", ()))
    return token


def assembled(
    driver: Driver, site: str, reads: list[Token[Any]], make: Callable[[list[NDArray[Any]]], Any]
) -> Token[Any]:
    """Under the lock: a token for what `make` builds from the reads' arrays, sharing no memory with them."""

    def arrived(whole: Token[Any]) -> None:
        if whole._failure or token._done:
            driver.settle(token, whole._failure)
        else:
            arrays = [cast(ArrayParcel, read._fetched or read._payload).view() for read in reads]
            payload = Assembled(partial(make, arrays))
            # Off the loop thread and outside the lock: the parts may be gigabytes.
            driver.transport.host.background("transfer", payload.open, driver.locked(partial(made, payload)))

    def made(payload: Assembled, value: Any, error: BaseException | None) -> None:
        if error is not None:
            driver.settle(token, Failure.of(error, token._id, site))
        elif not token._done:
            token._opened = Plain(value)
            driver.settle(token, payload)

    def ended(_: Token[Any]) -> None:
        for read in reads:
            driver.abort(read, Failure.cancelled(read._id, site))

    for read in reads:
        read._internal = True
    whole, token = wait(driver, site, reads), driver.token(site)
    token._sources = (whole._id,)
    driver.listen(whole, arrived)
    driver.listen(token, ended)
    return token


def synchronize(driver: Driver, site: str) -> Token[None]:
    driver.refuse_in_capture(site)
    with driver.lock, driver.turn(site):
        return driver.barrier(site)


def ready(driver: Driver, site: str) -> Token[None]:
    with driver.lock, driver.turn(site):
        token = driver.token(site)
        if all(map(driver.has_room, driver.lanes)):
            driver.settle(token, None)
        else:
            driver.wanting_room.append(token)
    return token


def stats(driver: Driver, site: str) -> Token[Stats]:
    driver.refuse_in_capture(site)
    with driver.lock, driver.turn(site):
        driver.fusion.flush()
        # It counts every earlier op, unless that could mean waiting for a gate that the user has yet to open.
        signature = _STATS[not any(driver.outside.values())]
        parts = [driver.submit(site, lane.index, signature, (), may_wait=False) for lane in driver.lanes]
        return wait(driver, site, parts, partial(_total, parts))


def _total(parts: list[Token[Any]]) -> Plain:
    counts = [part.result() for part in parts]
    totals = {name: sum(count[name] for count in counts) for name in counts[0]}
    return Plain(Stats(**totals, workers=tuple(Stats(**count) for count in counts)))
