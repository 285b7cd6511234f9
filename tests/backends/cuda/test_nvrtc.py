"""The real NVRTC, through the real CuPy, which needs no GPU for this. A missing one is a failure."""

import functools
import re
from importlib import resources

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.kernels.ir import OPS
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import DTYPES, REALS
from tensorrelay_workers.protocol.errors import CompileError
from tensorrelay_workers.protocol.fused import TOTAL_WORDS
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support.cuda.rig import opened, real_cupy
from tests.support.device import describe
from tests.support.kernels import compiled
from tests.support.values import examples

TARGETS = ("sm_80", "sm_90")


def array(dtype, *shape):
    return np.zeros(shape, DTYPES[dtype])


def tensor_op(op, dtype, step=1):
    x, y, out = (array(dtype, 64)[::step] for _ in range(3))
    inputs = {"input_1": (x, READ), "input_2": (y, READ)} if OPS[op].arity == 2 else {"input_1": (x, READ)}
    return describe("tensor_op", inputs | {"output": (out, READ | WRITE)}, op=op)


def matmul(lhs, rhs, out, accumulator, *, m, k=64, along_k=True):
    tensors = {
        "lhs": (array(lhs, m, k), READ),
        "rhs": (array(rhs, 64, k).T if along_k else array(rhs, k, 64), READ),
        "out": (array(out, m, 64), READ | WRITE),
    }
    if "float" in out:
        tensors |= {"lhs_scale": (array("float32", m), READ), "rhs_scale": (array("float32", 64), READ)}
    return describe("matmul", tensors, accumulator=accumulator)


def topk(dtype):
    outputs = {"values": (array(dtype, 2000), WRITE), "indices": (array("int64", 2000), WRITE)}
    return describe("topk", {"x": (array(dtype, 4000), READ)} | outputs, largest=True)


def reduction(op, dtype, output):
    kind, params = ("softmax", {}) if op == "softmax" else ("reduce", {"op": op})
    out = array(output, 4, 64) if op == "softmax" else array(output, 4)
    tensors = {"input": (array(dtype, 4, 64), READ), "output": (out, WRITE)}
    return describe(kind, tensors, nodes=(("input", dtype, (), ()),), reduced=1, **params)


def unfinished(op):
    tensors = {
        "input": (array("float64", 4, 64), READ),
        "output": (array("uint64", 4, TOTAL_WORDS[op]), WRITE),
    }
    return describe(
        "reduce", tensors, nodes=(("input", "float64", (), ()),), reduced=1, op=op, unfinished=True
    )


def totals(op):
    tensors = {"input": (array("uint64", 4, TOTAL_WORDS[op]), READ), "output": (array("float32", 4), WRITE)}
    return describe("totals", tensors, op=op)


def sparse(kind, index, values, dense, *, halo=False):
    tensors = {
        "indptr": (array(index, 5), READ),
        "indices": (array(index, 9), READ),
        "values": (array(values, 9), READ | WRITE * (kind == "sddmm")),
        "by_column": (array(dense, 6, 3), READ),
        "by_row": (array(dense, 4, 3), READ | WRITE * (kind == "spmm")),
    }
    tensors |= {"halo": (array(dense, 2, 3), READ)} if halo else {}
    return describe(kind, tensors, canonical=False, first=0, low=0, skip=0)


def indexed(function, table, rows):
    tensors = {"x": (array(table, 8, 64), READ | WRITE), "rows": (array(rows, 4, 64), READ | WRITE)}
    return describe(
        "library", tensors | {"index": (array("int32", 4), READ)}, function=function, axis=0, labels=(0,)
    )


