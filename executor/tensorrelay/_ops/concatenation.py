"""Joins tensors along an axis. The parts' fused kernels write straight into the result."""

import functools
from collections.abc import Sequence

from tensorrelay._ir import layouts, strategy, views
from tensorrelay._ir import program as programs
from tensorrelay._ir.basics import Map
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.primitive import Kernel, Rounding, Use
from tensorrelay._ir.program import FIRST_INPUT, Expr, Program, Ref, casting, loop
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ir.windows import kin_of
from tensorrelay._ops import checks, elementwise, orders, promotion
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._passes.calls import Joining
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.fused import MAX_INPUTS
from tensorrelay_workers.protocol.layout import Shape, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature

PARTS_AN_OP = 256
"""A signature has a limit, so a longer list is joined by several ops."""


class Concat(Composite):
    axis: int
    parts: tuple[tuple[int, Placement], ...]
    """The length of each along the axis, and where it lies."""
    program: Program
    """The operands of its last node are the parts."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        *inputs, out = operands
        counted = programs.position_inputs(self.program)
        stored = [at for at in range(len(inputs)) if at not in counted]
        # Within a part's kernel, a slot is the position of an operand among the op's.
        slots = {at: slot for slot, at in enumerate(stored)}
        slices = Region(len(stored), out.layout).split(self.axis, (length for length, _ in self.parts))
        parts = []
        for (program, own, scalars), target in zip(_split(self.program, len(inputs)), slices, strict=True):
            regions = (Region(slots.get(at, 0), inputs[at].layout) for at in own)
            kind, uses, params, _ = Map(program).lower(worker, *regions, target)
            rows = (Operand(role, access, at, each.layout) for at, (role, access, each) in enumerate(uses))
            parts.append((Signature(kind, (*rows,), params).pack(), [use[2].slot for use in uses], scalars))
        reads: list[Use] = [("input", READ, inputs[at]) for at in stored]
        return Kernel("concat", [*reads, ("output", WRITE, out)], {"parts": parts})

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape, whole=(self.axis,))

    def rounding(self, output: Spec) -> Rounding:
        return Map(self.program).rounding(output)

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (out,), spec, specs = outputs, outputs[0].spec, [ref.spec for ref in inputs]
        if spec.placement.axis != self.axis:
            wanted = (
                strategy.projected(spec.placement, axes) for axes in self.rule(specs, spec.shape).inputs
            )
            if all(map(strategy.local_view, specs, wanted)):
                plan.by_rule(self, inputs, outputs, None)
                return
        moves, start = [], 0
        values = Expr.expanded(self.program, inputs).operands
        for value, (length, placement) in zip(values, self.parts, strict=True):
            shape = resized(spec.shape, self.axis, length)
            ref = value if isinstance(value, Ref) else plan.map(value, plan.new(spec.dtype, shape, placement))
            moves.append((views.along(spec, self.axis, start, start := start + length), ref))
        plan.move(out, moves)


@functools.lru_cache(CACHED // 8)
def _split(program: Program, inputs: int) -> list[tuple[Program, list[int], list[int]]]:
    """Each part's own program, with the positions of its inputs and of its scalars among the op's."""
    unplaced = Spec.fresh("bool", (), Placement.on(0))
    root, parts = Expr.expanded(program, [Ref(at, unplaced) for at in range(inputs)]), []
    for value in root.operands:
        own, refs, scalars = Expr(casting(root.loop.dtype), value).flattened()
        parts.append((own, [ref.slot for ref in refs], [arg.position for arg in scalars]))
    return parts


def joined(site: str, parts: Sequence[Tensor], axis: int) -> Tensor:
    op, stream = op_of(site), parts[0]._stream
    checks.require_usable(stream, site, parts)
    try:
        out = blank(stream, _result(op, axis, *(kin_of(part._spec) for part in parts)))
    except strategy.Apart as apart:
        raise checks.misplaced(site, apart.worker, parts[apart.position]) from None
    orders.inherit(out, parts)
    dtype, start = out._spec.dtype, 0
    if len(parts) <= MAX_INPUTS and not any(part._spec.moving for part in parts):
        _stage(site, [elementwise.in_dtype(site, part, dtype) for part in parts], axis, out)
        return out
    for batch in range(0, len(parts), PARTS_AN_OP):
        some = [elementwise.in_dtype(site, part, dtype) for part in parts[batch : batch + PARTS_AN_OP]]
        stop = start + sum(part.shape[axis] for part in some)
        target = out if len(some) == len(parts) else out._view(op, views.along(out._spec, axis, start, stop))
        program = (
            (loop("concat", dtype, (dtype,) * len(some)), *range(FIRST_INPUT, FIRST_INPUT - len(some), -1)),
        )
        bind(
            site, Concat(axis, _outlines(axis, [part._spec for part in some]), program), *some, out=(target,)
        )
        start = stop
    return out


def _stage(site: str, parts: Sequence[Tensor], axis: int, out: Tensor) -> None:
    stream, call = out._stream, _call(site, axis, out._spec, *(part._spec for part in parts))
    with stream.lock:
        buffers = [each._buffer for each in (*parts, out)]
        is_odd = any(each._buffer.is_special or each._ended for each in (*parts, out))
        if is_odd or not stream.replayer.takes(call, buffers, ()):
            elementwise.submit(stream, call, (*parts, out), len(parts), buffers, ())


@functools.lru_cache(CACHED // 8)
def _call(site: str, axis: int, out: Spec, *parts: Spec) -> Joining:
    sink = functools.partial(Concat, axis, _outlines(axis, parts))
    return Joining(site, loop("concat", out.dtype, (out.dtype,) * len(parts)), parts, sink, out)


def _outlines(axis: int, parts: Sequence[Spec]) -> tuple[tuple[int, Placement], ...]:
    return tuple((part.shape[axis], part.placement) for part in parts)


@functools.lru_cache(CACHED // 8)
def _result(op: str, axis: int, *parts: Spec) -> Spec:
    first = parts[0].shape
    before, behind = first[:axis], first[axis + 1 :]
    for at, part in enumerate(parts):
        if len(part.shape) != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, behind):
            raise UsageError(
                f"{op}: arrays[0] is {first} and arrays[{at}] is {part.shape}; "
                f"they must agree on every axis but {axis}"
            )
    strategy.require_together(parts)
    shape = (*before, sum(part.shape[axis] for part in parts), *behind)
    dtype = promotion.joined(sorted({part.dtype for part in parts}))
    layouts.require_sane(op, shape, dtype)
    split = next((part.placement for part in parts if part.placement.axis is not None), None)
    if split is not None and split.axis == axis:
        return Spec.fresh(dtype, shape, Placement.even(split.workers, axis, shape[axis]))
    return Spec.fresh(dtype, shape, strategy.choose(parts, Rule.broadcasting(parts, shape, (axis,)), shape))
