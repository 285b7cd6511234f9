"""One worker's share of a collective, as a list of actions, and the means to write one down.

Data passes between workers as *items*: host copies of regions, under small numbers. A worker holds an item
until it packs or receives another of that number.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tensorrelay_workers.protocol.collective import COMBINERS
from tensorrelay_workers.protocol.fused import INPUT, Node
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region, Scratch
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

WINDOW = 3
"""Chunks that a worker may have sent to a peer that has not taken them."""


class Pack(NamedTuple):
    item: int
    region: Region


class Land(NamedTuple):
    item: int
    region: Region


class Send(NamedTuple):
    peer: int
    """A position among the members."""
    step: int
    """Counts the messages from one member to another: data up from 0, and leave to send more down from -1."""
    items: Sequence[int]


class Receive(NamedTuple):
    peer: int
    step: int
    brief: bool = False
    """Whether the next action lands its one item and no other uses it, so that it need not be copied."""


class Compute(NamedTuple):
    kernel: int
    """A position in `Schedule.kernels`."""
    slots: tuple[int, ...]
    is_own: bool = False
    """Whether it is the op's own kernel, which takes the op's scalars, rather than a step of moving data."""


class Swapped(NamedTuple):
    vectors: list[NDArray[Any]]
    """What each rank sent here."""
    counts: NDArray[Any]
    """The length of every vector in the swap, by sender and receiver."""


class Peers(Protocol):
    """What a `Routine` works with. The generators step aside whenever they have to wait."""

    rank: int
    size: int

    def download(self, regions: Sequence[Region]) -> Generator[Any, None, list[NDArray[Any]]]:
        """The arrays may be the regions' own memory."""

    def upload(self, region: Region, values: NDArray[Any]) -> None: ...

    def copy(self, dst: Region, src: Region) -> None:
        """As `Backend.copy`."""

    def launch(self, kernel: Compute, *scalars: Any) -> Iterator[Any]: ...

    def swap(self, outgoing: Sequence[NDArray[Any]]) -> Generator[Any, None, Swapped]:
        """Sends each rank its vector, through the host. All ranks use one dtype."""

    def exchange(self, outgoing: Sequence[Region], incoming: Sequence[Region]) -> Iterator[Any]:
        """Sends each other rank its region, and fills that rank's with what it sends.

        The regions are contiguous, and the two ends of each agree on its size. All ranks call it together.
        """


class Routine(NamedTuple):
    """Actions that depend on the data, and so cannot be listed ahead."""

    run: Callable[[Peers], Iterator[Any]]
    is_direct: bool = False
    """Whether its exchanges may go from GPU to GPU."""


Action = Pack | Land | Send | Receive | Compute | Routine


class Schedule:
    def __init__(self, signature: Signature, *, agreed: bool) -> None:
        self.agreed = agreed
        """Whether all members are known to have started, as within a replay."""
        self.params = signature.params
        self.members: Sequence[int] = self.params["members"]
        self.rank: int = self.params["rank"]
        self.size = len(self.members)
        self.operands = [Region(operand.alias, operand.layout) for operand in signature.operands]
        self.actions: list[Action] = []
        self.kernels: list[Signature] = []
        self._scratch = Scratch(self.params.get("scratch", 0))
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    @property
    def scratch(self) -> int:
        """The bytes of all its temporaries, which are taken at the start so that it fails whole."""
        return self._scratch.used

    @property
    def computes(self) -> bool:
        """Whether it does more than move data, and so counts as a launch."""
        return any(type(each) is Routine or (type(each) is Compute and each.is_own) for each in self.actions)

    def temporary(self, dtype: str, shape: Shape) -> Region:
        return self._scratch.take(dtype, shape)

    def aside(self, region: Region, written: Iterable[Region]) -> Region:
        """The region, or a copy made now if one of `written` would change it."""
        if not any(map(region.overlaps, written)):
            return region
        copy = self.temporary(region.layout.dtype, region.layout.shape)
        self.copy(copy, region)
        return copy

    def pack(self, item: int, region: Region) -> None:
        """The region must keep its values until the item has last been sent."""
        self.actions.append(Pack(item, region))

    def land(self, item: int, region: Region) -> None:
        self.actions.append(Land(item, region))

    def send(self, peer: int, items: Sequence[int] = ()) -> None:
        self.actions.append(Send(peer, self._sent[peer], items))
        self._sent[peer] += 1

    def receive(self, peer: int, *, brief: bool = False) -> None:
        self.actions.append(Receive(peer, self._received[peer], brief))
        self._received[peer] += 1

    def copy(self, dst: Region, src: Region) -> None:
        if dst.layout.size and not dst.coincides(src):
            self._compute("copy", ("src", "dst"), (src, dst))

    def combine(self, dst: Region, first: Region, second: Region) -> None:
        if self.params.get("totals"):
            self._compute("totals", ("input", "input", "output"), (first, second, dst), op=self.params["op"])
            return
        dtype = dst.layout.dtype
        result = Node(COMBINERS[self.params["op"]], dtype, (0, 1), (dtype, dtype))
        nodes = (Node(INPUT, dtype), Node(INPUT, dtype), result)
        self._compute("fused", ("input", "input", "output"), (first, second, dst), nodes=nodes)

    def kernel(self, kind: str, operands: Sequence[tuple[str, int, Region]], **params: object) -> Compute:
        """Adds a kernel, and gives the action that runs it. An operand is a role, an access, a region."""
        slots = tuple(region.slot for *_, region in operands)
        rows = (Operand(role, access, slots.index(slot), layout) for role, access, (slot, layout) in operands)
        self.kernels.append(Signature(kind, tuple(rows), params))
        return Compute(len(self.kernels) - 1, slots)

    def _compute(self, kind: str, roles: Sequence[str], regions: Sequence[Region], **params: object) -> None:
        accesses = [*[READ] * (len(roles) - 1), WRITE]
        self.actions.append(self.kernel(kind, [*zip(roles, accesses, regions, strict=True)], **params))

    def meter(self, start: int) -> None:
        """From that action on, keeps a sender from running more than WINDOW messages ahead of a receiver."""
        stream, self.actions = self.actions[start:], self.actions[:start]
        sent: Counter[int] = Counter()
        leave: list[Action] = []
        for action in stream:
            if isinstance(action, Send):
                sent[action.peer] += 1
                if sent[action.peer] > WINDOW:
                    self.actions.append(Receive(action.peer, ~action.step))
            # Leave follows the action after a receive, which lands the chunk.
            self.actions += action, *leave
            leave = []
            if isinstance(action, Receive) and action.step + WINDOW < self._received[action.peer]:
                leave = [Send(action.peer, ~(action.step + WINDOW), ())]
