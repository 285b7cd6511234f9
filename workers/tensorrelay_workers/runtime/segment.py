"""Consecutive ops of a template, laid out so that they run with no engine between them.

A buffer that begins and ends within a segment is *internal*. It never enters the store, and shares a block
with others of its size, unless the segment stops while it is alive. Every other buffer is *bound*.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from tensorrelay_workers.backends.base import Backend, Block, Placed
from tensorrelay_workers.engine.op import Step
from tensorrelay_workers.memory.store import Store
from tensorrelay_workers.protocol.replay import Express, Hop
from tensorrelay_workers.protocol.signature import READ
from tensorrelay_workers.protocol.template import Row
from tensorrelay_workers.runtime.legs import Launching, Legs, Passing

SMALL_BYTES = 1 << 20
"""A larger buffer takes memory no earlier than it would op by op: its first write begins a segment."""

_NEVER = 1 << 62
_pack: Callable[[Any], bytes] = msgpack.Packer().pack


@dataclass(slots=True)
class _Buffer:
    slot: int
    """Among the run's ids. A collective's scratch memory has the complement of its op's offset."""
    nbytes: int
    first: int
    last: int
    """Rows that use it."""
    is_read: bool = False
    is_covered: bool = False
    """By its first op."""
    freed: int = _NEVER
    place: int = 0
    """Among the blocks."""


class Leg(NamedTuple):
    work: Launching | Passing
    row: int
    offset: int
    places: Sequence[int]
    """The blocks of the op's operands, and last of its scratch memory."""
    args: Sequence[int]


