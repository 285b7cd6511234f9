"""One cuBLAS GEMM, for matrices that are described by rows."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Block, Launch
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.libraries import created
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix, Problem

MAX_SIZE = (1 << 31) - 1
"""Sizes and leading dimensions are C ints."""
WORKSPACE_BYTES = 32 << 20
"""What NVIDIA advises for Hopper. Without one of ours, a call in a graph would allocate."""

# From library_types.h and cublas_api.h.
DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "int8": 3,
    "complex64": 4,
    "complex128": 5,
    "int32": 10,
    "bfloat16": 14,
    "float8_e4m3fn": 28,
}
COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72, "complex64": 68, "complex128": 70}
TRANSPOSED = 1
_GEMM_DEFAULT = -1
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16

SCALARS: dict[str, Any] = {"float32": ctypes.c_float, "float64": ctypes.c_double, "int32": ctypes.c_int32}
SCALARS |= {"complex64": ctypes.c_float * 2, "complex128": ctypes.c_double * 2}
"""Each takes a real number. An array leaves its second element, the imaginary part, at 0."""
_ARGUMENTS = struct.Struct("<3Q2d")


class Storage(NamedTuple):
    by_columns: bool
    leading: int


def storage(matrix: Matrix, rows: int, columns: int) -> Storage | None:
    """How cuBLAS can take a matrix as it lies, if it can."""
    if any(step < 0 for step in matrix.batch):
        return None
    for by_columns, lines, length, outer, inner in (
        (False, rows, columns, matrix.row, matrix.column),
        (True, columns, rows, matrix.column, matrix.row),
    ):
        leading = outer if lines > 1 else length
        if (inner == 1 or length == 1) and length <= leading <= MAX_SIZE:
            return Storage(by_columns, leading)
    return None


class Cublas:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._api = api = device.open("cublas")
        self.workspace = device.cupy.cuda.Memory(WORKSPACE_BYTES)
        self._stream: int | None = None
        # A handle of our own, whose math mode no user's function changes. The compute types above rule out
        # TF32; this rules out adding the parts of a split sum in a 16-bit output's type.
        self._handle = created(api.cublasCreate_v2)
        weakref.finalize(self, api.cublasDestroy_v2, self._handle).atexit = False
        api.cublasSetMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def bind(self, problem: Problem) -> Launch:
        """For a problem with one batch axis, matrices that have a `storage`, and `out` stored by rows."""
        api = self._api
        lhs, rhs, out = problem.lhs, problem.rhs, problem.out
        m, n, k, batches = problem.m, problem.n, problem.k, problem.batches
        of_lhs, of_rhs, of_out = storage(lhs, m, k), storage(rhs, k, n), storage(out, m, n)
        if of_lhs is None or of_rhs is None or of_out is None or of_out.by_columns:
            raise ValueError(f"cuBLAS cannot take {problem}")
        # cuBLAS reads by columns, so it sees every matrix transposed, and is asked for out.T = rhs.T @ lhs.T.
        ops = [TRANSPOSED * each.by_columns for each in (of_rhs, of_lhs)]
        head = (self._handle, *ops, n, m, k)
        a, b, c = (
            (DATA_TYPES[matrix.dtype], stored.leading, *(matrix.batch if batches > 1 else ()))
            for matrix, stored in ((rhs, of_rhs), (lhs, of_lhs), (out, of_out))
        )
        tail = (
            *(problem.batch if batches > 1 else ()),
            COMPUTE_TYPES[problem.accumulator],
            _GEMM_DEFAULT,
        )
        gemm = api.cublasGemmStridedBatchedEx if batches > 1 else api.cublasGemmEx
        scalar = SCALARS[problem.accumulator]

        def issue(stream: int, arguments: bytes) -> None:
            at_a, at_b, at_c, *factors = _ARGUMENTS.unpack(arguments)
            alpha, beta = (ctypes.byref(scalar(each)) for each in factors)
            self._use(stream)
            gemm(*head, alpha, at_a, *a, at_b, *b, beta, at_c, *c, *tail)

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            addresses = rhs.address(blocks), lhs.address(blocks), out.address(blocks)
            self._device.call(issue, _ARGUMENTS.pack(*addresses, *scalars))

        return launch

    def _use(self, stream: int) -> None:
        if stream != self._stream:
            self._stream = None
            self._api.cublasSetStream_v2(self._handle, stream)
            # Setting the stream has reset it.
            self._api.cublasSetWorkspace_v2(self._handle, self.workspace.ptr, WORKSPACE_BYTES)
            self._stream = stream
