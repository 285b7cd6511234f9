"""Which workers hold which elements of a tensor."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tensorrelay_workers.protocol.layout import Box, Shape

_Value = TypeVar("_Value")


class Kind(enum.IntEnum):
    PINNED = 0
    """Whole on one worker, where the user put it."""
    FLOATING = 1
    """Whole on one worker, only because a row of a split tensor happened to lie there."""
    REPLICATED = 2
    SPLIT = 3
    PARTIAL = 4
    """Each worker has values of its own, such as its term of a sum. These exist only within an op."""


class Placement(NamedTuple):
    kind: Kind
    workers: tuple[int, ...]
    """For a split, in the order of their positions. None comes twice."""
    axis: int | None = None
    bounds: Shape = ()
    """Where each worker's positions along the axis start, then the length."""

    @classmethod
    def on(cls, worker: int, kind: Kind = Kind.PINNED) -> "Placement":
        return cls(kind, (worker,))

    @classmethod
    def replicated(cls, workers: Iterable[int]) -> "Placement":
        return cls(Kind.REPLICATED, tuple(workers))

    @classmethod
    def partial(cls, workers: Iterable[int]) -> "Placement":
        return cls(Kind.PARTIAL, tuple(workers))

    @classmethod
    def split(cls, workers: Iterable[int], axis: int, lengths: Iterable[int]) -> "Placement":
        return cls(Kind.SPLIT, tuple(workers), axis, (0, *itertools.accumulate(lengths)))

    @classmethod
    def even(cls, workers: Sequence[int], axis: int, length: int) -> "Placement":
        """The first workers take one more where it does not divide, as in `numpy.array_split`."""
        each, extra = divmod(length, len(workers))
        return cls.split(workers, axis, [each + (at < extra) for at in range(len(workers))])

    @property
    def is_dense(self) -> bool:
        return self.kind <= Kind.FLOATING

    @property
    def spans(self) -> dict[int, tuple[int, int]]:
        """For each worker of a split, its first position and the one after its last."""
        return dict(zip(self.workers, itertools.pairwise(self.bounds), strict=True))

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    def along(self, axis: int | None) -> "Placement":
        """For a tensor that has the split axis at that position, or with None lacks it."""
        if self.axis is None:
            return self
        return Placement.replicated(self.workers) if axis is None else self._replace(axis=axis)

    def boxes(self, shape: Shape) -> dict[int, Box]:
        """What each worker holds of a tensor of this shape."""
        every, axis = whole(shape), self.axis
        if axis is None:
            return dict.fromkeys(self.workers, every)
        return {worker: (*every[:axis], span, *every[axis + 1 :]) for worker, span in self.spans.items()}


class PerWorker(dict[int, _Value]):
    """Stands for a value that differs from worker to worker. It is not changed once it is made."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def mask_of(workers: Iterable[int]) -> int:
    """A set of workers as the bits of an integer."""
    return sum(1 << worker for worker in set(workers))


def workers_of(mask: int) -> list[int]:
    return [worker for worker in range(mask.bit_length()) if mask >> worker & 1]


def whole(shape: Shape) -> Box:
    return tuple((0, extent) for extent in shape)


def extents(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(extents(box))


def common(first: Box, second: Box) -> Box:
    """Their intersection, which may be empty."""
    return tuple(
        (low := max(a, c), max(min(b, d), low)) for (a, b), (c, d) in zip(first, second, strict=True)
    )


def within(box: Box, outer: Box) -> Box:
    """The box, counted from the corner of another."""
    return tuple(
        (start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer, strict=True)
    )
