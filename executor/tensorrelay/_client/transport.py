"""What the driver needs from a cluster. Callbacks run on the host's loop thread."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tensorrelay._client.records import WorkerInfo
from tensorrelay_workers.comm.reactor import Reactor
from tensorrelay_workers.protocol.errors import WorkerLostError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Host, Then
from tensorrelay_workers.protocol.payload import Payload, Stored

FIRST_LOSS = -(1 << 62)
"""Each incarnation of a worker is given the origin of its own loss, counting up from here."""


class Peer(NamedTuple):
    """One incarnation of a worker."""

    actor: Any
    info: WorkerInfo
    name: str
    """Which worker and where, for messages."""
    address: Any = None
    """By which the driver's and other workers' channels reach it, once it is open."""
    numerics: str = ""
    """Equal for two workers that round every op alike."""
    capacity: int | None = None
    """If it can spill: the bytes that one op's tensors may take."""


def loss(origin: int, name: str, cause: str) -> Failure:
    return Failure(origin, WorkerLostError, f"{name} was lost, and its tensors with it: {cause}")


class Transport(Protocol):
    @property
    def host(self) -> Host: ...

    @property
    def reactor(self) -> Reactor | None:
        """The host's, if this system can have connections."""

    @property
    def links(self) -> Reactor | None:
        """Nested in `reactor`, for the connections to workers."""

    def replace(self, index: int, origin: int, then: Then) -> None:
        """Gives a new Peer or, within a bounded time, an error."""

    def call(self, actor: Any, method: str, args: tuple[Any, ...], then: Then) -> None:
        """Calls a worker through Ray. `then` gets Unreachable if it is worth trying again."""

    def connect(self, peer: Peer, then: Then) -> None:
        """Gives a Connection or an error."""

    def watch(self, peer: Peer, died: Callable[[str], None]) -> None:
        """`died` gets the cause."""

    def kill(self, peer: Peer) -> None: ...

    def is_ref(self, value: Any) -> bool: ...

    def get(self, ref: Any) -> Any:
        """Blocks, and gives a value that shares no memory with the object store."""

    def ref_to(self, value: Any) -> Any: ...

    def promise(self, number: int) -> Any:
        """An ObjectRef that resolves as `keep` says."""

    def hold(self, number: int, stored: Stored, then: Then) -> None:
        """Makes a worker's large result safe from that worker's death, without the driver fetching it."""

    def keep(self, number: int, answer: Payload | Failure | None) -> None: ...

    def close(self) -> None: ...
