"""Matmuls whose products cuBLAS does.

It writes `out` itself where it can. With scales, or an output of a type or layout that it cannot write, it
leaves its sums in a scratch slab of bounded size, and a kernel finishes each slab.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul import cublas, generated
from tensorrelay_workers.backends.cuda.matmul.cublas import Cublas, NotSupportedError, storage
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix, Problem
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

SLAB_ELEMENTS = 8 << 20
MAX_BATCHES = 65535
"""For one call: the batch becomes a grid's z axis in some of cuBLAS's kernels."""
_MANY_CALLS = 16
_SMALL_CALL = 1 << 22
"""Multiply-adds that take about as long as making a call."""
_SUMS_IN = {"float32": "float32", "float64": "float64", "float16": "float32", "bfloat16": "float32"}

# A launch's blocks are followed by its temporaries, whose positions are counted from this one.
_FIRST_TEMPORARY = 5


def suits(problem: Problem, arch: int) -> bool:
    lhs, rhs, m, n, k = problem.lhs, problem.rhs, problem.m, problem.n, problem.k
    if lhs.dtype != rhs.dtype or k == 0 or max(m, n, k) > cublas.MAX_SIZE:
        return False
    calls = math.prod(problem.batch[:-1])
    if calls > _MANY_CALLS and problem.batches * m * n * k < calls * _SMALL_CALL:
        return False
    if lhs.dtype == "int8":
        # Its int8 kernels want both operands along k in aligned words, and gain nothing on few rows.
        as_they_lie = storage(lhs, m, k) is not None and storage(rhs, k, n) is not None
        return as_they_lie and generated.packs(problem) and min(m, n) > generated.FEW_ROWS
    return _SUMS_IN.get(lhs.dtype) == problem.accumulator and (lhs.dtype != "bfloat16" or arch >= 80)


class _Copy(NamedTuple):
    """Makes a dense temporary of an operand that cuBLAS cannot take as it lies."""

    plan: Plan
    position: int
    nbytes: int


def plan(backend: Backend, device: Device, blas: Cublas, problem: Problem) -> Plan:
    if abs(problem.out.row) < abs(problem.out.column) and problem.m > 1:
        problem = problem.transposed()
    copies: list[_Copy] = []
    problem = problem._replace(
        lhs=_readable(backend, problem, problem.lhs, (problem.m, problem.k), copies),
        rhs=_readable(backend, problem, problem.rhs, (problem.k, problem.n), copies),
    )
    sizes = [copy.nbytes for copy in copies]
    if _writes_out(problem):
        parts = list(_parts(problem, MAX_BATCHES, [0, problem.m], [0, problem.n]))
        own = []
    else:
        parts = list(_slabs(problem))
        sizes.append(
            max(each.batches * each.m * _pitch(each) for each in parts) * DTYPES[problem.accumulator].itemsize
        )
        own = [generated.finisher(problem)]
        if problem.accumulator == "int32":
            own.append(generated.product(problem))
    sources = [kernel.source for kernel in own] + [each for copy in copies for each in copy.plan.kernels]
    kernels = tuple(dict.fromkeys(sources))

    def bind(programs: Sequence[Any]) -> Launch:
        loaded = dict(zip(kernels, programs, strict=True))
        stagers = [copy.plan.bind([loaded[each] for each in copy.plan.kernels]) for copy in copies]
        bound = [(kernel, loaded[kernel.source]) for kernel in own]
        slab = _FIRST_TEMPORARY + len(copies)
        calls = [_through_slab(device, blas, part, slab, bound) if own else blas.bind(part) for part in parts]

        def run(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            for call in calls:
                call(blocks, scalars)

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            with ExitStack() as stack:
                temporaries = [stack.enter_context(backend.scratch(nbytes)) for nbytes in sizes]
                for copy, stage, temporary in zip(copies, stagers, temporaries, strict=False):
                    stage((blocks[copy.position], temporary), ())
                unused = [blocks[0]] * (_FIRST_TEMPORARY - len(blocks))
                run([*blocks, *unused, *temporaries], scalars)

        return launch if sizes else run

    return Plan(kernels, bind)


def _readable(
    backend: Backend, problem: Problem, matrix: Matrix, shape: tuple[int, int], copies: list[_Copy]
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
    position = _FIRST_TEMPORARY + len(copies)
    copies.append(_Copy(backend.prepare(copy), matrix.position, dense.nbytes))
    return Matrix(position, matrix.dtype, 0, row, column, tuple(steps))


def _writes_out(problem: Problem) -> bool:
    stored = storage(problem.out, problem.m, problem.n)
    return (
        stored is not None
        and not stored.by_columns
        and not (problem.lhs_scale.given or problem.rhs_scale.given)
        and problem.accumulator != "int32"
        and problem.out.dtype in (problem.lhs.dtype, problem.accumulator)
    )


def _parts(problem: Problem, batches: int, rows: list[int], columns: list[int]) -> Iterator[Problem]:
    """A problem a call, cut at these rows and columns, and every `batches` along the last batch axis."""
    *outer, inner = problem.batch or (1,)
    for *index, first in itertools.product(*map(range, outer), range(0, inner, batches)):
        at = (*index, first)[: len(problem.batch)]
        for down, across in itertools.product(itertools.pairwise(rows), itertools.pairwise(columns)):
            yield problem.part(at, min(batches, inner - first), range(*down), range(*across))


def _slabs(problem: Problem) -> Iterator[Problem]:
    m, n = problem.m, problem.n
    rows = min(m, max(math.isqrt(SLAB_ELEMENTS), SLAB_ELEMENTS // _pitch(problem)) // 16 * 16)
    columns = SLAB_ELEMENTS // rows // 16 * 16
    cuts = {*range(0, n, columns), n}
    if problem.accumulator == "int32":
        # cuBLAS may refuse a width that is not a multiple of four. That then costs only the last few columns.
        cuts.add(n // 16 * 16 if n % 4 else n)
    batches = min(max(SLAB_ELEMENTS // (m * _pitch(problem)), 1), MAX_BATCHES)
    return _parts(problem, batches, [*range(0, m, rows), m], sorted(cuts))


def _pitch(problem: Problem) -> int:
    return -(-problem.n // 16) * 16


def _through_slab(
    device: Device,
    blas: Cublas,
    part: Problem,
    position: int,
    kernels: Sequence[tuple[generated.Kernel, int]],
) -> Launch:
    """`kernels` are the finisher and, if there is one, the kernel to use should cuBLAS refuse."""
    sums = Matrix(position, part.accumulator, 0, _pitch(part), 1, (part.m * _pitch(part),))
    multiply = blas.bind(part._replace(out=sums))
    (finisher, function), *spare = kernels
    finish = finisher.bind(device, function, part._replace(lhs=sums))
    instead = [kernel.bind(device, function, part) for kernel, function in spare]

    def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        try:
            multiply(blocks, (1, 0))
        except NotSupportedError:
            if not instead:
                raise
            instead[0](blocks, scalars)
        else:
            finish(blocks, scalars)

    return launch
