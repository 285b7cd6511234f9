"""Gathers and scatters by index along a split axis, whose traffic depends on the data.

The ranks work in lockstep rounds, so what is in flight stays bounded by the size of a round. The hosts work
out and swap the indices. The rows are only ever touched by kernels and by `Peers.exchange`, and so stay on
their devices.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.library.indexing import require_index
from tensorrelay_workers.protocol.collective import Route
from tensorrelay_workers.protocol.layout import Box, Shape
from tensorrelay_workers.protocol.region import Region, batches
from tensorrelay_workers.protocol.signature import READ, WRITE
from tensorrelay_workers.runtime.schedule import Compute, Peers, Schedule

Array: TypeAlias = NDArray[Any]
Steps: TypeAlias = Generator[Any, None, None]


def bits_of(region: Region) -> Region:
    return region.viewed(region.layout.bits)


def stretches(region: Region, starts: Array, counts: Array) -> list[Region]:
    """Along its first axis."""
    pairs = zip(starts.tolist(), counts.tolist(), strict=True)
    return [
        region.along(0, start, start + count) if count else region.along(0, 0, 0) for start, count in pairs
    ]


def deal(peers: Peers, counts: Array, outgoing: Sequence[Region], incoming: Sequence[Region]) -> Steps:
    """An exchange that includes the rank's own share. Every rank has the `counts` of each pair of ranks."""
    peers.copy(incoming[peers.rank], outgoing[peers.rank])
    if counts.sum() > counts.trace():
        yield from peers.exchange(outgoing, incoming)


class _Stage(NamedTuple):
    """Scratch memory for rows, and the kernel that moves them between there and their places in a tensor."""

    rows: Region
    indices: Region
    shape: Shape
    """Of the tensor's indexed axes."""
    kernel: Compute | None
    """None on a rank that has no such tensor."""

    def move(self, peers: Peers, places: Array, skipped: Array | None = None) -> Steps:
        """A place counts in C order. `skipped` marks the rows that a scatter leaves out."""
        if self.kernel is None or not len(places):
            return
        index = np.array(np.unravel_index(places, self.shape) if self.shape[1:] else [places], np.int64)
        if skipped is not None:
            index[0, skipped] = self.shape[0]
        peers.upload(self.indices.along(1, 0, len(places)), index)
        yield from peers.launch(self.kernel, len(places))


