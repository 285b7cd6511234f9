"""Running sums, products, minima and maxima."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.primitive import Kernel, Outline, Rounding
from tensorrelay._ir.program import Expr, Ref, casting
from tensorrelay._ir.site import here, op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import checks, library, manipulation, reductions
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import in_dtype
from tensorrelay._ops.folds import fold, map_own
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.collective import COMBINERS
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_SMALL = 2.0**-64


class Scan(Composite):
    """A second input is the result for all that came before, with size 1 along the axis."""

    op: str
    """`sum`, `prod`, `min` or `max`."""
    axis: int
    dtype: DType
    """Of 32 bits or more."""
    include_initial: bool = False

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        shape = resized(inputs[0].shape, self.axis, inputs[0].shape[self.axis] + self.include_initial)
        layouts.require_sane(f"cumulative_{self.op}", shape, self.dtype)
        return [(self.dtype, shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, *carry, out = operands
        uses = ("x", READ, x), ("out", WRITE, out), *(("carry", READ, each) for each in carry)
        return library.kernel("scan", *uses, op=COMBINERS[self.op], axis=self.axis)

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
        placement = x.spec.placement
        # An empty shard has no minimum or maximum.
        holders = [worker for worker, (start, stop) in placement.spans.items() if start < stop]
        dtype, others = out.spec.dtype, holders[1:]
        if not others:
            plan.local(self, x, out)
            return
        wide = "float64" if dtype.is_float else dtype
        values = Expr(casting(wide), x)
        before = self._before(plan, values, x.spec, holders)
        carry = Expr(casting(dtype), before)
        if (self.op, dtype) == ("sum", "float64"):
            # A shard's own sum may overflow although no running sum does.
            scaled = self._before(plan, Expr.of("multiply", wide, values, _SMALL), x.spec, holders)
            spare = Expr.of("divide", wide, scaled, _SMALL)
            carry = Expr.where(wide, Expr.test("isfinite", wide, before), before, spare)
        carried = map_own(plan, carry, plan.new(dtype, before.spec.shape, Placement.partial(others)))
        plan.local(self, x, out, workers=[worker for worker in placement.workers if worker not in others])
        plan.local(self, x, carried, out, workers=others)

    def _before(self, plan: Builder, values: Expr, x: Spec, workers: Sequence[int]) -> Ref:
        """On each of these workers but the first, the result for the shards before its own."""
        dtype, axis = values.loop.dtype, self.axis
        sums = plan.new(
            dtype, resized(x.shape, axis, len(workers)), Placement.even(workers, axis, len(workers))
        )
        every = plan.copied(fold(plan, values, self.op, (axis,), sums), Placement.replicated(workers))
        whole = Region(0, every.spec.view)
        earlier = Spec.ragged(
            {worker: whole.along(axis, 0, at).layout for at, worker in enumerate(workers) if at}
        )
        before = plan.new(dtype, resized(x.shape, axis, 1), Placement.partial(workers[1:]))
        return fold(plan, Expr(casting(dtype), every.viewed(earlier)), self.op, (axis,), before)


def cumulative_sum(
    x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running sums, after a zero if `include_initial`. Integers sum in 64 bits unless `dtype` is given."""
    return scan(here("cumulative_sum"), "sum", x, axis, dtype, bool(include_initial))


def scan(
    site: str, reduction: str, x: Any, axis: Any, dtype: Any = None, include_initial: bool = False
) -> Any:
    op = op_of(site)
    given = checks.tensor(op, "x", x)._spec.dtype
    if axis is None and x.ndim > 1:
        raise UsageError(f"{op}: x is {x.shape}, so it needs axis=. To run through it all, reshape it to -1")
    x = x if x.shape else manipulation.flattened(site, x)
    axis = checks.axis(op, 0 if axis is None else axis, x.shape)
    dtype = checks.dtype(op, reductions.result_dtype(reduction, given) if dtype is None else dtype)
    # The worker widens as it goes, which saves a copy.
    if given.is_foreign or dtype.is_foreign or not np.can_cast(given.numpy, dtype.numpy):
        x = in_dtype(site, x, dtype)
        x = in_dtype(site, x, dtype.accumulator) if dtype.is_foreign else x
    return in_dtype(
        site, bind(site, Scan(reduction, axis, dtype.accumulator, include_initial), x).result, dtype
    )
