"""Carries out what a routine asks for. Among GPUs its tensors' data stays on the devices."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.runtime import direct
from tensorrelay_workers.runtime.meeting import Meeting
from tensorrelay_workers.runtime.mover import Kernel, Mover, run_kernel
from tensorrelay_workers.runtime.paths import Paths
from tensorrelay_workers.runtime.schedule import Action, Compute, Land, Pack, Receive, Send, Swapped


class RoutinePeers:
    """A `schedule.Peers`."""

    def __init__(
        self,
        mover: Mover,
        members: Sequence[int],
        blocks: Mapping[int, Block],
        kernels: Sequence[Kernel],
        tag: int,
        paths: Paths,
        meeting: Meeting | None,
    ) -> None:
        """Without a meeting, everything goes through the host."""
        self.rank, self.size = members.index(mover.worker), len(members)
        self._others = [(self.rank + shift) % self.size for shift in range(1, self.size)]
        self._mover = mover
        self._members = members
        self._blocks = blocks
        self._kernels = kernels
        self._tag = tag
        self._paths = paths
        self._meeting = meeting
        self._step = 0
        """Step 0 is that of the round along the tree."""

    def download(self, regions: Sequence[Region]) -> Generator[Any, None, list[NDArray[Any]]]:
        backend = self._mover.backend
        arrays = [backend.download(self._blocks[slot], layout) for slot, layout in regions]
        if backend.asynchronous:
            yield from self._mover.fence()
        return arrays

    def upload(self, region: Region, values: NDArray[Any]) -> None:
        self._mover.backend.upload(self._blocks[region.slot], region.layout, values)

    def copy(self, dst: Region, src: Region) -> None:
        if dst.layout.size:
            self._mover.backend.copy(self._blocks[dst.slot], dst.layout, self._blocks[src.slot], src.layout)

    def launch(self, kernel: Compute, *scalars: Any) -> Iterator[Any]:
        return run_kernel(self._kernels, kernel, self._blocks, scalars)

    def swap(self, outgoing: Sequence[NDArray[Any]]) -> Generator[Any, None, Swapped]:
        """A rank's vector is the item of its number, and its counts that of the complement."""
        items, rank, ranks = self._mover.items, self.rank, range(self.size)
        self._step += 1
        items.clear()
        items[~rank] = np.array([*map(len, outgoing)], np.int64)
        for peer in self._others:
            items[rank] = outgoing[peer]
            yield from self._run([Send(peer, self._step, (~rank, rank) if outgoing[peer].size else (~rank,))])
        items[rank] = own = outgoing[rank]
        yield from self._run([Receive(peer, self._step) for peer in self._others])
        vectors = [items.pop(peer, own[:0]).view(own.dtype) for peer in ranks]
        return Swapped(vectors, np.array([items.pop(~peer).view(np.int64) for peer in ranks]))

    def exchange(self, outgoing: Sequence[Region], incoming: Sequence[Region]) -> Iterator[Any]:
        # The ranks commit each time, since their workers run other ops between two exchanges.
        if self._meeting is not None and (path := (yield from self._paths.convene(self._meeting))):
            sent, received = (
                {self._members[peer]: regions[peer] for peer in self._others}
                for regions in (outgoing, incoming)
            )
            yield from direct.run(self._meeting, path, direct.groups_of(sent, received), self._blocks)
        else:
            yield from self._through_host(outgoing, incoming)

    def _through_host(self, outgoing: Sequence[Region], incoming: Sequence[Region]) -> Iterator[Any]:
        """An empty message goes too, so that no rank runs ahead. An item has its receiver's number."""
        self._step += 1
        packed = [peer for peer in self._others if outgoing[peer].layout.size]
        actions: list[Action] = [Pack(peer, outgoing[peer]) for peer in packed]
        actions += (Send(peer, self._step, (peer,) if peer in packed else ()) for peer in self._others)
        for peer in reversed(self._others):
            lands = [Land(self.rank, incoming[peer])] if incoming[peer].layout.size else []
            actions += Receive(peer, self._step, brief=bool(lands)), *lands
        yield from self._run(actions)
        self._mover.items.clear()

    def _run(self, actions: Sequence[Action]) -> Iterator[Any]:
        return self._mover.run(actions, self._members, self._blocks, (), self._tag)
