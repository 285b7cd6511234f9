"""Loops, transfers and jobs on one device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay.bench._gpu_ops import values
from tensorrelay.bench._gpu_systems import Ours, System, Torch
from tensorrelay.bench._measure import Row, check, faster, interleaved, seconds, within
from tensorrelay.bench._workloads import KMeansWork

_LAYERS, _BATCH, _WIDTH = 8, 64, 256
_FEATURES, _TOP = 384, 10

Sample = Callable[[], float]


def _timed(system: System, work: Callable[[], Any], count: int = 1) -> float:
    return seconds(lambda: system.wait(work())) / count


def _against(
    work: str, unit: str, samples: Mapping[str, Sample], repeats: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    times = interleaved(samples, repeats)
    ours = times.pop(Ours.name)
    return (faster(work, unit, ours, peer, theirs, targets.get(peer)) for peer, theirs in times.items())


def small_ops(
    systems: Sequence[System], steps: int, repeats: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    host = np.arange(256, dtype=np.float32) % 4

    def loop(x: Any) -> Any:
        y = x
        for step in range(steps):
            y = (x * 2 + y) * 0.5
            y[:1] = step
        return y

    def sample(system: System, x: Any) -> float:
        results = list[Any]()
        taken = _timed(system, lambda: results.append(loop(x)), 4 * steps)
        check(np.array_equal(system.get(results[0]), expected), f"{system.name}'s small ops")
        return taken

    expected = loop(host)
    samples = {system.name: partial(sample, system, system.put(host)) for system in systems}
    return _against("A plain loop of 1 KiB ops, an op", "us", samples, repeats, targets)


def perceptron(ours: Ours, torch: Torch, steps: int, repeats: int) -> Row:
    """Each step feeds the last one's output through all layers. Ours is a plain loop."""
    start = values((_BATCH, _WIDTH), "float32", 0)
    # So small that the steps draw together, and rounding does not grow.
    layers = [values((_WIDTH, _WIDTH), "float32", seed) / _WIDTH for seed in range(_LAYERS)]

    def stepper(system: System) -> tuple[Any, Callable[[], None]]:
        x, weights, bias = system.put(start), [*map(system.put, layers)], system.put(start[0])

        def step() -> None:
            h = x
            for each in weights:
                h = system.xp.tanh(h @ each + bias)
            x[...] = h

        for _ in range(3):
            step()
        return x, step

    def sample(system: System, x: Any, step: Callable[[], object]) -> float:
        taken = _timed(system, lambda: [step() for _ in range(steps)], steps)
        check(np.allclose(system.get(x), expected, atol=1e-4), f"{system.name}'s perceptron")
        return taken

    (expected, _), (x, step) = stepper(System()), stepper(torch)
    samples = {
        "ours": partial(sample, ours, *stepper(ours)),
        "graph": partial(sample, torch, x, torch.graphed(step)),
    }
    times = interleaved(samples, repeats)
    work = f"A step of {_LAYERS} layers of {_WIDTH}, on {_BATCH} rows"
    return within(work, "us", times["ours"], "PyTorch's CUDA graph", times["graph"], 1.2)


def transfers(
    systems: Sequence[System], host: NDArray[Any], repeats: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    """From and to pageable memory."""

    def download(system: System, x: Any) -> float:
        results = list[Any]()
        taken = seconds(lambda: results.append(system.get(x)))
        check(np.array_equal(results[0], host), f"{system.name}'s upload and download")
        return taken

    size = f"{host.nbytes / 2**20:g} MiB"
    uploads = {system.name: partial(_timed, system, partial(system.put, host)) for system in systems}
    yield from _against(f"Upload of {size}", "ms", uploads, repeats, targets)
    downloads = {system.name: partial(download, system, system.put(host)) for system in systems}
    yield from _against(f"Download of {size}", "ms", downloads, repeats, targets)


def between_workers(ours: Ours, host: NDArray[Any], repeats: int) -> Row:
    ex, copies = ours.ex, 4
    source, targets = ours.put(host), [ex.zeros(host.shape, dtype=host.dtype, on=worker) for worker in (0, 1)]

    def sample(target: Any) -> float:
        return _timed(ours, lambda: [ex.memcpy(target, source) for _ in range(copies)], copies)

    times = interleaved({at: partial(sample, target) for at, target in enumerate(targets)}, repeats)
    check(np.array_equal(ours.get(targets[1]), host), "The copy between workers")
    work = f"{host.nbytes / 2**20:g} MiB between two workers"
    return within(work, "ms", times[1], "A copy within one", times[0], 1.5)


def search(
    systems: Sequence[System], rows: int, queries: int, repeats: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    corpus, asked = values((rows, _FEATURES), "float32", 0), values((queries, _FEATURES), "float32", 1)
    expected = System().top(asked[:8] @ corpus.T, _TOP)

    def sample(name: str, searcher: Callable[[NDArray[Any]], NDArray[Any]]) -> float:
        results = list[Any]()
        taken = seconds(lambda: results.append(searcher(asked)))
        check(np.allclose(results[0][:8], expected, rtol=1e-4), f"{name}'s search")
        return taken

    samples = {system.name: partial(sample, system.name, system.searcher(corpus, _TOP)) for system in systems}
    work = f"Exact search of {rows:,} x {_FEATURES}, {queries:,} queries"
    return _against(work, "ms", samples, repeats, targets)


def kmeans(
    ours: Ours, peers: Sequence[System], nbytes: int, repeats: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    work = KMeansWork(nbytes)
    work.steps = 12  # Each fit captures its graph, which on a card costs as much as a few iterations.
    expected = work.alone()

    def by_peer(system: System, x: Any, ones: Any) -> Callable[[], NDArray[Any]]:
        centres = system.put(work.start)
        for _ in range(work.steps):
            labels = ((centres * centres).sum(axis=1) / 2 - x @ centres.T).argmin(axis=1)
            sums = system.add_rows(centres * 0, labels, x)
            centres = sums / system.add_rows(centres[:, 0] * 0, labels, ones)[:, None]
        system.wait(centres)
        return partial(system.get, centres)

    def sample(name: str, form: Callable[[], Callable[[], NDArray[Any]]]) -> float:
        fetches = list[Any]()
        taken = seconds(lambda: fetches.append(form())) / work.steps
        check(work.agree(fetches[0](), expected), f"{name}'s k-means")
        return taken

    forms = {ours.name: work.ours(ours.ex)} | {
        peer.name: partial(by_peer, peer, peer.put(work.data), peer.put(np.ones(work.size, np.float32)))
        for peer in peers
    }
    samples = {name: partial(sample, name, form) for name, form in forms.items()}
    return _against(f"{work.label}, an iteration", "ms", samples, repeats, targets)
