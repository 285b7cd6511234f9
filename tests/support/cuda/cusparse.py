"""The double's `cupy.cuda.cusparse`: CSR products, on the strictest reading of what cuSPARSE takes."""

import ctypes
import itertools

import numpy as np

from tests.support.cuda.arrays import view
from tests.support.cuda.gpu import ILLEGAL_ADDRESS
from tests.support.cuda.native import Status

INVALID_VALUE = 3
NOT_SUPPORTED = 10

_DATA_TYPES = {0: np.float32, 1: np.float64}
_SPMM_CSR_ALG3 = 12


class CuSparseError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cuSPARSE status {status}")
        self.status = status


def _require(holds, status=INVALID_VALUE):
    if not holds:
        raise CuSparseError(status)


class Cusparse:
    CuSparseError = CuSparseError
    CUSPARSE_CSRMV_ALG2 = 3
    CUSPARSE_INDEX_32I = 2
    CUSPARSE_INDEX_BASE_ZERO = 0
    CUSPARSE_OPERATION_NON_TRANSPOSE = 0
    CUSPARSE_ORDER_COL = 1
    CUSPARSE_ORDER_ROW = 2

    def __init__(self, gpu, current_stream):
        self._gpu = gpu
        self._current_stream = current_stream
        self._live = {}
        self._streams = {}
        self._ids = itertools.count(1)

    def _made(self, kind, *fields):
        number = next(self._ids)
        self._live[kind, number] = fields
        return number

    def create(self):
        return self._made("handle")

    def destroy(self, handle):
        del self._live["handle", handle]

    def destroySpMat(self, desc):
        del self._live["sparse", desc]

    def destroyDnVec(self, desc):
        del self._live["vector", desc]

    def destroyDnMat(self, desc):
        del self._live["matrix", desc]

    # fmt: off
    def createCsr(
        self, rows, cols, nnz, csrRowOffsets, csrColind, csrValues, csrRowOffsetsType, csrColIndType, idxBase,
        valueType,
    ):
        # fmt: on
        _require((csrRowOffsetsType, csrColIndType, idxBase) == (2, 2, 0), NOT_SUPPORTED)
        _require(0 < nnz <= rows * cols and max(rows, cols, nnz) < 1 << 31)
        return self._made("sparse", rows, cols, nnz, csrRowOffsets, csrColind, csrValues, valueType)

    def createDnVec(self, size, values, valueType):
        return self._made("vector", values, (size, 1), (1, 1), valueType, None)

    def createDnMat(self, rows, cols, ld, values, valueType, order):
        by_rows = order == self.CUSPARSE_ORDER_ROW
        _require(ld >= (cols if by_rows else rows))
        return self._made("matrix", values, (rows, cols), (ld, 1) if by_rows else (1, ld), valueType, order)

    def spMV_bufferSize(self, handle, opA, alpha, matA, vecX, beta, vecY, computeType, alg):
        assert (opA, alg) == (0, self.CUSPARSE_CSRMV_ALG2), "the sums would differ from run to run"
        return self._checked(handle, matA, "vector", vecX, vecY, computeType)

    def spMM_bufferSize(self, handle, opA, opB, alpha, matA, matB, beta, matC, computeType, alg):
        assert (opA, opB, alg) == (0, 0, _SPMM_CSR_ALG3), "the sums would differ from run to run"
        return self._checked(handle, matA, "matrix", matB, matC, computeType)

    def _checked(self, handle, sparse, kind, source, target, compute):
        """Gives the size of the workspace."""
        self._gpu.refuse_library("cuSPARSE", self._current_stream().ptr)
        self._streams[handle] = self._current_stream().ptr  # CuPy does this before every call.
        _require(("handle", handle) in self._live)
        rows, cols, nnz, *_, stored = self._live["sparse", sparse]
        (x, x_shape, _, x_type, x_order), (y, y_shape, _, y_type, y_order) = (
            self._live[kind, each] for each in (source, target)
        )
        _require((x_shape[0], y_shape) == (cols, (rows, x_shape[1])) and x % 16 == y % 16 == 0)
        _require(stored == x_type == y_type == compute in _DATA_TYPES and x_order == y_order, NOT_SUPPORTED)
        return 8 + nnz // 4

    def _multiply(self, stream, alpha, sparse, kind, source, beta, target, workspace, nbytes):
        rows, cols, nnz, indptr, indices, values, code = self._live["sparse", sparse]
        dtype = _DATA_TYPES[code]
        scalar = np.ctypeslib.as_ctypes_type(dtype)
        alpha, beta = (dtype(ctypes.cast(at, ctypes.POINTER(scalar))[0]) for at in (alpha, beta))
        vectors = [(indptr, rows + 1, "i4"), (indices, nnz, "i4"), (values, nnz, dtype)]
        vectors.append((workspace, nbytes, "u1"))
        arrays = [self._array(address, (size,), (1,), each) for address, size, each in vectors]
        arrays += [self._array(*self._live[kind, each][:3], dtype) for each in (source, target)]

        def run():
            if any(each is None for each in arrays):
                return ILLEGAL_ADDRESS
            starts, columns, entries, scratch, x, y = arrays
            of_row = np.repeat(np.arange(rows), np.diff(starts))
            ascending = (np.diff(of_row * cols + columns) > 0).all()
            if not ascending or columns.min() < 0 or columns.max() >= cols or np.shares_memory(x, y):
                return ILLEGAL_ADDRESS
            scratch[:] = 0xA5
            with np.errstate(all="ignore"):
                sums = np.zeros_like(y)
                np.add.at(sums, of_row, entries[:, None] * x[columns])
                y[...] = alpha * sums + beta * y  # Even if beta is 0.
            return None

        self._gpu.submit(stream, run, "cusparse")

    def _array(self, address, shape, strides, dtype):
        dtype = np.dtype(dtype)
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if not self._gpu.device.holds(address, reach * dtype.itemsize):
            return None
        return view(address, shape, dtype, [stride * dtype.itemsize for stride in strides])


class CusparseInC:
    """The calls that the back end makes of the library itself, on the binding's descriptors."""

    def __init__(self, binding):
        self._binding = binding

    def cusparseSetStream(self, handle, stream):
        self._binding._streams[handle] = stream or 0

    def cusparseSpMV(self, handle, *args):
        self._run(self._binding.spMV_bufferSize, "vector", handle, args)

    def cusparseSpMM(self, handle, *args):
        self._run(self._binding.spMM_bufferSize, "matrix", handle, args)

    def _run(self, measure, kind, handle, args):
        *_, alpha, sparse, source, beta, target, _, _, workspace = args
        stream = self._binding._streams[handle]
        try:
            nbytes = measure(handle, *args[:-1])
        except CuSparseError as error:
            raise Status(error.status) from None
        self._binding._streams[handle] = stream
        self._binding._multiply(stream, alpha, sparse, kind, source, beta, target, workspace, nbytes)
