"""Single ops on large tensors, each written once for every system."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorrelay.bench._gpu_systems import System

Input = tuple[tuple[int, ...], str]
"""A shape and a dtype. `index` is a permutation, and `scale` a float32 half."""


class Kind(enum.Enum):
    """It decides the peers and the targets."""

    STREAMING = enum.auto()
    PRODUCT = enum.auto()
    LIBRARY = enum.auto()
    OTHER = enum.auto()


class Op(NamedTuple):
    name: str
    kind: Kind
    inputs: Sequence[Input]
    function: Callable[..., Any]
    """Takes the system, and then the inputs."""
    is_random: bool = False


def values(shape: tuple[int, ...], dtype: str, seed: int) -> NDArray[Any]:
    random = np.random.default_rng(seed)
    if dtype == "index":
        return random.permutation(shape[0])
    if dtype == "scale":
        return np.full(shape, 0.5, np.float32)
    if dtype == "int8":
        return random.integers(-127, 128, shape, np.int8)
    return random.standard_normal(shape, np.float32).astype(getattr(ml_dtypes, dtype, dtype), copy=False)


def _normalised(system: System, x: Any) -> Any:
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / system.xp.sqrt((centred * centred).mean(axis=1, keepdims=True) + 1e-5)


def _stencil(_: System, u: Any) -> Any:
    return 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) - u[1:-1, 1:-1]


def _gelu(system: System, x: Any) -> Any:
    return 0.5 * x * (1 + system.xp.tanh(0.7979 * (x + 0.0447 * x * x * x)))


def _distances(_: System, points: Any) -> Any:
    return ((points[:, None] - points[None]) ** 2).sum(axis=2)


def _multiplied(_: System, lhs: Any, rhs: Any) -> Any:
    return lhs @ rhs


def _narrow(system: System, *operands: Any) -> Any:
    return system.product(*operands)


def table(side: int) -> list[Op]:
    """Most inputs have `side` squared elements."""
    count = side * side

    def square(dtype: str = "float32") -> Input:
        return (side, side), dtype

    def rows(length: int, dtype: str = "float32") -> Input:
        return (count // length, length), dtype

    x, flat, vector = square(), ((count,), "float32"), ((side,), "float32")
    picks, scale = ((count // 128,), "index"), ((1,), "scale")
    streaming: dict[str, tuple[Sequence[Input], Callable[..., Any]]] = {
        "2 * a + b": ((x, x), lambda _, a, b: 2 * a + b),
        "Polynomial": ((x,), lambda _, a: ((0.5 * a + 1.5) * a - 2) * a),
        "GELU in bfloat16": ((square("bfloat16"),), _gelu),
        "Scaled by column, shifted by row": (
            (x, ((side, 1), "float32"), vector),
            lambda _, a, b, c: a * b + c,
        ),
        "a + b.T": ((x, x), lambda _, a, b: a + b.T),
        "5-point stencil": ((x,), _stencil),
        "Sum": ((x,), lambda _, a: a.sum()),
        "Sums of columns": ((x,), lambda _, a: a.sum(axis=0)),
        "Sums of rows": ((x,), lambda _, a: a.sum(axis=1)),
        "Sums of rows of 4": ((rows(4),), lambda _, a: a.sum(axis=1)),
        "Sums of 16 columns": ((rows(16),), lambda _, a: a.sum(axis=0)),
        "Argmax of rows": ((x,), lambda _, a: a.argmax(axis=1)),
        "Softmax of rows": ((x,), lambda system, a: system.softmax(a)),
        "Softmax of rows of 64": ((rows(64),), lambda system, a: system.softmax(a)),
        "Layer norm": ((x,), _normalised),
        "Pairwise distances in 3-D": ((((side, 3), "float32"),), _distances),
    }
    products: dict[str, tuple[Sequence[Input], Callable[..., Any]]] = {
        "Product in float32": ((x, x), _multiplied),
        "Product in bfloat16": ((square("bfloat16"),) * 2, _multiplied),
        "Product in int8": ((square("int8"),) * 2, _narrow),
        "Scaled product in float8": ((square("float8_e4m3fn"),) * 2 + (scale,) * 2, _narrow),
    }
    library: dict[str, tuple[Sequence[Input], Callable[..., Any]]] = {
        "Gather of rows": ((rows(128), picks), lambda _, a, index: a[index]),
        "Scatter-add of rows": ((rows(128), picks, rows(128)), lambda system, *args: system.add_rows(*args)),
        "Sort": ((flat,), lambda system, a: system.sort(a)),
        "Sort of rows": ((x,), lambda system, a: system.sort(a)),
        "Scan": ((flat,), lambda system, a: system.scan(a)),
        "Top 10 of 64 rows": ((rows(count // 64),), lambda system, a: system.top(a, 10)),
        "Top 100 of rows": ((x,), lambda system, a: system.top(a, 100)),
    }
    others: dict[str, tuple[Sequence[Input], Callable[..., Any]]] = {
        "Product in float64": ((square("float64"),) * 2, _multiplied),
        "bfloat16 by int8, many rows": ((((max(side // 16, 32), side), "bfloat16"), square("int8")), _narrow),
        "bfloat16 by int8, one row": ((((1, side), "bfloat16"), square("int8")), _narrow),
        "Matrix by vector": ((x, vector), _multiplied),
        "x.T @ y, 16 columns": ((rows(16), ((count // 16,), "float32")), lambda _, a, b: a.T @ b),
        "Products of 128 x 128": ((((-(-count >> 14), 128, 128), "float32"),) * 2, _multiplied),
        "Concatenation": ((x, x), lambda system, a, b: system.xp.concat([a, b], axis=1)),
    }
    groups = zip(Kind, (streaming, products, library, others), strict=True)
    return [
        *(Op(name, kind, *fields) for kind, group in groups for name, fields in group.items()),
        Op("Random normal", Kind.LIBRARY, (x,), lambda system, a: system.normal(a), is_random=True),
    ]
