"""From ready workers to all results of 20 kernels: each compiling alone, sharing a cold cache, and warm."""

import itertools
import os
import statistics
import tempfile
import time
from unittest import mock

import numpy as np

import tensorrelay as tr
from tensorrelay.bench._measure import Report, check, faster, placement

_OPS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_DTYPES = ("float16", "float32", "float64", "int32", "int64")
_KERNELS = len(_OPS) * len(_DTYPES)
_ELEMENTS = 256
_ALONE = "Each worker compiling for itself"


def run(*, device: str, workers: int, repeats: int) -> Report:
    samples: dict[str, list[float]] = {"alone": [], "cold": [], "warm": []}
    compiles = {}
    # NVRTC may keep results in the CUDA driver's cache. The C compiler starts empty every time.
    with mock.patch.dict(os.environ, CUDA_CACHE_DISABLE="1"):
        for _ in range(repeats):
            # On a joined cluster the cache's actor outlives an executor, and may still be writing there.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
                for name, taken in samples.items():
                    # Where Ray is embedded each gets a new one, so that only the disk makes a start warm.
                    with tr.Executor(workers, device=device, cache_dir=empty, allow_compile=True) as ex:
                        taken.append(_first_results(ex, alone=name == "alone"))
                        compiles[f"compiles_{name}"], place = ex.stats().result().compiles, placement(ex)
                check(compiles["compiles_alone"] == workers * _KERNELS, _ALONE)
    alone, cold, warm = map(statistics.median, samples.values())
    rows = [
        faster(f"{_KERNELS} kernels, cold and shared", "ms", cold, _ALONE, alone, at_least=4),
        faster(f"{_KERNELS} kernels, warm from disk", "ms", warm, _ALONE, alone, at_least=20),
    ]
    return Report("coldstart", {**place, "kernels": _KERNELS, "repeats": repeats, **compiles}, rows)


def _first_results(ex: tr.Executor, *, alone: bool) -> float:
    hosts = {dtype: (np.arange(2 * _ELEMENTS).reshape(2, -1) % 37).astype(dtype) for dtype in _DTYPES}
    work = []
    for worker in range(len(ex.workers)):
        ex.call(_go_without_cache if alone else int, on=worker)
        for dtype, host in hosts.items():
            inputs = ex.create_dn_tensor(host, on=worker)
            work.append(
                (host, inputs, ex.create_dn_tensor(shape=(len(_OPS), _ELEMENTS), dtype=dtype, on=worker))
            )
    ex.synchronize().result()

    began = time.perf_counter()
    for (_, inputs, out), (row, op) in itertools.product(work, enumerate(_OPS)):
        ex.tensor_op(op, inputs[0], inputs[1], out[row])
    results = [token.result() for token in [ex.read(out) for _, _, out in work]]
    taken = time.perf_counter() - began

    for (host, _, _), result in zip(work, results, strict=True):
        check(np.array_equal(result, [op(*host) for op in _OPS.values()]), "A kernel")
    return taken


def _go_without_cache() -> None:
    """Runs on a worker. A kernel with no key is compiled at once, so the peer pays for no look-up."""
    mock.patch("tensorrelay_workers.loading.loader.cache_key", return_value=None).start()
