"""Products of arrays. Each is a matmul, or a fused sum of products where no matrix is made."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ops import checks, linalg
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy import _creation, _math
from tensorrelay.numpy._base import arrays, asarray, into, is_number
from tensorrelay.numpy._dtypes import outline
from tensorrelay.numpy._indexing import diagonal
from tensorrelay.numpy._joining import stack
from tensorrelay.numpy._shapes import may_share_memory, moveaxis, unstack
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "cross", "dot", "einsum", "einsum_path", "inner", "kron", "matmul", "matvec", "outer", "tensordot",
    "trace", "vdot", "vecdot", "vecmat",
]  # fmt: skip

Term = tuple[Any, str]
"""A tensor, and a letter for each of its axes."""


def _pair(x1: Any, x2: Any, dtype: Any) -> list[Any]:
    """A host array beside a tensor is left for the product to place."""
    are_arrays = isinstance(x1, Tensor | np.ndarray) and isinstance(x2, Tensor | np.ndarray)
    if dtype is None and are_arrays and (isinstance(x1, Tensor) or isinstance(x2, Tensor)):
        return [x1, x2]
    return [asarray(each, dtype) for each in arrays(x1, x2)]


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Any:
    """Unlike `@`, it gives int8 for int8 by int8, as NumPy does."""
    lhs, rhs = _pair(x1, x2, dtype)
    product = linalg.matmul(lhs, rhs)
    return into("matmul", out, product.astype("int8") if lhs.dtype == rhs.dtype == "int8" else product)


def vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1, dtype: Any = None) -> Any:
    return into("vecdot", out, linalg.vecdot(*_pair(x1, x2, dtype), axis=axis))


def matvec(x1: Any, x2: Any, /, out: Any = None) -> Any:
    matrix, vector = arrays(x1, x2)
    return into("matvec", out, matmul(matrix, vector[..., None])[..., 0])


def vecmat(x1: Any, x2: Any, /, out: Any = None) -> Any:
    vector, matrix = arrays(x1, x2)
    return into("vecmat", out, matmul(vector.conj()[..., None, :], matrix)[..., 0, :])


def dot(a: Any, b: Any, out: Any = None) -> Any:
    if is_number(a) or is_number(b):
        # Unlike in a ufunc, a Python number does not adapt to the other operand.
        return _math.multiply(*(np.array(each)[()] if is_number(each) else each for each in (a, b)), out=out)
    x, y = _pair(a, b, None)
    if not (x.ndim and y.ndim):
        return _math.multiply(x, y, out=out)
    return into("dot", out, matmul(x, y) if y.ndim <= 2 else tensordot(x, y, (-1, -2)))


def vdot(a: Any, b: Any, /) -> Any:
    x, y = arrays(a, b)
    if x.shape != y.shape:
        return vecdot(x.reshape(-1), y.reshape(-1))
    products = x.conj() * y if x.dtype.kind == "c" else x * y
    return products.sum(dtype=products.dtype)


def inner(a: Any, b: Any, /) -> Any:
    x, y = arrays(a, b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


def outer(a: Any, b: Any, out: Any = None) -> Any:
    x, y = arrays(a, b)
    return _math.multiply(x.reshape(-1)[:, None], y.reshape(-1), out=out)


def kron(a: Any, b: Any) -> Any:
    x, y = arrays(a, b)
    rank = max(x.ndim, y.ndim)
    x, y = (_creation.array(each, copy=None, ndmin=rank) for each in (x, y))
    blocks = x[(*[slice(None), None] * rank, ...)] * y[(*[None, slice(None)] * rank, ...)]
    return blocks.reshape([first * second for first, second in zip(x.shape, y.shape, strict=True)])


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = arrays(a, b)
    u, v = unstack(x, axis=axisa), unstack(y, axis=axisb)
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    if not len(u) == len(v) == 3:
        raise UsageError(f"cross: needs vectors of 3 elements, got {len(u)} and {len(v)}")
    return moveaxis(stack([u[at - 2] * v[at - 1] - u[at - 1] * v[at - 2] for at in range(3)], -1), -1, axisc)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    x, y = arrays(a, b)
    given: Any = (range(-axes, 0), range(axes)) if is_number(axes) else map(np.atleast_1d, axes)
    first, second = (
        checks.axes("tensordot", [*own], each.shape) for own, each in zip(given, (x, y), strict=True)
    )
    if [x.shape[at] for at in first] != [y.shape[at] for at in second]:
        raise UsageError(f"tensordot: the axes {first} of {x.shape} and {second} of {y.shape} must agree")
    left, right = _letters(x.ndim), [*_letters(y.ndim, x.ndim)]
    for one, other in zip(first, second, strict=True):
        right[other] = left[one]
    labels = left + "".join(right)
    kept = "".join(label for label in labels if labels.count(label) == 1)
    return _arranged(_contract((x, left), (y, "".join(right)), kept), kept)


def _letters(count: int, start: int = 0) -> str:
    """None of them is one that a user can write."""
    return "".join(chr(0x100 + start + at) for at in range(count))


def einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    return np.einsum_path(*map(outline, operands), optimize=optimize)


def einsum(
    *operands: Any, out: Any = None, dtype: Any = None, order: Any = "K", optimize: Any = True, **_: Any
) -> Any:
    """It always plans the order of the products, or takes that of `einsum_path`."""
    subscripts, given = _spelt(operands)
    given = arrays(*given)
    try:
        is_planned = isinstance(optimize, list)
        way = optimize if is_planned else ("optimal" if optimize == "optimal" else "greedy", 1 << 62)
        path = np.einsum_path(subscripts, *map(outline, given), optimize=way)[0][1:]
    except (ValueError, IndexError) as error:
        raise UsageError(f"einsum: {error}") from None
    dtype = dtype or np.result_type(*(x.dtype for x in given))
    inputs, result = _labels(subscripts, [x.ndim for x in given])
    sizes = {
        label
        for x, own in zip(given, inputs, strict=True)
        for label, size in zip(own, x.shape, strict=True)
        if size != 1
    }
    terms = [_distinct(asarray(x, dtype), own, sizes) for x, own in zip(given, inputs, strict=True)]
    for step in path:
        term, *others = [terms.pop(at) for at in sorted(step, reverse=True)]
        while others:
            other = others.pop()
            term = _contract(other, term, result + "".join(own for _, own in (*terms, *others)))
        terms.append(term)
    total = _arranged(_summed(terms[0], result), result)
    if order != "K" and out is None and not may_share_memory(total, given[0]):  # A view stays one.
        total = asarray(total, order=order)
    return into("einsum", out, total)


def _spelt(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts as text, also where each operand is followed by a list of its axes."""
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]
    letters = string.ascii_uppercase + string.ascii_lowercase

    def text(axes: Sequence[Any]) -> str:
        return "".join("..." if axis is ... else letters[axis] for axis in axes)

    paired = operands[: len(operands) & ~1]
    output = f"->{text(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(text, paired[1::2])) + output, paired[::2]


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """With letters in place of each ellipsis, and with the result's."""
    left, arrow, result = subscripts.partition("->")
    written = left.split(",")
    spare = [rank - len(own.replace("...", "")) for own, rank in zip(written, ranks, strict=True)]
    batch = _letters(max(spare))
    if not arrow:
        result = "..." + "".join(
            sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
        )
    if batch and "..." not in result:
        raise UsageError(f"einsum: {subscripts!r} has no '...' in its result for the axes that are left")
    inputs = [
        own.replace("...", batch[len(batch) - count :]) for own, count in zip(written, spare, strict=True)
    ]
    return inputs, result.replace("...", batch)


