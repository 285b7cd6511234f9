"""The dispatch benchmark's op, written as a Ray user would write it."""

import time
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.dag.input_node import InputNode

from tensorrelay.bench._measure import check

GRAPH_OPS = 100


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

    def call(self) -> Any:
        return self._actor.add.remote()

    def check_calls(self, ops: int) -> None:
        check(np.array_equal(ray.get(self._actor.take.remote()), self._step * ops), "Ray's actor")

    def chain(self, ops: int) -> float:
        """Seconds an op, when each is a call that takes the last call's ObjectRef."""
        began = time.perf_counter()
        token: Any = 0
        for _ in range(ops):
            token = self._actor.add.remote(token)
        ray.get(token)
        took = time.perf_counter() - began
        self.check_calls(ops)
        return took / ops

    def graph_chain(self, ops: int) -> float:
        """Seconds an op in a Compiled Graph of GRAPH_OPS, with the next run always queued."""
        # A compiled graph polls for input, so it exists only while it is being timed.
        with InputNode() as node:
            for _ in range(GRAPH_OPS):
                node = self._graph_actor.add.bind(node)
        graph = node.experimental_compile()
        runs = max(1, ops // GRAPH_OPS)
        try:
            ray.get(graph.execute(0))
            began = time.perf_counter()
            running = graph.execute(0)
            for _ in range(runs - 1):
                queued = graph.execute(0)
                ray.get(running)
                running = queued
            ray.get(running)
            took = time.perf_counter() - began
        finally:
            graph.teardown()
        total = ray.get(self._graph_actor.take.remote())
        check(np.array_equal(total, self._step * (runs + 1) * GRAPH_OPS), "Ray's Compiled Graph")
        return took / (runs * GRAPH_OPS)
