"""A worker actor's channels: shared memory where it can be had, and calls from one actor on another."""

from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError

from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.comm.calls import CallChannels
from tensorrelay_workers.comm.ring import Door, Inbox
from tensorrelay_workers.comm.shared import Address, SharedChannels
from tensorrelay_workers.protocol.collective import Channels
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host, Then, Unreachable
from tensorrelay_workers.protocol.messages import Encoded


def open_channels(host: RayHost, pool: str, lost: Failure) -> tuple[Channels, CallChannels, Door | None]:
    """Also gives what takes in its peers' calls, and its door. `pool` listens for neighbours."""
    calls = CallChannels(host, partial(_call, host), lost)
    try:
        # Incarnations count up from a multiple of this.
        inbox = Inbox(lost.origin % (1 << 31), ray.get_runtime_context().get_node_id())
        shared = SharedChannels(host, inbox, calls)
    except (OSError, AttributeError, ImportError):
        return calls, calls, None
    host.listen(pool, shared)
    return shared, calls, inbox.door


def _call(host: Host, address: Address, batch: list[Encoded], then: Then) -> None:
    def ended(_: Any, error: BaseException | None) -> None:
        if isinstance(error, ActorUnavailableError):
            error = Unreachable(str(error))
        then(None, None if isinstance(error, ActorDiedError) else error)

    try:
        host.fetch(address.actor.deliver.remote(batch), ended)
    except Exception as error:
        host.post(partial(ended, None, error))
