"""Writes the table of names in docs/numpy.md from the namespace: `python -m tests.namespace.coverage`."""

import operator
import types
from pathlib import Path

import numpy

import tensorrelay.numpy as np
from tensorrelay.numpy import _base, _cupy, _dtypes, _scalar_types

PAGE = Path(__file__).parents[2] / "docs/numpy.md"
DISTRIBUTED, ONE_WORKER, DESCRIBES = "Distributed", "On one worker", "No values"
_START = "| Module | Runs | Names |\n"
_MODULES = ("linalg", "fft", "random")


def marks():
    found = {}
    for prefix, module in [("", np), *((f"{name}.", getattr(np, name, None)) for name in _MODULES)]:
        for name in getattr(module, "__all__", None) or sorted(dir(module)):
            value = getattr(module, name)
            if (
                name.startswith("_")
                or name in _cupy.__all__
                or (isinstance(value, types.ModuleType) and name not in _dtypes.__all__)
            ):
                continue
            if name in _dtypes.__all__ + _scalar_types.__all__ or (
                isinstance(value, type)
                and issubclass(
                    value, Exception | np.ufunc | np.random.SeedSequence | numpy.random.BitGenerator
                )
            ):
                found[prefix + name] = DESCRIBES
            else:
                found[prefix + name] = ONE_WORKER if value in _base.ON_ONE_WORKER else DISTRIBUTED
    return found


def of_numpy():
    """The functions that NumPy has too."""

    def is_there(name):
        try:
            return callable(operator.attrgetter(name)(numpy))
        except AttributeError:
            return False

    return [name for name, mark in marks().items() if mark != DESCRIBES and is_there(name)]


def table():
    rows, found = [_START, "| --- | --- | --- |\n"], marks()
    for module in ("", *_MODULES):
        for mark in DISTRIBUTED, ONE_WORKER, DESCRIBES:
            own = (name.rpartition(".") for name in found if found[name] == mark)
            if names := sorted((name for prefix, _, name in own if prefix == module), key=str.lower):
                rows.append(f"| `np{'.' * bool(module)}{module}` | {mark} | `{'`, `'.join(names)}` |\n")
    return "".join(rows) + f"\nOf these, {len(of_numpy())} are functions of NumPy's.\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(_START)[0] + table())
