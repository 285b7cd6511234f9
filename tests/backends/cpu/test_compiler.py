import ctypes
import os
import platform
import shutil
import struct
import tempfile

import numpy as np
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cpu.compiler import CCompiler
from tensorrelay_workers.backends.cpu.program import Program
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import CompileError
from tests.support import device
from tests.support.device import sample


def storing(number):
    return KernelSource("store", b"", f"void store(long **to) {{ **to = {number}; }}")


def stored_by(binary):
    result = ctypes.c_long()
    Program("store", binary).entry()(struct.pack("Q", ctypes.addressof(result)))
    return result.value


@pytest.mark.parametrize("in_memory", [True, False])
def test_kernels_of_one_name_stay_apart_and_leave_no_file_or_descriptor(tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("HOME", "XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    binaries = [CCompiler().compile(storing(number)) for number in range(3)]
    descriptors = len(os.listdir("/dev/fd"))
    assert [stored_by(binary) for binary in binaries * 10] == [0, 1, 2] * 10
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert not list(tmp_path.iterdir())


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match=r"(?s)compiling store.*no_such_name"):
        CCompiler().compile(storing("no_such_name"))


def test_a_missing_compiler_names_the_setting(monkeypatch):
    monkeypatch.setenv("TENSORRELAY_CC", "/no/such/cc")
    with pytest.raises(CompileError, match=r"/no/such/cc.*TENSORRELAY_CC"):
        CCompiler().compile(storing(1))


def test_what_is_not_a_library_does_not_load():
    with pytest.raises(CompileError, match="cannot load"):
        Program("store", b"not a library")


def test_the_target_is_resolved():
    compiler = CCompiler()
    assert "native" not in " ".join((compiler.target, *compiler.options))


def exercise(backend):
    """Every kernel family, and every method of matmul, on values for which they are exact."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    out = np.zeros_like(halves)
    device.tensor_op(backend, "add", halves, halves[::-1], out, 0.3, 0.001)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        device.assert_same_bits(out, (0.3 * wide + 0.001 * wide[::-1]).astype(np.float16))
    for dtype, result in [("int8", "int32"), ("bfloat16", "float32")]:
        lhs, rhs = (sample("int8", (40, 70), seed).astype(DTYPES[dtype]) for seed in (1, 2))
        for left, right in [(lhs[:3], rhs.T), (lhs[:3], rhs.T.copy()), (lhs, rhs.T)]:
            out = np.zeros((len(left), 40), result)
            device.matmul(backend, left, right, out)
            np.testing.assert_array_equal(out, left.astype(np.int64) @ right.astype(np.int64))
    x = sample("float32", 999)
    np.testing.assert_array_equal(device.topk(backend, x, 5)[1], np.argsort(-x)[:5])


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_another_compiler_gives_the_same_answers_under_another_version(monkeypatch):
    default = CCompiler().version
    monkeypatch.setenv("TENSORRELAY_CC", "gcc")
    backend = open_backend("cpu", threads=2, memory_limit=None)
    assert backend.compiler.version != default
    exercise(backend)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.slow
def test_kernels_need_no_avx2_and_build_for_aarch64(monkeypatch):
    backend = open_backend("cpu", threads=2, memory_limit=None)
    backend.compiler = CCompiler("x86_64")
    load = backend.load

    def cross_compile_and_load(source, binary):
        assert CCompiler("aarch64").compile(source)
        return load(source, binary)

    monkeypatch.setattr(backend, "load", cross_compile_and_load)
    exercise(backend)
