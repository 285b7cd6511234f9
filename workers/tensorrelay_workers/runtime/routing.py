"""Collectives whose traffic depends on the data: gathers and scatters by index, and a sort's partition.

The ranks work in lockstep. In each round every rank sends every other one message, which may be empty, so
what is in flight stays bounded by the size of a round.
"""

import itertools
from collections.abc import Generator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.library.ordering import sort_keys
from tensorrelay_workers.protocol.collective import Partition, Route
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Box, Layout
from tensorrelay_workers.protocol.region import Region, batches
from tensorrelay_workers.protocol.signature import READ, WRITE
from tensorrelay_workers.runtime.schedule import Peers, Schedule

SAMPLES = 32
"""Keys that a rank offers for each boundary in a round of the search, on average."""

Array: TypeAlias = NDArray[Any]
Steps: TypeAlias = Generator[Any, None, None]


def _bits(region: Region) -> Region:
    return region.viewed(region.layout.bits)


def _typed(data: Array, dtype: Any, shape: Sequence[int]) -> Array:
    return np.reshape(data.view(dtype), shape)


class Router:
    """One rank of a gather or a scatter along a split axis. `protocol.collective.Route` has the operands."""

    def __init__(self, schedule: Schedule) -> None:
        self._route = route = Route(*schedule.params["route"])
        operands = list(schedule.operands)
        self._table = operands.pop(0) if schedule.rank in route.owners else None
        self._rows = _bits(operands[0]) if operands else None
        self._indices = operands[1:]
        self._picks = self._indices[0].layout.shape if operands else (0,)
        self._row_shape = schedule.operands[0].layout.shape[
            len(self._picks if self._table is None else route.extents) :
        ]
        self._dtype = DTYPES[schedule.operands[0].layout.bits.dtype]
        if self._table is not None:
            dtype = self._table.layout.dtype
            self._staged = schedule.temporary(dtype, (route.batch, *self._row_shape))
            self._staged_index = schedule.temporary("int64", (len(route.extents), route.batch))
            gathers = route.function == "gather"
            self._kernel = schedule.kernel(
                "library",
                [
                    ("x", READ if gathers else READ | WRITE, self._table),
                    ("out", WRITE, self._staged) if gathers else ("values", READ, self._staged),
                    ("index", READ, self._staged_index),
                ],
                function=f"batch_{route.function}",
            )

    def check(self, peers: Peers) -> Steps:
        """Raises for an index that is out of range, before any rank has written anything."""
        for region, size, label in zip(self._indices, self._route.extents, self._route.labels, strict=False):
            for box in batches(self._picks, self._route.batch) if label is not None else ():
                (index,) = yield from peers.download([region.viewed(region.layout.cut(box))])
                for value in int(index.min()), int(index.max()):
                    if not -size <= value < size:
                        raise IndexError(f"index {value} is out of range for axis {label} of size {size}")

    def run(self, peers: Peers) -> Steps:
        route = self._route
        boxes = itertools.chain(batches(self._picks, route.batch), itertools.repeat(None))
        # Rounds interleave the senders, yet of two writes to a row the later rank's must win.
        has_rivals = route.function == "scatter" and route.rounds > 1 and self._table is not None
        writers = np.zeros(self._own_extents if has_rivals else 0, np.min_scalar_type(peers.size)).reshape(-1)
        for box in itertools.islice(boxes, route.rounds):
            order, cuts, places = yield from self._by_owner(peers, box)
            requests = yield from peers.swap(np.split(places, cuts))
            wanted = [_typed(request, places.dtype, (-1,)) for request in requests]
            if route.function == "gather":
                yield from self._gather(peers, box, np.split(order, cuts), wanted)
            else:
                yield from self._scatter(peers, box, order, cuts, wanted, writers)

    @property
    def _own_extents(self) -> Sequence[int]:
        assert self._table is not None
        return self._table.layout.shape[: len(self._route.extents)]

    def _by_owner(self, peers: Peers, box: Box | None) -> Generator[Any, None, tuple[Array, Array, Array]]:
        """The order that groups a batch by owner, where the groups end, and each pick's place there."""
        route, bounds = self._route, np.array(self._route.bounds)
        lengths = np.diff(bounds)
        others = [extent for at, extent in enumerate(route.extents) if at != route.axis]
        dtype = np.int32 if int(lengths.max()) * np.prod(others, dtype=object) < 1 << 31 else np.int64
        if box is None:
            return np.empty(0, np.intp), np.zeros(peers.size - 1, np.intp), np.empty(0, dtype)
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
        return order, np.bincount(owners, minlength=peers.size).cumsum()[:-1], places[order].astype(dtype)

    def _stage(self, peers: Peers, places: Array) -> Region:
        """Puts the places where the kernel reads them, and gives the scratch memory for their rows."""
        index = np.array(np.unravel_index(places, self._own_extents), np.int64)
        peers.upload(self._staged_index.along(1, 0, len(places)), index)
        return _bits(self._staged.along(0, 0, len(places)))

    def _gather(
        self, peers: Peers, box: Box | None, asked: Sequence[Array], wanted: Sequence[Array]
    ) -> Steps:
        """`asked` has the positions in the batch that each rank was asked for."""
        replies = []
        for places in wanted:
            rows = np.empty((0, *self._row_shape), self._dtype)
            if len(places):
                staged = self._stage(peers, places)
                yield from peers.launch(self._kernel, len(places))
                rows = (yield from peers.download([staged]))[0].copy()
            replies.append(rows)
        parts = yield from peers.swap(replies)
        if box is not None and self._rows is not None:
            rows = np.empty((sum(map(len, asked)), *self._row_shape), self._dtype)
            for positions, part in zip(asked, parts, strict=True):
                rows[positions] = _typed(part, self._dtype, (len(positions), *self._row_shape))
            target = self._rows.viewed(self._rows.layout.cut(box))
            peers.upload(target, rows.reshape(target.layout.shape))

    def _scatter(
        self,
        peers: Peers,
        box: Box | None,
        order: Array,
        cuts: Array,
        wanted: Sequence[Array],
        writers: Array,
    ) -> Steps:
        rows = np.empty((0, *self._row_shape), self._dtype)
        if box is not None and self._rows is not None:
            (values,) = yield from peers.download([self._rows.viewed(self._rows.layout.cut(box))])
            rows = values.reshape(len(order), *self._row_shape)[order]
        parts = yield from peers.swap(np.split(rows, cuts))
        for precedence, rank in enumerate(self._route.senders):
            places = wanted[rank]
            rows = _typed(parts[rank], self._dtype, (len(places), *self._row_shape))
            if writers.size:
                wins = writers[places] <= precedence
                places, rows = places[wins], rows[wins]
                writers[places] = precedence
            if len(places):
                peers.upload(self._stage(peers, places), rows)
                yield from peers.launch(self._kernel, len(places))


