"""One cuBLAS GEMM, for matrices that are described by rows."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Block, Launch
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.matmul.problem import Matrix, Problem

MAX_SIZE = (1 << 31) - 1
"""Sizes and leading dimensions are C ints."""

# From library_types.h and cublas_api.h. CuPy 14.2 does not name them all.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_STATUS_NOT_SUPPORTED = 15
_SCALARS: dict[str, Any] = {"float32": ctypes.c_float, "float64": ctypes.c_double, "int32": ctypes.c_int32}


class NotSupportedError(RuntimeError):
    """cuBLAS has no kernel for these sizes and types on this GPU. It has written nothing."""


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
        self._api = device.cupy.cuda.cublas
        # A handle of our own, whose math mode no user's function changes. The compute types above rule out
        # TF32; this rules out adding the parts of a split sum in a 16-bit output's type.
        self._handle = self._api.create()
        weakref.finalize(self, self._api.destroy, self._handle).atexit = False
        self._api.setMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)

    def bind(self, problem: Problem) -> Launch:
        """For a problem with one batch axis, matrices that have a `storage`, and `out` stored by rows."""
        api = self._api
        lhs, rhs, out = problem.lhs, problem.rhs, problem.out
        m, n, k, batches = problem.m, problem.n, problem.k, problem.batches
        of_lhs, of_rhs, of_out = storage(lhs, m, k), storage(rhs, k, n), storage(out, m, n)
        if of_lhs is None or of_rhs is None or of_out is None or of_out.by_columns:
            raise ValueError(f"cuBLAS cannot take {problem}")
        # cuBLAS reads by columns, so it sees every matrix transposed, and is asked for out.T = rhs.T @ lhs.T.
        ops = [api.CUBLAS_OP_T if each.by_columns else api.CUBLAS_OP_N for each in (of_rhs, of_lhs)]
        head = (self._handle, *ops, n, m, k)
        a, b, c = (
            (DATA_TYPES[matrix.dtype], stored.leading, *(matrix.batch if batches > 1 else ()))
            for matrix, stored in ((rhs, of_rhs), (lhs, of_lhs), (out, of_out))
        )
        tail = (
            *(problem.batch if batches > 1 else ()),
            COMPUTE_TYPES[problem.accumulator],
            api.CUBLAS_GEMM_DEFAULT,
        )
        gemm = api.gemmStridedBatchedEx if batches > 1 else api.gemmEx
        scalar = _SCALARS[problem.accumulator]

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            alpha, beta = map(scalar, scalars)
            operands = (ctypes.addressof(alpha), rhs.address(blocks), *a, lhs.address(blocks), *b)
            self._device.activate()
            try:
                # CuPy points the handle at the thread's current stream before every call.
                with self._device.stream:
                    gemm(*head, *operands, ctypes.addressof(beta), out.address(blocks), *c, *tail)
            except api.CUBLASError as error:
                if error.status == _STATUS_NOT_SUPPORTED:
                    raise NotSupportedError(
                        f"cuBLAS refuses {m} × {k} by {k} × {n} in {lhs.dtype}"
                    ) from error
                raise

        return launch
