"""The double offers nothing that the real CuPy lacks, and takes its arguments in the same order."""

import ctypes
import importlib
import importlib.util
import inspect
import operator
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.cuda import graphs, libraries
from tensorrelay_workers.backends.cuda.backend import CudaBackend
from tensorrelay_workers.backends.cuda.matmul import cublas, cublaslt
from tensorrelay_workers.backends.cuda.peers import nccl
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support.cuda import importing, routines, solvers
from tests.support.cuda.double import make_cupy
from tests.support.cuda.gpu import Gpu
from tests.support.cuda.rig import real_cupy
from tests.support.device import layout_of

CLASSES = ("Device", "Event", "Stream", "Memory", "MemoryPointer", "MemoryPool", "PinnedMemory")


def real(name):
    if name in ("cublas", "cusparse"):
        # `cupy.cuda.cublas` insists on the library itself. From CuPy 14.3 the binding imports without it.
        return importlib.import_module(f"cupy_backends.cuda.libs.{name}")
    return getattr(real_cupy().cuda, name)


def real_parameters(function):
    """Cython writes a signature into the first line of a docstring."""
    if inspect.isclass(function) and "(" not in function.__doc__.splitlines()[0]:
        function = function.__init__
    written = re.match(r"[\w.]+\((.*?)\)( ->.*)?$", (function.__doc__ or "").lstrip().split("\n")[0])
    if written is None:
        names = list(inspect.signature(function).parameters)
    else:
        names = [each.split("=")[0].split(":")[0].split()[-1] for each in written[1].split(",") if each]
    return [name for name in names if name != "self"]


def assert_same_parameters(ours, theirs):
    assert [name for name in inspect.signature(ours).parameters if name != "self"] == real_parameters(theirs)


@pytest.mark.parametrize("name", ["runtime", "driver", "nvrtc", "cusparse", "memory", "Graph", *CLASSES])
def test_every_public_name_of_the_double_is_cupys_with_the_same_parameters_or_value(name):
    ours, theirs = getattr(make_cupy(Gpu()).cuda, name), real(name)
    if name in CLASSES:
        assert_same_parameters(ours, theirs)
    for member in (each for each in dir(ours) if not each.startswith("_")):
        value, genuine = getattr(ours, member), getattr(theirs, member)
        if inspect.isroutine(value):
            assert_same_parameters(value, genuine)
        elif isinstance(value, int):
            assert value == genuine
        elif inspect.isclass(value):
            assert issubclass(genuine, value.__base__)


def test_the_doubles_arrays_have_only_cupys_names():
    ours, theirs = make_cupy(Gpu()), real_cupy()
    for double, genuine in ((ours, theirs), (ours.cuda, theirs.cuda), (ours.ndarray, theirs.ndarray)):
        assert {name for name in dir(double) if name[0] != "_"} - {"cublas", "cusparse"} <= set(dir(genuine))


@pytest.mark.parametrize("name", [*routines.FUNCTIONS, *solvers.FUNCTIONS])
def test_the_doubles_functions_take_cupys_leading_parameters(name):
    ours, theirs = (operator.attrgetter(name)(cupy) for cupy in (make_cupy(Gpu()), real_cupy()))
    ours, theirs = list(inspect.signature(ours).parameters), real_parameters(theirs)
    assert ours == theirs[: len(ours)]


def test_the_doubles_indexing_is_as_careless_as_cupys():
    cupy = make_cupy(Gpu())
    a, index = cupy.arange(5), cupy.asarray([7, -6, 2])
    assert a[index].tolist() == [2, 4, 2]
    a[index] = cupy.asarray([10, 20, 30])
    assert a.tolist() == [0, 1, 10, 3, 20]
    with pytest.raises(TypeError, match="int8"):
        cupy.add.at(a.astype("int8"), index, 1)
    with pytest.raises(ValueError, match="float8"):
        cupy.sort(cupy.ndarray((3,), DTYPES["float8_e4m3fn"]))


def declared(library):
    """NVIDIA's own transcript of a library's header. All but NCCL's come with CuPy 14.3."""
    package, name = {"nccl": ("nccl", "nccl"), "cuda": ("cuda", "driver")}.get(library, ("nvmath", library))
    folders = importlib.util.find_spec(f"{package}.bindings").submodule_search_locations
    return Path(next(iter(folders)), f"cy{name}.pxd").read_text()