class Partitioner:
    """One rank of the exchange in a sample sort. `protocol.collective.Partition` has the operands."""

    def __init__(self, schedule: Schedule) -> None:
        self._partition = Partition(*schedule.params["partition"])
        self._dtype = schedule.operands[0].layout.dtype
        self._operands = [*map(_bits, schedule.operands)]

    def run(self, peers: Peers) -> Steps:
        *lines, _ = self._operands[0].layout.shape
        for line in np.ndindex(*lines):
            vectors = [_line(each, line) for each in self._operands]
            cuts = yield from self._cuts(peers, vectors[0])
            for run, received in zip(vectors[::2], vectors[1::2], strict=True):
                yield from self._move(peers, run, received, cuts)

    def _cuts(self, peers: Peers, run: Region) -> Generator[Any, None, Array]:
        """`cuts[j, i]` is how many of rank i's keys go to the ranks before j.

        Each round samples what is still undecided at an even step. The place of a sample among all of them
        bounds its place among all keys, which narrows every rank's interval. Equal keys count in the order
        of their ranks, so the sort is stable, and the shares are exact however many keys are equal.
        """
        size, lengths = peers.size, np.array(self._partition.lengths)
        targets = np.concatenate([[0], lengths.cumsum()])
        low, high = np.zeros((size + 1, size), np.int64), np.tile(lengths, (size + 1, 1))
        high[targets == 0], low[targets == targets[-1]] = 0, lengths
        while undecided := np.flatnonzero((low != high).any(axis=1)).tolist():
            steps = [-(-int((high[j] - low[j]).sum()) // (SAMPLES * size)) for j in undecided]
            counts = (high - low)[undecided] // np.array(steps)[:, None]
            own = yield from peers.download(
                [
                    _every(run, int(low[j, peers.rank]) + step - 1, step, int(count))
                    for j, step, count in zip(undecided, steps, counts[:, peers.rank], strict=True)
                ]
            )
            offers = yield from peers.swap([np.concatenate(own)] * size)
            samples = [
                np.split(offer.view(run.layout.dtype), counts[:-1, rank].cumsum())
                for rank, offer in enumerate(offers)
            ]
            for at, (j, step) in enumerate(zip(undecided, steps, strict=True)):
                bits = np.concatenate([each[at] for each in samples])
                keys = sort_keys(np, bits, self._dtype, self._partition.descending)
                ranks = np.repeat(np.arange(size), counts[at])[np.argsort(keys, stable=True)]
                wanted = int(targets[j] - low[j].sum())
                surely = max(wanted - (size - 1) * (step - 1), 0) // step
                perhaps = np.bincount(ranks[: wanted // step], minlength=size)
                high[j] = np.minimum(high[j], low[j] + (perhaps + 1) * step - 1)
                low[j] += np.bincount(ranks[:surely], minlength=size) * step
        return low

    def _move(self, peers: Peers, run: Region, received: Region, cuts: Array) -> Steps:
        counts, rank, batch = np.diff(cuts, axis=0), peers.rank, self._partition.batch
        starts = (counts[rank].cumsum() - counts[rank]).tolist()
        for done in range(0, int(counts.max()), batch):
            leaving = yield from peers.download(
                [
                    _every(run, int(first) + done, 1, min(max(int(count) - done, 0), batch))
                    for first, count in zip(cuts[:-1, rank], counts[:, rank], strict=True)
                ]
            )
            for start, part in zip(starts, (yield from peers.swap(leaving)), strict=True):
                values = part.view(DTYPES[run.layout.dtype])
                peers.upload(_every(received, start + done, 1, len(values)), values)


def _line(region: Region, line: Sequence[int]) -> Region:
    layout = region.layout.cut(tuple((at, at + 1) for at in line))
    return region.viewed(layout._replace(shape=layout.shape[-1:], strides=layout.strides[-1:]))


def _every(vector: Region, first: int, step: int, count: int) -> Region:
    dtype, _, (stride,), offset, capacity = vector.layout
    return vector.viewed(Layout(dtype, (count,), (stride * step,), offset + first * stride, capacity))
