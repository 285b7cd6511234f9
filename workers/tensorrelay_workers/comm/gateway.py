"""A worker's connections: it listens when asked through Ray, and hands on those that come."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.calls import CallChannels
from tensorrelay_workers.comm.connection import Connection
from tensorrelay_workers.comm.handshake import DRIVER, Credentials
from tensorrelay_workers.comm.reactor import Reactor
from tensorrelay_workers.comm.remote import RemoteChannels
from tensorrelay_workers.comm.sockets import PORTS_VARIABLE, Endpoint, Sockets, describe, parse_ports
from tensorrelay_workers.comm.switchboard import Switchboard
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.host import Host, Then

Call = Callable[[Any, str, tuple[Any, ...], Then], None]
"""Calls a method of a worker's actor through Ray."""


class Listening(NamedTuple):
    address: str | None
    """The node's, as Ray knows it. None in an embedded Ray, where no port is ever opened."""
    ports: str | None
    """The value of PORTS_VARIABLE."""


class Gateway:
    """All of it runs on the host's loop."""

    def __init__(
        self,
        host: Host,
        reactor: Reactor,
        sockets: Sockets,
        own: Credentials,
        listening: Listening,
        call: Call,
        calls: CallChannels,
        attach: Callable[[Connection, Reactor], None],
    ) -> None:
        """`attach` takes the driver's connections."""
        self._reactor = reactor
        self._listening = listening
        self._attach = attach
        self._switchboard = Switchboard(host, reactor, sockets, own)
        dial = partial(connect, self._switchboard, call, False)
        self.remote = RemoteChannels(host, reactor, own.identity, dial, calls)

    def listen(self, is_local: bool) -> Endpoint | str:
        """Where to connect, or why that cannot be done. A port is opened only when somebody asks for it."""
        address, ports = self._listening
        try:
            if is_local:
                return self._switchboard.listen(self._accepted)
            if address is None:
                return "an embedded executor opens no port"
            if not (allowed := parse_ports(ports)):
                return f"{PORTS_VARIABLE} is none on {address}"
            return self._switchboard.listen(self._accepted, address, allowed)
        except (OSError, UsageError) as error:
            return describe(error)

    def close(self) -> None:
        self._switchboard.close()
        self.remote.close()

    def _accepted(self, identity: int, connection: Connection) -> None:
        if identity == DRIVER:
            self._attach(connection, self._reactor)
        else:
            self.remote.accept(identity, connection)


def connect(switchboard: Switchboard, call: Call, is_local: bool, address: Address, then: Then) -> None:
    """Asks a worker's gateway where it listens, and dials it. `then` gets a Connection or an error.

    A worker of this node may still be in another network namespace, so its port is the second choice.
    """

    def answered(answer: Endpoint | str, error: BaseException | None) -> None:
        if error is None and isinstance(answer, Endpoint):
            switchboard.dial(answer, address.incarnation, ended)
        else:
            ended(None, error or OSError(answer))

    def ended(connection: Connection | None, error: BaseException | None) -> None:
        if error is None or not is_local:
            then(connection, error)
        else:
            connect(switchboard, call, False, address, partial(fell_back, describe(error)))

    def fell_back(first: str, connection: Connection | None, error: BaseException | None) -> None:
        then(connection, error and OSError(f"{first}; {describe(error)}"))

    call(address.actor, "listen", (is_local,), answered)
