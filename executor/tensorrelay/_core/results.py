"""Brings large results home, and makes tokens' ObjectRefs."""

from functools import partial
from typing import TYPE_CHECKING, Any

from tensorrelay._core.token import Token
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Holds, Plain, Stored

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver


class Results:
    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._transport = driver.transport

    def collect(self, token: Token[Any], stored: Stored) -> None:
        """A result that its worker owns would die with it, so the token settles only once it is elsewhere."""
        if token._ref is None:
            self._fetch(token, stored)
        else:
            self._transport.hold(token._id, stored, self._driver.locked(partial(self._held, token, stored)))

    def ref(self, token: Token[Any]) -> Any:
        driver = self._driver
        with driver.lock:
            if token._ref is None and (not token._done or token._failure):
                token._ref = self._transport.promise(token._id)
                driver.listen(token, self._keep)
                driver.hurry(token)
        if token._ref is None:
            # From the parcel where there still is one: the user may have written to the opened array.
            parcel = token._payload or token._opened
            ref = self._transport.ref_to(parcel and token._load(parcel))
            token._ref = token._ref or ref
        return token._ref

    def _keep(self, token: Token[Any]) -> None:
        if token._failure:
            self._driver.unseen.see(token._failure)  # It is for whoever holds the ref to see.
        self._transport.keep(token._id, token._failure or token._opened or token._payload)

    def _held(self, token: Token[Any], stored: Stored, _: Any, error: BaseException | None) -> None:
        if error is None:
            self._driver.settle(token, Stored(token._ref, Holds.VALUE))
        else:
            self._fetch(token, stored)

    def _fetch(self, token: Token[Any], stored: Stored) -> None:
        host, driver = self._transport.host, self._driver

        def fetched(parcel: Any, error: BaseException | None) -> None:
            if error is None:
                host.background("transfer", parcel.open, driver.locked(opened))
            else:
                driver.settle(token, stored.lost)

        def opened(value: Any, error: BaseException | None) -> None:
            if error is not None:
                driver.settle(token, Failure.of(error, token._id, token._site))
            elif not token._done:
                token._opened = Plain(value)
                driver.settle(token, stored)

        host.fetch(stored.ref, driver.locked(fetched))
