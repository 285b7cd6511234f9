"""One GPU: ops and programs beside CuPy, PyTorch, torch.compile and JAX, and beside the card's own copy."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.bench import _gpu_programs as programs
from tensorrelay.bench import _gpu_systems
from tensorrelay.bench._gpu_ops import Kind, Op, table, values
from tensorrelay.bench._gpu_systems import COMPILED, CUPY, JAX, TORCH, Ours, System, Torch
from tensorrelay.bench._measure import Report, Row, check, faster, interleaved, placement, seconds

_SAMPLE_SECONDS = 0.05
_MOST_CALLS = 2000
_FULL_SIDE = 8192
_CORPUS_ROWS, _QUERIES = 2_000_000, 1024
"""At the full side. They shrink with it."""


def run(*, device: str, side: int, only: Sequence[str], steps: int, repeats: int) -> Report:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the card.

    def is_wanted(name: str) -> bool:
        return not only or any(part.casefold() in name.casefold() for part in only)

    host = values((side, side), "float32", 0)
    with tr.Executor(1, device=device) as ex:
        ours, peers = Ours(ex), _gpu_systems.peers(ex.workers[0].device)
        eager = [each for each in peers if each.name not in (COMPILED, JAX)]
        torch = next((each for each in eager if isinstance(each, Torch)), None)
        ceiling = _copy_rate(eager[0], host, repeats)
        rows = [Row(f"{eager[0].name}'s copy of {host.nbytes / 2**20:g} MiB", ceiling / 1e9, "GB/s")]
        for op in table(side):
            if is_wanted(op.name):
                rows += _rows(op, ours, peers if op.kind is Kind.STREAMING else eager, ceiling, repeats)
        share, systems = (side / _FULL_SIDE) ** 2, [ours, *eager]
        sizes = max(round(_CORPUS_ROWS * share), 64), max(round(_QUERIES * share), 8)
        parts: dict[str, Callable[[], Any]] = {
            "plain loop": lambda: programs.small_ops(systems, steps, repeats, {CUPY: 2}),
            "layers": lambda: [programs.perceptron(ours, torch, steps, repeats)] if torch else [],
            "upload download": lambda: programs.transfers(systems, host, repeats, {TORCH: 1}),
            "search": lambda: programs.search([ours, torch or eager[0]], *sizes, repeats, {TORCH: 3}),
            "k-means": lambda: programs.kmeans(ours, eager, host.nbytes, repeats, {TORCH: 2}),
        }
        rows += (row for name, part in parts.items() if is_wanted(name) for row in part())
        settings = {**placement(ex), "side": side, "repeats": repeats, "peers": [each.name for each in peers]}
    if is_wanted("between two workers"):
        with tr.Executor(2, device=device) as ex:
            rows.append(programs.between_workers(Ours(ex), host, repeats))
    absent = [name for name in (TORCH, JAX) if name not in settings["peers"]]
    notes = [
        f"{name} is not installed for this device, so its rows and targets are left out." for name in absent
    ]
    return Report("gpu", settings, rows, notes=notes)


def _sampler(system: System, call: Callable[[], Any]) -> Callable[[], float]:
    """Seconds a call, in a run of calls that ends in one wait. Each sample sets the length of the next."""
    count = 2

    def calls() -> None:
        for _ in range(count):
            system.start(result := call())
        system.wait(result)

    def sample() -> float:
        nonlocal count
        taken = seconds(calls) / count
        count = min(max(round(_SAMPLE_SECONDS / taken), 2), _MOST_CALLS)
        return taken

    return sample


def _copy_rate(system: System, host: NDArray[Any], repeats: int) -> float:
    """Bytes a second, counting those read and those written."""
    copy = _sampler(system, partial(system.copy, system.put(host)))
    return 2 * host.nbytes / interleaved({"": copy}, repeats)[""]


def _rows(op: Op, ours: Ours, peers: Sequence[System], ceiling: float, repeats: int) -> Iterator[Row]:
    hosts = [values(*each, seed) for seed, each in enumerate(op.inputs)]
    is_narrow = [each.dtype.kind not in "iu" and each.itemsize < 4 for each in hosts]
    expected = op.function(
        System(),
        *(x.astype("float32" if narrow else x.dtype) for x, narrow in zip(hosts, is_narrow, strict=True)),
    )
    samples, written = {}, 0
    for system in (ours, *peers):
        try:
            call = partial(
                system.prepared(partial(op.function, system)), *(system.put(x.copy()) for x in hosts)
            )
            found = system.get(call())
        except NotImplementedError:
            continue
        check(_agrees(op, found, expected, any(is_narrow)), f"{system.name}'s {op.name}")
        samples[system.name], written = _sampler(system, call), written or found.nbytes
    times = interleaved(samples, repeats)
    taken = times.pop(ours.name)
    best = min(times, key=times.__getitem__, default=None)
    if op.kind is Kind.STREAMING:
        rate = (sum(each.nbytes for each in hosts) + written) / taken
        yield Row(
            op.name, rate / 1e9, "GB/s", "The copy", ceiling / 1e9, "speed", rate / ceiling, at_least=0.85
        )
    by_kind: dict[Kind, dict[Any, float]] = {
        Kind.STREAMING: {COMPILED: 1},
        Kind.PRODUCT: {TORCH: 0.95},
        Kind.LIBRARY: {best: 1},
    }
    targets = by_kind.get(op.kind, {})
    yield from (
        faster(op.name, "us", taken, name, theirs, targets.get(name)) for name, theirs in times.items()
    )
    if not times:
        yield Row(op.name, taken * 1e6, "us")


def _agrees(op: Op, found: NDArray[Any], expected: NDArray[Any], is_narrow: bool) -> bool:
    if found.shape != expected.shape:
        return False
    found = found.astype(np.float64)
    if op.is_random:  # Within six standard errors.
        return bool(max(abs(found.mean()), abs(found.std() - 1)) < 6 / np.sqrt(found.size))
    share = 0.02 if is_narrow else 0 if op.name.startswith("Argmax") else 2e-3
    return bool(np.abs(found - expected).max() <= share * np.abs(expected).max())
