"""All that is known of a tensor but its values and which buffer they are in."""

import bisect
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorrelay._ir.placement import Kind, Placement, extents, mask_of
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Box, Layout, Shape

CACHED = 8192
"""How many answers each cache of the driver keeps, so that a loop pays for its checks and plans once."""

_interned: "weakref.WeakValueDictionary[object, Spec]" = weakref.WeakValueDictionary()


class Piece(NamedTuple):
    """A box of a tensor, and where one worker has it."""

    box: Box
    worker: int
    layout: Layout


class Spec:
    """Equal specs are one object, so a spec hashes at a cost that does not grow with its workers."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "is_permuted",
        "is_sharded",
        "layouts",
        "mask",
        "moving",
        "nbytes",
        "placement",
        "repeats",
        "shape",
        "shard_bytes",
        "size",
        "view",
    )

    def __init__(self, view: Layout, placement: Placement, layouts: tuple[Layout, ...]) -> None:
        """Internal: use `of`."""
        self.dtype, self.shape = DType.named(view.dtype), view.shape
        self.view = view
        """The layout that it would have if all of it were on one worker."""
        self.is_permuted, self.repeats = view.is_permuted, 0 in view.strides
        self.size = view.size
        self.nbytes = self.size * self.dtype.itemsize
        self.placement = placement
        self.layouts: Mapping[int, Layout] = dict(zip(placement.workers, layouts, strict=True))
        """Where each worker's elements lie in its part of the buffer."""
        self.mask = mask_of(placement.workers)
        self.is_sharded = not placement.is_dense
        self.shard_bytes = max(layout.capacity for layout in layouts) * self.dtype.itemsize
        """The most that its buffer takes on one worker."""
        self.moving: Any = None
        """For a window, what stands for it in the key of a cache. See windows.py."""

    @staticmethod
    def of(placement: Placement, layouts: Iterable[Layout], view: Layout | None = None) -> "Spec":
        """Only a split needs a `view`."""
        layouts = tuple(layouts)
        key = (view if view is not None and placement.axis is not None else layouts[0], placement, layouts)
        return _interned.get(key) or _interned.setdefault(key, Spec(*key))

    @staticmethod
    @functools.lru_cache(CACHED)
    def fresh(dtype: str, shape: Shape, placement: Placement) -> "Spec":
        """That of a C-ordered tensor that fills a buffer of its own."""
        boxes, dtype = placement.boxes(shape).values(), DType.named(dtype)
        return Spec.of(
            placement, (Layout.dense(dtype, extents(box)) for box in boxes), Layout.dense(dtype, shape)
        )

    @staticmethod
    def positions(shape: Shape, strides: Shape, workers: Sequence[int]) -> "Spec":
        """That of the first operand of a sequence: a tensor with no memory, each of whose elements is its own
        offset. All workers have all of it, so any part of a kernel finds its positions where it runs."""
        return Spec.of(Placement.replicated(workers), [Layout("int64", shape, strides, 0, 0)] * len(workers))

    @staticmethod
    def ragged(layouts: Mapping[int, Layout]) -> "Spec":
        """For parts that make no tensor together, which each worker uses by itself."""
        return Spec.of(Placement.partial(layouts), layouts.values())

    @property
    def boxes(self) -> dict[int, Box]:
        return self.placement.boxes(self.shape)

    def mapped(self, change: Callable[[Layout], Layout], axis: int | None = None) -> "Spec":
        """The same change to every layout. It leaves a split axis whole, and puts that at `axis`."""
        return Spec.of(self.placement.along(axis), map(change, self.layouts.values()), change(self.view))

    def shard(self, worker: int, kind: Kind = Kind.PINNED) -> "Spec":
        """What one worker holds, as a dense tensor."""
        return Spec.of(Placement.on(worker, kind), (self.layouts[worker],))

    def only(self, workers: Iterable[int]) -> "Spec":
        return Spec.ragged({worker: self.layouts[worker] for worker in workers})

    def pieces(self, box: Box, worker: int) -> list[Piece]:
        """Where a worker gets the elements in a box that is not empty: from itself wherever it can."""
        workers = self.placement.workers
        if self.placement.axis is None:
            source = worker if worker in self.layouts else workers[worker % len(workers)]
            return [Piece(box, source, self.layouts[source].cut(box))]
        axis, bounds, pieces = self.placement.axis, self.placement.bounds, []
        before, (start, stop), behind = box[:axis], box[axis], box[axis + 1 :]
        for at in range(bisect.bisect(bounds, start) - 1, bisect.bisect_left(bounds, stop)):
            origin, low, high = bounds[at], max(start, bounds[at]), min(stop, bounds[at + 1])
            if low < high:
                own = self.layouts[workers[at]].cut((*before, (low - origin, high - origin), *behind))
                pieces.append(Piece((*before, (low, high), *behind), workers[at], own))
        return pieces

    def __repr__(self) -> str:
        return f"<Spec {self.dtype} {self.shape} {self.placement}>"