SIGNATURES = {
    "gather": indexed("gather", "float32", "float32"),
    "scatter": indexed("scatter", "int8", "int8"),
    "scatter_add int64": indexed("scatter_add", "int64", "int64"),
    "scatter_add floats": indexed("scatter_add", "float64", "float32"),
    "spmm float64": sparse("spmm", "int32", "float64", "float64", halo=True),
    "spmm mixed": sparse("spmm", "int64", "int8", "float16"),
    "sddmm float32": sparse("sddmm", "int32", "float32", "float32"),
    "sddmm integers": sparse("sddmm", "int64", "int32", "int8", halo=True),
    "reduce sum": reduction("sum", "float64", "float64"),
    "reduce prod": reduction("prod", "float32", "float32"),
    "reduce std": reduction("std", "float16", "float16"),
    "reduce max": reduction("max", "int8", "int8"),
    "reduce argmin": reduction("argmin", "float32", "int64"),
    "reduce checksum": reduction("checksum", "uint64", "uint64"),
    "reduce sum unfinished": unfinished("sum"),
    "totals std": totals("std"),
    "softmax": reduction("softmax", "float32", "float32"),
    **{f"add {dtype}": tensor_op("add", dtype) for dtype in REALS},
    **{f"{op} strided": tensor_op(op, "float32", 2) for op in ("mul", "min", "max", "sqrt", "not")},
    "copy": describe("copy", {"src": (array("int8", 64), READ), "dst": (array("int8", 64), WRITE)}),
    "fill": describe("fill", {"dst": (array("float16", 64), WRITE)}),
    "dot int8": matmul("int8", "int8", "float32", "int32", m=1),
    "dot mixed": matmul("float32", "int8", "float32", "float32", m=4, k=4096),
    "dot small floats": matmul("float16", "float8_e4m3fn", "bfloat16", "float32", m=4),
    "dot int64": matmul("int64", "int16", "int64", "int64", m=4),
    "axpy mixed": matmul("float16", "int8", "float16", "float32", m=4, along_k=False),
    "axpy float64": matmul("float64", "int8", "float64", "float64", m=1, along_k=False),
    "tiled int8": matmul("int8", "int8", "float32", "int32", m=64),
    "tiled mixed": matmul("float32", "int8", "float32", "float32", m=64, along_k=False),
    "tiled float64": matmul("float64", "float32", "float64", "float64", m=64, k=63),
    "widen int8": matmul("bfloat16", "int8", "bfloat16", "float32", m=64),
    "widen float8": matmul("float16", "float8_e4m3fn", "float16", "float32", m=64, along_k=False),
    "finish": matmul("bfloat16", "bfloat16", "float8_e4m3fn", "float32", m=64),
    **{f"topk {dtype}": topk(dtype) for dtype in ("int8", "float16", "float32", "float64")},
}


@functools.cache
def sources() -> dict[str, tuple[KernelSource, ...]]:
    with opened("cuda-double") as backend:
        planned = {case: backend.prepare(signature).kernels for case, signature in SIGNATURES.items()}
    return planned | {name: (kernels.source(name, {}),) for name in ("transfer", "gate")}


def test_the_cases_cover_every_kernel_template():
    templates = {path.name[:-3] for path in resources.files(kernels).iterdir() if path.name.endswith(".cu")}
    assert templates <= {source.name for planned in sources().values() for source in planned}


@pytest.mark.parametrize("turn", examples(1, 2))
@pytest.mark.parametrize(("at", "case"), [*enumerate([*SIGNATURES, "transfer", "gate"])])
def test_every_kernel_compiles_to_a_cubin_that_uses_no_local_memory(at, case, turn):
    """The cases of a family lie together, and take the targets in turn."""
    compiler = Nvrtc(real_cupy(), TARGETS[(at + turn) % 2])
    assert sources()[case]
    for source in sources()[case]:
        strict = (f"--ptxas-options=--{each}" for each in ("warn-on-local-memory-usage", "warning-as-error"))
        cubin = compiled(compiler, source._replace(options=(*source.options, *strict)))
        assert cubin.startswith(b"\x7fELF")
        assert f".text.{source.name}\0".encode() in cubin


def ptx(source):
    nvrtc = real_cupy().cuda.nvrtc
    program = nvrtc.createProgram(source.text, source.name, (), ())
    nvrtc.compileProgram(program, ("--std=c++17", "--gpu-architecture=compute_80", *source.options))
    text = nvrtc.getPTX(program).decode()
    nvrtc.destroyProgram(program)
    return text


@pytest.mark.parametrize(
    "case", ["add float32", "add int8", "dot int8", "dot mixed", "topk float32", "gather"]
)
def test_memory_bound_kernels_load_sixteen_bytes_at_a_time(case):
    assert re.search(r"ld\.global\S*\.(v4\.[ufb]32|v2\.[ufb]64)", ptx(sources()[case][0]))


def test_int8_products_use_dp4a():
    assert "dp4a.s32.s32" in ptx(sources()["dot int8"][0])


def test_a_compile_error_carries_the_compilers_log():
    broken = KernelSource("broken", b"", 'extern "C" __global__ void broken() { no_such_function(); }')
    with pytest.raises(CompileError, match=r"(?s)broken did not compile for sm_80.*no_such_function"):
        Nvrtc(real_cupy(), "sm_80").compile(broken)
