"""Plain loops with no annotation, against the same code on NumPy."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench import _loop_programs as programs
from tensorrelay.bench._measure import Report, Row, check, faster, interleaved, seconds, within

_CAVITY_TARGETS = {65: 0.25, 257: 1, 1025: 3}
_CAVITY_CELLS = 1 << 20
"""A sample takes as many steps as make this many, but one at least."""
_UNKNOWNS, _ROWS_A_WORKER, _FEATURES = 2048, 2048, 16
_BURST = 1000
"""Iterations between two waits. So few never fill a queue, which would make the caller wait."""


def run(*, sides: Sequence[int], steps: int, layers: int, tokens: int, workers: int, repeats: int) -> Report:
    rows = []
    for count in 1, workers:
        with tr.Executor(count, device="cpu") as ex:
            rows += _calls(ex, steps, repeats)
            if count == 1:
                decoding = _decoding(ex, layers, tokens, repeats)
    with tr.Executor(2, device="cpu") as ex:
        rows += [_regression(ex, steps, repeats), *(_cavity(ex, side, repeats) for side in sides)]
        rows += [_solver(ex, min(_UNKNOWNS, 8 * max(sides)), repeats), decoding]
    settings = {"device": "cpu", "steps": steps, "layers": layers, "tokens": tokens, "repeats": repeats}
    return Report("loops", settings, rows)


def _operators(x: Any, y: Any, count: int) -> Any:
    for step in range(count):
        y = (x * 2 + y) * 0.5 - x / (step + 1)
    return y


def _views(x: Any, y: Any, count: int) -> Any:
    for _ in range(count):
        _, _, _, _, y = x[1:], x[:-1], x[1:-1, 2:], x.T, x[:, 0]
    return y


def _calls(ex: tr.Executor, steps: int, repeats: int) -> list[Row]:
    """Each of the loops makes five calls in an iteration."""
    host, count = np.random.default_rng(0).random((16, 8)), len(ex.workers)
    x = ex.create_dn_tensor(host) if count == 1 else ex.shard(host)

    def ours(loop: Callable[..., Any]) -> float:
        spent, bursts = 0.0, -(-steps // _BURST)
        for _ in range(bursts):
            began = time.thread_time()
            result = loop(x, x, _BURST)
            spent += time.thread_time() - began
            check(np.array_equal(ex.read(result).result(), loop(host, host, _BURST)), "A loop")
        return spent / bursts / _BURST / 5

    def theirs() -> float:
        return seconds(partial(_operators, host, host, steps)) / steps / 5

    times = interleaved(
        {"An operator": partial(ours, _operators), "A view": partial(ours, _views), "": theirs}, repeats
    )
    where = "one worker" if count == 1 else f"{count} workers"
    return [
        within(
            f"{name} in a loop, calling thread, {where}", "us", times[name], "NumPy's 1 KiB op", times[""], 10
        )
        for name in ("An operator", "A view")
    ]


def _regression(ex: tr.Executor, steps: int, repeats: int) -> Row:
    features = np.random.default_rng(0).standard_normal((2 * _ROWS_A_WORKER, _FEATURES), np.float32)
    labels, start = 1 / (1 + np.exp(-features.sum(axis=1) / 4)), np.zeros(_FEATURES, np.float32)
    expected = programs.regression(np, features, labels, start.copy(), steps)
    x, y, w = ex.shard(features), ex.shard(labels), ex.replicate(start)
    with ex.capture() as step:
        programs.regression(tr, x, y, w, 1)

    def sample(loop: Callable[[], object]) -> float:
        ex.memset(w, 0).result()
        taken = seconds(lambda: (loop(), w.token.result()))
        check(np.allclose(ex.read(w).result(), expected, atol=1e-4), "The regression")
        return taken / steps

    loops = {"plain": partial(programs.regression, tr, x, y, w, steps), "replay": partial(step.replay, steps)}
    times = interleaved({name: partial(sample, loop) for name, loop in loops.items()}, repeats)
    return within(
        "The tutorial's step, two workers", "us", times["plain"], "Captured and replayed", times["replay"], 3
    )


def _cavity(ex: tr.Executor, side: int, repeats: int) -> Row:
    steps, zeros, answers = min(max(_CAVITY_CELLS // side**2, 1), 100), np.zeros((side, side)), {}

    def sample(make: Callable[[Any], Any]) -> float:
        u, v, p, b = (make(zeros) for _ in range(4))
        ex.synchronize().result()
        taken = seconds(lambda: (programs.cavity(u, v, p, b, steps), ex.synchronize().result()))
        answers[make] = np.asarray(u)
        return taken / steps

    times = interleaved({"ours": partial(sample, ex.shard), "numpy": partial(sample, np.copy)}, repeats)
    check(np.allclose(answers[ex.shard], answers[np.copy], rtol=1e-12, atol=1e-15), "The cavity")
    work = f"A cavity's step at {side:,} x {side:,}, two workers"
    return faster(work, "ms", times["ours"], "NumPy", times["numpy"], _CAVITY_TARGETS.get(side))


def _solver(ex: tr.Executor, unknowns: int, repeats: int) -> Row:
    along = np.arange(unknowns)
    matrix = np.exp(-abs(along[:, None] - along) / 8)
    right = np.random.default_rng(0).standard_normal(unknowns)

    def sample(a: Any, b: Any) -> float:
        began = time.perf_counter()
        x, steps = programs.conjugate_gradients(a, b, 1e-8)
        taken = time.perf_counter() - began
        check(np.allclose(matrix @ np.asarray(x), right), "Conjugate gradients")
        return taken / steps

    ours = partial(sample, ex.shard(matrix), ex.shard(right))
    times = interleaved({"ours": ours, "numpy": partial(sample, matrix, right)}, repeats)
    work = f"A step of conjugate gradients and its test, {unknowns:,} unknowns, two workers"
    return faster(work, "us", times["ours"], "NumPy", times["numpy"])


def _decoding(ex: tr.Executor, layers: int, count: int, repeats: int) -> Row:
    """Each sample goes on from the last, so no size of the cache comes twice."""
    weights, shape = programs.transformer_weights(layers), (programs.HEADS, programs.POSITIONS, 64)
    count, texts = min(count, programs.POSITIONS // (repeats + 2)), []

    def decoder(xp: Any, make: Callable[[Any], Any]) -> Callable[[], float]:
        own = {name: make(each) for name, each in weights.items()}
        caches = [
            (make(np.zeros(shape, np.float32)), make(np.zeros(shape, np.float32))) for _ in range(layers)
        ]
        texts.append(tokens := [0])
        return lambda: seconds(partial(programs.decode, xp, own, caches, tokens, count)) / count

    times = interleaved({"ours": decoder(tr, ex.create_dn_tensor), "numpy": decoder(np, np.asarray)}, repeats)
    check(texts[0] == texts[1], "Decoding")
    work = "A token of greedy decoding, " + (
        "distilgpt2's shapes" if layers == programs.LAYERS else f"{layers} layers"
    )
    return faster(f"{work}, one worker", "ms", times["ours"], "NumPy", times["numpy"], 1)
