"""A launch, recorded so that it can run on other memory.

It is traced twice at made-up addresses. The words of its arguments that differ are the addresses, so a plan
needs no second way to say where they go.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Block, Plan
from tensorrelay_workers.backends.trace import Call, Trace

_SPAN = 44
"""Bits. Each operand's made-up address is a multiple of this size, plus half of it."""
_SHIFT = 1 << 60


class Address(NamedTuple):
    """A word that holds one."""

    call: int
    word: int
    operand: int
    """Its position. The one after the last stands for the launch's scratch memory."""
    offset: int


class Recorded(NamedTuple):
    calls: Sequence[Call]
    addresses: Sequence[Address]
    scratch: int

    def is_like(self, other: "Recorded") -> bool:
        """Whether only the values of their arguments differ."""
        return self.addresses is other.addresses


class Relocatable:
    def __init__(self, plan: Plan, programs: Sequence[Any], operands: int) -> None:
        self._traces = []
        for shift in 0, _SHIFT:
            *blocks, arena = (Block(_base(at) + shift, 0, None) for at in range(operands + 1))
            with (trace := Trace(arena.address)).opened():
                self._traces.append((trace, plan.bind(programs), blocks))
        self._key: bytes | None = None
        self._latest: Recorded | None = None

    def record(self, scalars: Sequence[Any], key: bytes) -> Recorded | None:
        """None if it has to run from Python. Equal keys stand for equal scalars."""
        if key != self._key:
            self._latest, self._key = self._record(scalars), key
        return self._latest

    def _record(self, scalars: Sequence[Any]) -> Recorded | None:
        calls, latest = self._traced(0, scalars), self._latest
        if any(map(callable, calls)):
            return None
        if latest is not None and _has_shape_of(latest, calls):
            return Recorded(calls, latest.addresses, self._traces[0][0].peak)
        addresses = []
        for at, (one, other) in enumerate(zip(calls, self._traced(1, scalars), strict=True)):
            for word, (first, second) in enumerate(zip(one.words(), other.words(), strict=True)):
                if first != second:
                    assert second - first == _SHIFT
                    addresses.append(Address(at, word, first >> _SPAN, first - _base(first >> _SPAN)))
        return Recorded(calls, addresses, self._traces[0][0].peak)

    def _traced(self, which: int, scalars: Sequence[Any]) -> list[Any]:
        trace, launch, blocks = self._traces[which]
        trace.calls, trace.peak = [], 0
        trace.call(launch, blocks, scalars)
        return trace.calls


def _base(operand: int) -> int:
    return (2 * operand + 1) << _SPAN - 1


def _has_shape_of(earlier: Recorded, calls: Sequence[Call]) -> bool:
    """Whether the same kernels get the same addresses."""
    if len(calls) != len(earlier.calls):
        return False
    for one, other in zip(calls, earlier.calls, strict=True):
        if (
            one.function != other.function
            or one.options != other.options
            or len(one.arguments) != len(other.arguments)
        ):
            return False
    for call, word, *_ in earlier.addresses:
        if (
            calls[call].arguments[8 * word : 8 * word + 8]
            != earlier.calls[call].arguments[8 * word : 8 * word + 8]
        ):
            return False
    return True
