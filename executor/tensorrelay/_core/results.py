"""Brings large results home, and makes tokens' ObjectRefs."""

import contextlib
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorrelay._core.token import Token
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import ArrayParcel, Holds, Parcel, Plain, Stored

if TYPE_CHECKING:
    from tensorrelay._core.driver import Driver

PIN_SECONDS = 0.1
"""How long a fetched result may pin the object store's memory. Most tokens are dropped sooner."""


class Results:
    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self._transport = driver.transport
        self._pinning: weakref.WeakValueDictionary[int, Token[Any]] = weakref.WeakValueDictionary()
        """Tokens whose `_fetched` still lies in the object store."""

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
            parcel = token._fetched or token._payload
            value = parcel.view() if isinstance(parcel, ArrayParcel) else parcel and token._load(parcel)
            ref = self._transport.ref_to(value)
            token._ref = token._ref or ref
        return token._ref

    def close(self) -> None:
        """After the driver has closed: tokens that outlive it must pin nothing."""
        with self._driver.lock:
            pinning = list(self._pinning)
        for op_id in pinning:
            self._unpin(op_id)

    def _keep(self, token: Token[Any]) -> None:
        if token._failure:
            self._driver.unseen.see(token._failure)  # It is for whoever holds the ref to see.
        self._transport.keep(token._id, token._failure or token._fetched or token._payload)

    def _held(self, token: Token[Any], stored: Stored, _: Any, error: BaseException | None) -> None:
        if error is None:
            self._driver.settle(token, Stored(token._ref, Holds.VALUE))
        else:
            self._fetch(token, stored)

    def _fetch(self, token: Token[Any], stored: Stored) -> None:
        host, driver = self._transport.host, self._driver

        def fetched(parcel: Any, error: BaseException | None) -> None:
            if error is None:
                copy = parcel.detached if token._internal else parcel.open
                host.background("transfer", copy, driver.locked(partial(copied, parcel)))
            else:
                driver.settle(token, stored.lost)

        def copied(parcel: Parcel, copy: Any, error: BaseException | None) -> None:
            if error is not None:
                driver.settle(token, Failure.of(error, token._id, token._site))
            elif not token._done:
                if token._internal:
                    token._fetched = copy
                else:
                    token._fetched, token._opened = parcel, Plain(copy)
                    self._pinning[token._id] = token
                    host.later(PIN_SECONDS, partial(self._unpin_in_background, token._id))
                driver.settle(token, stored)

        host.fetch(stored.ref, driver.locked(fetched))

    def _unpin_in_background(self, op_id: int) -> None:
        if op_id in self._pinning:
            self._transport.host.background("transfer", partial(self._unpin, op_id), lambda *_: None)

    def _unpin(self, op_id: int) -> None:
        """Moves a result to this process's own memory, so that held tokens cannot fill the object store."""
        with self._driver.lock:
            token = self._pinning.pop(op_id, None)
        if token is not None and token._fetched is not None:
            with contextlib.suppress(MemoryError):  # It is still sound where it lies.
                token._fetched = token._fetched.detached()
