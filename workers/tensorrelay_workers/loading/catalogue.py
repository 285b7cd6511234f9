"""The built-in kernels, found by planning ops of every shape that changes which kernel runs.

Going through the back ends' own planners keeps the list true when they change.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.reduction import checksum
from tensorrelay_workers.kernels.ir import OPS
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS
from tensorrelay_workers.protocol.fused import INPUT, Node
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

TENSOR_OPS = ("add", "mul", "min", "max", "sqrt", "not")
FAMILIES = (*TENSOR_OPS, "copy", "fill", "matmul", "topk")

_ROWS = 8
# Each allows a GPU another line size, and the last is long enough to change how a dot product is shared out.
_WIDTHS = (64, 72, 68, 66, 65, 4096)


def sources(backend: Backend, families: Collection[str], dtypes: Collection[str]) -> list[KernelSource]:
    """A matmul counts under the dtype of its lhs."""
    signatures = (each for family in families for dtype in dtypes for each in _signatures(family, dtype))
    return list(dict.fromkeys(source for each in signatures for source in backend.prepare(each).kernels))


def _signatures(family: str, dtype: str) -> Iterable[Signature]:
    if family == "copy":
        return (*_moves(family, dtype), *_implied(dtype))
    if family == "fill":
        return _moves(family, dtype)
    if dtype in COMPLEXES:
        return ()
    if family in ("matmul", "topk"):
        return () if dtype == "bool" else _matmuls(dtype) if family == "matmul" else _topks(dtype)
    return () if family == "sqrt" and dtype not in FLOATS else _tensor_ops(family, dtype)


def _views(dtype: str) -> Iterator[tuple[Layout, Layout]]:
    """Pairs of a whole matrix and another operand of its shape."""
    for width in _WIDTHS:
        whole = Layout.dense(dtype, (_ROWS, width))
        yield whole, whole
        for shape in (width,), (_ROWS, 1), ():
            yield whole, Layout.dense(dtype, shape).broadcast_to(whole.shape)
        yield whole, Layout.dense(dtype, (width, _ROWS)).permute((1, 0))


def _moves(kind: str, dtype: str) -> Iterator[Signature]:
    for whole, other in _views(dtype):
        padded = whole._replace(strides=(2 * whole.shape[1], 1), capacity=2 * whole.size)
        spaced = padded._replace(strides=(2 * whole.shape[1], 2))
        for dst in whole, padded, spaced:
            inputs = [Operand("src", READ, 0, other)] if kind == "copy" else []
            yield Signature(kind, (*inputs, Operand("dst", WRITE, len(inputs), dst)), {})


def _implied(dtype: str) -> Iterator[Signature]:
    """What runs for a program that computes nothing: taking an element, and comparing replicas."""
    one = Layout.dense(dtype, ())
    operands = Operand("input", READ, 0, one), Operand("output", WRITE, 1, one)
    yield Signature("fused", operands, {"nodes": (Node(INPUT, dtype),)})
    for length in 1, 2:
        yield checksum(Layout.dense(dtype, (length,)))


def _tensor_ops(op: str, dtype: str) -> Iterator[Signature]:
    for (whole, other), access in itertools.product(_views(dtype), (WRITE, READ | WRITE)):
        if OPS[op].arity == 1:
            cases = [([other], [0, 1]), ([whole], [0, 0])]
        else:
            cases = [([whole, other], aliases) for aliases in ([0, 1, 2], [0, 1, 0])]
            cases += [([whole, whole], aliases) for aliases in ([0, 1, 1], [0, 0, 2], [0, 0, 0])]
            cases += [([other, whole], [0, 1, 2])]
        for inputs, aliases in cases:
            operands = [Operand(f"input_{at + 1}", READ, aliases[at], each) for at, each in enumerate(inputs)]
            yield Signature(
                "tensor_op", (*operands, Operand("output", access, aliases[-1], whole)), {"op": op}
            )


def _topks(dtype: str) -> Iterator[Signature]:
    for k in 8, 2048:
        layouts = (Layout.dense(dtype, (4096,)), Layout.dense(dtype, (k,)), Layout.dense("int64", (k,)))
        rows = zip(("x", "values", "indices"), (READ, WRITE, WRITE), range(3), layouts, strict=True)
        yield Signature("topk", tuple(Operand(*row) for row in rows), {"largest": True})


def _products(lhs: str) -> Iterator[tuple[str, str, str, tuple[str, ...]]]:
    """The dtypes of rhs, out and the accumulator, and the scales: plain products, then quantised ones."""
    if lhs in FLOATS:
        accumulator = "float64" if lhs == "float64" else "float32"
        yield lhs, lhs, accumulator, ()
        yield lhs, accumulator, accumulator, ()
        yield "int8", lhs, accumulator, ()
        yield "int8", lhs, accumulator, ("rhs_scale",)
        if lhs != accumulator:
            yield "int8", accumulator, accumulator, ("rhs_scale",)
    else:
        accumulator = "int32" if DTYPES[lhs].itemsize == 1 else "int64"
        yield lhs, "int32" if accumulator == "int32" else lhs, accumulator, ()
    if lhs in ("int8", "float8_e4m3fn"):
        yield lhs, "float32", accumulator, ("lhs_scale", "rhs_scale")


def _matmuls(dtype: str) -> Iterator[Signature]:
    # Thin on either side, and large enough to be streamed, with rhs lying along k or along n.
    sizes = [(m, n) for few in (1, 4, 12, 24, 64) for m, n in ((few, 8192), (8192, few))]
    for (rhs, out, accumulator, scales), (m, n), k, along_k in itertools.product(
        dict.fromkeys(_products(dtype)), sizes, _WIDTHS, (True, False)
    ):
        layouts = {
            "lhs": Layout.dense(dtype, (m, k)),
            "rhs": Layout.dense(rhs, (n, k)).permute((1, 0)) if along_k else Layout.dense(rhs, (k, n)),
            "out": Layout.dense(out, (m, n)),
            **{role: Layout.dense("float32", (m if role == "lhs_scale" else n,)) for role in scales},
        }
        operands = tuple(
            Operand(role, WRITE if role == "out" else READ, at, layout)
            for at, (role, layout) in enumerate(layouts.items())
        )
        yield Signature("matmul", operands, {"accumulator": accumulator})
