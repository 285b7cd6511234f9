"""Plans for ranges and random numbers. `backends/library/creation.py` says what their scalars are."""

import struct
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.base import Block, Launch, Plan
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.kernels import THREADS
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.kernels import render
from tensorrelay_workers.protocol.dtypes import FLOATS, INTEGERS
from tensorrelay_workers.protocol.signature import Signature

KINDS = ("arange", "linspace", "uniform", "normal")

_pack = struct.Struct("<5q2Q4d").pack


def prepare(device: Device, signature: Signature) -> Plan:
    out, kind = signature.operands[0].layout, signature.params["function"]
    if not out.size:
        return NOTHING
    is_float = out.dtype in FLOATS
    defines: dict[str, int | str] = {
        "OUT": render.STORAGE[out.dtype],
        "REAL": "f64" if out.itemsize == 8 else "f32",
        "IS_FLOAT": int(is_float),
        "FLOORS": int(out.dtype in INTEGERS),
        "FROM_F64(x)": render.convert("(x)", "float64", out.dtype),
        "FROM_U64(x)": render.convert("(x)", "uint64", out.dtype),
    }

    def bind(programs: Sequence[Any]) -> Launch:
        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            whole, real = _numbers(kind, is_float, *scalars[1:])
            head = blocks[0].address + out.byte_offset, out.size, *out.strides, KINDS.index(kind), scalars[0]
            arguments = _pack(*head, *(each % (1 << 64) for each in whole), *(*real, 0, 0, 0, 0)[:4])
            device.launch(programs[0], -(-out.size // THREADS), THREADS, arguments)

        return launch

    # With no fused multiply-add, ranges are NumPy's to the bit.
    source = kernels.source("sequence", defines)._replace(options=render.CUDA.exact_options)
    return Plan((source,), bind, recordable=True)


def _numbers(kind: str, is_float: bool, *given: Any) -> tuple[Sequence[int], Sequence[float]]:
    if kind == "arange":
        return ((0, 0), given) if is_float else (given, ())
    if kind == "linspace":
        start, factor, divisor, last, stop = given
        return (divisor, last), (start, factor, stop)
    key, shift, scale, *bounds = given
    return key, (shift, scale, *(bounds[0] if bounds else ()))
