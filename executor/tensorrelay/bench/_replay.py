"""What a replayed op costs, and what it costs to pass a tensor from one worker to another."""

import importlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.dag.input_node import InputNode

import tensorrelay as tr
from tensorrelay.bench import _bare_socket
from tensorrelay.bench._hardware import alive_nodes, nodes
from tensorrelay.bench._measure import (
    Report,
    Row,
    check,
    each,
    faster,
    interleaved,
    placement,
    seconds,
    within,
)
from tensorrelay.bench._ray_peers import GRAPH_OPS, actors_on, compiled, pipelined

PEERS = ()

# 1 KiB of small whole numbers, whose sums are exact in float32.
_STEP = np.arange(256, dtype=np.float32) % 4
# Of a sample. Slower contenders do fewer, so that every sample lasts about as long.
_ITERATIONS, _ROUND_TRIPS, _COPIES = 10_000, 2000, 8
_MIB = 64
_OP_TARGETS = {"cpu": 4, "cuda": 3}


def run(*, address: str | None, device: str, repeats: int) -> Report:
    # This one keeps Ray up. With more workers than nodes, two must share one.
    with (
        tr.Executor(1, device="cpu", address=address),
        tr.Executor(len(alive_nodes()) + 1, device=device) as ex,
    ):
        rows, notes = [_op(ex, repeats)], ["NumPy, CuPy and the plain copy run inside a worker's process."]
        for near, pair in _pairs(ex):
            where = "on a node" if near else "on two nodes"
            with actors_on(_Relay, [ex.workers[worker].node for worker in pair]) as actors:
                rows += _hops(ex, pair, actors, f"1 KiB hop between workers {where}", near, repeats)
                rows += _bulk(ex, pair, actors, f"{_MIB} MiB between workers {where}", near, repeats)
        if ex.workers[0].device != "cpu":
            notes.append("Ray's peers pass host arrays, and the targets for hops and copies are for the CPU.")
        return Report("replay", {**placement(ex), "repeats": repeats}, rows, nodes=nodes(ex), notes=notes)


def _pairs(ex: tr.Executor) -> Iterator[tuple[bool, tuple[int, int]]]:
    """Two workers that share a node, and two that do not if there are any."""
    for near in True, False:
        pairs = itertools.combinations(ex.workers, 2)
        found = ((near, (one.index, other.index)) for one, other in pairs if (one.node == other.node) == near)
        yield from itertools.islice(found, 1)


def _op(ex: tr.Executor, repeats: int) -> Row:
    total, step = ex.zeros(_STEP.shape, dtype=_STEP.dtype), ex.create_dn_tensor(_STEP)
    with ex.capture() as graph:
        for _ in range(GRAPH_OPS):
            ex.tensor_op("add", total, step, total)

    def sample(name: str, ops: int, measure: Callable[[], float]) -> float:
        ex.memset(total, 0).result()
        taken = measure()
        check(np.array_equal(ex.read(total).result(), _STEP * ops), name)
        return taken / ops

    def ours() -> float:
        return seconds(lambda: graph.replay(times=_ITERATIONS).result())

    def theirs() -> float:
        return float(ex.call(_add_in_process, total, step, 10 * _ITERATIONS, writes=[total]).result())

    device = ex.workers[0].device
    peer = "NumPy in the same process" if device == "cpu" else "CuPy in the same process"
    times = interleaved(
        {
            "ours": lambda: sample("The replayed op", GRAPH_OPS * _ITERATIONS, ours),
            "theirs": lambda: sample(peer, 10 * _ITERATIONS, theirs),
        },
        repeats,
    )
    return faster("Replayed 1 KiB op", "us", times["ours"], peer, times["theirs"], _OP_TARGETS[device])


def _drain(array: Any) -> None:
    if not isinstance(array, np.ndarray):
        importlib.import_module("cupy").cuda.get_current_stream().synchronize()


def _add_in_process(total: Any, step: Any, ops: int) -> float:
    began = time.perf_counter()
    for _ in range(ops):
        total += step
    _drain(total)
    return time.perf_counter() - began


def _copy_in_process(target: Any, source: Any, copies: int) -> float:
    began = time.perf_counter()
    for _ in range(copies):
        target[...] = source
    _drain(target)
    return (time.perf_counter() - began) / copies


class _Relay(_bare_socket.SocketEnd):
    """A Ray actor that holds an array, and can pass it on."""

    def bump(self, array: NDArray[np.float32]) -> NDArray[np.float32]:
        self._held = array + _STEP
        return self._held

    def receive(self, array: NDArray[Any]) -> None:
        np.copyto(self._held, array)