class Segment:
    def __init__(self, rows: Sequence[Row], steps: Sequence[Step | None], start: int) -> None:
        """`start` is the position of the first row in its template. A row with no step frees a buffer."""
        self.start, self.stop = start, start + len(rows)
        self.steps = {step for step in steps if step is not None}
        self.legs: list[Leg] = []
        self.express: Express | None = None
        self.meets_hop: Sequence[bool] = ()
        """For each leg, whether the native loop comes to a message from there."""
        self.is_recorded = False
        self.uses = 0
        self._keys: list[bytes] = []
        self._packed: bytes | None = None
        self._arena = 0
        buffers = _buffers(rows, steps, start)
        self._internal = [each for each in buffers.values() if _is_internal(each)]
        self._bound = [each for each in buffers.values() if not _is_internal(each)]
        for place, buffer in enumerate(self._bound):
            buffer.place = place
        self._sizes = _share(self._internal, len(self._bound))
        self._arena_place = len(self._bound) + len(self._sizes)
        self._windows: list[tuple[int, int]] = []
        """Their places follow the arena's. Each is its block's place, and the position of its shift."""
        self.first_legs, self.launches = [0], [0]
        """Running totals by row."""
        for at, (row, step) in enumerate(zip(rows, steps, strict=True), start):
            if step is not None:
                own = legs_of(step)
                places = [buffers[slot].place for slot in _slots(row, step)]
                places.append(buffers[~row.offset].place if own.scratch else 0)
                args = row.args[: len(row.args) - step.windows.shifts]
                for position, shift in step.windows.operands:
                    self._windows.append((places[position], row.args[len(args) + shift]))
                    places[position] = self._arena_place + len(self._windows)
                self.legs += (Leg(work, at, row.offset, places, args) for work in own.legs)
            self.first_legs.append(len(self.legs))
            self.launches.append(self.launches[-1] + (own.launches if step else 0))
        self.receives = {
            (leg.offset, work.worker, work.step): at
            for at, leg in enumerate(self.legs)
            if type(work := leg.work) is Passing and not work.sends
        }
        """The position of each leg that waits for a message."""
        self.has_hops = any(type(leg.work) is Passing for leg in self.legs)
        self.sent = [0, *itertools.accumulate(map(_sent_by, self.legs))]
        """A running total of bytes, by leg."""
        self._variable = [
            at for at, leg in enumerate(self.legs) if leg.args and getattr(leg.work, "is_own", False)
        ]

    def row_at(self, leg: int) -> int:
        """The first row that is not done once all legs before this one are."""
        return self.start + bisect.bisect_right(self.first_legs, leg) - 1

    # Scalars

    def record(self, backend: Backend, programs: Sequence[Any], worker: int, values: Sequence[Any]) -> None:
        self.express, self.is_recorded, self._arena = None, True, 0
        arena, legs = self._arena_place, list[Placed | Hop | None]()
        self._keys = [b""] * len(self.legs)
        for at, leg in enumerate(self.legs):
            if isinstance(work := leg.work, Passing):
                legs.append(_hop(leg, work))
                continue
            scalars = [values[position] for position in leg.args] if work.is_own else []
            key = self._keys[at] = _pack(scalars)
            recorded = work.kernel.relocatable and work.kernel.relocatable.record(scalars, key)
            if recorded and recorded.scratch <= SMALL_BYTES:
                self._arena = max(self._arena, recorded.scratch)
                legs.append(Placed(recorded, [*(leg.places[operand] for operand in work.operands), arena]))
            else:
                legs.append(None)
        meets_hop = False
        self.meets_hop = [
            meets_hop := each is not None and (meets_hop or type(each) is Hop) for each in legs[::-1]
        ][::-1]
        self.express = backend.recorder().relocatable(programs, legs, worker)

    def rebind(self, packed: bytes | None, values: Callable[[], Sequence[Any]]) -> None:
        """Gives the recorded kernels other scalars. It may leave the segment to be recorded anew."""
        if (
            self._variable
            and (express := self.express) is not None
            and (packed is None or packed != self._packed)
        ):
            given, self._packed = values(), None
            for at in self._variable:
                leg = self.legs[at]
                scalars = [given[position] for position in leg.args]
                if (key := _pack(scalars)) != self._keys[at] and express.takes[at]:
                    recorded = leg.work.kernel.relocatable.record(scalars, key)  # type: ignore[union-attr]
                    if not (recorded and recorded.scratch <= self._arena and express.rebind(at, recorded)):
                        self.express, self.is_recorded = None, False
                        return
                    self._keys[at] = key
        self._packed = packed

    # Memory

    def addresses(self, blocks: Sequence[Block], values: Callable[[], Sequence[Any]]) -> list[int]:
        """By place."""
        addresses = [block.address for block in blocks]
        if self._windows:
            given = values()
            addresses += [addresses[place] + given[shift] for place, shift in self._windows]
        return addresses

    def window(self, place: int, blocks: Sequence[Block], values: Sequence[Any]) -> Block:
        place, shift = self._windows[place - len(blocks)]
        return blocks[place].shifted(values[shift])

    def take(self, store: Store, ids: Sequence[int], first: int, row: int) -> "Memory | None":
        """The blocks for the rows from this one on. None if the ops should find out by themselves why not."""
        backend, stored = store.backend, store.blocks
        if store.copies and not store.copies.keys().isdisjoint(ids):
            return None
        store.using = ids
        memory = Memory([], [], row)
        blocks: list[Any] = memory.blocks
        try:
            for buffer in self._bound:
                block = stored.get(ids[buffer.slot])
                if block is None and buffer.last >= row:
                    if buffer.is_read or buffer.first < row:
                        raise LookupError
                    block = stored[ids[buffer.slot]] = backend.allocate(buffer.nbytes)
                    memory.fresh.append(buffer)
                    if not buffer.is_covered:
                        backend.clear(block)
                blocks.append(block or _NO_BLOCK)
            alive = {}
            for buffer in self._internal:
                if buffer.slot >= 0 and row <= buffer.freed:
                    if (ids[buffer.slot] in stored) != (buffer.first < row):
                        raise LookupError
                    if buffer.first < row:
                        alive[buffer.place] = ids[buffer.slot]
            for place, nbytes in enumerate(self._sizes, len(blocks)):
                blocks.append(_NO_BLOCK if place in alive else backend.allocate(nbytes))
            blocks.append(backend.allocate(self._arena) if self._arena else _NO_BLOCK)
        except Exception:
            for block in blocks[len(self._bound) :]:
                if block is not _NO_BLOCK:
                    backend.free(block)
            for buffer in memory.fresh:
                store.free(ids[buffer.slot])
            return None
        for place, buffer_id in alive.items():
            blocks[place] = stored.pop(buffer_id)
        return memory

    def give_back(
        self, store: Store, ids: Sequence[int], first: int, memory: "Memory", row: int, is_midway: bool
    ) -> list[int]:
        """Leaves the store as if the rows before this one had run by themselves.

        Gives the buffers that have their memory from an op that is midway.
        """
        blocks: list[Block | None] = [*memory.blocks]
        begun, own = row + is_midway, []
        if row < self.stop:
            for buffer in self._internal:
                if buffer.first < begun and row <= buffer.freed:
                    buffer_id = ids[buffer.slot] if buffer.slot >= 0 else -(first + ~buffer.slot)
                    store.blocks[buffer_id], blocks[buffer.place] = memory.blocks[buffer.place], None
                    own += [buffer_id] * (buffer.first == row and buffer.slot >= 0)
            for buffer in memory.fresh:
                if buffer.first >= begun:
                    store.free(ids[buffer.slot])
                elif buffer.first == row:
                    own.append(ids[buffer.slot])
        # Last in, first out: a pool then gives the next run the same addresses.
        for block in reversed(blocks[len(self._bound) :]):
            if block is not None and block is not _NO_BLOCK:
                store.backend.free(block)
        for buffer in self._bound:
            if memory.row <= buffer.freed < row:
                store.free(ids[buffer.slot])
        return own


