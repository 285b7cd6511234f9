"""The driver's means of connecting to its workers. It only dials, so it opens no port."""

import secrets

from tensorrelay_workers.actors.channels import OFF_LINUX
from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.comm import gateway
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.handshake import DRIVER, Credentials
from tensorrelay_workers.comm.reactor import Epoll
from tensorrelay_workers.comm.sockets import SystemSockets
from tensorrelay_workers.comm.switchboard import Switchboard
from tensorrelay_workers.protocol.host import Then


class DriverChannels:
    def __init__(self, host: RayHost, call: gateway.Call) -> None:
        """Takes the host's pool `sockets`."""
        self.secret = secrets.token_bytes(32)
        self.reactor: Epoll | None = None
        self.links: Epoll | None = None
        self._host = host
        self._call = call
        try:
            self.reactor = Epoll()
        except AttributeError:
            return
        self.links = self.reactor.nested()
        self._switchboard = Switchboard(host, self.reactor, SystemSockets(), Credentials(self.secret, DRIVER))
        host.listen("sockets", self.reactor)

    def connect(self, address: Address, then: Then, *, is_local: bool) -> None:
        if self.reactor is None:
            self._host.post(lambda: then(None, OSError(OFF_LINUX)))
        else:
            gateway.connect(self._switchboard, self._call, is_local, address, then)

    def close(self) -> None:
        """After the host has stopped."""
        if self.reactor is not None:
            self._switchboard.close()
            self.reactor.close()
