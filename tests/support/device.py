"""Runs ops on any back end through the `Backend` interface alone.

A test describes its tensors as NumPy views. Views of one array share a buffer on the device, with the
same strides and offsets, so a test can express any layout or overlap and let NumPy give the answer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Backend, Launch
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tests.support.kernels import compiled

Array = NDArray[Any]

_binaries: dict[tuple[Any, ...], bytes] = {}

TENSOR_OPS = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": lambda x, _: np.sqrt(x),
    "not": lambda x, _: 1 - x,
}


def bind(backend: Backend, signature: Signature) -> Launch:
    plan = backend.prepare(signature)
    return plan.bind(programs(backend, plan.kernels))


def programs(backend: Backend, kernels: Sequence[KernelSource]) -> list[Any]:
    return [_program(backend, source) for source in kernels]


def _program(backend: Backend, source: KernelSource) -> Any:
    compiler = backend.compiler
    key = type(compiler), compiler.version, compiler.target, compiler.options, source
    if key not in _binaries:
        _binaries[key] = compiled(compiler, source)
    return backend.load(source, _binaries[key])


def buffer_of(view: Array) -> Array:
    """The array that owns a view's memory."""
    owner = view
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return owner


def layout_of(view: Array) -> Layout:
    owner, size = buffer_of(view), view.itemsize
    offset = (view.ctypes.data - owner.ctypes.data) // size if view.size else 0
    strides = tuple(stride // size for stride in view.strides)
    return Layout(view.dtype.name, view.shape, strides, offset, owner.nbytes // size)


def describe(kind: str, tensors: Mapping[str, tuple[Array, int]], **params: Any) -> Signature:
    """`tensors` gives each role's view and access, in the signature's order. A role ends at a space."""
    owners = [id(buffer_of(view)) for view, _ in tensors.values()]
    operands = (
        Operand(role.partition(" ")[0], access, owners.index(owner), layout_of(view))
        for (role, (view, access)), owner in zip(tensors.items(), owners, strict=True)
    )
    return Signature(kind, tuple(operands), params)


def run(
    backend: Backend,
    kind: str,
    tensors: Mapping[str, tuple[Array, int]],
    scalars: Sequence[Any] = (),
    **params: Any,
) -> None:
    """Runs one op and updates the written views. Fails if anything else in any buffer changed."""
    signature = describe(kind, tensors, **params)
    launch = bind(backend, signature)
    views = [view for view, _ in tensors.values()]
    flats = {
        each.alias: buffer_of(views[each.alias]).ravel("K").view(np.uint8) for each in signature.operands
    }
    layouts = {alias: Layout.dense("uint8", flat.shape) for alias, flat in flats.items()}
    used, blocks = backend.used, {}
    try:
        for alias, flat in flats.items():
            blocks[alias] = backend.allocate(flat.nbytes)
            backend.upload(blocks[alias], layouts[alias], flat)
        launch([blocks[operand.alias] for operand in signature.operands], scalars)
        results = {alias: backend.download(block, layouts[alias]) for alias, block in blocks.items()}
        backend.fence()()
        for view, operand in zip(views, signature.operands, strict=True):
            if operand.access & WRITE and view.size:
                start, bits = operand.layout.offset * view.itemsize, f"V{view.itemsize}"
                result = np.ascontiguousarray(results[operand.alias])
                view.view(bits)[...] = np.ndarray(view.shape, bits, result, start, view.strides)
        for alias, flat in flats.items():
            assert np.array_equal(results[alias], flat), "the op wrote outside its output"
    finally:
        for block in blocks.values():
            backend.free(block)
    assert backend.used == used, "the op kept a temporary"


def tensor_op(
    backend: Backend,
    op: str,
    x: Array,
    y: Array | None,
    out: Array,
    alpha_1: Any = 1,
    alpha_2: Any = 1,
    beta: Any = 0,
) -> None:
    """A scalar that is an array goes as a 0-d tensor."""
    tensors = {"input_1": (np.broadcast_to(x, out.shape), READ)}
    if y is not None:
        tensors["input_2"] = np.broadcast_to(y, out.shape), READ
    tensors["output"] = out, READ | WRITE if isinstance(beta, np.ndarray) or beta != 0 else WRITE
    number = float if out.dtype.name in FLOATS else int
    scalars = []
    for name, value in {"alpha_1": alpha_1, "alpha_2": alpha_2, "beta": beta}.items():
        if isinstance(value, np.ndarray):
            tensors[name] = value, READ
        scalars.append(number(0 if name in tensors else value))
    run(backend, "tensor_op", tensors, scalars, op=op)


def matmul(
    backend: Backend,
    lhs: Array,
    rhs: Array,
    out: Array,
    *,
    lhs_scale: Array | None = None,
    rhs_scale: Array | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    *batch, m, n = out.shape
    tensors = {
        "lhs": (np.broadcast_to(lhs, (*batch, *lhs.shape[-2:])), READ),
        "rhs": (np.broadcast_to(rhs, (*batch, *rhs.shape[-2:])), READ),
        "out": (out, READ | WRITE if beta else WRITE),
    }
    if lhs_scale is not None:
        tensors["lhs_scale"] = np.broadcast_to(lhs_scale, (*batch, m)), READ
    if rhs_scale is not None:
        tensors["rhs_scale"] = np.broadcast_to(rhs_scale, (*batch, n)), READ
    if lhs.dtype.name not in FLOATS and rhs.dtype.name not in FLOATS:
        accumulator = "int32" if lhs.itemsize == rhs.itemsize == 1 else "int64"
    else:
        accumulator = "float64" if np.float64 in (lhs.dtype, rhs.dtype, out.dtype) else "float32"
    number = float if out.dtype.name in FLOATS else int
    run(backend, "matmul", tensors, (number(alpha), number(beta)), accumulator=accumulator)


def topk(backend: Backend, x: Array, k: int, *, largest: bool = True) -> tuple[Array, Array]:
    values, indices = np.zeros((*x.shape[:-1], k), x.dtype), np.zeros((*x.shape[:-1], k), np.int64)
    tensors = {"x": (x, READ), "values": (values, WRITE), "indices": (indices, WRITE)}
    run(backend, "topk", tensors, largest=largest)
    return values, indices


def sample(dtype: str, shape: int | tuple[int, ...], seed: int = 0) -> Array:
    """Integers over their whole range, and floats around 1."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        return np.array(rng.standard_normal(shape)).astype(DTYPES[dtype])
    if dtype in COMPLEXES:
        return np.array(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), dtype)
    if dtype == "bool":
        return np.array(rng.random(shape) < 0.5)
    return np.array(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def assert_same_bits(actual: Array, expected: Array) -> None:
    """Any NaN matches any other, because processors differ in which NaN arithmetic gives."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind == "c":
        assert_same_bits(actual.real, expected.real)
        assert_same_bits(actual.imag, expected.imag)
        return
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | ((actual != actual) & (expected != expected))
    assert same.all(), f"{actual[~same][:5]} != {expected[~same][:5]} at {np.argwhere(~same)[:5].tolist()}"
