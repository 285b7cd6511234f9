"""Another library's array as NumPy's, through DLPack."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_CPU, _UINT, _BFLOAT = 1, 1, 4
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where `DLTensor.dtype.code` lies in each kind of capsule, by dlpack.h."""

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export:
    """NumPy refuses DLPack's bfloat16, so this offers it as unsigned integers."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.is_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _name(capsule)
        code = ctypes.c_uint8.from_address(_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UINT, True
        return capsule


def imported(source: Any) -> NDArray[Any]:
    """It shares the source's memory, if that is the host's."""
    export = _Export(source)
    # A library that is older than DLPack 1.0 cannot be asked for a device.
    array = np.from_dlpack(export, device=None if source.__dlpack_device__()[0] == _CPU else "cpu")
    return array.view(ml_dtypes.bfloat16) if export.is_bfloat else array


def asarray(value: Any) -> NDArray[Any]:
    """`np.asarray`, and DLPack for what that cannot convert."""
    if not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if not hasattr(value, "__array__"):
        return imported(value)
    try:
        return np.asarray(value)
    except TypeError:  # As for a bfloat16, or an array on a GPU.
        return imported(value)
