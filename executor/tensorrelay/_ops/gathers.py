"""The primitives that read and write through integer arrays.

The indexed axes of the *table* are neighbours, and start at `axis`. The indices broadcast to one shape, the
*picks*, which stands in their place in the *rows* that are read or written. Where an indexed axis is split,
the workers route each pick to the owner of its row, so only the rows concerned move.
"""

import math
from collections.abc import Sequence

from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Fill, bits_of
from tensorrelay._ir.placement import Kind, Placement, extents
from tensorrelay._ir.primitive import Kernel, Outline, Primitive, Rounding, Use
from tensorrelay._ir.program import Expr, Ref, casting
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import library
from tensorrelay._passes.reshard import tiles
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.collective import Route
from tensorrelay_workers.protocol.layout import Layout, Shape, resized
from tensorrelay_workers.protocol.region import Region, batches
from tensorrelay_workers.protocol.signature import READ, WRITE

MOST_ROUND_BYTES = 4 << 20
"""Of the rows that a worker asks for or sends in one round."""
_GPU_ROUNDS = 8
"""GPUs take that many rounds at once, since they have to meet for each."""


def round_bytes(plan: Builder, workers: Sequence[int]) -> int:
    on_gpus = all(plan.machines[worker].device == "cuda" for worker in workers)
    return MOST_ROUND_BYTES * (_GPU_ROUNDS if on_gpus else 1)


