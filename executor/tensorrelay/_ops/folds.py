"""How each worker reduces its own share of some values, which are computed as they are needed.

Values whose inputs lie elsewhere are folded in *slabs*: segments of the worker's share along one axis, whose
inputs come a tile at a time. If the reduction keeps that axis, each slab gives its own answers. If not, each
gives a layer of a stack of partial results, which are then merged.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Copy, Fill, Fold, Map
from tensorrelay._ir.placement import PerWorker, common, extents, volume, within
from tensorrelay._ir.primitive import Kernel, Primitive
from tensorrelay._ir.program import Arg, Expr, Ref, casting
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._passes.reshard import tiles
from tensorrelay._passes.reshard.builder import Builder
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay_workers.protocol.fused import TOTAL_WORDS
from tensorrelay_workers.protocol.layout import Box, Layout, Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

NOWHERE = np.iinfo(np.int64).max
"""The position that loses to any other."""

_TOTAL_BYTES = 8 * max(TOTAL_WORDS.values())


def fold(
    plan: Builder,
    values: Expr,
    op: str,
    axes: Shape,
    out: Ref,
    *scalars: Any,
    unfinished: bool = False,
    workers: Iterable[int] | None = None,
) -> Ref:
    """Each worker reduces its own values into its own part of `out`."""
    program, inputs, own = values.flattened()
    plan.local(Fold(program, op, axes, unfinished), *inputs, out, scalars=(*own, *scalars), workers=workers)
    return out


def map_own(plan: Builder, values: Expr, out: Ref, workers: Iterable[int] | None = None) -> Ref:
    """Each worker stores its own values in its own part of `out`."""
    program, inputs, scalars = values.flattened()
    plan.local(Map(program), *inputs, out, scalars=scalars, workers=workers)
    return out


class Finish(Primitive):
    """Turns totals into answers. Its scalars: the count of values behind each, and a variance's divisor."""

    op: str

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return Kernel(
            "totals", [("input", READ, operands[0]), ("output", WRITE, operands[1])], {"op": self.op}
        )


class _Merge(Primitive):
    """Merges the totals of its input into those of its output."""

    op: str

    def lower(self, worker: int, *operands: Region) -> Kernel:
        other, own = operands
        uses = [("input", READ, own), ("input", READ, other), ("output", WRITE, own)]
        return Kernel("totals", uses, {"op": self.op})


def widened(at: Ref, axes: Shape, axis: int, parts: Mapping[int, Box], wholes: Mapping[int, Box]) -> Expr:
    """Turns each worker's positions in a part into those in a whole, which is longer along `axis`."""
    run, first, period = PerWorker[int](), PerWorker[int](), PerWorker[int]()
    for worker, part in parts.items():
        (start, stop), shape = within(part, wholes[worker])[axis], extents(wholes[worker])
        inner = math.prod(shape[each] for each in axes if each > axis)
        run[worker], first[worker], period[worker] = (
            (stop - start) * inner,
            start * inner,
            shape[axis] * inner,
        )
    outer = _int64("multiply", _int64("floor_divide", at, run), period)
    return _int64("add", outer, _int64("add", _int64("remainder", at, run), first))


def if_best(own: Ref, best: Ref, position: Expr | Ref) -> Expr:
    """The position of a value that is the best one or a NaN, and otherwise NOWHERE."""
    dtype = own.spec.dtype
    wins = Expr.of(
        "logical_or", "bool", Expr.test("equal", dtype, own, best), Expr.test("not_equal", dtype, own, own)
    )
    return Expr.where("int64", wins, position, NOWHERE)


def _int64(op: str, first: Any, second: Any) -> Expr:
    return Expr.of(op, "int64", first, second)


class Aligned:
    """Values whose inputs lie where they do."""

    def __init__(self, plan: Builder, values: Expr, axes: Shape) -> None:
        self._plan, self._values, self._axes = plan, values, axes

    def fold(
        self, op: str, out: Ref, *divisor: Arg, unfinished: bool = False, workers: Sequence[int] | None = None
    ) -> Ref:
        return fold(
            self._plan, self._values, op, self._axes, out, *divisor, unfinished=unfinished, workers=workers
        )

    def locate(self, op: str, best: Ref, at: Ref, workers: Sequence[int]) -> None:
        """For argmin or argmax: each worker's best values, and their positions in its share."""
        self.fold(op[3:], best, workers=workers)
        self.fold(op, at, workers=workers)


