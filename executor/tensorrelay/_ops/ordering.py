"""Sorts and running sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.primitive import Kernel, Outline, Rounding
from tensorrelay._ir.program import Expr, Ref, casting
from tensorrelay._ir.site import here, op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import checks, library, manipulation, reductions
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import apply, in_dtype
from tensorrelay._ops.folds import fold, map_own
from tensorrelay._ops.gathers import MOST_ROUND_BYTES, TakeAlong
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.collective import Partition
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, axis_last, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_LINES_A_WORKER = 4
"""With this many lines to sort for each worker, it is cheaper to give each line to one."""
_SMALL = 2.0**-64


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
        batch = max(MOST_ROUND_BYTES // 8 // len(ranks), 1)
        partition = Partition(tuple(placement.lengths), self.descending, batch)
        plan.collective("partition", ranks, 0, partition=partition, small=False)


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


class Scan(Composite):
    """Running sums. A second input is the sum of all that came before, with size 1 along the axis."""

    axis: int
    dtype: DType | None = None
    """Of 32 or 64 bits."""
    include_initial: bool = False

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        assert self.dtype is not None
        shape = resized(inputs[0].shape, self.axis, inputs[0].shape[self.axis] + self.include_initial)
        layouts.require_sane("cumulative_sum", shape, self.dtype)
        return [(self.dtype, shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, *carry, out = operands
        uses = ("x", READ, x), ("out", WRITE, out), *(("carry", READ, each) for each in carry)
        return library.kernel("cumulative_sum", *uses, axis=self.axis)

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape, whole=(self.axis,))

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        placement = inputs[0].placement
        if placement.axis != self.axis:
            return placement
        return placement._replace(
            bounds=(0, *(bound + self.include_initial for bound in placement.bounds[1:]))
        )

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_RUN if output.dtype.is_inexact else Rounding.EXACT

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (x,), (out,) = inputs, outputs
        if x.spec.placement.axis != self.axis:
            plan.by_rule(self, inputs, outputs)
            return
        dtype, (first, *others) = out.spec.dtype, x.spec.placement.workers
        wide = "float64" if dtype.is_float else dtype
        values = Expr(casting(wide), x)
        before = self._sums_before(plan, values, x.spec)
        carry = Expr(casting(dtype), before)
        if dtype == "float64":
            # A shard's own sum may overflow although no running sum does.
            scaled = self._sums_before(plan, Expr.of("multiply", wide, values, _SMALL), x.spec)
            spare = Expr.of("divide", wide, scaled, _SMALL)
            carry = Expr.where(wide, Expr.test("isfinite", wide, before), before, spare)
        carried = map_own(plan, carry, plan.new(dtype, before.spec.shape, Placement.partial(others)))
        plan.local(self, x, out, workers=[first])
        plan.local(self, x, carried, out, workers=others)

    def _sums_before(self, plan: Builder, values: Expr, x: Spec) -> Ref:
        """On each worker but the first, the sum of the shards before its own."""
        dtype, workers, axis = values.loop.dtype, x.placement.workers, self.axis
        sums = plan.new(
            dtype, resized(x.shape, axis, len(workers)), Placement.even(workers, axis, len(workers))
        )
        every = plan.copied(fold(plan, values, "sum", (axis,), sums), Placement.replicated(workers))
        whole = Region(0, every.spec.view)
        earlier = Spec.ragged(
            {worker: whole.along(axis, 0, at).layout for at, worker in enumerate(workers) if at}
        )
        before = plan.new(dtype, resized(x.shape, axis, 1), Placement.partial(workers[1:]))
        return fold(plan, Expr(casting(dtype), every.viewed(earlier)), "sum", (axis,), before)


def cumulative_sum(
    x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running sums, after a zero if `include_initial`. Integers sum in 64 bits unless `dtype` is given."""
    op = "cumulative_sum"
    site, given = here(op), checks.tensor(op, "x", x)._spec.dtype
    if axis is None and x.ndim > 1:
        raise UsageError(f"{op}: x is {x.shape}, so it needs axis=. To sum through it all, reshape it to -1")
    x = x if x.shape else manipulation.flattened(site, x)
    axis = checks.axis(op, 0 if axis is None else axis, x.shape)
    dtype = checks.dtype(op, reductions.result_dtype("sum", given) if dtype is None else dtype)
    # The worker widens as it goes, which saves a copy.
    if given.is_foreign or dtype.is_foreign or not np.can_cast(given.numpy, dtype.numpy):
        x = in_dtype(site, x, dtype)
        x = in_dtype(site, x, dtype.accumulator) if dtype.is_foreign else x
    return in_dtype(site, bind(site, Scan(axis, dtype.accumulator, bool(include_initial)), x).result, dtype)