class _Indexed(Composite):
    axis: int
    labels: tuple[int | None, ...]
    """For each index, the axis that an error names, or None if the driver knows that it is in range."""
    picks: Shape

    def _rows_shape(self, table: Shape, picks: Shape) -> Shape:
        return (*table[: self.axis], *picks, *table[self.axis + len(self.labels) :])

    def _is_indexed(self, axis: int | None) -> bool:
        return axis is not None and 0 <= axis - self.axis < len(self.labels)

    def _is_picked(self, axis: int | None) -> bool:
        return axis is not None and 0 <= axis - self.axis < len(self.picks)

    def _index_axes(self, index: Spec) -> range:
        """Those of the rows."""
        return range(self.axis + len(self.picks) - len(index.shape), self.axis + len(self.picks))

    def _with_picks(self, rows: Layout) -> Layout:
        """A kernel needs an axis of picks."""
        return rows if self.picks else layouts.indexed(rows, (*[slice(None)] * self.axis, None))

    def _index_uses(self, indices: Sequence[Region], picks: Shape) -> list[Use]:
        return [("index", READ, each.viewed(each.layout.broadcast_to(picks or (1,)))) for each in indices]

    def even(self, workers: Sequence[int]) -> Placement:
        """Of the rows, with the picks shared out in C order."""
        at = next((at for at, extent in enumerate(self.picks) if extent != 1), None)
        if at is None:
            return Placement.replicated(workers)
        return Placement.even(workers, self.axis + at, self.picks[at])

    def _aligned(
        self, plan: Builder, ref: Ref, axes: Sequence[int], placement: Placement, shape: Shape
    ) -> Ref:
        return plan.aligned(ref, strategy.projected(placement, Rule.of([ref.spec], shape, [axes]).inputs[0]))

    def _by_rule(self, plan: Builder, inputs: Sequence[Ref], out: Ref) -> None:
        if not out.spec.size:  # It has no tiles, yet a kernel must check the indices.
            axes = self.rule([ref.spec for ref in inputs], out.spec.shape).inputs
            wanted = (strategy.projected(out.spec.placement, each) for each in axes)
            inputs = [*map(plan.aligned, inputs, wanted)]
        plan.by_rule(self, inputs, [out])

    def _route(
        self,
        plan: Builder,
        function: str,
        table: Ref,
        rows: Ref,
        indices: Sequence[Ref],
        placement: Placement,
    ) -> None:
        """`placement` is that of the rows, and `rows` and `indices` lie accordingly."""
        spec, count, gathers = table.spec, len(indices), function == "gather"
        shape, rank = self._rows_shape(spec.shape, self.picks), max(len(self.picks), 1)
        members = sorted({*spec.layouts, *placement.workers})
        uses: dict[int, list[Use]] = {worker: [] for worker in members}
        for worker, layout in spec.layouts.items():
            first = Region(table.slot, _to_front(layout, self.axis, count))
            uses[worker].append(("tensor", READ if gathers else READ | WRITE, first))
        own_picks = []
        for worker, box in placement.boxes(shape).items():
            layout = rows.spec.layouts[worker]
            layout = _to_front(
                self._with_picks(layout if gathers else layout.broadcast_to(extents(box))), self.axis, rank
            )
            own_picks.append(layout.shape[:rank])
            uses[worker].append(("tensor", WRITE if gathers else READ, Region(rows.slot, layout)))
            uses[worker] += self._index_uses(
                [Region(at, x.layouts[worker]) for at, x in indices], own_picks[-1]
            )

        row_bytes, sizes = (
            math.prod(self._rows_shape(spec.shape, ())) * spec.dtype.itemsize,
            [*map(math.prod, own_picks)],
        )
        budget = min(tiles.budget(spec.shard_bytes), round_bytes(plan, members))
        # The host works through a round's indices without a break, on any device.
        most = max(min(budget // (row_bytes + 8 * count), MOST_ROUND_BYTES // 8 // count), 1)
        batch = max(min(most, max(sizes)), 1)
        # An owner's share of random picks varies a little about a batch.
        room = max(min(most + most // 4, batch * len(sizes), sum(sizes)), 1)
        indexed, split = spec.shape[self.axis : self.axis + count], spec.placement
        route = Route(
            function,
            indexed,
            self.labels,
            0 if split.axis is None else split.axis - self.axis,
            split.bounds or (0, indexed[0]),
            [*map(members.index, split.workers)],
            [*map(members.index, placement.workers)],
            batch,
            room,
            max(sum(1 for _ in batches(picks, batch)) for picks in own_picks),
        )
        ranks = {worker: (uses[worker], dict[str, object]()) for worker in members}
        plan.collective("route", ranks, max(sizes) * row_bytes, route=route, small=False)


def _is_small(table: Spec, rows_bytes: int, rows: Placement) -> bool:
    """Whether a whole table for each worker moves less than routing the rows would, and fits a tile."""
    share = rows_bytes // len(rows.workers)
    return table.nbytes < min(share, tiles.budget(share))


def _to_front(layout: Layout, axis: int, count: int) -> Layout:
    rank = len(layout.shape)
    return layout.permute((*range(axis, axis + count), *range(axis), *range(axis + count, rank)))


class Gather(_Indexed):
    """Its inputs are the table and the indices."""

    is_own: bool = False
    """Whether each worker's indices count within its own shard, so that nothing moves."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, self._rows_shape(inputs[0].shape, self.picks))]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        table, *indices, out = operands
        picks = out.layout.shape[self.axis : self.axis + len(self.picks)]
        uses = [("x", READ, table), ("out", WRITE, out.viewed(self._with_picks(out.layout)))]
        return library.kernel(
            "gather", *uses, *self._index_uses(indices, picks), axis=self.axis, labels=self.labels
        )

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        table = [
            *range(self.axis),
            *[None] * len(self.labels),
            *range(self.axis + len(self.picks), len(shape)),
        ]
        return Rule.of(inputs, shape, [table, *map(self._index_axes, inputs[1:])])

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        table, rule = inputs[0].placement, self.rule(inputs, shape)
        given = [
            spec.placement.along(axes[spec.placement.axis])
            for spec, axes in zip(inputs[1:], rule.inputs[1:], strict=True)
            if spec.placement.axis is not None and axes[spec.placement.axis] is not None
        ]
        if self._is_indexed(table.axis):
            return given[0] if given else self.even(table.workers)
        return given[0] if given and table.axis is None else super().place(inputs, shape)

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (table, *indices), (out,) = inputs, outputs
        source, placement = table.spec.placement, out.spec.placement
        # A dense table that is smaller than a worker's share of the rows is cheaper to replicate.
        is_remote = (
            source.is_dense and placement.axis is not None and table.spec.nbytes > out.spec.shard_bytes
        )
        if self.is_own:
            plan.local(self, *inputs, out)
        elif is_remote or (
            self._is_indexed(source.axis) and not _is_small(table.spec, out.spec.nbytes, placement)
        ):
            own = [
                self._aligned(plan, x, self._index_axes(x.spec), placement, out.spec.shape) for x in indices
            ]
            self._route(plan, "gather", table, out, own, placement)
        else:
            self._by_rule(plan, inputs, out)


class Scatter(_Indexed):
    """Its inputs are the rows, which broadcast, and the indices. Its output is the table."""

    function: str
    """`scatter` or `scatter_add`."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        values, *indices, table = operands
        picks = layouts.broadcast_shapes(self.function, [each.layout.shape for each in indices])
        rows = self._with_picks(values.layout.broadcast_to(self._rows_shape(table.layout.shape, picks)))
        uses = [
            ("x", READ | WRITE, table),
            ("values", READ, values.viewed(rows)),
            *self._index_uses(indices, picks),
        ]
        return library.kernel(self.function, *uses, axis=self.axis, labels=self.labels)

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        indexed = range(self.axis, self.axis + len(self.labels))
        rows = [*range(self.axis), *[None] * len(self.picks), *range(indexed.stop, len(shape))]
        indices = ([None] * len(index.shape) for index in inputs[1:])
        return Rule.of(inputs, shape, [rows[len(rows) - len(inputs[0].shape) :], *indices], indexed)

    def rounding(self, output: Spec) -> Rounding:
        return (
            Rounding.BY_RUN if self.function == "scatter_add" and output.dtype.is_inexact else Rounding.EXACT
        )

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (table,), specs, adds = outputs, [ref.spec for ref in inputs], self.function == "scatter_add"
        target, shape = table.spec.placement, self._rows_shape(table.spec.shape, self.picks)
        axes = [range(len(shape) - len(specs[0].shape), len(shape)), *map(self._index_axes, specs[1:])]
        rule, even = Rule.of(specs, shape, axes), self.even(target.workers)
        # The last duplicate wins, so the workers of an assignment must hold the picks in C order.
        given = [
            spec.placement.along(at)
            for spec, own in zip(specs, rule.inputs, strict=True)
            if spec.placement.axis is not None and self._is_picked(at := own[spec.placement.axis])
            if adds or at == even.axis
        ]
        rows_bytes = math.prod(shape) * table.spec.dtype.itemsize
        if target.kind is Kind.REPLICATED:
            # A few rows are cheaper to send to every copy than a sum of the table's size.
            is_sum = is_shared_out = bool(adds and given) and rows_bytes > table.spec.nbytes
        else:
            is_shared_out = self._is_indexed(target.axis) or (bool(given) and target.is_dense)
            is_sum = bool(adds and given) and _is_small(table.spec, rows_bytes // 2, given[0])
        if not is_shared_out:
            self._by_rule(plan, inputs, table)
            return
        choices = [*given, even if even.axis is not None else Placement.on(target.workers[0])]
        choices += [spec.placement for spec in specs if spec.placement.is_dense]
        placement = min(choices, key=lambda each: strategy.cost(specs, rule, each))
        own = [
            self._aligned(plan, ref, each, placement, shape) for ref, each in zip(inputs, axes, strict=True)
        ]
        if is_sum:
            self._add_sums(plan, own, table, placement)
        else:
            values, *indices = (plan.apart(ref, table) for ref in own)
            if values.spec.dtype != table.spec.dtype:
                cast = plan.new(table.spec.dtype, values.spec.shape, values.spec.placement)
                values = plan.map(Expr(casting(table.spec.dtype), values), cast)
            self._route(plan, self.function, table, values, indices, placement)

    def _add_sums(self, plan: Builder, inputs: Sequence[Ref], table: Ref, placement: Placement) -> None:
        """Each worker sums its own rows, and the table gains the total."""
        dtype = table.spec.dtype
        sums = plan.new(dtype, table.spec.shape, Placement.partial(placement.workers))
        plan.local(
            Fill(), sums, scalars=(bits_of(-0.0 if dtype.is_float else 0, dtype),)
        )  # It changes no bit.
        plan.local(self, *inputs, sums)
        plan.map(Expr.of("add", dtype, table, plan.all_reduce(sums, "sum")), table)


class TakeAlong(Primitive):
    """Its inputs are a tensor, which is not split along the axis, and indices of the same rank."""

    axis: int
    label: int | None = None

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        x, index = inputs
        return [
            (
                x.dtype,
                layouts.broadcast_shapes("take_along_axis", [resized(x.shape, self.axis, 1), index.shape]),
            )
        ]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, index, out = operands
        shape = out.layout.shape
        lines = x.viewed(x.layout.broadcast_to(resized(shape, self.axis, x.layout.shape[self.axis])))
        uses = [
            ("x", READ, lines),
            ("out", WRITE, out),
            ("index", READ, index.viewed(index.layout.broadcast_to(shape))),
        ]
        return library.kernel("take_along", *uses, axis=self.axis, labels=(self.label,))

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        axes = range(len(shape))
        return Rule.of(inputs, shape, [[None if at == self.axis else at for at in axes], axes])


class Bincount(Composite):
    """Its inputs are the values and, optionally, their weights."""

    bins: int = 0

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [("float64" if inputs[1:] else "int64", (self.bins,))]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        *inputs, out = operands
        return library.kernel(
            "bincount", ("out", WRITE, out), *zip(("x", "weights"), [READ] * 2, inputs, strict=False)
        )

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        split = next((spec.placement for spec in inputs if spec.placement.axis is not None), None)
        return super().place(inputs, shape) if split is None else split.along(None)

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_RUN if output.dtype.is_float else Rounding.EXACT

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        split = next((ref.spec.placement for ref in inputs if ref.spec.placement.axis is not None), None)
        if split is None:
            plan.by_rule(self, inputs, outputs)
        else:
            plan.local(self, *(plan.aligned(ref, split) for ref in inputs), *outputs)
            plan.all_reduce(outputs[0], "sum")
