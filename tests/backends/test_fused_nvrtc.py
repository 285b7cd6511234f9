"""Chains through the real NVRTC, which needs no GPU."""

import os
import re

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda.compiler import Nvrtc
from tensorrelay_workers.protocol.dtypes import REALS
from tensorrelay_workers.protocol.fused import POSITION, SCALAR, Node
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import WRITE, Operand, Signature
from tests.backends.cuda.test_nvrtc import TARGETS, ptx
from tests.backends.test_fused import exact_ops, longest, mixed
from tests.backends.test_math import every_function
from tests.support.cuda.rig import opened, real_cupy
from tests.support.fused_kernels import stacked
from tests.support.kernels import compiled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FULL = os.environ.get("TENSORRELAY_TEST_FULL") == "1"


def source_of(program):
    with opened("cuda-double") as backend:
        (source,) = backend.prepare(program.signature(program.output())).kernels
    return source


def assert_compiles(program, target, *options):
    source = source_of(program)
    cubin = compiled(Nvrtc(real_cupy(), target), source._replace(options=(*source.options, *options)))
    assert b".text.fused\0" in cubin


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", REALS if FULL else ["int64", "float16", "float64"])
def test_every_exact_op_compiles(dtype, target):
    assert_compiles(exact_ops(dtype)[0], target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_function_and_cast_compiles(dtype, target):
    x = np.zeros(8, dtype)
    program, values = every_function(x, x)
    values += [program.op("pow", values[0], 2.0), program.op("logaddexp", *values[:2])]
    values += [program.astype(values[0], name) for name in REALS]
    assert_compiles(stacked(program, values, dtype), target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_longest_chain_fits_a_launch_and_needs_no_local_memory(target):
    strict = (f"--ptxas-options=--{each}" for each in ("warn-on-local-memory-usage", "warning-as-error"))
    assert_compiles(longest()[0], target, *strict)


def test_random_numbers_compile_without_local_memory_or_contraction():
    rows = [Node(POSITION, "int64"), *[Node(SCALAR, "uint64")] * 2, *[Node(SCALAR, "float64")] * 2]
    normal = Node("normal", "float32", tuple(range(5)), tuple(row.dtype for row in rows))
    params = {"nodes": (*rows, normal), "positions": [Layout.dense("int64", (8,))]}
    for kind, shape, more in ("fused", (8,), {}), ("reduce", (), {"op": "sum", "reduced": 1}):
        output = Operand("output", WRITE, 0, Layout.dense("float32", shape))
        with opened("cuda-double") as backend:
            (source,) = backend.prepare(Signature(kind, (output,), params | more)).kernels
        assert not re.search(r"fma\.|\.local", ptx(source))


def test_a_chain_moves_sixteen_bytes_at_a_time_and_contracts_nothing():
    x = np.zeros(8, np.float32)
    text = ptx(source_of(mixed(x, x)))
    assert re.search(r"ld\.global\S*\.v4\.[ufb]32", text)
    assert re.search(r"st\.global\S*\.v4\.[ufb]32", text)
    assert "fma." not in text
    assert ".local" not in text
