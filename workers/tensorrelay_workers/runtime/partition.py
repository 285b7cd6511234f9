"""The exchange in a sample sort. The hosts find the boundaries from samples, and the runs move in rounds."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from tensorrelay_workers.backends.library.ordering import sort_keys
from tensorrelay_workers.protocol.collective import Partition
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.runtime.routing import Array, Steps, bits_of, deal, stretches
from tensorrelay_workers.runtime.schedule import Peers, Schedule

SAMPLES = 32
"""Keys that a rank offers for each boundary in a round of the search, on average."""


class Partitioner:
    """One rank. `protocol.collective.Partition` has the operands."""

    def __init__(self, schedule: Schedule) -> None:
        self._partition = Partition(*schedule.params["partition"])
        self._dtype = schedule.operands[0].layout.dtype
        self._operands = [*map(bits_of, schedule.operands)]
        self._rooms = [self._room_for(schedule, each.layout) for each in self._operands]

    def _room_for(self, schedule: Schedule, layout: Layout) -> Region | None:
        """Scratch memory for a round, if the lines are not contiguous."""
        if layout.shape[-1] <= 1 or layout.strides[-1] == 1:
            return None
        return schedule.temporary(
            layout.dtype, (min(layout.shape[-1], schedule.size * self._partition.batch),)
        )

    def run(self, peers: Peers) -> Steps:
        *lines, _ = self._operands[0].layout.shape
        for line in np.ndindex(*lines):
            vectors = [_line(each, line) for each in self._operands]
            cuts = yield from self._cuts(peers, vectors[0])
            for at in range(0, len(vectors), 2):
                yield from self._move(peers, vectors[at : at + 2], self._rooms[at : at + 2], cuts)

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
            offers, _ = yield from peers.swap([np.concatenate(own)] * size)
            samples = [np.split(offer, counts[:-1, rank].cumsum()) for rank, offer in enumerate(offers)]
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

    def _move(
        self, peers: Peers, vectors: Sequence[Region], rooms: Sequence[Region | None], cuts: Array
    ) -> Steps:
        """`vectors` are a run and what receives the rank's share."""
        (run, received), (run_room, received_room) = vectors, rooms
        counts, rank, batch = np.diff(cuts, axis=0).T, peers.rank, self._partition.batch
        starts = counts[:, rank].cumsum() - counts[:, rank]
        for done in range(0, int(counts.max()), batch):
            moved = np.clip(counts - done, 0, batch)
            leaving = stretches(run, cuts[:-1, rank] + done, moved[rank])
            arriving = stretches(received, starts + done, moved[:, rank])
            outgoing = leaving if run_room is None else _packed(run_room, moved[rank])
            incoming = arriving if received_room is None else _packed(received_room, moved[:, rank])
            for dst, src in zip(outgoing, leaving, strict=True) if run_room else ():
                peers.copy(dst, src)
            yield from deal(peers, moved, outgoing, incoming)
            for dst, src in zip(arriving, incoming, strict=True) if received_room else ():
                peers.copy(dst, src)


def _packed(room: Region, counts: Array) -> list[Region]:
    return stretches(room, counts.cumsum() - counts, counts)


def _line(region: Region, line: Sequence[int]) -> Region:
    layout = region.layout.cut(tuple((at, at + 1) for at in line))
    return region.viewed(layout._replace(shape=layout.shape[-1:], strides=layout.strides[-1:]))


def _every(vector: Region, first: int, step: int, count: int) -> Region:
    dtype, _, (stride,), offset, capacity = vector.layout
    return vector.viewed(Layout(dtype, (count,), (stride * step,), offset + first * stride, capacity))
