"""Makes connections between an executor's processes, and lets nobody else in."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.comm import tls
from tensorrelay_workers.comm.connection import Connection
from tensorrelay_workers.comm.handshake import Credentials, Handshake, Steps
from tensorrelay_workers.comm.reactor import READ, Reactor
from tensorrelay_workers.comm.sockets import ANY_PORT, LOCAL, Endpoint, Sockets, describe
from tensorrelay_workers.protocol.host import Host, Then

HANDSHAKE_SECONDS = 5.0
MAX_STRANGERS = 64
"""Connections that have proved nothing yet. One more pushes out the oldest."""

Accepted = Callable[[int, Connection], None]
"""Takes a connection, and the identity that its other end has proved."""


class _Attempt(NamedTuple):
    steps: Steps
    kind: str
    deadline: float
    succeeded: Accepted
    failed: Callable[[OSError], None]


class Switchboard:
    """All of it runs on the host's loop."""

    def __init__(self, host: Host, reactor: Reactor, sockets: Sockets, own: Credentials) -> None:
        self._host = host
        self._reactor = reactor
        self._sockets = sockets
        self._own = own
        self._tls: tls.Tls | None = None
        self._listeners: dict[str | None, tuple[Any, Endpoint]] = {}
        self._attempts: dict[Handshake, _Attempt] = {}
        """From the oldest."""
        self._strangers: dict[Handshake, None] = {}
        self._is_timing = False

    def listen(self, accepted: Accepted, address: str | None = None, ports: range = ANY_PORT) -> Endpoint:
        """On a Unix socket, unless there is an address. It opens each only once. Raises OSError."""
        if address not in self._listeners:
            self._security(is_local=address is None)
            host = address or f"{LOCAL}tensorrelay-{secrets.token_hex(16)}"
            self._listeners[address] = self._sockets.listen(host, ports)
            self._resume(address, accepted)
        return self._listeners[address][1]

    def dial(self, endpoint: Endpoint, identity: int, then: Then) -> None:
        """Gives a Connection or, within HANDSHAKE_SECONDS, an OSError."""

        def failed(error: OSError) -> None:
            then(None, OSError(f"cannot connect to {endpoint}: {describe(error)}"))

        try:
            security = self._security(is_local=endpoint.is_local)
            handshake = Handshake(self._sockets.connect(endpoint), self._own, security)
        except OSError as error:
            self._host.post(partial(failed, error))
        else:
            steps = handshake.as_dialler(identity)
            self._begin(handshake, steps, endpoint, lambda _, made: then(made, None), failed)

    def close(self) -> None:
        for handshake in list(self._attempts):
            self._forget(handshake)
            handshake.stream.close()
        while self._listeners:
            _, (listener, _) = self._listeners.popitem()
            self._reactor.unwatch(listener.fileno())
            listener.close()

    def _security(self, *, is_local: bool) -> tls.Tls | None:
        if is_local or not tls.is_required():
            return None
        self._tls = self._tls or tls.Tls()
        return self._tls

    def _resume(self, address: str | None, accepted: Accepted) -> None:
        if address in self._listeners:
            descriptor = self._listeners[address][0].fileno()
            self._reactor.watch(descriptor, READ, partial(self._accept, address, accepted))

    def _accept(self, address: str | None, accepted: Accepted) -> None:
        listener, endpoint = self._listeners[address]
        try:
            stream = self._sockets.accept(listener)
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors, while the listener stays readable.
            self._reactor.unwatch(listener.fileno())
            self._host.later(1.0, partial(self._resume, address, accepted))
            return
        if len(self._strangers) >= MAX_STRANGERS:
            self._fail(next(iter(self._strangers)), TimeoutError())
        handshake = Handshake(stream, self._own, None if endpoint.is_local else self._tls)
        self._strangers[handshake] = None
        self._begin(handshake, handshake.as_listener(), endpoint, accepted, lambda _: None)

    def _begin(
        self,
        handshake: Handshake,
        steps: Steps,
        endpoint: Endpoint,
        succeeded: Accepted,
        failed: Callable[[OSError], None],
    ) -> None:
        kind = "unix" if endpoint.is_local else "tcp" if self._tls is None else "tls"
        deadline = self._host.now() + HANDSHAKE_SECONDS
        self._attempts[handshake] = _Attempt(steps, kind, deadline, succeeded, failed)
        if not self._is_timing:
            self._is_timing = True
            self._host.later(HANDSHAKE_SECONDS, self._expire)
        self._step(handshake)

    def _step(self, handshake: Handshake) -> None:
        attempt = self._attempts[handshake]
        try:
            event = next(attempt.steps)
        except StopIteration as end:
            self._forget(handshake)
            attempt.succeeded(end.value, Connection(handshake.stream, attempt.kind))
        except OSError as error:
            self._fail(handshake, error)
        else:
            self._reactor.watch(handshake.descriptor, event, partial(self._step, handshake))

    def _expire(self) -> None:
        now = self._host.now()
        for handshake in [each for each, attempt in self._attempts.items() if attempt.deadline <= now + 0.01]:
            self._fail(handshake, TimeoutError(f"no answer in {HANDSHAKE_SECONDS:g} s"))
        self._is_timing = bool(self._attempts)
        if self._is_timing:
            self._host.later(next(iter(self._attempts.values())).deadline - now, self._expire)

    def _fail(self, handshake: Handshake, error: OSError) -> None:
        attempt = self._forget(handshake)
        handshake.stream.close()
        attempt.failed(error)

    def _forget(self, handshake: Handshake) -> _Attempt:
        self._reactor.unwatch(handshake.descriptor)
        self._strangers.pop(handshake, None)
        return self._attempts.pop(handshake)
