"""Products of 8-bit matrices by cuBLASLt, which says beforehand whether it has a kernel for one."""

import ctypes
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_void_p
from functools import cached_property
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.libraries import Library, LibraryError, created
from tensorrelay_workers.backends.cuda.matmul.cublas import (
    COMPUTE_TYPES,
    DATA_TYPES,
    SCALARS,
    TRANSPOSED,
    WORKSPACE_BYTES,
    storage,
)
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix, Problem

OLDEST_FOR_FLOAT8 = 89

# From cublasLt.h.
MATMUL_DESC_TRANSA = 3
MATMUL_DESC_A_SCALE_POINTER, MATMUL_DESC_B_SCALE_POINTER = 17, 18
MATMUL_DESC_A_SCALE_MODE, MATMUL_DESC_B_SCALE_MODE = 31, 32
MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3
MATRIX_LAYOUT_BATCH_COUNT, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
MATMUL_PREF_MAX_WORKSPACE_BYTES, MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
"""Those of B, C and D follow."""
REDUCTION_SCHEME_COMPUTE_TYPE = 2

_ALIGNMENT = 16
"""The most that it is promised: a moving view keeps no more."""
_RESULT_WORDS = 12
"""Of a cublasLtMatmulHeuristicResult_t, which begins with the algorithm."""
_INVALID_VALUE, _NOT_SUPPORTED = 7, 15


def alignment(matrix: Matrix, leading: int) -> int:
    """In bytes, of each of its lines."""
    return math.gcd(_ALIGNMENT, *(each * matrix.itemsize for each in (matrix.offset, leading, *matrix.batch)))


def takes_float8(problem: Problem, arch: int) -> bool:
    """Both operands must lie along k, in aligned lines."""
    return (
        arch >= OLDEST_FOR_FLOAT8
        and problem.k % _ALIGNMENT == 0
        and all(
            each.column == 1 and storage(each, lines, problem.k) and alignment(each, each.row) == _ALIGNMENT
            for each, lines in ((problem.lhs, problem.m), (problem.rhs.transposed(), problem.n))
        )
    )


def takes_scales(problem: Problem) -> bool:
    """It has them for float8: a number for either operand, or a dense vector for each."""
    left, right = problem.lhs_scale, problem.rhs_scale
    if problem.batches > 1 and (left.given or right.given):
        return False
    are_aligned = all(alignment(each, 0) == _ALIGNMENT for each in (left, right))
    return are_aligned and (left.row, right.column) in ((0, 0), (1, 1))


