"""Compilation args: what changes a kernel's code, and nothing else."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.errors import UsageError

MAX_LINE_SIZE = 64
MAX_ALIAS = 255
_MAX_PACKED_BYTES = 1024


def line_size(itemsize: int, offset: int, strides: Sequence[int], line_bytes: int = 16) -> int:
    """The most elements that one aligned load of up to `line_bytes` can take along the last of `strides`."""
    if not strides or strides[-1] != 1:
        return 1
    size = max(line_bytes // itemsize, 1)
    while any(step % size for step in (offset, *strides[:-1])):
        size //= 2
    return size


@dataclass(frozen=True, slots=True)
class TensorCompilationArg:
    """What a kernel's code knows about one tensor."""

    line_size: int = 1
    """How many neighbouring elements one load or store takes: a power of two."""
    alias: int | None = None
    """The position of the kernel's input whose elements are exactly this tensor's, if there is one."""

    def __post_init__(self) -> None:
        size, alias = self.line_size, self.alias
        if type(size) is not int or not 1 <= size <= MAX_LINE_SIZE or size & (size - 1):
            raise UsageError(
                f"TensorCompilationArg: line_size must be a power of two up to {MAX_LINE_SIZE}, got {size!r}"
            )
        if alias is not None and (type(alias) is not int or not 0 <= alias <= MAX_ALIAS):
            raise UsageError(
                f"TensorCompilationArg: alias must be None or an input's position up to {MAX_ALIAS}, "
                f"got {alias!r}"
            )


@dataclass(frozen=True, slots=True)
class TensorInputsCompilationArg:
    """What a matmul kernel's code knows about its inputs. A scale is None where the kernel reads none."""

    lhs: TensorCompilationArg
    lhs_scale: TensorCompilationArg | None
    rhs: TensorCompilationArg
    rhs_scale: TensorCompilationArg | None
    dtype: str
    """The element type, by name. A NumPy dtype or scalar type is taken too."""

    def __post_init__(self) -> None:
        for name in _TENSORS:
            value, optional = getattr(self, name), name.endswith("_scale")
            if not isinstance(value, TensorCompilationArg) and not (optional and value is None):
                raise UsageError(
                    f"TensorInputsCompilationArg: {name} must be a TensorCompilationArg"
                    f"{' or None' if optional else ''}, got {type(value).__name__}"
                )
        object.__setattr__(self, "dtype", _dtype_name(self.dtype))

    def pack(self) -> bytes:
        """Canonical msgpack: equal args give equal bytes in every process."""
        return canonical.pack(dataclasses.asdict(self))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Reads what `pack` wrote. Anything else is a UsageError."""
        what = "TensorInputsCompilationArg.unpack"
        fields = _fields(canonical.unpack(data, what, max_bytes=_MAX_PACKED_BYTES), cls, what)
        for name in _TENSORS:
            if fields[name] is not None:
                tensor = _fields(fields[name], TensorCompilationArg, f"{what}: {name}")
                fields[name] = TensorCompilationArg(**tensor)
        return cls(**fields)

    def dynamic_cast(self, dtype: Any) -> Self:
        """The same layout, line sizes included, for another element type."""
        return dataclasses.replace(self, dtype=dtype)


_TENSORS = ("lhs", "lhs_scale", "rhs", "rhs_scale")


def _fields(value: Any, record: type, what: str) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(record)]
    if not isinstance(value, dict) or value.keys() != set(names):
        raise UsageError(f"{what}: expected a map of {', '.join(names)}, got {value!r:.80}")
    return value


def _dtype_name(dtype: Any) -> str:
    name = dtype
    if isinstance(dtype, np.dtype | type):
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name
    if not isinstance(name, str) or name not in DTYPES:
        raise UsageError(
            f"TensorInputsCompilationArg: dtype must be one of {', '.join(DTYPES)}, got {dtype!r:.80}"
        )
    return name