class Router:
    """One rank. `protocol.collective.Route` has the operands.

    A sender stages a batch of its rows grouped by owner, and an owner stages rows in the order of the
    senders.
    """

    def __init__(self, schedule: Schedule) -> None:
        self._route = route = Route(*schedule.params["route"])
        operands = list(schedule.operands)
        table = operands.pop(0) if schedule.rank in route.owners else None
        rows = bits_of(operands[0]) if operands else None
        self._indices = operands[1:]
        self._picks = self._indices[0].layout.shape if operands else (0,)
        self._gathers = route.function == "gather"
        self._precedence = [*route.senders, *sorted({*range(schedule.size)} - {*route.senders})]
        first = schedule.operands[0].layout
        row_shape = first.shape[len(self._picks if table is None else route.extents) :]
        room, batch = route.room * (table is not None), min(route.batch, math.prod(self._picks))
        # The two kernels take turns with it.
        index = schedule.temporary("int64", (max(len(route.extents) * room, len(self._picks) * batch),))

        def stage(tensor: Region | None, axes: int, count: int, function: str, **params: bool) -> _Stage:
            staged = schedule.temporary((tensor.layout if tensor else first).dtype, (count, *row_shape))
            places = index.dense((axes, count))
            if tensor is None or not count:
                return _Stage(bits_of(staged), places, (0,), None)
            uses = (
                [("x", READ, tensor), ("out", WRITE, staged)]
                if function == "gather"
                else [("x", READ | WRITE, tensor), ("values", READ, staged)]
            )
            kernel = schedule.kernel(
                "library", [*uses, ("index", READ, places)], function=f"batch_{function}", **params
            )
            return _Stage(bits_of(staged), places, tensor.layout.shape[:axes], kernel)

        self._as_owner = stage(table, len(route.extents), room, route.function)
        self._as_sender = (
            stage(rows, len(self._picks), batch, "scatter", distinct=True)
            if self._gathers
            else stage(rows, len(self._picks), batch, "gather")
        )

    def check(self, peers: Peers) -> Steps:
        """Raises for an index that is out of range, before any rank has written anything."""
        for region, size, label in zip(self._indices, self._route.extents, self._route.labels, strict=False):
            for box in batches(self._picks, self._route.batch) if label is not None else ():
                (index,) = yield from peers.download([region.viewed(region.layout.cut(box))])
                for value in int(index.min()), int(index.max()):
                    require_index(value, size, label)

    def run(self, peers: Peers) -> Steps:
        route, done = self._route, 0
        boxes = itertools.chain(batches(self._picks, route.batch), itertools.repeat(None))
        # Rounds interleave the senders, yet of two writes to a row the later rank's must win.
        has_rivals = route.function == "scatter" and route.rounds > 1
        writers = np.zeros(math.prod(self._as_owner.shape) * has_rivals, np.min_scalar_type(peers.size))
        for box in itertools.islice(boxes, route.rounds):
            order, places = yield from self._by_owner(peers, box)
            positions, done = order + done, done + len(order)
            requests, counts = yield from peers.swap(places)
            wanted = [requests[rank] for rank in self._precedence]
            if self._gathers:
                yield from self._gather(peers, counts, np.concatenate(wanted))
                yield from self._as_sender.move(peers, positions)
            else:
                yield from self._as_sender.move(peers, positions)
                losers = _overruled(writers, wanted) if writers.size else None
                yield from self._scatter(peers, counts, np.concatenate(wanted), losers)

    def _by_owner(self, peers: Peers, box: Box | None) -> Generator[Any, None, tuple[Array, list[Array]]]:
        """The order that groups a batch by owner, and for each owner the places there."""
        route, bounds = self._route, np.array(self._route.bounds)
        lengths = np.diff(bounds)
        others = [extent for at, extent in enumerate(route.extents) if at != route.axis]
        dtype = np.int32 if int(lengths.max()) * np.prod(others, dtype=object) < 1 << 31 else np.int64
        if box is None:
            return np.empty(0, np.intp), [np.empty(0, dtype)] * peers.size
        given = yield from peers.download([each.viewed(each.layout.cut(box)) for each in self._indices])
        indices = [
            each.astype(np.int64).ravel() % size for each, size in zip(given, route.extents, strict=True)
        ]
        shards = np.searchsorted(bounds, indices[route.axis], "right") - 1
        indices[route.axis] -= bounds[shards]
        places = indices[0]
        for at, index in enumerate(indices[1:], 1):
            places = places * (lengths[shards] if at == route.axis else route.extents[at]) + index
        owners = np.array(route.owners, np.min_scalar_type(peers.size))[shards]
        order = np.argsort(owners, stable=True)
        cuts = np.bincount(owners, minlength=peers.size).cumsum()[:-1]
        return order, np.split(places[order].astype(dtype), cuts)

    def _passes(self, rank: int, counts: Array) -> Iterator[tuple[slice, Array, list[Region], list[Region]]]:
        """Cuts a round so that no owner stages more than it has room for. With picks spread evenly, one does.

        Each pass is a slice of the owner's places, its own counts, and by peer the rows at this rank as a
        sender and as an owner.
        """
        room, ahead = self._route.room, np.empty_like(counts)
        ahead[self._precedence] = counts[self._precedence].cumsum(axis=0) - counts[self._precedence]
        starts = counts[rank].cumsum() - counts[rank]
        for first in range(0, int(counts.sum(axis=0).max()), room):
            before = np.clip(first - ahead, 0, counts)
            moved = np.clip(first + room - ahead, 0, counts) - before
            as_sender = stretches(self._as_sender.rows, starts + before[rank], moved[rank])
            as_owner = stretches(self._as_owner.rows, (ahead + before)[:, rank] - first, moved[:, rank])
            yield slice(first, first + room), moved, as_sender, as_owner

    def _gather(self, peers: Peers, counts: Array, places: Array) -> Steps:
        for part, moved, as_sender, as_owner in self._passes(peers.rank, counts):
            yield from self._as_owner.move(peers, places[part])
            yield from deal(peers, moved, as_owner, as_sender)

    def _scatter(self, peers: Peers, counts: Array, places: Array, losers: Array | None) -> Steps:
        for part, moved, as_sender, as_owner in self._passes(peers.rank, counts):
            yield from deal(peers, moved, as_sender, as_owner)
            yield from self._as_owner.move(peers, places[part], None if losers is None else losers[part])


def _overruled(writers: Array, wanted: Sequence[Array]) -> Array:
    """Marks the picks of rows that a later sender has written in an earlier round, and notes the others."""
    losers = []
    for precedence, places in enumerate(wanted):
        latest = writers[places]
        losers.append(latest > precedence)
        writers[places] = np.maximum(latest, precedence)
    return np.concatenate(losers)
