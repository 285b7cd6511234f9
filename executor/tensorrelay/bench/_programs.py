"""The examples as they are, with NumPy's import in place of ours, and as written for Dask Array."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

import tensorrelay as tr
from tensorrelay.bench import _programs_dask
from tensorrelay.bench._measure import (
    Report,
    Row,
    check,
    faster,
    interleaved,
    peak,
    placement,
    require_peers,
    resident_in,
    seconds,
    within,
)

_IMPORT = "import tensorrelay.numpy as np"
_TOLERANCES = {"pricing": 0.05, "randomized_svd": 1e-4}
"""Of those that draw random numbers as they run, which differ from system to system."""
_GROWTH = 10


def run(*, examples: str, only: Sequence[str], megabytes: int, workers: int, repeats: int) -> Report:
    require_peers("bench programs", "dask.array")
    names = [name for name in _programs_dask.FORMS if name in only or not only]
    sources = {name: _source(Path(examples, f"{name}.py")) for name in names}
    size, rows, growth, ratios = (megabytes << 20) // 8, list[Row](), list[Row](), list[tuple[float, float]]()
    with tr.Executor(workers, device="cpu") as ex:
        for name, source in sources.items():
            times = _times(ex, name, source, size, repeats)
            rows += [faster(name, "ms", times["ours"], "NumPy", times["NumPy"], 0.8)]
            rows += [faster(name, "ms", times["ours"], "Dask Array", times["Dask"])]
            ratios.append((times["NumPy"] / times["ours"], times["Dask"] / times["ours"]))
        settings = {**placement(ex), "megabytes": megabytes, "repeats": repeats}
    for name, source in sources.items():
        # New workers, which keep no memory from an earlier program.
        with tr.Executor(workers, device="cpu") as ex:
            growth += _growth(ex, name, _program(source), size, repeats)
    for peer, own, target in zip(("NumPy", "Dask Array"), zip(*ratios, strict=True), (2, 3), strict=True):
        rows.append(
            Row(f"Geometric mean, times the speed of {peer}", geometric_mean(own), "", at_least=target)
        )
    return Report("programs", settings, rows + growth)


def _source(path: Path) -> str:
    try:
        return path.read_text()
    except OSError as error:
        raise tr.UsageError(f"bench programs: {error}. Run it in a clone, or pass --examples") from None


def _program(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "example"}
    exec(source, names)
    return names


def _times(ex: tr.Executor, name: str, source: str, size: int, repeats: int) -> dict[str, float]:
    """Each system has the inputs in its own memory beforehand, and ends with the answer on the host."""
    ours, theirs = _program(source), _program(source.replace(_IMPORT, "import numpy as np"))
    inputs, answers = theirs["make"](size), {}
    uploaded = [tr.numpy.asarray(each) for each in inputs]
    ex.synchronize().result()

    def sample(system: str, work: Callable[[], Any]) -> float:
        return seconds(lambda: answers.update({system: np.asarray(work())}))

    forms = {"ours": partial(ours["run"], *uploaded), "NumPy": partial(theirs["run"], *inputs)}
    forms["Dask"] = partial(_programs_dask.FORMS[name], *inputs)
    times = interleaved({system: partial(sample, system, work) for system, work in forms.items()}, repeats)
    for system, answer in answers.items():
        check(np.allclose(answer, answers["NumPy"], _TOLERANCES.get(name, 1e-6), 1e-9), f"{name} on {system}")
    return times


def _growth(ex: tr.Executor, name: str, program: dict[str, Any], size: int, repeats: int) -> list[Row]:
    """Time and the workers' peak memory for each element, against those at a tenth of the size."""
    times, peaks = [], []
    _answer(program, program["make"](size // _GROWTH**2))
    resident = resident_in([worker.pid for worker in ex.workers])
    idle = resident()
    for own in size // _GROWTH, size:
        with peak(resident) as most:
            inputs = program["make"](own)
            ex.synchronize().result()
            work = partial(seconds, partial(_answer, program, inputs))
            taken = interleaved({name: work}, repeats)[name]
        # A spectral grid and a set of pairs come only in some sizes.
        elements = (
            len(inputs[0]) ** 2 * (3 if name == "nbody" else 1) if name in ("spectral", "nbody") else own
        )
        times.append(taken / elements * size)
        peaks.append(max(most[0] - idle, 1) / elements * size / 2**20)
        del inputs, work
    memory = Row(
        f"{name}, memory for its work",
        peaks[1],
        "MiB",
        "At a tenth",
        peaks[0],
        "memory",
        peaks[1] / peaks[0],
        at_most=1.25,
    )
    return [within(f"{name}, time for its work", "ms", times[1], "At a tenth", times[0], 1.25), memory]


def _answer(program: dict[str, Any], inputs: Sequence[Any]) -> Any:
    return np.asarray(program["run"](*inputs))
