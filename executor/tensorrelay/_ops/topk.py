"""The k best along an axis, with their indices."""

from collections.abc import Sequence
from typing import Any

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Ref
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import checks, promotion
from tensorrelay._ops.bind import bind
from tensorrelay._ops.gathers import TakeAlong
from tensorrelay._ops.ordering import shifted
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape, axis_last, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class TopK(Composite):
    k: int
    axis: int
    largest: bool

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        (x,), k, axis = inputs, self.k, self.axis
        if x.dtype == "bool":
            raise UsageError("topk: bool tensors are not supported; use uint8")
        if not 0 <= k <= x.shape[axis]:
            raise UsageError(
                f"topk: k is {k}, but must be from 0 to {x.shape[axis]}, the size of axis {axis} of {x.shape}"
            )
        shape = resized(x.shape, axis, k)
        layouts.require_sane("topk", shape, "int64")
        return [(x.dtype, shape), ("int64", shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        order = axis_last(len(operands[0].layout.shape), self.axis)
        x, values, indices = (each.viewed(each.layout.permute(order)) for each in operands)
        uses = [("x", READ, x), ("values", WRITE, values), ("indices", WRITE, indices)]
        return Kernel("topk", uses, {"largest": self.largest}, ("topk", "topk", x.layout.dtype))

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape, whole=(self.axis,))

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        placement = inputs[0].placement
        return placement.along(None) if placement.axis == self.axis else placement

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        """Along the split axis, every worker picks again from the best of each."""
        (x,), (values, indices) = inputs, outputs
        spec, placement = x.spec, x.spec.placement
        if placement.axis != self.axis:
            plan.by_rule(self, inputs, outputs)
            return
        own = Placement.split(
            placement.workers, self.axis, [min(self.k, length) for length in placement.lengths]
        )
        shape = resized(spec.shape, self.axis, own.bounds[-1])
        best, places = plan.new(spec.dtype, shape, own), plan.new("int64", shape, own)
        plan.local(self, x, best, places)
        shifted(plan, places, placement)
        # The candidates lie in the order of their shards, so a tie still goes to the lowest index.
        best, places = plan.copied(best, own.along(None)), plan.copied(places, own.along(None))
        chosen = plan.temporary(indices.spec)
        plan.local(self, best, values, chosen)
        plan.local(TakeAlong(self.axis), places, chosen, indices)


def topk(stream: Stream, site: str, x: Any, k: Any, axis: Any, largest: bool, after: Any) -> tuple[Any, Any]:
    rank = checks.tensor("topk", "x", x).ndim
    promotion.require_real("topk", x._spec.dtype)
    k, axis = checks.integer("topk", "k", k), checks.integer("topk", "axis", axis)
    if not -rank <= axis < rank:
        raise UsageError(f"topk: x is {x.shape}, which has no axis {axis}")
    was_replaced = stream.planner.kernels._is_replaced("topk")
    values, indices = bind(site, TopK(k, axis % rank, bool(largest)), x, after=after, stream=stream).results
    # A user's kernel may give any indices, and another thread may register or remove one during the call.
    if k and not (was_replaced or stream.planner.kernels._is_replaced("topk")):
        indices._buffer.interval = 0, x.shape[axis] - 1
    return values, indices