@pytest.mark.parametrize("library", libraries.PROTOTYPES)
def test_each_c_function_takes_what_its_library_declares(library):
    text = declared(library)
    handles = {*re.findall(r"ctypedef (?:const )?\w+\s*\*\s*(\w+)", text), "cudaStream_t", "CUstream"}

    def letter(parameter):
        kind = parameter.rpartition(" ")[0].removeprefix("const ")
        if "*" in parameter or "[" in parameter or kind in handles:
            return "p"
        wide = dict.fromkeys(("size_t", "int64_t", "uint64_t", "long long int", "CUdeviceptr"), "q")
        return (wide | {"ncclUniqueId": "u"}).get(kind, "i")

    for entry, letters in libraries.PROTOTYPES[library].items():
        parameters = re.search(rf"cdef \w+ {entry.removesuffix('_v2')}\((.*)\)", text)[1]
        assert "".join(map(letter, filter(None, parameters.split(", ")))) == letters, entry


def test_the_libraries_numbers_are_those_that_they_declare():
    runtime, api = real("runtime"), real("cublas")
    codes = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF", "int8": "8I"}
    for dtype, code in (codes | {"int32": "32I"}).items():
        assert cublas.DATA_TYPES[dtype] == getattr(runtime, f"CUDA_R_{code}")
        if dtype in cublas.COMPUTE_TYPES:
            assert cublas.COMPUTE_TYPES[dtype] == getattr(api, f"CUBLAS_COMPUTE_{code}")
    assert cublas.DATA_TYPES["float8_e4m3fn"] == importlib.import_module("nvmath").CudaDataType.CUDA_R_8F_E4M3
    names = [name for name in vars(cublaslt) if name.startswith(("MAT", "REDUCTION"))]
    theirs = dict(re.findall(r"CUBLASLT_(\w+) .*= (\d+)", declared("cublasLt")))
    assert len(names) > 10
    assert {name: getattr(cublaslt, name) for name in names} == {name: int(theirs[name]) for name in names}


def test_nccls_and_the_drivers_numbers_and_structures_are_those_that_they_declare():
    text, driver = declared("nccl"), importlib.import_module("cuda.bindings.driver")
    assert f'"ncclInProgress" = {nccl.IN_PROGRESS}' in text
    assert f'"ncclUint8" = {nccl.UINT8}' in text
    fields = re.search(r"struct ncclConfig_t .*\n((?:    .*\n){4})", text)[1].splitlines()
    assert [field.split()[-1] for field in fields] == [name for name, _ in nccl.Config._fields_]
    theirs = driver.CUgraphNodeParams()
    theirs.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    theirs.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
    theirs.conditional.handle, theirs.conditional.size, theirs.conditional.ctx = 5, 1, 7
    ours = graphs.ConditionalParams((graphs.CONDITIONAL,), 5, graphs.IF, 1, None, 7)
    assert bytes(ours) == ctypes.string_at(theirs.getPtr(), 256)


def test_the_real_pinned_pointer_is_a_writable_buffer():
    room = (ctypes.c_char * 64)()
    pointer = real("PinnedMemoryPointer")(SimpleNamespace(ptr=ctypes.addressof(room), size=64), 0)
    np.frombuffer(pointer, np.uint8, 64)[:] = 7
    assert (room.raw, pointer.ptr) == (b"\7" * 64, ctypes.addressof(room))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("key", [np.s_[...], np.s_[::-1, 1::2], np.s_[1, 2, ...], np.s_[:0]])
def test_the_real_cupy_makes_a_view_of_every_dtype_and_layout(dtype, key):
    cupy, whole = real_cupy(), np.zeros((4, 6), DTYPES[dtype])
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(whole.ctypes.data, whole.nbytes, whole, 0), 0)
    backend = SimpleNamespace(_device=SimpleNamespace(cupy=cupy))
    view, block = whole[key], Block(pointer.ptr, whole.nbytes, pointer)
    array = CudaBackend.array(backend, block, layout_of(view), writable=True)
    assert (array.dtype, array.shape, array.strides) == (view.dtype, view.shape, view.strides)
    assert array.data.ptr == view.ctypes.data


def test_the_doubles_arrays_compute_on_the_current_stream_and_only_when_waited_for():
    cupy = make_cupy(Gpu())
    with importing(cupy):
        a = cupy.asarray(np.arange(6.0))
        a.get()
        with cupy.cuda.Stream() as stream:
            a[::2] = 2 * a[1::2] - 1
            a += a.sum()
        assert a.get().tolist() == [0, 1, 2, 3, 4, 5]
        stream.synchronize()
        assert cupy.asnumpy(pickle.loads(pickle.dumps(a))).tolist() == [25, 25, 29, 27, 33, 29]
        assert (cupy.get_array_module(a), cupy.get_array_module(a.get())) == (cupy, np)


def test_install_is_lazy_and_serves_a_whole_back_end():
    program = """
import sys
from tests.support.cuda import install
install()
assert not {"cupy", "numpy"} & set(sys.modules)
from tensorrelay_workers.backends import open_backend
print(open_backend("cuda", threads=1, memory_limit=None).compiler.target)
"""
    root = __file__.rpartition("tests")[0]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "sm_90\n"
