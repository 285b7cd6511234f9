"""The double's cuBLAS and cuBLASLt: column-major GEMM, on the strictest reading of what they take."""

import ctypes
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.support.cuda.arrays import view
from tests.support.cuda.gpu import ILLEGAL_ADDRESS
from tests.support.cuda.native import Status, require

INVALID_VALUE = 7
EXECUTION_FAILED = 13
NOT_SUPPORTED = 15

INT8, INT32, FLOAT8 = 3, 10, 28
DATA_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, INT8: np.int8, INT32: np.int32}
DATA_TYPES |= {14: ml_dtypes.bfloat16, FLOAT8: ml_dtypes.float8_e4m3fn}
DATA_TYPES |= {4: np.complex64, 5: np.complex128}
COMPUTE_TYPES = {68: np.float32, 70: np.float64, 72: np.int32}
_COMBINATIONS = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}
_COMBINATIONS |= {(68, 4, 4), (70, 5, 5)}
_LT_COMBINATIONS = {(72, INT8, INT32), (68, FLOAT8, 0), (68, FLOAT8, 2), (68, FLOAT8, 14)}
"""The compute type, that of A and B, and that of C."""
_NO_REDUCED_PRECISION_REDUCTION = 16
_TRANSA, _A_SCALE, _B_SCALE, _A_MODE, _B_MODE = 3, 17, 18, 31, 32
_VECTORS = 3


