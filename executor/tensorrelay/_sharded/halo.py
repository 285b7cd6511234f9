"""Ghost rows: copies of the neighbours' nearest positions, which lie beside a shard in its buffer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import collectives
from tensorrelay._sharded.split import Split, along


class Halo:
    """Shared by every view of one tensor."""

    def __init__(self, padded: Sequence[DenseTensor], axis: int, split: Split, width: int) -> None:
        self.split = split
        self.width = width
        self.reach = reach(split, width)
        self._padded = padded
        self._exchanged: list[Any] = []
        """The state after the last exchange. Any write since then has replaced a token, or was a `call`."""
        self._moves = []
        for target, (first, last) in zip(padded, self.reach, strict=True):
            for source, (origin, _), (start, stop) in zip(padded, self.reach, split.spans, strict=True):
                low, high = max(first, start), min(last, stop)
                if source is not target and low < high:
                    ghost = target[along(axis, low - first, high - first)]
                    self._moves.append((ghost, source[along(axis, low - origin, high - origin)]))

    def refresh(self, site: str) -> None:
        if self._moves and self._exchanged != self._state():
            collectives.exchange(self._padded[0]._buffer.driver, site, self._moves, ())
            self._exchanged = self._state()

    def _state(self) -> list[Any]:
        # A graph cannot count on an exchange from outside it, nor anything else on one of the graph's.
        return [
            self._padded[0]._buffer.driver.capture(),
            *((each.token, each._buffer.calls) for each in self._padded),
        ]


def reach(split: Split, width: int) -> list[tuple[int, int]]:
    """The positions that each buffer holds, ghosts included."""
    return [(max(start - width, 0), min(stop + width, split.bounds[-1])) for start, stop in split.spans]


class Margins(NamedTuple):
    """What a view can see beyond its own shards."""

    halo: Halo
    wide: tuple[DenseTensor, ...]
    """The view of each whole buffer: cut like the shards on every axis but the split one."""
    start: int
    """The view's first position in the tensor that it is a view of."""

    def centred(self, length: int) -> Split:
        """The split of a slice of this length from the middle. All of a stencil's slices can be had so."""
        split = self.halo.split
        margin = (split.bounds[-1] - length) // 2
        return Split(split.workers, tuple(min(max(bound - margin, 0), length) for bound in split.bounds))

    def cut(self, axis: int, wanted: Split) -> list[DenseTensor] | None:
        """The view's shards under another split, or None if the ghosts do not reach that far."""
        if wanted.workers != self.halo.split.workers:
            return None
        pieces = []
        for wide, (first, last), (start, stop) in zip(self.wide, self.halo.reach, wanted.spans, strict=True):
            low, high = (self.start + start, self.start + stop) if start < stop else (first, first)
            if low < first or high > last:
                return None
            pieces.append(wide[along(axis, low - first, high - first)])
        return pieces
