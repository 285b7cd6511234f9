"""NVIDIA's libraries by their C interfaces. CuPy's bindings lack cuBLASLt, and refuse to be captured."""

import ctypes
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

PROTOTYPES = {
    "cublas": {
        "cublasCreate_v2": "p",
        "cublasDestroy_v2": "p",
        "cublasSetMathMode": "pi",
        "cublasSetStream_v2": "pp",
        "cublasSetWorkspace_v2": "ppq",
        "cublasGemmEx": "piiiiippiipiippiiii",
        "cublasGemmStridedBatchedEx": "piiiiippiiqpiiqppiiqiii",
    },
    "cublasLt": {
        "cublasLtCreate": "p",
        "cublasLtDestroy": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescDestroy": "p",
        "cublasLtMatmulDescSetAttribute": "pipq",
        "cublasLtMatrixLayoutCreate": "piqqq",
        "cublasLtMatrixLayoutDestroy": "p",
        "cublasLtMatrixLayoutSetAttribute": "pipq",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceDestroy": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipq",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "ppppppppppppppqp",
    },
    "cusparse": {
        "cusparseSetStream": "pp",
        "cusparseSpMV": "pipppppiip",
        "cusparseSpMM": "piipppppiip",
    },
    "cuda": {"cuStreamWaitValue32_v2": "pqii", "cuStreamWriteValue32_v2": "pqii"},
    "nccl": {
        "ncclGetUniqueId": "p",
        "ncclCommInitRankConfig": "piuip",
        "ncclCommGetAsyncError": "pp",
        "ncclCommAbort": "p",
        "ncclGroupStart": "",
        "ncclGroupEnd": "",
        "ncclSend": "pqiipp",
        "ncclRecv": "pqiipp",
    },
}
"""A letter for each parameter. All of the functions give a status."""


class UniqueId(ctypes.Structure):
    """NCCL's name for a communicator, which is passed by value."""

    _fields_ = (("internal", ctypes.c_ubyte * 128),)


C_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "q": ctypes.c_int64, "u": UniqueId}


class LibraryError(RuntimeError):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} failed with status {status}")
        self.status = status


def load(name: str) -> Any:
    """The very copy that CuPy uses."""
    if name == "cuda":
        return ctypes.CDLL("libcuda.so.1")
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


class Library(SimpleNamespace):
    """Has the functions of `PROTOTYPES`, each of which raises LibraryError in place of giving a status."""

    def __init__(self, name: str, loaded: Any) -> None:
        for entry, letters in PROTOTYPES[name].items():
            function = getattr(loaded, entry)
            function.argtypes, function.errcheck = [C_TYPES[letter] for letter in letters], _checker(entry)
            setattr(self, entry, function)


def created(create: Callable[..., None], *args: int) -> int:
    """The handle that a function writes to its first parameter."""
    handle = ctypes.c_void_p()
    create(ctypes.byref(handle), *args)
    return handle.value or 0


def _checker(entry: str) -> Callable[..., None]:
    def check(status: int, *_: Any) -> None:
        if status:
            raise LibraryError(entry, status)

    return check