class Memory(NamedTuple):
    blocks: list[Block]
    fresh: list[_Buffer]
    """The bound buffers that had none."""
    row: int


_NO_BLOCK = Block(0, 0, None)


def legs_of(step: Step) -> Legs:
    if step.legs is None:
        assert step.lower is not None
        step.legs = step.lower()
    legs: Legs = step.legs
    return legs


def begins_segment(row: Row, step: Step, seen: set[int]) -> bool:
    """Whether it may give a large buffer its memory. `seen` has the slots that earlier rows use."""
    pairs = zip(_slots(row, step), legs_of(step).operands, step.sizes, strict=True)
    return any(
        nbytes > SMALL_BYTES and slot not in seen and not operand.access & READ
        for slot, operand, nbytes in pairs
    )


def _slots(row: Row, step: Step) -> Sequence[int]:
    """Of each operand."""
    return [row.slots[at] for at in step.slots] if step.is_collective else row.slots


def _buffers(rows: Sequence[Row], steps: Sequence[Step | None], start: int) -> dict[int, _Buffer]:
    buffers: dict[int, _Buffer] = {}
    for at, (row, step) in enumerate(zip(rows, steps, strict=True), start):
        if step is None:
            buffers.setdefault(row.slots[0], _Buffer(row.slots[0], 0, at, -1)).freed = at
            continue
        own = legs_of(step)
        for slot, operand, nbytes in zip(_slots(row, step), own.operands, step.sizes, strict=True):
            buffer = buffers.setdefault(slot, _Buffer(slot, nbytes, at, at))
            buffer.last = at
            if buffer.first == at:
                buffer.is_read |= bool(operand.access & READ)
                buffer.is_covered |= operand.covers
        if own.scratch:
            buffers[~row.offset] = _Buffer(~row.offset, own.scratch, at, at, False, True, at)
    return buffers


def _is_internal(buffer: _Buffer) -> bool:
    is_small = buffer.nbytes <= SMALL_BYTES or buffer.slot < 0
    return buffer.freed != _NEVER and buffer.is_covered and not buffer.is_read and is_small


def _share(buffers: Sequence[_Buffer], first_place: int) -> list[int]:
    """Places buffers that are in the order of their first use, and says how large the blocks are."""
    sizes: list[int] = []
    tenants: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for buffer in buffers:
        own = tenants[buffer.nbytes]
        buffer.place = next(
            (place for place, freed in own.items() if freed < buffer.first), first_place + len(sizes)
        )
        sizes += [buffer.nbytes] * (buffer.place not in own)
        own[buffer.place] = buffer.freed
    return sizes


def _sent_by(leg: Leg) -> int:
    work = leg.work
    return (
        sum(region.layout.nbytes for region in work.regions)
        if isinstance(work, Passing) and work.sends
        else 0
    )


def _hop(leg: Leg, work: Passing) -> Hop | None:
    if not all(layout.is_contiguous for _, layout in work.regions):
        return None
    spans = [
        (item, layout.nbytes, layout.byte_offset)
        for item, (_, layout) in zip(work.items, work.regions, strict=True)
    ]
    return Hop(
        work.sends,
        work.worker,
        0,
        work.step,
        spans,
        leg.offset,
        [leg.places[slot] for slot, _ in work.regions],
    )