def _distinct(x: Any, labels: str, longer: set[str]) -> Term:
    """Without the axes that broadcast, and with the diagonal where a letter repeats."""
    repeats = [at for at, label in enumerate(labels) if x.shape[at] == 1 and label in longer]
    x, labels = (
        x.squeeze(tuple(repeats)),
        "".join(label for at, label in enumerate(labels) if at not in repeats),
    )
    while twice := next((label for label in labels if labels.count(label) > 1), ""):
        x = diagonal(x, 0, labels.index(twice), labels.index(twice, labels.index(twice) + 1))
        labels = labels.replace(twice, "", 2) + twice
    return x, labels


def _summed(term: Term, kept: str) -> Term:
    x, labels = term
    if gone := tuple(at for at, label in enumerate(labels) if label not in kept):
        x = x.sum(gone, x.dtype)
    return x, "".join(label for label in labels if label in kept)


def _arranged(term: Term, labels: str) -> Any:
    """With an axis of size 1 for each letter that it lacks."""
    x, own = term
    x = x.transpose([own.index(label) for label in labels if label in own])
    return (
        x[(*(slice(None) if label in own else None for label in labels), ...)]
        if len(labels) > len(own)
        else x
    )


def _contract(first: Term, second: Term, kept: str) -> Term:
    first, second = _summed(first, kept + second[1]), _summed(second, kept + first[1])
    (x, left), (y, right) = first, second
    sizes = dict(zip(left + right, x.shape + y.shape, strict=True))
    batch, inner = (
        "".join(at for at in left if at in right and (at in kept) == is_kept) for is_kept in (True, False)
    )
    rows, columns = (
        "".join(at for at in own if at not in other) for own, other in ((left, right), (right, left))
    )
    labels = batch + rows + columns
    if not inner or (not (rows and columns) and (batch or len(inner) > 1 or not rows + columns)):
        every = max(left, right, key=len) if inner else labels
        return _summed((_arranged(first, every) * _arranged(second, every), every), kept)

    def matrices(term: Term, down: str, across: str) -> Any:
        shape = [
            *(sizes[at] for at in batch),
            *(math.prod(sizes[at] for at in own) for own in (down, across)),
        ]
        return _arranged(term, batch + down + across).reshape(shape)

    product = matmul(matrices(first, rows, inner), matrices(second, inner, columns))
    return product.reshape([sizes[at] for at in labels]), labels
