"""Runs of kernels go through the loop in replay.c."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.base import CommandBuffer, Placed
from tensorrelay_workers.backends.cpu.express import CpuExpress
from tensorrelay_workers.backends.cpu.program import Program
from tensorrelay_workers.backends.recording import NativeRecorder, Reel, Traced
from tensorrelay_workers.backends.trace import Call
from tensorrelay_workers.kernels import render
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.replay import Express, Hop

_BRIEF_CALLS = 256
"""So many brief kernels end before Python would have asked for the GIL back."""

_args = struct.Struct("<Q2q").pack


class _Pair(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("arguments", ctypes.c_char_p))


class _Run:
    def __init__(self, loop: Program, calls: Sequence[Call]) -> None:
        # The table holds bare addresses of the functions, which `calls` keep alive.
        self._calls = calls
        pairs = [_Pair(ctypes.cast(call.function, ctypes.c_void_p), call.arguments) for call in calls]
        self._table = (_Pair * len(calls))(*pairs)
        self.calls = ctypes.addressof(self._table), len(calls)
        self._brief_times = _BRIEF_CALLS // len(calls) if all(call.options for call in calls) else 0
        self._holding, self._releasing = loop.entry(brief=True), loop.entry()

    def __call__(self, times: int) -> None:
        loop = self._holding if times <= self._brief_times else self._releasing
        loop(_args(*self.calls, times))


class CpuRecorder(NativeRecorder):
    kernels = (KernelSource("replay", canonical.pack({}), render.packaged_text(__package__, "replay.c")),)

    def _native(self, programs: Sequence[Any], kernels: Sequence[Traced]) -> CommandBuffer:
        return _Run(programs[0], [call for call, _ in kernels])

    def express(
        self,
        programs: Sequence[Any],
        stages: Sequence[CommandBuffer | Hop | None],
        worker: int,
        collectives: int,
    ) -> Express:
        plays = [stage.play if isinstance(stage, Reel) else stage for stage in stages]
        legs = [
            each.calls if isinstance(each, _Run) else each if isinstance(each, Hop) else None
            for each in plays
        ]
        return CpuExpress(programs[0].function("_express"), legs, worker, collectives)

    def relocatable(
        self, programs: Sequence[Any], stages: Sequence[Placed | Hop | None], worker: int
    ) -> Express:
        # The loop would start again after the last stage.
        return CpuExpress(programs[0].function("_express"), [*stages, None], worker, 0)