def _hops(
    ex: tr.Executor, pair: Sequence[int], actors: Sequence[Any], work: str, near: bool, repeats: int
) -> list[Row]:
    """A tensor goes back and forth, and each side adds to it, so that no hop can start early."""
    balls = [ex.zeros(_STEP.shape, dtype=_STEP.dtype, on=worker) for worker in pair]
    steps = [ex.create_dn_tensor(_STEP, on=worker) for worker in pair]

    def round_trip() -> None:
        for side in 1, 0:
            ex.memcpy(balls[side], balls[1 - side])
            ex.tensor_op("add", balls[side], steps[side], balls[side])

    with ex.capture() as graph:
        round_trip()

    def ours(trips: int, play: Callable[[], object]) -> float:
        ex.memset(balls[0], 0).result()
        taken = seconds(play)
        check(np.array_equal(ex.read(balls[0]).result(), _STEP * 2 * trips), work)
        return taken / (2 * trips)

    def finish(_: object) -> None:
        balls[0].token.result()

    few = max(_ROUND_TRIPS // 20, 1)
    times = interleaved(
        {
            "replayed": lambda: ours(_ROUND_TRIPS, lambda: graph.replay(times=_ROUND_TRIPS).result()),
            "streamed": lambda: ours(_ROUND_TRIPS, lambda: each(round_trip, _ROUND_TRIPS, finish)),
            "graph": lambda: _graph_hop(actors, max(_ROUND_TRIPS // 200, 1)),
            "actors": lambda: _actor_hop(actors, 2 * few),
        },
        repeats,
    )
    replayed, streamed = (None, None) if ex.workers[0].device != "cpu" else (5, None) if near else (None, 8)
    return [
        faster(f"{work}, replayed", "us", times["replayed"], "Ray Compiled Graph", times["graph"], replayed),
        faster(f"{work}, streamed", "us", times["streamed"], "Ray actors", times["actors"], streamed),
    ]


def _graph_hop(actors: Sequence[Any], runs: int) -> float:
    ray.get(actors[0].hold.remote(np.zeros_like(_STEP)))
    with InputNode() as begin:
        ball = actors[0].held.bind(begin)
        for hop in range(GRAPH_OPS):
            ball = actors[(hop + 1) % 2].bump.bind(ball)
    with compiled(ball) as graph:
        pipelined(graph, 1)
        taken, last = pipelined(graph, runs)
        right = np.array_equal(last, _STEP * GRAPH_OPS * (runs + 1))
        del last  # It is a view of the graph's channel, which cannot close under it.
    check(right, "Ray's Compiled Graph")
    return taken / (GRAPH_OPS * runs)


def _actor_hop(actors: Sequence[Any], hops: int) -> float:
    ball: Any = np.zeros_like(_STEP)
    began = time.perf_counter()
    for hop in range(hops):
        ball = actors[hop % 2].bump.remote(ball)
    last = ray.get(ball)
    taken = time.perf_counter() - began
    check(np.array_equal(last, _STEP * hops), "Ray's actors")
    return taken / hops


def _bulk(
    ex: tr.Executor, pair: Sequence[int], actors: Sequence[Any], work: str, near: bool, repeats: int
) -> list[Row]:
    host = np.random.default_rng(0).random(_MIB << 18, np.float32)
    source = ex.create_dn_tensor(host, on=pair[0])
    beside, target = (ex.zeros(host.shape, dtype=host.dtype, on=worker) for worker in pair)
    with ex.capture() as graph:
        ex.memcpy(target, source)

    def sample(name: str, into: tr.DenseTensor, measure: Callable[[], float]) -> Callable[[], float]:
        def checked() -> float:
            ex.memset(into, 0).result()
            taken = measure()
            check(np.array_equal(ex.read(into).result(), host), name)
            return taken

        return checked

    def plain() -> float:
        return float(ex.call(_copy_in_process, beside, source, _COPIES, writes=[beside]).result())

    def streamed() -> float:
        return each(lambda: ex.memcpy(target, source), _COPIES, tr.Token.result)

    def replayed() -> float:
        return seconds(lambda: graph.replay(times=_COPIES).result()) / _COPIES

    sender, receiver = actors
    ray.get(sender.hold.remote(host))

    def by_actors() -> float:
        ray.get(receiver.hold.remote(np.zeros_like(host)))
        taken = each(lambda: receiver.receive.remote(sender.held.remote()), _COPIES, ray.get)
        check(np.array_equal(ray.get(receiver.held.remote()), host), "Ray's actors")
        return taken

    floor, most, least = "Plain copy", 2.5 if near else None, sample("The plain copy", beside, plain)
    if not near and _bare_socket.is_allowed():
        floor, most, least = "Bare TCP socket", 1.5, lambda: _bare_socket.copy_seconds(actors, host, _COPIES)
    times = interleaved(
        {
            "streamed": sample(work, target, streamed),
            "replayed": sample(work, target, replayed),
            "floor": least,
            "actors": by_actors,
        },
        repeats,
    )
    most = most if ex.workers[0].device == "cpu" else None
    return [
        within(f"{work}, streamed", "ms", times["streamed"], floor, times["floor"], most),
        within(f"{work}, replayed", "ms", times["replayed"], floor, times["floor"], most),
        faster(f"{work}, streamed", "ms", times["streamed"], "Ray actors", times["actors"]),
    ]
