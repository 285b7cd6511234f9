"""A worker actor's channels: shared memory and connections where they can be had, and Ray's calls."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError

from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.comm import tls
from tensorrelay_workers.comm.address import Address
from tensorrelay_workers.comm.calls import CallChannels
from tensorrelay_workers.comm.gateway import Gateway, Listening
from tensorrelay_workers.comm.handshake import Credentials
from tensorrelay_workers.comm.reactor import Epoll
from tensorrelay_workers.comm.ring import Door, Inbox
from tensorrelay_workers.comm.shared import SharedChannels
from tensorrelay_workers.comm.sockets import PORTS_VARIABLE, Endpoint, SystemSockets, describe
from tensorrelay_workers.comm.uplink import Uplink
from tensorrelay_workers.protocol.collective import Channels
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host, Then, Unreachable
from tensorrelay_workers.protocol.messages import Encoded

OFF_LINUX = "direct channels need Linux"


class ChannelSettings(NamedTuple):
    is_embedded: bool
    ports: str | None
    """The driver's value of PORTS_VARIABLE, for a node that has none of its own."""

    @property
    def own_ports(self) -> str | None:
        return os.environ.get(PORTS_VARIABLE) or self.ports

    def refusal_of_nccl(self) -> str:
        """Why NCCL may not carry data to another node, if it may not."""
        if os.environ.get("NCCL_SOCKET_IFNAME"):
            return ""
        remedy = "To allow it, name its network in NCCL_SOCKET_IFNAME"
        if tls.is_required():
            return f"Ray uses TLS, and NCCL would not encrypt. {remedy}"
        if (self.own_ports or "").strip():
            return f"{PORTS_VARIABLE} is set, and NCCL would listen on other ports. {remedy}"
        return ""


class WorkerChannels:
    """Between slow ops, the host's pool `op` listens to all channels, so that a batch and the messages that
    its ops wait for wake one thread. During such an op, the pool `sockets` listens to the connections."""

    def __init__(
        self, host: RayHost, uplink: Uplink, settings: ChannelSettings, secret: bytes, lost: Failure
    ) -> None:
        self.calls = CallChannels(host, partial(_deliver, host), lost)
        self.to_peers: Channels = self.calls
        self.door: Door | None = None
        self.refusals: Callable[[], dict[int, str]] = dict
        """By worker, why messages for it go through Ray. Any thread may ask."""
        self.listen: Callable[[bool], Endpoint | str] = lambda _: OFF_LINUX
        try:
            reactor = Epoll()
        except AttributeError:
            return
        address = None if settings.is_embedded else ray.util.get_node_ip_address()
        listening = Listening(address, settings.own_ports)
        own, call = Credentials(secret, lost.origin), partial(_call, host)
        gateway = Gateway(host, reactor, SystemSockets(), own, listening, call, self.calls, uplink.attach)
        host.listen("sockets", reactor)
        self.listen, self.to_peers, self.refusals = gateway.listen, gateway.remote, gateway.remote.refusals
        try:
            # Incarnations count up from a multiple of this.
            inbox = Inbox(lost.origin % (1 << 31), ray.get_runtime_context().get_node_id())
            shared = SharedChannels(host, inbox, gateway.remote, self.calls)
        except OSError as error:
            why = f"it has no shared memory ({describe(error)}), and "
            self.refusals = lambda: {peer: why + rest for peer, rest in gateway.remote.refusals().items()}
            return
        shared.listen_to(reactor)
        host.listen("op", shared, reactor.mute)
        self.to_peers, self.door = shared, inbox.door
        self.refusals = lambda: gateway.remote.refusals() | shared.refusals()


def _call(host: Host, actor: Any, method: str, args: tuple[Any, ...], then: Then) -> None:
    try:
        host.fetch(getattr(actor, method).remote(*args), then)
    except Exception as error:
        host.post(partial(then, None, error))


def _deliver(host: Host, address: Address, batch: list[Encoded], then: Then) -> None:
    def ended(_: Any, error: BaseException | None) -> None:
        if isinstance(error, ActorUnavailableError):
            error = Unreachable(str(error))
        then(None, None if isinstance(error, ActorDiedError) else error)

    _call(host, address.actor, "deliver", (batch,), ended)
