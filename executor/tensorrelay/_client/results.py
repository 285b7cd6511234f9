"""Brings large results home, and makes tokens' ObjectRefs."""

import contextlib
import itertools
import weakref
from functools import partial
from typing import Any

from tensorrelay._client.loop import Loop
from tensorrelay._client.table import TokenTable
from tensorrelay._client.token import Token
from tensorrelay._client.transport import Transport
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import ArrayPayload, Holds, Plain, Serialized, Stored

PIN_SECONDS = 0.1
"""How long a fetched result may pin the object store's memory. Most tokens are dropped sooner."""


class Results:
    def __init__(self, loop: Loop, transport: Transport, table: TokenTable) -> None:
        self._loop = loop
        self._transport = transport
        self._table = table
        self._promises = itertools.count(1)
        self._pinning: weakref.WeakValueDictionary[int, Token[Any]] = weakref.WeakValueDictionary()
        """Tokens whose `_fetched` still lies in the object store."""

    def collect(self, token: Token[Any], stored: Stored) -> None:
        """A result that its worker owns would die with it, so the token settles only once it is elsewhere."""
        if token._ref is None:
            self._fetch(token, stored)
        else:
            self._transport.hold(
                token._promise, stored, self._loop.locked(partial(self._held, token, stored))
            )

    def ref(self, token: Token[Any]) -> Any:
        with self._loop.lock:
            if token._ref is None and (not token._done or token._failure):
                token._promise = next(self._promises)
                token._ref = self._transport.promise(token._promise)
                self._table.listen(token, self._keep)
                self._table.hurry(token)
        if token._ref is None:
            payload = token._fetched or token._payload
            value = payload.view() if isinstance(payload, ArrayPayload) else payload and token._load(payload)
            ref = self._transport.ref_to(value)
            token._ref = token._ref or ref
        return token._ref

    def close(self) -> None:
        """After the executor has closed: tokens that outlive it must pin nothing."""
        with self._loop.lock:
            pinning = list(self._pinning)
        for op_id in pinning:
            self._unpin(op_id)

    def _keep(self, token: Token[Any]) -> None:
        if token._failure:
            self._table.unseen.see(token._failure)  # It is for whoever holds the ref to see.
        self._transport.keep(token._promise, token._failure or token._fetched or token._payload)

    def _held(self, token: Token[Any], stored: Stored, _: Any, error: BaseException | None) -> None:
        if error is None:
            self._table.settle(token, Stored(token._ref, Holds.VALUE))
        else:
            self._fetch(token, stored)

    def _fetch(self, token: Token[Any], stored: Stored) -> None:
        host, table, locked = self._transport.host, self._table, self._loop.locked

        def fetched(payload: Any, error: BaseException | None) -> None:
            if error is None:
                copy = payload.detached if token._internal else payload.open
                host.background("transfer", copy, locked(partial(copied, payload)))
            else:
                table.settle(token, stored.lost)

        def copied(payload: Serialized, copy: Any, error: BaseException | None) -> None:
            if error is not None:
                table.settle(token, Failure.of(error, token._id, token._site))
            elif not token._done:
                if token._internal:
                    token._fetched = copy
                else:
                    token._fetched, token._opened = payload, Plain(copy)
                    self._pinning[token._id] = token
                    host.later(PIN_SECONDS, partial(self._unpin_in_background, token._id))
                table.settle(token, stored)

        host.fetch(stored.ref, locked(fetched))

    def _unpin_in_background(self, op_id: int) -> None:
        if op_id in self._pinning:
            self._transport.host.background("transfer", partial(self._unpin, op_id), lambda *_: None)

    def _unpin(self, op_id: int) -> None:
        """Moves a result to this process's own memory, so that held tokens cannot fill the object store."""
        with self._loop.lock:
            token = self._pinning.pop(op_id, None)
        if token is not None and token._fetched is not None:
            with contextlib.suppress(MemoryError):  # It is still sound where it lies.
                token._fetched = token._fetched.detached()