class CublasLt:
    def __init__(self, device: Device, workspace: int) -> None:
        """`workspace` is the address of cuBLAS's, which is used on the same stream."""
        self._device = device
        self._workspace = workspace

    @cached_property
    def _opened(self) -> tuple[Library, int]:
        api = self._device.open("cublasLt")
        handle = created(api.cublasLtCreate)
        weakref.finalize(self, api.cublasLtDestroy, handle).atexit = False
        return api, handle

    def bind(self, problem: Problem) -> Launch | None:
        """For one batch axis, operands along k, and `out` stored by rows. None if it has no kernel."""
        self._device.activate()
        with ExitStack() as descriptors:
            try:
                issue = self._described(problem, descriptors)
            except LibraryError as error:
                # An older release does not know the mode for vectors of scales.
                if error.status not in (_INVALID_VALUE, _NOT_SUPPORTED):
                    raise
                return None
            if issue is None:
                return None
            weakref.finalize(issue, descriptors.pop_all().close).atexit = False

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            addresses = [matrix.address(blocks) for matrix in problem.matrices]
            self._device.call(issue, _ARGUMENTS.pack(*addresses, *scalars))

        return launch

    def _described(self, problem: Problem, stack: ExitStack) -> Callable[[int, bytes], None] | None:
        """As cuBLAS is, it is asked for out.T = rhs.T @ lhs.T, so its A is rhs."""
        (api, handle), accumulator, workspace = self._opened, problem.accumulator, self._workspace
        operation = created(api.cublasLtMatmulDescCreate, COMPUTE_TYPES[accumulator], DATA_TYPES[accumulator])
        stack.callback(api.cublasLtMatmulDescDestroy, operation)

        def describe(attribute: int, value: Any) -> None:
            _set(api.cublasLtMatmulDescSetAttribute, operation, attribute, value)

        def scale_by(lhs_scale: int, rhs_scale: int) -> None:
            if problem.rhs_scale.given:
                describe(MATMUL_DESC_A_SCALE_POINTER, c_void_p(rhs_scale))
            if problem.lhs_scale.given:
                describe(MATMUL_DESC_B_SCALE_POINTER, c_void_p(lhs_scale))

        describe(MATMUL_DESC_TRANSA, c_int32(TRANSPOSED))
        for mode in (MATMUL_DESC_A_SCALE_MODE, MATMUL_DESC_B_SCALE_MODE) if problem.lhs_scale.row else ():
            describe(mode, c_int32(MATMUL_MATRIX_SCALE_OUTER_VEC_32F))
        scale_by(workspace, workspace)  # The choice of a kernel looks only at which are given.
        shapes = (
            (problem.rhs.transposed(), problem.n, problem.k),
            (problem.lhs, problem.m, problem.k),
            (problem.out, problem.m, problem.n),
        )
        (a, b, c), alignments = zip(*(_layout(api, stack, problem, *each) for each in shapes), strict=True)
        algorithm = _choose(api, handle, (operation, a, b, c, c), (*alignments, alignments[-1]))
        scalar = SCALARS[accumulator]
        number = float if accumulator == "float32" else int

        def issue(stream: int, arguments: bytes) -> None:
            lhs, rhs, out, lhs_scale, rhs_scale, *factors = _ARGUMENTS.unpack(arguments)
            alpha, beta = (byref(scalar(number(each))) for each in factors)
            scale_by(lhs_scale, rhs_scale)
            operands = (alpha, rhs, a, lhs, b, beta, out, c, out, c)
            api.cublasLtMatmul(handle, operation, *operands, algorithm, workspace, WORKSPACE_BYTES, stream)

        return None if algorithm is None else issue


_ARGUMENTS = struct.Struct("<5Q2d")


def _set(setter: Callable[..., None], descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, byref(value), ctypes.sizeof(value))


def _layout(
    api: Library, stack: ExitStack, problem: Problem, matrix: Matrix, lines: int, length: int
) -> tuple[int, int]:
    """Its descriptor, in which a line is a column, and its alignment."""
    leading = matrix.row if lines > 1 else -(-length // _ALIGNMENT) * _ALIGNMENT
    layout = created(api.cublasLtMatrixLayoutCreate, DATA_TYPES[matrix.dtype], length, lines, leading)
    stack.callback(api.cublasLtMatrixLayoutDestroy, layout)
    if problem.batches > 1:
        setter = api.cublasLtMatrixLayoutSetAttribute
        _set(setter, layout, MATRIX_LAYOUT_BATCH_COUNT, c_int32(problem.batches))
        _set(setter, layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(*matrix.batch))
    return layout, alignment(matrix, leading)


def _choose(api: Library, handle: int, descriptors: Sequence[int], alignments: Sequence[int]) -> Any:
    """The parts of a split sum are added in the accumulator's type, and so in a fixed order."""
    wishes = {
        MATMUL_PREF_MAX_WORKSPACE_BYTES: c_int64(WORKSPACE_BYTES),
        MATMUL_PREF_REDUCTION_SCHEME_MASK: c_int32(REDUCTION_SCHEME_COMPUTE_TYPE),
        **dict(enumerate(map(c_int32, alignments), MATMUL_PREF_MIN_ALIGNMENT_A_BYTES)),
    }
    preference, result, count = created(api.cublasLtMatmulPreferenceCreate), _Result(), c_int32()
    try:
        for attribute, value in wishes.items():
            _set(api.cublasLtMatmulPreferenceSetAttribute, preference, attribute, value)
        api.cublasLtMatmulAlgoGetHeuristic(handle, *descriptors, preference, 1, result, byref(count))
    finally:
        api.cublasLtMatmulPreferenceDestroy(preference)
    return result if count.value else None


_Result = ctypes.c_uint64 * _RESULT_WORDS
