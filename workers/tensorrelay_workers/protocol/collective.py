"""A collective as it travels: one op of the kind `collective`, with a signature for each of its ranks.

Its args are the op's id, then the scalars of its kernels. Its params are `pattern`, `members` (workers'
indices), `rank` (its own position among them), `buffers` (for each operand, a position among the
instruction's buffers), `small` (whether the data rides on the tree), `near` (whether it is cut for shared
memory), `direct` (whether it may go from GPU to GPU), and by pattern:

all_reduce      tensor; `op`, and `totals` if the tensor holds the totals of that reduction, which are merged.
reduce_scatter  input, output; `op`, `axis`, and `extents`, those of each rank's output along it.
broadcast       tensor; `root`, a rank.
all_gather      input, output; `axis`, and `extents`, those of each rank's input along it.
exchange        any operands; `rounds`, each a `Round`, and `scratch`, the bytes that their regions lie in.
route           `route`, a `Route`.
partition       `partition`, a `Partition`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.messages import Message

COMBINERS = {
    "sum": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "any": "logical_or",
    "all": "logical_and",
}
"""Each reduction's node in a fused kernel."""


class Move(NamedTuple):
    """One end of a copy between two ranks, which may be the same."""

    peer: int
    item: int
    """Its number, which both ends share."""
    operand: int
    """The position of an operand in its buffer, or SCRATCH."""
    layout: Layout


class Round(NamedTuple):
    """Copies that act as if all were read before any is written, then kernels on what they brought."""

    sends: Sequence[Move]
    receives: Sequence[Move]
    kernels: Sequence[tuple[bytes, Sequence[int]]]
    """A packed signature, and for each of its operands a position as in a `Move`."""
    early: int
    """How many of the first kernels need nothing from a peer, and so can run while the data travels."""


class Route(NamedTuple):
    """A gather or a scatter through indices into a split axis.

    An owner's first operand is its shard of the table, (*indexed axes, *row). A sender's last operands are
    its share of the rows, (*picks, *row), and an index of the shape (*picks) for each indexed axis.
    """

    function: str
    """`gather`, `scatter` or `scatter_add`."""
    extents: Shape
    """Of the whole table's indexed axes."""
    labels: Sequence[int | None]
    """For each index, the axis that an error names, or None if the driver has seen that it is in range."""
    axis: int
    """The indexed axis that is split."""
    bounds: Shape
    owners: Sequence[int]
    """The rank of each shard."""
    senders: Sequence[int]
    """The ranks that have picks, in the order of those."""
    batch: int
    """The most picks that a sender handles in a round."""
    room: int
    """The most rows that an owner stages at once."""
    rounds: int


class Partition(NamedTuple):
    """Deals out sorted runs so that no key of a rank comes after any of the next rank.

    The operands are the run of keys and what receives the rank's share of all runs; then, optionally, the
    same pair for values that travel with the keys. Each line along the last axis is dealt by itself.
    """

    lengths: Shape
    """Of each rank's run, and so of its share."""
    descending: bool
    batch: int
    """The most elements that go from one rank to another in a round."""


class Wire(NamedTuple):
    """A ring in shared memory, for native code. The last three are addresses."""

    bell: int
    number: int
    capacity: int
    taken: int
    written: int
    data: int


class Wiring(NamedTuple):
    """A worker's rings for small messages, by peer."""

    pid: int
    bell: int
    watch: float
    """Seconds for which to look for a message before sleeping."""
    rest: int
    """After a look has lost it the core for longer, it does not look for this many times as long."""
    outgoing: Mapping[int, Wire]
    incoming: Mapping[int, Wire]


class Loan:
    """Lets a channel go on reading a message's payloads after `send`, instead of copying them."""

    def __init__(self, returned: Callable[[], None]) -> None:
        self.returned = returned
        """Is posted when a channel that has borrowed them is done. The peer's rank need not have run."""
        self.recall: Callable[[], None] | None = None
        """While they are borrowed: has the channel copy what it still needs."""


class Receiver(Protocol):
    """What channels deliver to. A message may come in any order, and more than once."""

    def deliver(self, message: Message, lent: bool) -> None:
        """If it is `lent`, its payloads are the channel's memory, and `reclaim` comes before the next."""

    def reclaim(self) -> None:
        """Copies the lent message, if that is still wanted."""

    def lose(self, message: Message, failure: Failure) -> None:
        """The message came, but its sender has died with a payload."""

    def bounce(self, collective: int, worker: int, error: BaseException) -> None:
        """A message cannot be brought to a worker that may well be alive."""


class Channels(Protocol):
    """Carries messages from a worker straight to its peers. All of it runs on the host's loop."""

    def open(self, receiver: Receiver) -> None: ...

    def introduce(self, worker: int, address: Any) -> None:
        """`address` is one incarnation of the worker, or None. Messages for the last one are dropped."""

    def send(self, worker: int, message: Message, loan: Loan | None = None) -> None:
        """Copies or borrows the payloads, and never blocks. The dead get nothing: the driver says so."""

    def expect(self, collective: int, sender: int, step: tuple[int, int], memory: memoryview | None) -> None:
        """Lets it receive a message's one payload straight into `memory`, which it then delivers as the
        payload. None takes that back."""

    def wait(self, worker: int, seconds: float) -> bool:
        """Blocks until it has taken in something, from anyone. False if the time passes first, and at once
        if that worker's message cannot come meanwhile."""

    def is_near(self, worker: int) -> bool:
        """Whether `lend` may have rings for that worker."""

    def lend(self, borrower: Callable[[Wiring], bytes]) -> None:
        """Has native code use its rings, if it has any that are in order, and then takes in the messages
        whose notices that gives back. The wiring is the same object until it changes."""