class Slabs:
    """Values whose inputs are too large to bring at once. It has the methods of `Aligned`."""

    def __init__(self, plan: Builder, values: Expr, source: Spec, axes: Shape, budget: int) -> None:
        """`source` has the shape and the placement of the values. `budget` is the bytes of a tile."""
        self._plan, self._source, self._axes, self._budget = plan, source, axes, budget
        self._program, self._inputs, self._scalars = values.flattened()
        self._dtype = values.loop.dtype
        self._rule = Rule.broadcasting([ref.spec for ref in self._inputs], source.shape)
        self._kept = [axis for axis in range(len(source.shape)) if axis not in axes]
        self._boxes = {worker: box for worker, box in source.boxes.items() if self._answers(box)}
        *_, self.axis, count = min(map(self._cost, range(len(source.shape))))
        self._rounds = {
            worker: [tiles.segments_of(tile, self._inputs, self._rule, (self.axis,)) for tile in own]
            if volume(self._boxes[worker])
            else [[self._boxes[worker]]]
            for worker, own in tiles.tiles_of(self._boxes, self.axis, count).items()
        }
        self._slabs = {
            worker: [slab for each in own for slab in each] for worker, own in self._rounds.items()
        }

    def _answers(self, box: Box) -> int:
        return math.prod(extents(box)[axis] for axis in self._kept)

    def _cost(self, axis: int) -> tuple[int, int, int, int]:
        """Of slabs along an axis: a worker's memory and the bytes that it copies; the axis; the tiles."""
        copied = varying = steady = layers = 0
        for worker, box in self._boxes.items():
            slabs = tiles.segments_of(box, self._inputs, self._rule, (axis,))
            own_copied = own_varying = own_steady = 0
            for (_, spec), axes in zip(self._inputs, self._rule.inputs, strict=True):
                held = spec.boxes.get(worker)
                needs = {strategy.needed(spec, axes, slab) for slab in slabs}
                if absent := [need for need in needs if held is None or common(need, held) != need]:
                    own_copied += sum(map(volume, absent)) * spec.dtype.itemsize
                    nbytes = sum(map(volume, needs)) * spec.dtype.itemsize
                    own_varying += nbytes * (axis in axes)
                    own_steady += nbytes * (axis not in axes)
            copied, varying = max(copied, own_copied), max(varying, own_varying)
            steady, layers = max(steady, own_steady), max(layers, len(slabs))
        count, memory = 1, copied
        if copied > self._budget and varying:
            longest = max(extents(box)[axis] for box in self._boxes.values())
            count = min(-(-varying // self._budget), longest)
            memory = steady + varying // count
        stack = (layers + count - 1) * max(map(self._answers, self._boxes.values())) * _TOTAL_BYTES
        # Within two tiles' memory, the slabs that copy the least are best.
        memory = max(memory + stack * (axis in self._axes), 2 * self._budget)
        return memory, copied, axis, count

    def fold(
        self, op: str, out: Ref, *divisor: Arg, unfinished: bool = False, workers: Sequence[int] | None = None
    ) -> Ref:
        plan, own = self._plan, out if workers is None else out.viewed(out.spec.only(workers))
        if self.axis not in self._axes and unfinished:
            self._totals_apart(op, own, divisor)
        elif self.axis not in self._axes:
            self._run([(Fold(self._program, op, self._axes), own)], self._part, divisor)
        elif unfinished:
            plan.local(Copy(), self._totals(op, own, divisor), own)
        elif op in TOTAL_WORDS and out.spec.dtype.is_float:
            count = float(math.prod(self._source.shape[axis] for axis in self._axes))
            plan.local(
                Finish(op), self._totals(op, own, divisor), own, scalars=(count, *(divisor or [count]))
            )
        elif op in ("argmin", "argmax"):
            best = plan.temporary(Spec.fresh(self._dtype, out.spec.shape, out.spec.placement))
            self.locate(op, best, out, [*self._boxes])
            empty = [worker for worker in out.spec.layouts if worker not in self._boxes]
            plan.local(Fill(), out, scalars=(0,), workers=empty)  # A shard exists once it is written.
        else:
            stack = self._stack(out.spec.dtype, own)
            self._run([(Fold(self._program, op, self._axes), stack)], self._layer)
            fold(plan, Expr(casting(out.spec.dtype), stack), op, (0,), own)
        return out

    def locate(self, op: str, best: Ref, at: Ref, workers: Sequence[int]) -> None:
        plan, outputs = self._plan, [ref.viewed(ref.spec.only(workers)) for ref in (best, at)]
        folds = [Fold(self._program, each, self._axes) for each in (op[3:], op)]
        if self.axis not in self._axes:
            self._run([*zip(folds, outputs, strict=True)], self._part)
            return
        bests, places = (self._stack(ref.spec.dtype, ref) for ref in outputs)
        self._run([*zip(folds, (bests, places), strict=True)], self._layer)
        for number in range(max(len(self._slabs[worker]) for worker in workers)):
            slabs = {
                worker: self._slabs[worker][number] for worker in workers if self._slabs[worker][number:]
            }
            layer = _viewed(places, dict.fromkeys(slabs, (number, number + 1)))
            boxes = {worker: self._boxes[worker] for worker in slabs}
            map_own(plan, widened(layer, self._axes, self.axis, slabs, boxes), layer)
        fold(plan, Expr(casting(self._dtype), bests), op[3:], (0,), outputs[0])
        fold(plan, if_best(bests, outputs[0], places), "min", (0,), outputs[1])

    def _totals(self, op: str, out: Ref, divisor: Sequence[Arg]) -> Ref:
        """For slabs along a reduced axis: the totals of each worker that has a part of `out`."""
        shapes = {
            worker: (self._answers(self._source.boxes[worker]), TOTAL_WORDS[op])
            for worker in out.spec.layouts
        }
        rows = Spec.ragged({worker: Layout.dense("uint64", shape) for worker, shape in shapes.items()})
        stack = self._stack("uint64", out.viewed(rows))
        self._run([(Fold(self._program, op, self._axes, True), stack)], self._layer, divisor)
        depths = {worker: layout.shape[0] for worker, layout in stack.spec.layouts.items()}
        while depths := {worker: depth for worker, depth in depths.items() if depth > 1}:
            upper = _viewed(stack, {worker: (depth - depth // 2, depth) for worker, depth in depths.items()})
            lower = _viewed(stack, {worker: (0, depth // 2) for worker, depth in depths.items()})
            self._plan.local(_Merge(op), upper, lower)
            depths = {worker: depth - depth // 2 for worker, depth in depths.items()}
        return stack.viewed(
            Spec.ragged({worker: layouts.indexed(each, 0) for worker, each in stack.spec.layouts.items()})
        )

    def _totals_apart(self, op: str, out: Ref, divisor: Sequence[Arg]) -> None:
        """For slabs along a kept axis. Every worker has totals for all of the answers."""
        shape, words = self._source.shape, TOTAL_WORDS[op]
        rows = (*(shape[axis] for axis in self._kept), words)
        at = self._kept.index(self.axis)
        # A slab's totals must be contiguous, so they are made with the slabs' axis first.
        order = (at, *range(at), *range(at + 1, len(rows)))
        turned = Layout.dense("uint64", rows).permute(order)
        is_in_order = math.prod(rows[:at]) == 1
        totals = out if is_in_order else self._plan.new("uint64", turned.shape, out.spec.placement)
        step = math.prod(turned.shape[1:-1])

        def part(layout: Layout, worker: int, slab: Box) -> Layout:
            start, stop = slab[self.axis]
            return layout._replace(
                shape=((stop - start) * step, words), strides=(words, 1), offset=start * step * words
            )

        self._run([(Fold(self._program, op, self._axes, True, self.axis), totals)], part, divisor)
        if not is_in_order:
            self._plan.local(Copy(), totals, out.viewed(out.spec.mapped(lambda _: turned)))

    def _stack(self, dtype: str, out: Ref) -> Ref:
        """A temporary with a layer like `out` for each slab."""
        parts = {
            worker: Layout.dense(dtype, (len(self._slabs.get(worker, ())) or 1, *layout.shape))
            for worker, layout in out.spec.layouts.items()
        }
        return self._plan.temporary(Spec.ragged(parts))

    def _layer(self, stack: Layout, worker: int, slab: Box) -> Layout:
        return layouts.indexed(stack, (self._slabs[worker].index(slab), ...))

    def _part(self, out: Layout, worker: int, slab: Box) -> Layout:
        """Of the answers, for a slab along a kept axis."""
        own = within(slab, self._boxes[worker])
        if len(out.shape) == len(own):  # It has kept the reduced axes, at size 1.
            out = layouts.indexed(
                out, tuple(0 if axis in self._axes else slice(None) for axis in range(len(own)))
            )
        return out.cut(tuple(own[axis] for axis in self._kept))

    def softmax(self, out: Ref) -> None:
        """For slabs along a kept axis, of which each holds whole lines."""
        folds = [(Fold(self._program, "softmax", self._axes), out)]
        self._run(folds, lambda layout, worker, slab: layout.cut(within(slab, self._boxes[worker])))

    def _run(
        self,
        folds: Sequence[tuple[Fold, Ref]],
        part: Callable[[Layout, int, Box], Layout],
        divisor: Sequence[Arg] = (),
    ) -> None:
        """One exchange, in which each fold takes each slab to a part of its output."""
        exchange = Exchange(self._inputs, [out for _, out in folds])
        fetcher = tiles.Fetcher(exchange, self._inputs, self._rule, self._plan.alias)
        for worker in folds[0][1].spec.layouts:
            rounds = self._rounds.get(worker, ())
            for number, slab, regions, needs_peers in fetcher.fetch(worker, rounds, self.axis):
                for primitive, (slot, spec) in folds:
                    kernel = primitive.lower(
                        worker, *regions, Region(slot, part(spec.layouts[worker], worker, slab))
                    )
                    exchange.compute(worker, kernel, number, needs_peers=needs_peers)
        self._plan.exchange(exchange, (*self._scalars, *divisor))


def _viewed(stack: Ref, spans: Mapping[int, tuple[int, int]]) -> Ref:
    """Each of these workers' span of its layers."""
    parts = stack.spec.layouts
    return stack.viewed(
        Spec.ragged({worker: layouts.indexed(parts[worker], slice(*span)) for worker, span in spans.items()})
    )
