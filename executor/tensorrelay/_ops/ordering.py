"""Sorts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.primitive import Kernel, Outline, Rounding
from tensorrelay._ir.program import Expr, Ref
from tensorrelay._ir.site import here, op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import checks, library, manipulation
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import apply
from tensorrelay._ops.folds import map_own
from tensorrelay._ops.gathers import TakeAlong, round_bytes
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.collective import Partition
from tensorrelay_workers.protocol.layout import Shape, axis_last, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_LINES_A_WORKER = 4
"""With this many lines to sort for each worker, it is cheaper to give each line to one."""


def shifted(plan: Builder, positions: Ref, placement: Placement) -> None:
    """Makes positions within each shard of a split into positions in the whole."""
    starts = PerWorker({worker: start for worker, (start, _) in placement.spans.items()})
    map_own(plan, Expr.of("add", "int64", positions, starts), positions)


class Sort(Composite):
    function: str
    """`sort` or `argsort`."""
    axis: int
    descending: bool = False
    stable: bool = True
    permutes: bool = False
    """Whether an argsort puts what its output holds in that order, in place of giving the positions."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        dtype, shape = inputs[0].dtype if self.function == "sort" else "int64", inputs[0].shape
        layouts.require_sane(self.function, shape, dtype)
        return [(dtype, shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, out = map(self._by_lines, operands)
        options = {} if self.function == "sort" else {"stable": self.stable, "permutes": self.permutes}
        uses = ("x", READ, x), ("out", WRITE | READ * self.permutes, out)
        return library.kernel(
            self.function, *uses, dtype=x.layout.dtype, descending=self.descending, **options
        )

    def _by_lines(self, region: Region) -> Region:
        return region.viewed(region.layout.permute(axis_last(len(region.layout.shape), self.axis)))

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape, whole=(self.axis,))

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        placement, lines = inputs[0].placement, max(resized(shape, self.axis, 1))
        has_many_lines = lines >= _LINES_A_WORKER * len(placement.workers) and shape[self.axis] > 1
        return super().place(inputs, shape) if has_many_lines and len(placement.workers) > 1 else placement

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.EXACT if self.stable else Rounding.BY_DEVICE

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        """A sample sort: each worker sorts its shard, the runs are dealt out, and each sorts what it got."""
        (x,), (out,) = inputs, outputs
        spec, placement = x.spec, out.spec.placement
        if placement.axis != self.axis:
            plan.by_rule(self, inputs, outputs)
            return
        if not spec.size:
            plan.local(self, x, out)
            return
        keys = plan.new(spec.dtype, spec.shape, placement)
        if self.function == "sort":
            plan.local(self, x, keys)
            self._partition(plan, keys, out)
            plan.local(self, out, out)
            return
        order, received = (
            plan.new("int64", spec.shape, placement),
            plan.new(spec.dtype, spec.shape, placement),
        )
        plan.local(self, x, order)
        plan.local(TakeAlong(self.axis), x, order, keys)
        shifted(plan, order, placement)
        self._partition(plan, keys, received, order, out)
        plan.local(Sort("argsort", self.axis, self.descending, self.stable, True), received, out)

    def _partition(self, plan: Builder, *refs: Ref) -> None:
        placement = refs[0].spec.placement
        ranks = {
            worker: (
                [
                    ("tensor", WRITE if at % 2 else READ, self._by_lines(Region(slot, spec.layouts[worker])))
                    for at, (slot, spec) in enumerate(refs)
                ],
                dict[str, object](),
            )
            for worker in placement.workers
        }
        batch = max(round_bytes(plan, placement.workers) // 8 // len(ranks), 1)
        partition = Partition(tuple(placement.lengths), self.descending, batch)
        line_bytes = max(placement.lengths) * max(ref.spec.dtype.itemsize for ref in refs)
        plan.collective("partition", ranks, line_bytes, partition=partition, small=False)


def sort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """A sorted copy. NaN counts as larger than everything, and ties keep their order either way."""
    return _ordered(here("sort"), x, axis, bool(descending), True)


def argsort(x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Any:
    """The int64 indices that `sort` would take. With `stable=False` ties may come in any order."""
    return _ordered(here("argsort"), x, axis, bool(descending), bool(stable))


def _ordered(site: str, x: Any, axis: Any, descending: bool, stable: bool) -> Tensor:
    op = op_of(site)
    x = checks.tensor(op, "x", x)
    if axis is None:
        x, axis = manipulation.flattened(site, x), 0
    axis = checks.axis(op, axis, x.shape)
    if x._spec.dtype.is_complex:
        order = _lexical_order(site, x, axis, descending)
        return order if op == "argsort" else bind(site, TakeAlong(axis), x, order).result
    result = bind(site, Sort(op, axis, descending, stable), x).result
    if op == "argsort" and result.size:
        result._buffer.interval = 0, x.shape[axis] - 1
    return result


def _lexical_order(site: str, x: Tensor, axis: int, descending: bool) -> Tensor:
    """NumPy's order of complex numbers, by a stable sort for each key from the least significant."""
    re, im = (manipulation.part(site, x, imaginary) for imaginary in (False, True))
    # A NaN in the imaginary part comes after all numbers, and one in the real part after that.
    nans = apply(
        site, "add", apply(site, "multiply", apply(site, "isnan", re), np.uint8(2)), apply(site, "isnan", im)
    )
    sorting, taking = Sort("argsort", axis, descending), TakeAlong(axis)
    order = bind(site, sorting, im).result
    for key in re, nans:
        refined = bind(site, sorting, bind(site, taking, key, order).result).result
        order = bind(site, taking, order, refined).result
    return order


class _SortShards(Sort):
    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        return inputs[0].placement

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *inputs, *outputs)


def sort_shards(site: str, x: Tensor) -> Any:
    """A copy of a real vector in which each shard is sorted by itself, so that nothing moves."""
    return bind(site, _SortShards("sort", 0), x).result
