"""Command buffers whose runs of kernels do not pass through Python, on any device.

A recordable op is launched once under a `Trace`, so its plan needs no second way to work out its arguments.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay_workers.backends.base import (
    Backend,
    Block,
    Bound,
    CommandBuffer,
    Recorder,
    Step,
    noting,
    one_by_one,
)
from tensorrelay_workers.backends.trace import Trace

Traced = tuple[Any, str]
"""One of `Trace.calls`, and the site of its op."""


class Reel:
    """A command buffer that can be recorded anew."""

    __slots__ = ("ops", "play", "programs")

    def __init__(self, programs: Sequence[Any], ops: Sequence[Bound]) -> None:
        self.programs = programs
        self.ops = tuple(ops)
        self.play: CommandBuffer = _released

    def __call__(self, times: int) -> None:
        self.play(times)


class NativeRecorder(Recorder, ABC):
    """All temporaries lie in one arena, as large as the most that any op takes at once."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._arenas: list[Block] = []
        """The last is in use. There are others only while command buffers are moving to it."""
        self._reels: list[Reel] = []
        self._borrowers: list[Reel] = []

    @abstractmethod
    def _native(self, programs: Sequence[Any], kernels: Sequence[Traced]) -> CommandBuffer:
        """The command buffer of a run of one kernel or more."""

    def record(self, programs: Sequence[Any], ops: Sequence[Bound]) -> CommandBuffer:
        reel = Reel(programs, ops)
        calls, peak = self._trace(ops)
        if peak > (self._arenas[-1].nbytes if self._arenas else 0):
            self._grow(peak)
            calls, _ = self._trace(ops)
        reel.play = self._command_buffer(programs, calls)
        self._reels.append(reel)
        if peak:
            self._borrowers.append(reel)
        return reel

    def release(self) -> None:
        for reel in self._reels:
            reel.play, reel.ops = _released, ()
        self._reels, self._borrowers = [], []
        while self._arenas:
            self.backend.free(self._arenas.pop())

    def _grow(self, nbytes: int) -> None:
        """The old arena goes last, so that earlier command buffers stay sound if this fails."""
        self._arenas.append(self.backend.allocate(nbytes))
        for reel in self._borrowers:
            reel.play = self._command_buffer(reel.programs, self._trace(reel.ops)[0])
        while len(self._arenas) > 1:
            self.backend.free(self._arenas.pop(0))

    def _trace(self, ops: Sequence[Bound]) -> tuple[list[Traced], int]:
        trace = Trace(self._arenas[-1].address if self._arenas else 0)
        calls: list[Traced] = []
        for op in ops:
            with noting(op.site):
                if not op.plan.recordable:
                    calls.append(op.step())
                    continue
                with trace.opened():
                    op.plan.bind(op.programs)(op.blocks, op.scalars)
            calls += [(call, op.site) for call in trace.calls]
            trace.calls.clear()
        return calls, trace.peak

    def _command_buffer(self, programs: Sequence[Any], calls: Sequence[Traced]) -> CommandBuffer:
        steps: list[Step] = []
        for in_python, group in itertools.groupby(calls, lambda each: callable(each[0])):
            run = list(group)
            if in_python:
                steps += run
            elif len(run) == len(calls):
                return self._native(programs, run)
            else:
                steps.append((partial(self._native(programs, run), 1), run[0][1]))
        return one_by_one(steps)


def _released(times: int) -> None:
    raise RuntimeError("a command buffer was run after its recorder had been released")
