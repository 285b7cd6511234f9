"""Order statistics, and searching in sorted values. `backends/library/selection.py` has the terms."""

import math
from collections.abc import Sequence
from typing import Any

from tensorrelay._ir import layouts, views
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.primitive import Kernel, Outline, Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import indexing, library, manipulation, ordering, promotion
from tensorrelay._ops.bind import bind
from tensorrelay._ops.elementwise import in_dtype
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

GUESSED_LENGTH = 1 << 15
"""With this many values of a run for each rank, selecting beats sorting, even at one more exchange."""
_GUESSED_RANKS = 8


class _Stage(Primitive):
    """A function of the library whose first operand is the runs."""

    function: str
    accesses: tuple[int, ...]
    params: tuple[tuple[str, int], ...] = ()

    def lower(self, worker: int, *operands: Region) -> Kernel:
        uses = (("tensor", access, each) for access, each in zip(self.accesses, operands, strict=True))
        return library.kernel(self.function, *uses, **dict(self.params))


class Select(Composite):
    """Its inputs are lines along the last axis, and for each line some ranks that are in range."""

    has_kernel = False
    step: int = 0
    """Between two samples, if the lines are split."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [(inputs[0].dtype, inputs[1].shape)]

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        return inputs[0].placement.along(None) if self.step else inputs[0].placement

    def lower(self, worker: int, *operands: Region) -> Kernel:
        lines, ranks, out = operands
        return library.kernel(
            "select", ("lines", READ | WRITE, lines), ("ranks", READ, ranks), ("out", WRITE, out)
        )

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        x, (out,) = inputs[0], outputs
        ranks = plan.aligned(inputs[1], out.spec.placement)
        if not self.step:
            plan.local(self, plan.copied(x, x.spec.placement), ranks, out)
            return
        windows, remaining = self._narrowed(plan, x, ranks)
        lone = (views.indexed(ref.spec, (..., None)) for ref in (remaining, out))
        plan.local(self, windows, *map(Ref.viewed, (remaining, out), lone))

    def _narrowed(self, plan: Builder, x: Ref, ranks: Ref) -> tuple[Ref, Ref]:
        """On every worker: for each rank all runs' windows, and its rank among those."""
        spec, step, workers = x.spec, self.step, x.spec.placement.workers
        lines, everywhere = spec.shape[:-1], Placement.replicated(workers)
        count, width = max(spec.placement.lengths) // step + 1, len(workers) * step

        def shares(outer: Shape, length: int) -> Ref:
            total = length * len(workers)
            return plan.new(spec.dtype, (*outer, total), Placement.even(workers, len(outer), total))

        runs, samples, windows = (
            shares(lines, count * step + width),
            shares(lines, count),
            shares(ranks.spec.shape, width),
        )
        lengths = PerWorker(zip(workers, spec.placement.lengths, strict=True))
        filled = {at: layouts.indexed(runs.spec.layouts[at], (..., slice(lengths[at]))) for at in workers}
        plan.local(Copy(), x, runs.viewed(Spec.ragged(filled)))
        most = min(max(lengths.values()) // GUESSED_LENGTH, _GUESSED_RANKS)
        selects = ranks.spec.shape[-1] <= most and all(plan.machines[at].device == "cpu" for at in workers)
        if selects:
            guesses = shares(ranks.spec.shape, 1)
            guess = _Stage("guess", (READ | WRITE, READ, WRITE), (("total", spec.shape[-1]),))
            plan.local(guess, runs, ranks, guesses, scalars=(lengths,))
            plan.local(
                _Stage("sort_near", (READ | WRITE, READ)),
                runs,
                plan.copied(guesses, everywhere),
                scalars=(lengths,),
            )
        sample = _Stage("sample", (READ | WRITE, WRITE), (("step", step), ("sorts", not selects)))
        plan.local(sample, runs, samples, scalars=(lengths,))
        remaining = plan.new("int64", ranks.spec.shape, everywhere)
        operands = runs, plan.copied(samples, everywhere), ranks, windows, remaining
        own = PerWorker({worker: at for at, worker in enumerate(workers)})
        narrow = _Stage(
            "narrow", (READ, READ, READ, WRITE, WRITE), (("step", step), ("members", len(workers)))
        )
        plan.local(narrow, *operands, scalars=(own,))
        return plan.copied(windows, everywhere), remaining


def order_statistics(site: str, x: Tensor, ranks: Tensor) -> Any:
    """`take_along_axis(sort(x), ranks)` for int64 ranks in range, which broadcast against the lines."""
    dtype, placement, count = x._spec.dtype, x._spec.placement, ranks.shape[-1]
    ranks, members, step = manipulation.broadcast_to(ranks, (*x.shape[:-1], count)), len(placement.workers), 0
    if placement.axis == x.ndim - 1:
        # This step makes the samples about as many as the values in the windows.
        step = math.isqrt(max(placement.lengths) // (max(count, 1) * members)) + 1
    if dtype.is_complex or 4 * count * step * members**2 > x.shape[-1]:
        return indexing.take_along_axis(ordering.sort(x), ranks)
    native = in_dtype(site, x, dtype.accumulator)  # The libraries sort narrower ones slowly, or not at all.
    return in_dtype(site, bind(site, Select(step), native, ranks).result, dtype)


class Search(Composite):
    """Its inputs are a sorted vector and the values to find. Only the smaller of the two is replicated."""

    side: str

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        return [("int64", inputs[1].shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        uses = zip(("sorted", "values", "out"), (READ, READ, WRITE), operands, strict=True)
        return library.kernel("searchsorted", *uses, side=self.side)

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.of(inputs, shape, [[None], range(len(shape))])

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        return inputs[0].placement.along(None) if _is_summed(*inputs) else super().place(inputs, shape)

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (ordered, values), (out,) = inputs, outputs
        if _is_summed(ordered.spec, values.spec):
            plan.local(self, ordered, plan.aligned(values, out.spec.placement), out)
            plan.all_reduce(out, "sum")
        else:
            plan.by_rule(self, inputs, outputs)


def _is_summed(ordered: Spec, values: Spec) -> bool:
    """Whether each worker searches its own shard, as a position is the sum of those in the shards."""
    return ordered.placement.axis is not None and ordered.size > 2 * values.size


def searchsorted(site: str, ordered: Tensor, values: Tensor, side: str) -> Any:
    op = op_of(site)
    if ordered.ndim != 1:
        raise UsageError(f"{op}: searches a vector, got shape {ordered.shape}")
    if side not in ("left", "right"):
        raise UsageError(f'{op}: side must be "left" or "right", got {side!r}')
    dtype = promotion.joined(sorted({ordered._spec.dtype, values._spec.dtype}))
    operands = (in_dtype(site, each, "float32" if dtype.is_foreign else dtype) for each in (ordered, values))
    found = bind(site, Search(side), *operands).result
    found._buffer.interval = 0, ordered.size
    return found
