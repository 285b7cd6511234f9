"""A template on a GPU: each run of kernels is one graph, in which only what has changed is updated."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Sequence

from tensorrelay_workers.backends.base import Placed
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.graphs import Graph
from tensorrelay_workers.backends.relocation import Recorded
from tensorrelay_workers.backends.trace import Call
from tensorrelay_workers.protocol.collective import Wiring
from tensorrelay_workers.protocol.replay import Hop, Stretch


class CudaExpress:
    def __init__(self, device: Device, stages: Sequence[Placed | Hop | None]) -> None:
        self.takes: Sequence[bool] = [isinstance(stage, Placed) for stage in stages]
        self._device = device
        self._placed = {at: stage for at, stage in enumerate(stages) if isinstance(stage, Placed)}
        runs = (
            [*run] for takes, run in itertools.groupby(range(len(stages)), self.takes.__getitem__) if takes
        )
        self._runs = {run[0]: range(run[0], run[-1] + 1) for run in runs}
        self._graphs: dict[int, tuple[Graph, dict[int, int]]] = {}
        """By its first stage: a graph, and the first node of each of its stages."""
        self._users: defaultdict[int, set[int]] = defaultdict(set)
        for at, stage in self._placed.items():
            for address in stage.recorded.addresses:
                self._users[stage.places[address.operand]].add(at)
        self._addresses: Sequence[int] = ()
        self._stale: set[int] = set()

    def move(self, addresses: Sequence[int]) -> None:
        for place, (old, new) in enumerate(zip(self._addresses, addresses, strict=False)):
            if old != new:
                self._stale |= self._users[place]
        self._addresses = addresses

    def rebind(self, stage: int, recorded: Recorded) -> bool:
        if is_like := self._placed[stage].recorded.is_like(recorded):
            self._placed[stage] = self._placed[stage]._replace(recorded=recorded)
            self._stale.add(stage)
        return bool(is_like)

    def run(self, stretch: Stretch, wiring: Wiring | None) -> bytes:
        stages = self._runs.get(stretch.at)
        if stages is not None and stages.stop <= stretch.stop:
            try:
                self._launch(stages)
            except self._device.errors:  # Launched one by one, the kernels show whose fault it is.
                del self._runs[stretch.at]
            else:
                stretch.at = stages.stop
        return b""

    def take_seconds(self) -> list[float]:
        return [0.0] * len(self.takes)

    def _launch(self, stages: range) -> None:
        stale = self._stale.intersection(stages) if self._stale else ()
        self._device.activate()
        graph, nodes = self._graphs.get(stages.start) or (None, {})
        if graph is None or not all(
            graph.update(node, call)
            for stage in stale
            for node, call in enumerate(self._calls(stage), nodes[stage])
        ):
            calls = [*map(self._calls, stages)]
            graph = Graph(self._device)
            for call in itertools.chain(*calls):
                graph.add(call)
            graph.instantiate()
            firsts = itertools.accumulate(map(len, calls), initial=0)
            self._graphs[stages.start] = graph, dict(zip(stages, firsts, strict=False))
        self._stale.difference_update(stale)
        graph.launch()

    def _calls(self, stage: int) -> list[Call]:
        recorded, places = self._placed[stage]
        words = [array("Q", call.arguments) for call in recorded.calls]
        for call, word, operand, offset in recorded.addresses:
            words[call][word] = self._addresses[places[operand]] + offset
        return [
            call._replace(arguments=own.tobytes()) for call, own in zip(recorded.calls, words, strict=True)
        ]
