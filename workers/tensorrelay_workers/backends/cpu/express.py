"""The tables from which `replay_express`, in replay.c, runs whole iterations."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.cpu.program import Entry
from tensorrelay_workers.protocol.collective import Wire, Wiring
from tensorrelay_workers.protocol.replay import Hop, Stretch

_OTHER, _KERNELS, _SEND, _RECEIVE = range(4)
_NOTICE_BYTES, _NOTICES = 32, 64
_LEG_WORDS = 7
_NO_WIRE = Wire(0, 0, 0, 0, 0, 0)

Calls = tuple[int, int]
"""The address of a table of kernels' calls, and their number."""


class _Journey(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("legs", "count", "collectives", "collective", "worker", "pid")),
        *((name, ctypes.c_int64) for name in ("bell", "watch", "rest", "patience", "slice", "resting_until")),
        *(
            (name, ctypes.c_int64)
            for name in ("end", "iteration", "at", "itemised", "computed", "waited", "heard")
        ),
        ("notices", ctypes.c_uint8 * (_NOTICE_BYTES * _NOTICES)),
    )


class CpuExpress:
    def __init__(
        self, loop: Entry, legs: Sequence[Calls | Hop | None], worker: int, collectives: int
    ) -> None:
        self.takes: Sequence[bool] = [leg is not None for leg in legs]
        self._loop = loop
        self._tables: list[Any] = []
        self._wires = {(leg.sends, leg.peer): self._table(_NO_WIRE) for leg in legs if isinstance(leg, Hop)}
        self._wiring: Wiring | None = None
        self._legs = self._table([word for leg in legs for word in (*self._words(leg), 0)])
        self._journey = _Journey(ctypes.addressof(self._legs), len(legs), collectives, worker=worker)
        self._argument = struct.pack("P", ctypes.addressof(self._journey))

    def run(self, stretch: Stretch, wiring: Wiring) -> bytes:
        journey = self._journey
        if wiring is not self._wiring:
            self._wiring = wiring
            journey.pid, journey.bell = wiring.pid, wiring.bell
            journey.watch, journey.rest = int(wiring.watch * 1e9), wiring.rest
            for (sends, peer), wire in self._wires.items():
                wire[:] = (wiring.outgoing if sends else wiring.incoming).get(peer, _NO_WIRE)
        journey.collective, journey.itemised = stretch.collective, stretch.itemised
        journey.iteration, journey.at, journey.end = stretch.iteration, stretch.at, stretch.end
        journey.slice, journey.patience = int(stretch.seconds * 1e9), int(stretch.patience * 1e9)
        self._loop(self._argument)
        stretch.iteration, stretch.at = journey.iteration, journey.at
        stretch.computed, stretch.waited = journey.computed / 1e9, journey.waited / 1e9
        return ctypes.string_at(journey.notices, journey.heard * _NOTICE_BYTES)

    def take_seconds(self) -> list[float]:
        spent = self._legs[_LEG_WORDS - 1 :: _LEG_WORDS]
        self._legs[_LEG_WORDS - 1 :: _LEG_WORDS] = [0] * len(spent)
        return [each / 1e9 for each in spent]

    def _words(self, leg: Calls | Hop | None) -> tuple[int, ...]:
        if leg is None:
            return _OTHER, 0, 0, 0, 0, 0
        if not isinstance(leg, Hop):
            return _KERNELS, leg[1], leg[0], 0, 0, 0
        spans = self._table([word for span in leg.spans for word in span])
        places = map(ctypes.addressof, (spans, self._wires[leg.sends, leg.peer]))
        return _SEND if leg.sends else _RECEIVE, len(leg.spans), *places, leg.number, leg.step

    def _table(self, words: Sequence[int]) -> Any:
        """It lives as long as this does."""
        self._tables.append((ctypes.c_int64 * len(words))(*words))
        return self._tables[-1]
