"""Matmuls whose products cuBLAS or cuBLASLt does, on tensor cores where the types have them.

The library writes `out` itself where it can. With scales that it cannot apply, or an output of a type or
layout that it cannot write, it leaves its sums in a scratch slab of bounded size, and a kernel finishes each
slab. An 8-bit operand that it cannot read goes to it in 16 bits, a bounded panel at a time.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul import cublas, cublaslt, generated, widening
from tensorrelay_workers.backends.cuda.matmul.cublas import Cublas, storage
from tensorrelay_workers.backends.cuda.matmul.cublaslt import CublasLt
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix, Problem
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

SLAB_ELEMENTS = 8 << 20
PANEL_ELEMENTS = 16 << 20
MAX_BATCHES = 65535
"""For one call: the batch becomes a grid's z axis in some of cuBLAS's kernels."""
_MANY_CALLS = 16
_SMALL_CALL = 1 << 22
"""Multiply-adds that take about as long as making a call."""
_FLOAT8 = "float8_e4m3fn"
_NARROW = {"int8", "uint8", _FLOAT8}
_SUMS_IN = {"float32": "float32", "float64": "float64", "float16": "float32", "bfloat16": "float32"}

# A launch's blocks are followed by its temporaries: the slab, and then a copy or a panel of each operand.
_SLAB, _OF_LHS, _OF_RHS = 5, 6, 7


class Libraries(NamedTuple):
    blas: Cublas
    lt: CublasLt


def operand_type(problem: Problem, arch: int) -> str | None:
    """The dtype in which a library is to read both operands. None leaves the product to our own kernels."""
    lhs, rhs, m, n, k = problem.lhs, problem.rhs, problem.m, problem.n, problem.k
    calls, given = math.prod(problem.batch[:-1]), {lhs.dtype, rhs.dtype}
    if problem.accumulator in COMPLEXES:
        return problem.accumulator
    if k == 0 or max(m, n, k) > cublas.MAX_SIZE:
        return None
    if calls > _MANY_CALLS and problem.batches * m * n * k < calls * _SMALL_CALL:
        return None
    # With few rows, reading the narrow operand once is all the work.
    if given & _NARROW and min(m, n) <= generated.FEW_ROWS:
        return None
    if given == {"int8"}:  # Its kernels want both operands along k, in aligned words.
        return "int8" if storage(lhs, m, k) and storage(rhs, k, n) and generated.packs(problem) else None
    if given == {_FLOAT8} and cublaslt.takes_float8(problem, arch):
        return _FLOAT8
    dtype, *others = given - _NARROW or {"float16"}
    if others or (given & _NARROW and DTYPES[dtype].itemsize != 2) or (dtype == "bfloat16" and arch < 80):
        return None
    return dtype if _SUMS_IN.get(dtype) == problem.accumulator else None


class _Copy(NamedTuple):
    """Makes a dense temporary of an operand that cuBLAS cannot take as it lies."""

    plan: Plan
    source: int
    target: int
    nbytes: int


def plan(backend: Backend, device: Device, libraries: Libraries, problem: Problem, dtype: str) -> Plan:
    if abs(problem.out.row) < abs(problem.out.column) and problem.m > 1:
        problem = problem.transposed()
    copies: list[_Copy] = []
    lhs, rhs = (
        _readable(backend, problem, matrix, shape, target, copies) if matrix.dtype == dtype else matrix
        for matrix, shape, target in (
            (problem.lhs, (problem.m, problem.k), _OF_LHS),
            (problem.rhs, (problem.k, problem.n), _OF_RHS),
        )
    )
    route = _Route(device, libraries, problem._replace(lhs=lhs, rhs=rhs), dtype)
    kernels = tuple(dict.fromkeys([*route.kernels, *(each for copy in copies for each in copy.plan.kernels)]))

    def bind(programs: Sequence[Any]) -> Launch:
        loaded = dict(zip(kernels, programs, strict=True))
        sizes = {copy.target: copy.nbytes for copy in copies}
        stagers = [copy.plan.bind([loaded[each] for each in copy.plan.kernels]) for copy in copies]
        calls = route.bind(loaded, sizes)

        def run(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            for call in calls:
                call(blocks, scalars)

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            every = [*blocks, *[blocks[0]] * (_OF_RHS + 1 - len(blocks))]
            with ExitStack() as stack:
                for position, nbytes in sizes.items():
                    every[position] = stack.enter_context(backend.scratch(nbytes))
                for copy, stage in zip(copies, stagers, strict=True):
                    stage((every[copy.source], every[copy.target]), ())
                run(every, scalars)

        return launch if sizes else run

    return Plan(kernels, bind, recordable=True)


def _readable(
    backend: Backend,
    problem: Problem,
    matrix: Matrix,
    shape: tuple[int, int],
    target: int,
    copies: list[_Copy],
) -> Matrix:
    """The matrix itself, or the temporary that an entry added to `copies` makes of it."""
    if storage(matrix, *shape) is not None:
        return matrix
    batch = tuple(extent if step else 1 for extent, step in zip(problem.batch, matrix.batch, strict=True))
    dense = Layout.dense(matrix.dtype, (*batch, *shape))
    strided = dense._replace(strides=(*matrix.batch, matrix.row, matrix.column), offset=matrix.offset)
    strided = strided._replace(capacity=strided.span[1])
    copy = Signature("copy", (Operand("src", READ, 0, strided), Operand("dst", WRITE, 1, dense)), {})
    *steps, row, column = dense.broadcast_to((*problem.batch, *shape)).strides
    copies.append(_Copy(backend.prepare(copy), matrix.position, target, dense.nbytes))
    return Matrix(target, matrix.dtype, 0, row, column, tuple(steps))


class _Route:
    """The calls of one product. Only on a GPU does cuBLASLt say which of them it takes."""

    def __init__(self, device: Device, libraries: Libraries, problem: Problem, dtype: str) -> None:
        self._device = device
        self._problem = problem
        self._dtype = dtype
        self._multiplier = libraries.lt if dtype in _NARROW else libraries.blas
        self._wideners = {
            position: widening.source(matrix, dtype)
            for position, matrix in ((_OF_LHS, problem.lhs), (_OF_RHS, problem.rhs))
            if matrix.dtype != dtype
        }
        self._is_direct = self._writes_out()
        self._finisher = None if self._is_direct and dtype not in _NARROW else generated.finisher(problem)
        self._spare = generated.product(problem) if dtype in _NARROW else None
        own = (kernel.source for kernel in (self._finisher, self._spare) if kernel)
        self.kernels = [*own, *self._wideners.values()]

    def bind(self, loaded: Mapping[KernelSource, Any], sizes: dict[int, int]) -> list[Launch]:
        """Adds the bytes of its temporaries to `sizes`, by position."""
        device = self._device
        if self._is_direct:
            direct = [self._multiply(part, loaded, sizes) for part in self._parts(by_slabs=False)]
            if all(direct):
                return [call for calls in direct for call in calls]
        assert self._finisher is not None
        calls: list[Launch] = []
        for part in self._parts(by_slabs=True):
            sums = Matrix(_SLAB, part.accumulator, 0, _padded(part.n), 1, (part.m * _padded(part.n),))
            absent = Matrix(-1, "float32", 0, 0, 0, (0,))
            if multiply := self._multiply(
                part._replace(out=sums, lhs_scale=absent, rhs_scale=absent), loaded, sizes
            ):
                sizes[_SLAB] = max(sizes.get(_SLAB, 0), part.batches * sums.batch[0] * sums.itemsize)
                calls += [partial(_unscaled, call) for call in multiply]
                calls.append(
                    self._finisher.bind(device, loaded[self._finisher.source], part._replace(lhs=sums))
                )
            else:
                assert self._spare is not None
                calls.append(self._spare.bind(device, loaded[self._spare.source], part))
        return calls

    def _multiply(
        self, part: Problem, loaded: Mapping[KernelSource, Any], sizes: dict[int, int]
    ) -> list[Launch]:
        """Empty if the library has no kernel for it."""
        operands, calls = {_OF_LHS: part.lhs, _OF_RHS: part.rhs}, []
        for position, source in self._wideners.items():
            shape = (part.m, part.k) if position == _OF_LHS else (part.k, part.n)
            panel = widening.Panel(operands[position], (part.batches, *shape), self._dtype, position)
            operands[position], sizes[position] = panel.wide, max(sizes.get(position, 0), panel.nbytes)
            calls.append(panel.bind(self._device, loaded[source]))
        multiply = self._multiplier.bind(part._replace(lhs=operands[_OF_LHS], rhs=operands[_OF_RHS]))
        return [] if multiply is None else [*calls, multiply]

    def _writes_out(self) -> bool:
        problem, dtype = self._problem, self._dtype
        stored = storage(problem.out, problem.m, problem.n)
        if stored is None or stored.by_columns or dtype == "int8":
            return False
        if dtype == _FLOAT8:
            return problem.out.dtype in ("float16", "bfloat16", "float32") and cublaslt.takes_scales(problem)
        is_scaled = problem.lhs_scale.given or problem.rhs_scale.given
        return not is_scaled and problem.out.dtype in (dtype, problem.accumulator)

    def _parts(self, *, by_slabs: bool) -> Iterator[Problem]:
        """A problem for each call."""
        problem = self._problem
        m, n = rows, columns = problem.m, problem.n
        batches = MAX_BATCHES
        if by_slabs:
            rows = min(m, max(math.isqrt(SLAB_ELEMENTS), SLAB_ELEMENTS // _padded(n)) // 16 * 16)
            columns = SLAB_ELEMENTS // rows // 16 * 16
            batches = min(SLAB_ELEMENTS // (m * _padded(n)), batches)
        lines = max(PANEL_ELEMENTS // _padded(problem.k) // 16 * 16, 16)
        if _OF_LHS in self._wideners:
            rows, batches = min(rows, lines), min(lines // m, batches)
        if _OF_RHS in self._wideners:
            columns, batches = min(columns, lines), min(lines // n, batches)
        down, across, batches = [*range(0, m, rows), m], {*range(0, n, columns), n}, max(batches, 1)
        if by_slabs and self._dtype in _NARROW and n % (4 if self._dtype == "int8" else 16):
            across.add(n // 16 * 16)  # If the library refuses an odd width, that costs only the last columns.
        *outer, inner = problem.batch or (1,)
        for *index, first in itertools.product(*map(range, outer), range(0, inner, batches)):
            at = (*index, first)[: len(problem.batch)]
            for cuts in itertools.product(itertools.pairwise(down), itertools.pairwise(sorted(across))):
                yield problem.part(at, min(batches, inner - first), range(*cuts[0]), range(*cuts[1]))


def _padded(length: int) -> int:
    return -(-length // 16) * 16


def _unscaled(call: Launch, blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
    call(blocks, (1, 0))
