"""Runs a primitive whose inputs do not lie where its output does, without moving any of them whole.

Each worker cuts its part of the output where an input changes owner. A *segment* whose inputs are all local
runs on them in place, and the others run on copies in scratch memory. So a stencil fetches only its edge
rows. Where much has to travel, the output is first cut into *tiles*, which take the same scratch memory in
turn.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorrelay._ir import strategy
from tensorrelay._ir.placement import extents, volume, within
from tensorrelay._ir.primitive import Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.spec import Piece, Spec
from tensorrelay._ir.strategy import Axes, Rule
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay_workers.protocol.layout import Box, Layout, Shape
from tensorrelay_workers.protocol.region import SCRATCH, Region, Scratch

LEAST_TILE_BYTES = 1 << 20
MOST_TILE_BYTES = 64 << 20
"""Between these, a worker fetches an eighth of a shard at a time."""

_Need = tuple[int, Box, bool]
"""An input's position, a box of it, and whether it has to be copied even if it is local."""


def budget(shard_bytes: int) -> int:
    return min(max(shard_bytes // 8, LEAST_TILE_BYTES), MOST_TILE_BYTES)


def budget_of(specs: Sequence[Spec]) -> int:
    """For an op on these. A whole tensor on one worker says nothing of the room on the others."""
    split = [spec for spec in specs if spec.placement.axis is not None]
    return budget(max(spec.shard_bytes for spec in split or specs))


class _Demand(NamedTuple):
    """The most that any worker needs of one input."""

    axes: Axes
    split: int | None
    """The output's axis along which the input is split."""
    needed: int
    fetched: int
    """The bytes of those needed that go through scratch memory."""
    pieces: int


class Tiling:
    def __init__(
        self,
        primitive: Primitive,
        inputs: Sequence[Ref],
        outputs: Sequence[Ref],
        rule: Rule,
        alias: Callable[[int, int], Hashable],
        boxes: Mapping[int, Box] | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        """`alias` takes a slot and a worker, and gives equal answers for one buffer.

        `boxes` says which part of the whole each worker's output stands for. A kernel that adds to its output
        may also be cut along the axis that it sums over, which the boxes and the rule have after the output's
        axes. Given an `exchange`, the tiles follow the rounds that it has.
        """
        self._boxes = {worker: box for worker, box in (boxes or outputs[0].spec.boxes).items() if volume(box)}
        self.exchange = exchange or Exchange(inputs, outputs)
        self._inputs, self._outputs, self._rule, self._alias = inputs, outputs, rule, alias
        overwritten = {at for at in range(len(inputs)) if self._is_overwritten(at)}
        # A later tile would fetch what an earlier one has overwritten.
        axis, self.count = (0, 1) if overwritten else self._cut()
        fetcher = Fetcher(self.exchange, inputs, rule, alias, overwritten)
        for worker, tiles in tiles_of(self._boxes, axis, self.count).items():
            rounds = [segments_of(tile, inputs, rule, range(len(tile))) for tile in tiles]
            for number, segment, regions, needs_peers in fetcher.fetch(worker, rounds, axis):
                regions += [self._part(ref, worker, within(segment, self._boxes[worker])) for ref in outputs]
                kernel = primitive.lower(worker, *regions)
                self.exchange.compute(worker, kernel, number, needs_peers=needs_peers)

    def _is_overwritten(self, at: int) -> bool:
        """Whether one part of the output may lie on elements of an input that another part needs."""
        ref, rule = self._inputs[at], self._rule
        is_aligned = all(
            along == axis for axis, along in enumerate(rule.inputs[at]) if axis not in rule.whole
        )
        return any(
            self._alias(ref.slot, worker) == self._alias(out.slot, worker)
            and Region(0, layout).overlaps(Region(0, ref.spec.layouts[worker]))
            for out in self._outputs
            for worker, layout in out.spec.layouts.items()
            if not (is_aligned and ref.spec is out.spec) and worker in ref.spec.layouts
        )

    def _cut(self) -> tuple[int, int]:
        """The axis along which tiles need the least scratch memory, then the fewest moves; and how many."""
        most = budget_of([ref.spec for ref in (*self._inputs, *self._outputs)])
        demands = [self._demand(at) for at in range(len(self._inputs))]
        fetched = sum(each.fetched for each in demands)
        choices = [(fetched, 0, 0, 1)]
        for axis, spans in enumerate(zip(*self._boxes.values(), strict=True) if fetched > most else ()):
            varying = [each for each in demands if each.fetched and axis in each.axes]
            # Along its split axis, one tile of an input may be all remote although others are local.
            nbytes = sum(each.needed if each.split == axis else each.fetched for each in varying)
            count = min(-(-nbytes // most), max(stop - start for start, stop in spans))
            if count > 1:
                steady = fetched - sum(each.fetched for each in varying)
                moves = count * sum(1 if each.split == axis else each.pieces for each in varying)
                choices.append((steady + max(nbytes // count, most), moves, axis, count))
        return min(choices)[2:]

    def _demand(self, at: int) -> _Demand:
        spec, axes = self._inputs[at].spec, self._rule.inputs[at]
        split = None if spec.placement.axis is None else axes[spec.placement.axis]
        found = [(0, 0, 0)]
        for worker, box in self._boxes.items():
            pieces = spec.pieces(strategy.needed(spec, axes, box), worker) if spec.size else []
            is_joined = len(pieces) > 1 and split is None
            sizes = [each.layout.nbytes for each in pieces if is_joined or each.worker != worker]
            found.append((sum(each.layout.nbytes for each in pieces), sum(sizes), len(sizes)))
        return _Demand(axes, split, *map(max, zip(*found, strict=True)))

    def _part(self, output: Ref, worker: int, box: Box) -> Region:
        layout = output.spec.layouts[worker]
        own = tuple((0, size) if at in self._rule.whole else box[at] for at, size in enumerate(layout.shape))
        return Region(output.slot, layout.cut(own))


def tiles_of(boxes: Mapping[int, Box], axis: int, count: int) -> dict[int, list[Box]]:
    """Each worker starts at another tile, so that they do not all ask one owner at once."""
    return {
        worker: [_tile(box, axis, (rank * count // len(boxes) + at) % count, count) for at in range(count)]
        for rank, (worker, box) in enumerate(boxes.items())
    }


def segments_of(tile: Box, inputs: Sequence[Ref], rule: Rule, along: Container[int]) -> list[Box]:
    """The tile, cut along these axes wherever an input changes owner. The largest comes first."""
    cuts = [set(span) for span in tile]
    for ref, axes in zip(inputs, rule.inputs, strict=True):
        if (split := ref.spec.placement.axis) is not None and (at := axes[split]) is not None and at in along:
            cuts[at].update(bound for bound in ref.spec.placement.bounds if tile[at][0] < bound < tile[at][1])
    return sorted(
        itertools.product(*(itertools.pairwise(sorted(each)) for each in cuts)), key=volume, reverse=True
    )


class Fetcher:
    """Adds to an exchange the rounds of moves that bring each segment its inputs."""

    def __init__(
        self,
        exchange: Exchange,
        inputs: Sequence[Ref],
        rule: Rule,
        alias: Callable[[int, int], Hashable],
        overwritten: Container[int] = (),
    ) -> None:
        """Only the first segment reads in place the inputs whose positions are in `overwritten`."""
        self.exchange, self._first_round = exchange, exchange.round_count
        self._inputs, self._rule, self._alias, self._overwritten = inputs, rule, alias, overwritten

    def fetch(
        self, worker: int, rounds: Sequence[Sequence[Box]], axis: int
    ) -> Iterator[tuple[int, Box, list[Region], bool]]:
        """Takes the segments of each tile along an axis. Gives each segment's round, its box, its inputs, and
        whether any of those comes from a peer."""
        scratch, lasting, kept_bytes = Scratch(), dict[_Need, tuple[Region, bool]](), 0
        for number, segments in enumerate(rounds, self._first_round):
            needs = [
                [
                    (at, strategy.needed(ref.spec, axes, segment), bool(order) and at in self._overwritten)
                    for at, (ref, axes) in enumerate(zip(self._inputs, self._rule.inputs, strict=True))
                ]
                for order, segment in enumerate(segments)
            ]
            wanted = [need for need in dict.fromkeys(itertools.chain(*needs)) if need not in lasting]
            # What is the same for every tile is fetched once, and lies below what each tile fetches anew.
            scratch.used = kept_bytes
            steady = [need for need in wanted if len(rounds) > 1 and axis not in self._rule.inputs[need[0]]]
            lasting |= self._fetch(worker, steady, scratch, number)
            kept_bytes = scratch.used
            found = lasting | self._fetch(
                worker, [need for need in wanted if need not in lasting], scratch, number
            )
            self.exchange.scratch[worker] = max(self.exchange.scratch[worker], scratch.used)
            for segment, row in zip(segments, needs, strict=True):
                yield number, segment, [found[need][0] for need in row], any(found[need][1] for need in row)

    def _fetch(
        self, worker: int, needs: Sequence[_Need], scratch: Scratch, number: int
    ) -> dict[_Need, tuple[Region, bool]]:
        """Where the worker finds each, and whether any of that comes from a peer."""
        found: dict[_Need, tuple[Region, bool]] = {}
        hulls: defaultdict[tuple[int, Hashable], list[_Hull]] = defaultdict(list)
        for need in needs:
            at, box, must_copy = need
            slot, spec = self._inputs[at]
            pieces = spec.pieces(box, worker) if volume(box) else []
            if len(pieces) != 1:
                joined = scratch.take(spec.dtype, extents(box))
                for part, source, layout in pieces:
                    target = joined.viewed(joined.layout.cut(within(part, box)))
                    self.exchange.move(source, Region(slot, layout), worker, target, number)
                found[need] = joined, any(piece.worker != worker for piece in pieces)
            elif pieces[0].worker == worker and not must_copy:
                found[need] = Region(slot, pieces[0].layout), False
            else:
                _add(hulls[pieces[0].worker, self._alias(slot, pieces[0].worker)], slot, need, pieces[0])
        for (source, _), group in hulls.items():
            for hull in group:
                sent, received, image = _transfer(hull.layout, scratch)
                self.exchange.move(source, Region(hull.slot, sent), worker, received, number)
                for need, corner, layout in hull.members:
                    offset = image.offset + sum(map(math.prod, zip(corner, image.strides, strict=True)))
                    strides = tuple(
                        new if old else 0 for new, old in zip(image.strides, layout.strides, strict=True)
                    )
                    copy = image._replace(shape=layout.shape, strides=strides, offset=offset)
                    found[need] = Region(SCRATCH, copy), source != worker
        return found


def _tile(box: Box, axis: int, number: int, count: int) -> Box:
    if count == 1:
        return box
    start, length = box[axis][0], box[axis][1] - box[axis][0]
    span = (start + length * number // count, start + length * (number + 1) // count)
    return (*box[:axis], span, *box[axis + 1 :])


@dataclass
class _Hull:
    """A box that holds several shifted views of a buffer, so that what they share travels once."""

    slot: int
    layout: Layout
    members: list[tuple[_Need, Shape, Layout]]
    """Each view, with the position of its corner in the box."""


def _add(hulls: list[_Hull], slot: int, need: _Need, piece: Piece) -> None:
    layout = piece.layout
    distinct = layout._replace(
        shape=tuple(n if step else 1 for n, step in zip(layout.shape, layout.strides, strict=True))
    )
    new = _Hull(slot, distinct, [(need, (0,) * len(layout.shape), layout)])
    for hull in [*hulls]:
        if (merged := _merged(hull, new)) is not None:
            hulls.remove(hull)
            new = merged
    hulls.append(new)


def _merged(first: _Hull, second: _Hull) -> _Hull | None:
    """One box for both, unless it would be larger than the two."""
    a, b = first.layout, second.layout
    if (a.dtype, a.strides) != (b.dtype, b.strides):
        return None
    shift, rest = [0] * len(a.strides), b.offset - a.offset
    for axis in sorted(range(len(shift)), key=lambda axis: -abs(a.strides[axis])):
        if stride := a.strides[axis]:
            shift[axis] = (2 * rest + stride) // (2 * stride)  # To the nearest.
            rest -= shift[axis] * stride
    low = [min(step, 0) for step in shift]
    shape = tuple(
        max(m, step + n) - start for m, n, step, start in zip(a.shape, b.shape, shift, low, strict=True)
    )
    layout = a._replace(shape=shape, offset=a.offset + sum(map(math.prod, zip(low, a.strides, strict=True))))
    if rest or layout.size > a.size + b.size or not layout.is_sound:
        return None
    members = [
        (need, tuple(at + step - start for at, step, start in zip(corner, steps, low, strict=True)), view)
        for hull, steps in ((first, [0] * len(shift)), (second, shift))
        for need, corner, view in hull.members
    ]
    return _Hull(first.slot, layout, members)


def _transfer(layout: Layout, scratch: Scratch) -> tuple[Layout, Region, Layout]:
    """What is sent for a box, where that lands, and the layout of the box there."""
    low, high = layout.span
    if layout.is_contiguous or high - low > layout.size + layout.size // 8:
        received = scratch.take(layout.dtype, layout.shape)
        return layout, received, received.layout
    # Rows that lack only a few columns go as one run of memory, which needs no packing at either end.
    received = scratch.take(layout.dtype, (high - low,))
    image = layout._replace(
        offset=received.layout.offset + layout.offset - low, capacity=received.layout.capacity
    )
    return Layout(layout.dtype, (high - low,), (1,), low, layout.capacity), received, image
