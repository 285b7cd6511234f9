"""Library routines that need whole matrices or lines. A stack of those is shared out among the workers."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorrelay._ir import strategy
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ops import library, memory, placing
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class Routine(Composite):
    """A function of `backends/library` that takes its inputs and then its outputs."""

    function: str
    params: tuple[tuple[str, Any], ...]
    inputs: int
    cuts: tuple[Placement, ...] = ()
    """How each input lies when each worker does a share. With none, one worker does it all."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        uses = [("x", READ, each) for each in operands[: self.inputs]]
        uses += [("out", WRITE, each) for each in operands[self.inputs :]]
        return library.kernel(self.function, *uses, **dict(self.params))

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        if self.cuts:
            plan.local(self, *map(plan.aligned, inputs, self.cuts), *outputs)
            return
        # Even replicated inputs are factorised only once. A library's pivots and signs may depend on its
        # threads or on where the memory lies, and the copies of a result have to be equal.
        places = [Placement.on(worker, Kind.FLOATING) for worker in inputs[0].spec.layouts]
        root = min(places, key=lambda place: sum(strategy.missing(ref.spec, place) for ref in inputs))
        results = [plan.new(out.spec.dtype, out.spec.shape, root) for out in outputs]
        plan.local(self, *(plan.aligned(ref, root) for ref in inputs), *results)
        for result, out in zip(results, outputs, strict=True):
            plan.by_rule(Copy(), [result], [out])
        plan.note_gathered(max(ref.spec.nbytes for ref in (*inputs, *outputs)))


def run(
    site: str,
    function: str,
    params: Mapping[str, Any],
    inputs: Sequence[Tensor],
    outlines: Sequence[Outline],
    *,
    rank: int = 2,
    by_columns: bool = False,
    placements: Sequence[Placement | None] = (),
) -> list[Any]:
    """The inputs and the results have the same leading axes, and each input has `rank` more.

    With `by_columns`, each column of the result depends on only that column of the last input.
    `placements` are for the first results, if one worker computes them.
    """
    cuts, stream = _cuts(inputs, rank, by_columns), inputs[0]._stream
    asked = dict(enumerate(placements))
    outputs = [
        memory.fresh(
            stream, op_of(site), *each, cuts[-1] if cuts else asked.get(at) or placement_for(inputs, each)
        )
        for at, each in enumerate(outlines)
    ]
    bind(site, Routine(function, (*params.items(),), len(inputs), cuts), *inputs, out=outputs)
    return outputs


def placement_for(inputs: Sequence[Tensor], outline: Outline) -> Placement:
    """A result of split tensors is placed by its size. Any other lies where its inputs do."""
    placements = [x._spec.placement for x in inputs]
    if all(each.axis is None for each in placements):
        return min(placements, key=lambda each: each.kind)
    return placing.automatic(inputs[0]._stream, outline[1], DType.named(outline[0]).itemsize)


def is_spread(x: Tensor) -> bool:
    """Whether it is split over more than one worker."""
    return x._spec.placement.axis is not None and len(x._spec.layouts) > 1


def _cuts(inputs: Sequence[Tensor], rank: int, by_columns: bool) -> tuple[Placement, ...]:
    """Along a leading axis, or else by the columns of the last input if the first is on every worker."""
    splits = [x._spec.placement for x in inputs if is_spread(x)]
    if not splits:
        return ()
    shape, workers = inputs[-1].shape, splits[0].workers
    batch = shape[: len(shape) - rank]
    for split in splits:
        if split.axis in range(len(batch)):
            return (split,) * len(inputs)
    if max(batch, default=0) > 1:
        return (Placement.even(workers, batch.index(max(batch)), max(batch)),) * len(inputs)
    if by_columns and not is_spread(inputs[0]):
        axis = len(shape) - 1
        if splits[0].axis == axis:
            return splits[0].along(None), splits[0]
        if shape[-1] > shape[-2]:
            return splits[0].along(None), Placement.even(workers, axis, shape[-1])
    return ()


def linalg(
    site: str,
    name: str,
    inputs: Sequence[Tensor],
    outlines: Sequence[Outline],
    placements: Sequence[Placement | None] = (),
    **options: Any,
) -> list[Any]:
    """A function that NumPy's and CuPy's `linalg` both have."""
    params = {"name": name, "inputs": len(inputs), **options}
    return run(site, "linalg", params, inputs, outlines, by_columns=name == "solve", placements=placements)