class _Gemm:
    def __init__(self, gpu):
        self._gpu = gpu
        self.live = {}
        self._handles = itertools.count(1 << 40)

    def _give(self, out, **fields):
        handle = ctypes.c_void_p.from_address(out).value = next(self._handles)
        self.live[handle] = SimpleNamespace(attributes={}, **fields)

    def _destroy(self, handle):
        del self.live[handle]

    def _matrices(self, address, data_type, shape, strides):
        dtype = np.dtype(DATA_TYPES[data_type])
        reach = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if min(strides) < 0 or not self._gpu.device.holds(address, reach * dtype.itemsize):
            return None
        return view(address, shape, dtype, [stride * dtype.itemsize for stride in strides])

    def _submit(self, name, stream, compute_type, scalars, matrices, *, scales=(), split=False):
        """`matrices` and `scales` are arguments of `_matrices`: memory may go before the call runs."""
        require(not (self._gpu.error or self._gpu.refusal(stream, capturable=True)), EXECUTION_FAILED)
        compute = COMPUTE_TYPES[compute_type]
        compute = DATA_TYPES[matrices[2][1]] if matrices[2][1] in (4, 5) else compute
        alpha, beta = (np.frombuffer(ctypes.string_at(at, compute().itemsize), compute)[0] for at in scalars)

        def run():
            a, b, c, *factors = arrays = [self._matrices(*each) for each in (*matrices, *scales)]
            if any(each is None for each in arrays):
                return ILLEGAL_ADDRESS
            with np.errstate(all="ignore"):
                # Unless it is told not to, cuBLAS may keep the parts of a split sum in the output's type.
                k = a.shape[2]
                parts = (slice(k // 2), slice(k // 2, k)) if split else (slice(k),)
                sums = (a[:, :, part].astype(compute) @ b[:, part].astype(compute) for part in parts)
                result = alpha * sum(each.astype(c.dtype).astype(compute) if split else each for each in sums)
                for factor in factors:
                    result = result * factor
                c[...] = result + beta * c.astype(compute) if beta else result
            return None

        self._gpu.submit(stream, run, name)


class Cublas(_Gemm):
    cublasDestroy_v2 = _Gemm._destroy

    def cublasCreate_v2(self, out):
        self._give(out, mode=0, stream=0, workspace=None)

    def cublasSetMathMode(self, handle, mode):
        self.live[handle].mode = mode

    def cublasSetStream_v2(self, handle, stream):
        """As the real one does, it goes back to a workspace of the library's own."""
        self.live[handle].stream, self.live[handle].workspace = stream or 0, None

    def cublasSetWorkspace_v2(self, handle, address, nbytes):
        require(self._gpu.device.holds(address, nbytes), INVALID_VALUE)
        self.live[handle].workspace = address

    def cublasGemmEx(self, *args):
        head, a, b, c, tail = args[:7], args[7:10], args[10:13], args[13:17], args[17:]
        self.cublasGemmStridedBatchedEx(*head, *a, 0, *b, 0, *c, 0, 1, *tail)

    # fmt: off
    def cublasGemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta, C,
        Ctype, ldc, strideC, batchCount, computeType, algo,
    ):
        # fmt: on
        own = self.live[handle]
        assert own.workspace, "in a capture it would add an allocation, which a child graph cannot hold"
        require(min(m, n, k, batchCount) >= 0, INVALID_VALUE)
        require(lda >= max(k if transa else m, 1) and ldb >= max(n if transb else k, 1), INVALID_VALUE)
        require(ldc >= max(m, 1), INVALID_VALUE)
        require(Atype == Btype and (computeType, Atype, Ctype) in _COMBINATIONS, NOT_SUPPORTED)
        matrices = (
            (A, Atype, (batchCount, m, k), (strideA, lda, 1) if transa else (strideA, 1, lda)),
            (B, Btype, (batchCount, k, n), (strideB, ldb, 1) if transb else (strideB, 1, ldb)),
            (C, Ctype, (batchCount, m, n), (strideC, 1, ldc)),
        )
        split = not own.mode & _NO_REDUCED_PRECISION_REDUCTION
        self._submit("cublas", own.stream, computeType, (alpha, beta), matrices, split=split)


class CublasLt(_Gemm):
    knows_vectors = True
    """Of scales, as releases from 12.9 do."""

    cublasLtDestroy = cublasLtMatmulDescDestroy = _Gemm._destroy
    cublasLtMatrixLayoutDestroy = cublasLtMatmulPreferenceDestroy = _Gemm._destroy
    cublasLtCreate = cublasLtMatmulPreferenceCreate = _Gemm._give

    def cublasLtMatmulDescCreate(self, out, compute, scale):
        require(COMPUTE_TYPES[compute] == DATA_TYPES[scale], INVALID_VALUE)
        self._give(out, compute=compute)

    def cublasLtMatrixLayoutCreate(self, out, data_type, rows, columns, leading):
        require(leading >= rows, INVALID_VALUE)
        self._give(out, type=data_type, rows=rows, columns=columns, leading=leading)

    def _set(self, sizes, handle, attribute, address, nbytes):
        require(sizes.get(attribute) == nbytes, INVALID_VALUE)
        self.live[handle].attributes[attribute] = int.from_bytes(ctypes.string_at(address, nbytes), "little")

    def cublasLtMatmulDescSetAttribute(self, *args):
        modes = {_A_MODE: 4, _B_MODE: 4} if self.knows_vectors else {}
        self._set({_TRANSA: 4, _A_SCALE: 8, _B_SCALE: 8} | modes, *args)

    def cublasLtMatrixLayoutSetAttribute(self, *args):
        self._set({5: 4, 6: 8}, *args)

    def cublasLtMatmulPreferenceSetAttribute(self, *args):
        self._set({1: 8, 3: 4, 5: 4, 6: 4, 7: 4, 8: 4}, *args)

    def _unit(self, operation, a, b, c):
        """The bytes to which it wants everything aligned, or 0 if it has no kernel."""
        given, unit = operation.attributes, 4 if a.type == INT8 else 16
        require((a.rows, a.columns, b.columns) == (b.rows, c.rows, c.columns), INVALID_VALUE)
        require(a.type == FLOAT8 or not given.keys() & {_A_SCALE, _B_SCALE}, INVALID_VALUE)
        require(given.get(_A_MODE) == given.get(_B_MODE), INVALID_VALUE)
        counts = {each.attributes.get(5, 1) for each in (a, b, c)}
        steps = [
            step * np.dtype(DATA_TYPES[each.type]).itemsize
            for each in (a, b, c)
            for step in (each.leading, each.attributes.get(6, 0))
        ]
        is_taken = (
            given.get(_TRANSA) == len(counts) == 1
            and a.type == b.type
            and (operation.compute, a.type, c.type) in _LT_COMBINATIONS
            and not any(each % unit for each in (*steps, a.rows, a.columns))
        )
        return unit * is_taken

    def cublasLtMatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, most, results, count):
        wishes, unit = self.live[preference].attributes, self._unit(*map(self.live.get, (operation, a, b, c)))
        assert wishes[3] == 2, "the parts of a sum would be added in no fixed order, or in the output's type"
        if not unit or any(wishes.get(each, 256) < unit for each in range(5, 9)):
            raise Status(NOT_SUPPORTED)
        promised = [wishes.get(each, 256) for each in range(5, 9)]
        (ctypes.c_uint64 * 12).from_address(results)[:] = [operation, *promised, *[0] * 7]
        ctypes.c_int.from_address(count).value = 1

    # fmt: off
    def cublasLtMatmul(
        self, handle, desc, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc, algo, workspace, nbytes,
        stream,
    ):
        # fmt: on
        operation, a, b, c = map(self.live.get, (desc, Adesc, Bdesc, Cdesc))
        chosen_for, *promised = (ctypes.c_uint64 * 5).from_address(algo)
        assert (chosen_for, C, Cdesc) == (desc, D, Ddesc)
        assert not any(at % each for at, each in zip((A, B, C, D), promised, strict=True))
        assert self._gpu.device.holds(workspace, nbytes)
        count, given, (m, n, k) = c.attributes.get(5, 1), operation.attributes, (c.rows, c.columns, a.rows)
        matrices = (
            (A, a.type, (count, m, k), (a.attributes.get(6, 0), a.leading, 1)),
            (B, b.type, (count, k, n), (b.attributes.get(6, 0), 1, b.leading)),
            (C, c.type, (count, m, n), (c.attributes.get(6, 0), 1, c.leading)),
        )
        shapes = {_A_SCALE: (m, 1), _B_SCALE: (1, n)} if given.get(_A_MODE) == _VECTORS else {}
        scales = [(given[at], 0, shapes.get(at, (1, 1)), (1, 1)) for at in {_A_SCALE, _B_SCALE} & {*given}]
        require(shapes.keys() <= given.keys() and not any(each[0] % 16 for each in scales), INVALID_VALUE)
        self._submit("cublasLt", stream or 0, operation.compute, (alpha, beta), matrices, scales=scales)
