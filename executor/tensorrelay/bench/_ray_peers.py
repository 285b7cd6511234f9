"""Ray's actors and Compiled Graphs as peers, and the dispatch benchmark's op as a Ray user would write it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.dag.input_node import InputNode
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorrelay.bench._measure import check

GRAPH_OPS = 100
_BUFFER_BYTES = 8 << 10
"""Room for any message here. At Ray's 1 MB, a graph of 100 edges takes gigabytes, and seconds to compile."""
_PATIENCE_SECONDS = 600
"""Ray gives a run of a Compiled Graph 10 s, which long tasks on a busy machine can pass."""


@contextmanager
def actors_on(kind: type, nodes: Iterable[str]) -> Iterator[list[Any]]:
    """One for each of Ray's ids in `nodes`."""
    remote: Any = ray.remote(num_cpus=0)(kind)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
    actors = [remote.options(scheduling_strategy=place).remote() for place in places]
    try:
        ray.get([actor.__ray_ready__.remote() for actor in actors])
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


@contextmanager
def compiled(output: Any) -> Iterator[Any]:
    """A Compiled Graph polls for input, so it should exist only while it is being timed."""
    graph = output.experimental_compile(_submit_timeout=_PATIENCE_SECONDS, _buffer_size_bytes=_BUFFER_BYTES)
    try:
        yield graph
    finally:
        graph.teardown()


def pipelined(graph: Any, runs: int) -> tuple[float, Any]:
    """The seconds of that many runs with the next always queued, and the last one's result."""
    began = time.perf_counter()
    running = graph.execute(0)
    for _ in range(runs - 1):
        queued = graph.execute(0)
        ray.get(running, timeout=_PATIENCE_SECONDS)
        running = queued
    result = ray.get(running, timeout=_PATIENCE_SECONDS)
    return time.perf_counter() - began, result


class _Adder:
    """Its tensors stay in the actor, as Tensorrelay's do, and only a token travels."""

    def __init__(self, step: NDArray[np.float32]) -> None:
        self._step = step
        self._total = np.zeros_like(step)

    def add(self, token: int = 0) -> int:
        np.add(self._total, self._step, out=self._total)
        return token + 1

    def take(self) -> NDArray[np.float32]:
        total, self._total = self._total, np.zeros_like(self._step)
        return total


class RayPeers:
    """Needs a running Ray. Its actors end when it is dropped."""

    def __init__(self, step: NDArray[np.float32]) -> None:
        self._step = step
        adder: Any = ray.remote(num_cpus=0)(_Adder)
        self._actor, self._graph_actor = adder.remote(step), adder.remote(step)

    def _check_calls(self, ops: int) -> None:
        check(np.array_equal(ray.get(self._actor.take.remote()), self._step * ops), "Ray's actor")

    def chain(self, ops: int) -> float:
        """Seconds an op, when each is a call that takes the last call's ObjectRef."""
        began = time.perf_counter()
        token: Any = 0
        for _ in range(ops):
            token = self._actor.add.remote(token)
        ray.get(token)
        took = time.perf_counter() - began
        self._check_calls(ops)
        return took / ops

    def graph_chain(self, ops: int) -> float:
        """Seconds an op in a Compiled Graph of GRAPH_OPS, with the next run always queued."""
        with InputNode() as node:
            for _ in range(GRAPH_OPS):
                node = self._graph_actor.add.bind(node)
        runs = max(1, ops // GRAPH_OPS)
        with compiled(node) as graph:
            pipelined(graph, 1)
            took, _ = pipelined(graph, runs)
        total = ray.get(self._graph_actor.take.remote())
        check(np.array_equal(total, self._step * (runs + 1) * GRAPH_OPS), "Ray's Compiled Graph")
        return took / (runs * GRAPH_OPS)
