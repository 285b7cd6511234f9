"""cuSPARSE's products, with descriptors from CuPy's binding. That has no SDDMM.

`cupyx.cusparse` is passed over: it chooses algorithms whose sums differ from run to run, and waits for the
device to learn whether a matrix is sorted.
"""

import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Launch
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.libraries import Library, LibraryError
from tensorrelay_workers.backends.cuda.matmul.cublas import DATA_TYPES, SCALARS
from tensorrelay_workers.backends.sparse import Problem
from tensorrelay_workers.protocol.layout import Layout

MAX_SIZE = 1 << 30
"""Well inside its 32-bit counters, which some releases overflow near their limit."""
MAX_WIDTH = 65535
"""The width becomes a grid's y axis in some of its kernels."""
# From cusparse.h: CUSPARSE_SPMV_CSR_ALG2 and CUSPARSE_SPMM_CSR_ALG3, which give the same bits on each run.
SPMV_ALGORITHM = 3
SPMM_ALGORITHM = 12
_STATUS_NOT_SUPPORTED = 10
_ALIGNMENT = 16
_ARGUMENTS = struct.Struct("<6Q2d")
"""The three arrays of the matrix, the two dense operands and the workspace; then alpha and beta."""


class Cusparse:
    def __init__(self, backend: Backend, device: Device) -> None:
        self._backend = backend
        self._device = device

    @functools.cached_property
    def _opened(self) -> tuple[Any, Library, int] | None:
        """The binding, the C interface and a handle. It is large, so it loads late, and it may be absent."""
        try:
            api = self._device.cupy.cuda.cusparse
        except ImportError:
            return None
        self._device.activate()
        handle = api.create()
        weakref.finalize(self, api.destroy, handle).atexit = False
        return api, self._device.open("cusparse"), handle

    def bind(
        self,
        problem: Problem,
        pack: Callable[[Sequence[Block], Sequence[Any]], bytes],
        instead: Callable[[int, bytes], None],
    ) -> Launch | None:
        """Should cuSPARSE refuse at the last moment, `instead` gets the stream and what `pack` gave."""
        if not _suits(problem) or self._opened is None:
            return None
        (api, library, handle), device = self._opened, self._device
        x, y, dtype = problem.by_column, problem.by_row, problem.values.dtype
        kind, index, plain = DATA_TYPES[dtype], api.CUSPARSE_INDEX_32I, api.CUSPARSE_OPERATION_NON_TRANSPOSE
        if problem.width == 1:
            ops, algorithm, measure, run = [plain], SPMV_ALGORITHM, api.spMV_bufferSize, library.cusparseSpMV
        else:
            ops, algorithm, measure, run = (
                [plain, plain],
                SPMM_ALGORITHM,
                api.spMM_bufferSize,
                library.cusparseSpMM,
            )

        def dense(stack: ExitStack, address: int, layout: Layout) -> int:
            lines, width = layout.shape
            if width == 1:
                made: int = api.createDnVec(lines, address, kind)
                stack.callback(api.destroyDnVec, made)
            else:
                by_rows = _by_rows(problem)
                order = api.CUSPARSE_ORDER_ROW if by_rows else api.CUSPARSE_ORDER_COL
                made = api.createDnMat(lines, width, width if by_rows else lines, address, kind, order)
                stack.callback(api.destroyDnMat, made)
            return made

        def described(stack: ExitStack, addresses: Sequence[int], alpha: Any, beta: Any) -> tuple[int, ...]:
            *stored, source, target = addresses
            sizes = (problem.rows, x.shape[0], problem.entries)
            matrix = api.createCsr(*sizes, *stored, index, index, api.CUSPARSE_INDEX_BASE_ZERO, kind)
            stack.callback(api.destroySpMat, matrix)
            product = (ctypes.addressof(alpha), matrix, dense(stack, source, x))
            return (handle, *ops, *product, ctypes.addressof(beta), dense(stack, target, y), kind, algorithm)

        def issue(stream: int, arguments: bytes) -> None:
            *addresses, workspace, alpha, beta = _ARGUMENTS.unpack_from(arguments)
            factors = SCALARS[dtype](alpha), SCALARS[dtype](beta)
            if not problem.reads_output:
                # It does not promise to leave the output unread, and 0 times an old NaN is NaN.
                device.runtime.memsetAsync(addresses[-1], 0, y.nbytes, stream)
            library.cusparseSetStream(handle, stream)
            try:
                with ExitStack() as stack:
                    run(*described(stack, addresses, *factors), workspace)
            except LibraryError as error:
                if error.status != _STATUS_NOT_SUPPORTED:
                    raise
                instead(stream, arguments[_ARGUMENTS.size :])

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            pairs = zip(blocks, problem.signature.operands, strict=True)
            addresses = [block.address + each.layout.byte_offset for block, each in pairs]
            with self._backend.scratch(nbytes) as workspace:
                device.call(
                    issue, _ARGUMENTS.pack(*addresses, workspace.address, *scalars) + pack(blocks, scalars)
                )

        device.activate()
        try:
            with ExitStack() as stack:  # The size depends on no address.
                one = SCALARS[dtype](1)
                nbytes: int = measure(*described(stack, [_ALIGNMENT] * 5, one, one))
        except api.CuSparseError as error:
            if error.status != _STATUS_NOT_SUPPORTED:
                raise
            return None
        return launch


def _by_rows(problem: Problem) -> bool:
    return problem.by_column.is_contiguous and problem.by_row.is_contiguous


def _suits(problem: Problem) -> bool:
    x, y, params = problem.by_column, problem.by_row, problem.signature.params
    return (
        not problem.samples
        and params["canonical"]
        and (problem.halo, params["first"]) == (None, 0)
        and problem.indices.dtype == "int32"
        and problem.values.dtype == x.dtype == y.dtype in ("float32", "float64")
        and 0 < problem.entries <= max(problem.entries, x.size, y.size) <= MAX_SIZE
        and problem.width <= MAX_WIDTH
        and not any(each.byte_offset % _ALIGNMENT for each in (x, y))
        and (_by_rows(problem) or all(each.permute((1, 0)).is_contiguous for each in (x, y)))
    )
