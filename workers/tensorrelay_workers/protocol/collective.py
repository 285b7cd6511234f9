"""A collective as it travels: one op of the kind `collective`, a *part*, on each of its members.

A part's args start with the collective's id. Its params are `pattern`, `members` (workers' indices), `rank`
(its own position among them), `small` (whether the data rides on the tree), `near` (whether it is cut for
shared memory), and by pattern:

all_reduce      tensor; `op`, and `totals` if the tensor holds the totals of that reduction, which are merged.
reduce_scatter  input, output; `op`, `axis`, and `extents`, those of each rank's output along it.
broadcast       tensor; `root`, a rank.
all_gather      input, output; `axis`, and `extents`, those of each rank's input along it.
exchange        any operands; `sends` and `receives`: for each move that is not empty, the rank at its other
                end, the operand's position and the move's number.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.messages import Mail

COMBINERS = {
    "sum": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "any": "logical_or",
    "all": "logical_and",
}
"""Each reduction's link in a chain."""


class Wire(NamedTuple):
    """A ring in shared memory, for native code. The last three are addresses."""

    bell: int
    number: int
    capacity: int
    taken: int
    written: int
    data: int


class Wiring(NamedTuple):
    """A worker's rings for small mail, by peer."""

    pid: int
    bell: int
    watch: float
    """Seconds for which to look for mail before sleeping."""
    rest: int
    """After a look has lost it the core for longer, it does not look for this many times as long."""
    outgoing: Mapping[int, Wire]
    incoming: Mapping[int, Wire]


class Mailbox(Protocol):
    """What links deliver to. Mail may come in any order, and more than once."""

    def deliver(self, mail: Mail, lent: bool) -> None:
        """If it is `lent`, its parcels are the link's memory, and `reclaim` comes before any other mail."""

    def reclaim(self) -> None:
        """Copies the lent mail, if that is still wanted."""

    def lose(self, mail: Mail, failure: Failure) -> None:
        """The mail came, but its sender has died with a parcel."""

    def bounce(self, collective: int, worker: int, error: BaseException) -> None:
        """Mail cannot be brought to a worker that may well be alive."""


class Links(Protocol):
    """Carries mail from a worker straight to its peers. All of it runs on the host's loop."""

    def open(self, mailbox: Mailbox) -> None: ...

    def introduce(self, worker: int, address: Any) -> None:
        """`address` is one incarnation of the worker, or None. Mail for the one before is dropped."""

    def send(self, worker: int, mail: Mail) -> None:
        """Copies the parcels, and never blocks. Mail to the dead is dropped: the driver tells of a death."""

    def wait(self, worker: int, seconds: float) -> bool:
        """Blocks until it has taken in something, from anyone. False if the time passes first, and at once
        if that worker's mail cannot come meanwhile."""

    def lend(self, borrower: Callable[[Wiring], bytes]) -> None:
        """Has native code use its rings, if it has any that are in order, and then takes in the mail whose
        notices that gives back. The wiring is the same object until it changes."""
