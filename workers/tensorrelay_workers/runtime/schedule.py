"""One worker's share of a collective, as a list of actions, and the means to write one down.

Data passes between workers as *items*: host copies of regions, under small numbers. A worker holds an item
until it packs or receives another of that number.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorrelay_workers.backends.staging import coincides, overlaps
from tensorrelay_workers.protocol.chain import INPUT, Link
from tensorrelay_workers.protocol.collective import COMBINERS
from tensorrelay_workers.protocol.layout import Layout, Shape, resized, row_major
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

SCRATCH = -1
WINDOW = 3
"""Chunks that a worker may have sent to a peer that has not taken them."""
_ALIGNMENT = 64


class Region(NamedTuple):
    slot: int
    """The position of the first operand in its buffer, or SCRATCH."""
    layout: Layout

    def along(self, axis: int, start: int, stop: int) -> "Region":
        shape, offset = self.layout.shape, self.layout.offset + start * self.layout.strides[axis]
        cut = resized(shape, axis, stop - start)
        return Region(self.slot, self.layout._replace(shape=cut, offset=offset))

    def split(self, axis: int, extents: Iterable[int]) -> list["Region"]:
        pieces, start = [], 0
        for extent in extents:
            pieces.append(self.along(axis, start, start + extent))
            start += extent
        return pieces

    def chunks(self, nbytes: int, axis: int = 0) -> Iterator["Region"]:
        """Boxes of at most `nbytes`, or one element. Regions of one shape and dtype are cut alike."""
        layout = self.layout
        if layout.size > 1 and layout.nbytes > nbytes:
            extent = layout.shape[axis]
            count = min(extent, math.ceil(extent / max(nbytes // (layout.nbytes // extent), 1)))
            for at in range(count):
                box = self.along(axis, at * extent // count, (at + 1) * extent // count)
                yield from box.chunks(nbytes, axis + 1)
        elif layout.size:
            yield self

    def dense(self, shape: Shape) -> "Region":
        """The start of a temporary, at a shape that is no larger."""
        return Region(self.slot, self.layout._replace(shape=shape, strides=row_major(shape)))

    def overlaps(self, other: "Region") -> bool:
        return overlaps(self._operand(), other._operand())

    def coincides(self, other: "Region") -> bool:
        return coincides(self._operand(), other._operand())

    def _operand(self) -> Operand:
        return Operand("", READ, self.slot, self.layout)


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
    """Counts the mail from one member to another: data up from 0, and leave to send more down from -1."""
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


Action = Pack | Land | Send | Receive | Compute


class Schedule:
    def __init__(self, signature: Signature, *, agreed: bool) -> None:
        self.agreed = agreed
        """Whether all members are known to have started, as within a replay. A small schedule then lands what
        it receives at once, and sends only what it has packed, so that each mail can be handled alone."""
        self.params = signature.params
        self.members: Sequence[int] = self.params["members"]
        self.rank: int = self.params["rank"]
        self.size = len(self.members)
        self.operands = [Region(operand.alias, operand.layout) for operand in signature.operands]
        self.actions: list[Action] = []
        self.kernels: list[Signature] = []
        self.scratch = 0
        """The bytes of all its temporaries, which are taken at the start so that it fails whole."""
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def temporary(self, dtype: str, shape: Shape) -> Region:
        layout = Layout.dense(dtype, shape)
        offset = -(-self.scratch // _ALIGNMENT) * _ALIGNMENT // layout.itemsize
        self.scratch = (offset + layout.size) * layout.itemsize
        return Region(SCRATCH, layout._replace(offset=offset, capacity=offset + layout.size))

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
        result = Link(COMBINERS[self.params["op"]], dtype, (0, 1), (dtype, dtype))
        links = (Link(INPUT, dtype), Link(INPUT, dtype), result)
        self._compute("chain", ("input", "input", "output"), (first, second, dst), links=links)

    def _compute(self, kind: str, roles: Sequence[str], regions: Sequence[Region], **params: object) -> None:
        slots = tuple(region.slot for region in regions)
        operands = (
            Operand(role, WRITE if role == roles[-1] else READ, slots.index(region.slot), region.layout)
            for role, region in zip(roles, regions, strict=True)
        )
        self.actions.append(Compute(len(self.kernels), slots))
        self.kernels.append(Signature(kind, tuple(operands), params))

    def meter(self, start: int) -> None:
        """From that action on, keeps a sender from running more than WINDOW mails ahead of a receiver."""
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
