"""The tables from which `replay_express`, in replay.c, runs iterations of a graph, and templates."""

import ctypes
import struct
from array import array
from collections.abc import Sequence

from tensorrelay_workers.backends.base import Placed
from tensorrelay_workers.backends.cpu.program import Entry
from tensorrelay_workers.backends.relocation import Recorded
from tensorrelay_workers.protocol.collective import Wire, Wiring
from tensorrelay_workers.protocol.replay import Hop, Stretch

_OTHER, _KERNELS, _SEND, _RECEIVE = range(4)
_NOTICE_BYTES, _NOTICES = 32, 64
_LEG_WORDS = 8
_NO_WIRE = Wire(0, 0, 0, 0, 0, 0)

Calls = tuple[int, int]
"""The address of a table of kernels' calls, and their number."""

_FIELDS = (
    "legs count collectives collective worker pid bell is_wired watch rest patience slice resting_until "
    "end iteration at stop itemised computed waited relocations relocation_count bases heard"
)


class _Journey(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _FIELDS.split()),
        ("notices", ctypes.c_uint8 * (_NOTICE_BYTES * _NOTICES)),
    )


class CpuExpress:
    def __init__(
        self, loop: Entry, legs: Sequence[Calls | Placed | Hop | None], worker: int, collectives: int
    ) -> None:
        self.takes: Sequence[bool] = [leg is not None for leg in legs]
        self._loop = loop
        self._tables: list[array[int]] = []
        self._wires = {(leg.sends, leg.peer): self._table(_NO_WIRE) for leg in legs if isinstance(leg, Hop)}
        self._wiring: Wiring | None = None
        self._relocations: list[int] = []
        """For each word that holds an address: where it is, the position of its block, and the offset."""
        self._placed: dict[int, tuple[Recorded, list[array[int]]]] = {}
        self._bases = array("Q")
        self._legs = self._table([word for at, leg in enumerate(legs) for word in (*self._words(at, leg), 0)])
        self._journey = _Journey(_address(self._legs), len(legs), collectives, worker=worker)
        self._journey.relocations = _address(self._table(self._relocations))
        self._journey.relocation_count = len(self._relocations) // 3
        self._argument = struct.pack("P", ctypes.addressof(self._journey))

    def run(self, stretch: Stretch, wiring: Wiring | None) -> bytes:
        journey = self._journey
        journey.is_wired = wiring is not None
        if wiring is not None and wiring is not self._wiring:
            self._wiring = wiring
            journey.pid, journey.bell = wiring.pid, wiring.bell
            journey.watch, journey.rest = int(wiring.watch * 1e9), wiring.rest
            for (sends, peer), wire in self._wires.items():
                wire[:] = array("q", (wiring.outgoing if sends else wiring.incoming).get(peer, _NO_WIRE))
        journey.collective, journey.itemised = stretch.collective, stretch.itemised
        journey.iteration, journey.end = stretch.iteration, stretch.end
        journey.at, journey.stop = stretch.at, stretch.stop
        journey.slice, journey.patience = int(stretch.seconds * 1e9), int(stretch.patience * 1e9)
        self._loop(self._argument)
        stretch.iteration, stretch.at = journey.iteration, journey.at
        stretch.computed, stretch.waited = journey.computed / 1e9, journey.waited / 1e9
        return ctypes.string_at(journey.notices, journey.heard * _NOTICE_BYTES) if journey.heard else b""

    def move(self, addresses: Sequence[int]) -> None:
        self._bases = array("Q", addresses)
        self._journey.bases = _address(self._bases)

    def rebind(self, stage: int, recorded: Recorded) -> bool:
        earlier, tables = self._placed[stage]
        if not earlier.is_like(recorded):
            return False
        for call, table in zip(recorded.calls, tables, strict=True):
            ctypes.memmove(_address(table), call.arguments, len(call.arguments))
        return True

    def take_seconds(self) -> list[float]:
        spent = self._legs[_LEG_WORDS - 1 :: _LEG_WORDS]
        self._legs[_LEG_WORDS - 1 :: _LEG_WORDS] = array("q", [0] * len(spent))
        return [each / 1e9 for each in spent]

    def _words(self, at: int, leg: Calls | Placed | Hop | None) -> tuple[int, ...]:
        if leg is None:
            return _OTHER, 0, 0, 0, 0, 0, 0
        if not isinstance(leg, Hop):
            table, count = self._calls(at, leg) if isinstance(leg, Placed) else leg
            return _KERNELS, count, table, 0, 0, 0, 0
        spans = _address(self._table([word for span in leg.spans for word in span]))
        for position, place in enumerate(leg.places):
            self._relocations += spans + 8 * (3 * position + 2), place, leg.spans[position][2]
        wire = _address(self._wires[leg.sends, leg.peer])
        return _SEND if leg.sends else _RECEIVE, len(leg.spans), spans, wire, leg.offset, leg.number, leg.step

    def _calls(self, at: int, leg: Placed) -> Calls:
        recorded: Recorded = leg.recorded
        tables = [self._table(call.arguments + bytes(8 - len(call.arguments) % 8)) for call in recorded.calls]
        self._placed[at] = recorded, tables
        for call, word, operand, offset in recorded.addresses:
            self._relocations += _address(tables[call]) + 8 * word, leg.places[operand], offset
        functions = [ctypes.c_void_p.from_buffer(call.function).value or 0 for call in recorded.calls]
        pairs = [word for pair in zip(functions, map(_address, tables), strict=True) for word in pair]
        return _address(self._table(pairs)), len(tables)

    def _table(self, words: Sequence[int]) -> "array[int]":
        """It lives as long as this does."""
        self._tables.append(array("q", words))
        return self._tables[-1]


def _address(table: "array[int]") -> int:
    return table.buffer_info()[0]
