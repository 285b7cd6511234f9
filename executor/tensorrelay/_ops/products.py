"""`out = alpha·(lhs·lhs_scale) @ (rhs·rhs_scale) + beta·out`, batched and broadcast as in NumPy.

Where the operands are split along the inner axis, each worker multiplies its own and an all-reduce sums the
products. Otherwise each worker computes its part of the output. If that needs the rest of a large operand,
it comes round the ring of workers in panels, of which a worker holds one at a time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir import layouts, strategy
from tensorrelay._ir.basics import Fill, Map
from tensorrelay._ir.placement import Kind, Placement, extents, volume, within
from tensorrelay._ir.primitive import Kernel, Outline, Rounding, Use
from tensorrelay._ir.program import A_SCALAR, Arg, Expr, Ref, casting, loop
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks
from tensorrelay._ops.bind import issue
from tensorrelay._ops.folds import map_own
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard import tiles
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay._passes.reshard.tiles import Tiling
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_LARGEST = {"int8": 128, "uint8": 255}


class MatMul(Composite):
    """Its inputs are lhs, rhs and the scales, and its scalars alpha and beta."""

    streams = True
    scales: tuple[str, ...] = ()
    """Their roles."""
    reads_out: bool = False
    dtype: DType | None = None
    """Of the result, if it makes one."""

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        assert self.dtype is not None
        lhs, rhs = inputs[0].shape, inputs[1].shape
        pairs = itertools.zip_longest(lhs[-3::-1], rhs[-3::-1], fillvalue=1)
        shape = (*reversed([other if one == 1 else one for one, other in pairs]), *lhs[-2:-1], *rhs[1:][-1:])
        layouts.require_sane("matmul", shape, self.dtype)
        return [(self.dtype, shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        lhs, rhs, *scales, out = (each.layout for each in operands)
        accumulator = _accumulator(
            lhs.dtype, rhs.dtype, out.dtype, math.prod(lhs.shape[-1:]), scaled=bool(scales)
        )
        shapes = f"lhs is {lhs.shape} and rhs is {rhs.shape}"
        if not lhs.shape or not rhs.shape:
            raise UsageError(f"matmul: {shapes}; both need a dimension. Scale with * instead")

        rows, columns = lhs.shape[-2:-1], rhs.shape[1:][-1:]
        lhs = lhs if rows else layouts.indexed(lhs, None)
        rhs = rhs if columns else layouts.indexed(rhs, (..., None))
        (m, k), (rhs_k, n) = lhs.shape[-2:], rhs.shape[-2:]
        if k != rhs_k:
            fitting = "rhs" if columns and n == k else "lhs" if rows and m == rhs_k else None
            hint = f" Did you mean {fitting}.T?" if fitting else ""
            raise UsageError(f"matmul: {shapes}; the inner sizes must agree.{hint}")
        try:
            batch = layouts.broadcast_shapes("matmul", [lhs.shape[:-2], rhs.shape[:-2]])
        except UsageError:
            raise UsageError(f"matmul: {shapes}; the leading dimensions do not broadcast") from None
        if out.shape != (*batch, *rows, *columns):
            raise UsageError(f"matmul: {shapes}, so out must be {(*batch, *rows, *columns)}, got {out.shape}")

        out = layouts.indexed(out, (..., slice(None) if rows else None, slice(None) if columns else None))
        uses: list[Use] = [
            ("lhs", READ, operands[0].viewed(lhs.broadcast_to((*batch, m, k)))),
            ("rhs", READ, operands[1].viewed(rhs.broadcast_to((*batch, k, n)))),
            ("out", WRITE | READ * self.reads_out, operands[-1].viewed(out)),
        ]
        for role, scale in zip(self.scales, operands[2:-1], strict=True):
            uses.append(
                (role, READ, scale.viewed(_scale(role, scale.layout, batch, m if role == "lhs_scale" else n)))
            )
        name = "matmul" if not scales and lhs.dtype == rhs.dtype == out.dtype else "matmul_mixed"
        builtin = None if DType.named(accumulator).is_complex else ("matmul", name, rhs.dtype)
        return Kernel("matmul", uses, {"accumulator": accumulator}, builtin)

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        # This checks the whole shapes, so that an error does not speak of shards.
        self.lower(
            0,
            *(Region(0, each) for each in (*(spec.view for spec in inputs), Layout.dense("float64", shape))),
        )
        has_rows, has_columns = len(inputs[0].shape) > 1, len(inputs[1].shape) > 1
        batch = len(shape) - has_rows - has_columns
        m, n = batch if has_rows else None, len(shape) - 1 if has_columns else None
        axes: list[Sequence[int | None]] = []
        for role, spec in zip(("lhs", "rhs", *self.scales), inputs, strict=True):
            rank, by_row = len(spec.shape), role.startswith("lhs")
            if role in self.scales and spec.size == 1:
                axes.append([None] * rank)
            elif rank == 1:
                axes.append([None if role in ("lhs", "rhs") else m if by_row else n])
            else:
                axes.append([*range(batch + 2 - rank, batch), *((m, None) if by_row else (None, n))])
        return Rule.of(inputs, shape, axes)

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        assert self.dtype is not None
        placement = super().place(inputs, shape)
        inner = self._by_inner_axis(inputs, Spec.fresh(self.dtype, shape, placement))
        return placement if inner is None else inner[0].along(None)

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_DEVICE if output.dtype.is_inexact else Rounding.EXACT

    def _by_inner_axis(self, inputs: Sequence[Spec], out: Spec) -> list[Placement] | None:
        """The inputs' placements for a sum of partial products, if that moves the fewest bytes."""
        inner = _inner_axes(inputs)
        best, least = None, strategy.cost(inputs, self.rule(inputs, out.shape), out.placement) + 1
        for spec, axis in zip(inputs, inner, strict=False):
            if spec.placement.axis == axis:
                wanted = [*map(spec.placement.along, (*inner, *[None] * len(self.scales)))]
                cost = sum(map(strategy.missing, inputs, wanted))
                # Operands that fit as they lie always give a replicated result, unless that is large. The
                # workers of a user's split output have room for only a tile beside it.
                is_split = self.dtype is None and out.placement.axis is not None
                if cost or out.nbytes > (tiles.budget(out.shard_bytes) if is_split else binding.LARGE_BYTES):
                    cost += 2 * out.nbytes * (len(spec.layouts) - 1)
                if cost < least:
                    best, least = wanted, cost
        return best

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (out,), specs = outputs, [ref.spec for ref in inputs]
        dtype, wanted = out.spec.dtype, self._by_inner_axis(specs, out.spec)
        budget = tiles.budget_of([*specs, out.spec])
        if wanted is None:
            self._by_parts(plan, inputs, out, budget)
            return
        wide = dtype.accumulator if dtype.is_inexact else dtype
        in_place = self.dtype == wide and out.spec.placement == wanted[0].along(None)
        terms = out if in_place else plan.new(wide, out.spec.shape, Placement.partial(wanted[0].workers))
        if any(
            strategy.local_view(spec, to) is None and spec.nbytes > budget * len(to.workers)
            for spec, to in zip(specs, wanted, strict=True)
        ):
            self._in_panels(plan, inputs, terms, wanted[0].spans)
        else:
            aligned = map(plan.aligned, inputs, wanted)
            plan.local(MatMul(self.scales), *aligned, terms, scalars=(Arg(0), 0.0 if wide.is_inexact else 0))
        total = plan.all_reduce(terms, "sum")
        if not in_place:
            plan.map(accumulated(total, out, Arg(1) if self.reads_out else None), out)

    def _by_parts(self, plan: Builder, inputs: Sequence[Ref], out: Ref, budget: int) -> None:
        """Each worker computes its own part of the output."""
        spec, specs, workers = out.spec, [ref.spec for ref in inputs], out.spec.placement.workers
        if strategy.cost(specs, self.rule(specs, spec.shape), spec.placement) > budget * len(workers):
            # An early tile would overwrite what later ones need.
            inputs = [plan.apart(ref, out) for ref in inputs]
            # Each worker adds the panels in another order, so replicas would differ.
            if (
                spec.placement.kind is not Kind.REPLICATED
                and spec.size
                and any(x.placement.axis == at for x, at in zip(specs, _inner_axes(specs), strict=True))
            ):
                if self.dtype == spec.dtype.accumulator:
                    self._in_panels(plan, inputs, out, dict.fromkeys(workers, (0, specs[0].shape[-1])))
                else:
                    self._in_blocks(plan, inputs, out, budget)
                return
        plan.by_rule(self, inputs, [out], None)

    def _in_panels(
        self, plan: Builder, inputs: Sequence[Ref], out: Ref, spans: Mapping[int, tuple[int, int]]
    ) -> None:
        """Each worker adds up the products of panels of its span of the inner axis. A panel has one owner."""
        boxes = {worker: (*box, spans[worker]) for worker, box in out.spec.boxes.items()}
        rule = self._panel_rule(inputs, out.spec.shape)
        tiling = Tiling(MatMul(self.scales, True), inputs, [out], rule, plan.alias, boxes)
        plan.local(Fill(), out, scalars=(0,))
        plan.exchange(tiling.exchange, (Arg(0), 1.0 if out.spec.dtype.is_inexact else 1))

    def _panel_rule(self, inputs: Sequence[Ref], shape: Shape) -> Rule:
        """It numbers the inner axis after the output's."""
        specs = [ref.spec for ref in inputs]
        axes = [*map(list, self.rule(specs, shape).inputs)]
        for row, inner in zip(axes, _inner_axes(specs), strict=False):
            row[inner] = len(shape)
        return Rule((*map(tuple, axes),))

    def _in_blocks(self, plan: Builder, inputs: Sequence[Ref], out: Ref, budget: int) -> None:
        """Adds up panels for an output that cannot simply be cleared first and then take each term.

        A user's output must keep its values unless the op runs, so one exchange does all of the writing. A
        narrow output would round each term, so its sums are made in wider memory, a block at a time.
        """
        spec, rule, inner = out.spec, self._panel_rule(inputs, out.spec.shape), (0, inputs[0].spec.shape[-1])
        is_double = spec.dtype.is_inexact and any(ref.spec.dtype == "float64" for ref in inputs)
        wide = (
            DType.named("float64")
            if is_double
            else spec.dtype.accumulator
            if spec.dtype.is_inexact
            else spec.dtype
        )
        number = wide if wide.is_inexact else "int64"
        beta = plan.new(number, (), Placement.replicated(spec.layouts))
        map_own(
            plan, Expr(casting(number), Arg(1) if self.reads_out else 0.0 if wide.is_inexact else 0), beta
        )
        axis, count = (0, 1) if wide == spec.dtype else _blocks(inputs, rule, spec, wide, budget)
        blocks = tiles.tiles_of(spec.boxes, axis, count)
        sums = out
        if wide != spec.dtype:
            rooms = {worker: Layout.dense(wide, (max(map(volume, own)),)) for worker, own in blocks.items()}
            sums = plan.temporary(Spec.ragged(rooms))
        outputs = [out] if sums is out else [out, sums]
        cleared = [ref.slot for ref in outputs if ref is not out or not self.reads_out]
        exchange = Exchange([*inputs, beta], outputs, cleared)

        def store(values: Expr, target: Ref, round_number: int) -> None:
            # Every kernel of an exchange is given the same two scalars, which a first node takes and drops.
            program, sources, _ = values.flattened()
            moved = [(each, *(at + (at >= 0) for at in operands)) for each, *operands in program]
            primitive = Map(((loop("add", number, (number, number)), A_SCALAR, A_SCALAR), *moved))
            for worker in target.spec.layouts:
                regions = (Region(slot, each.layouts[worker]) for slot, each in (*sources, target))
                exchange.compute(worker, primitive.lower(worker, *regions), round_number, needs_peers=True)

        for at in range(count):
            boxes = {worker: own[at] for worker, own in blocks.items() if volume(own[at])}
            if not boxes:
                continue
            parts = {
                worker: spec.layouts[worker].cut(within(box, spec.boxes[worker]))
                for worker, box in boxes.items()
            }
            block = total = out.viewed(Spec.ragged(parts))
            if sums is not out:
                rooms = {
                    worker: Region(0, sums.spec.layouts[worker]).dense(extents(box)).layout
                    for worker, box in boxes.items()
                }
                total = sums.viewed(Spec.ragged(rooms))
            start = (
                Expr.of("multiply", number, beta, block) if self.reads_out else Expr(casting(number), beta)
            )
            boxes = {worker: (*box, inner) for worker, box in boxes.items()}
            store(start, total, exchange.round_count)
            Tiling(MatMul(self.scales, True), inputs, [total], rule, plan.alias, boxes, exchange)
            if sums is not out:
                store(Expr(casting(spec.dtype), total), block, exchange.round_count - 1)
        plan.exchange(exchange, (Arg(0), 1.0 if wide.is_inexact else 1))


def _blocks(inputs: Sequence[Ref], rule: Rule, out: Spec, wide: DType, budget: int) -> tuple[int, int]:
    """The axis along which to cut each worker's sums, and into how many blocks of up to two tiles.

    An input that does not run along that axis is fetched again for each block.
    """
    shapes = [*map(extents, out.boxes.values())]
    wanted = -(-max(map(math.prod, shapes)) * wide.itemsize // (2 * budget))
    choices = [(1, 0, 0)] if not out.shape else []
    for axis, longest in enumerate(map(max, zip(*shapes, strict=True))):
        again = sum(
            strategy.missing(ref.spec, strategy.projected(out.placement, axes))
            for ref, axes in zip(inputs, rule.inputs, strict=True)
            if axis not in axes
        )
        choices.append((min(wanted, longest), again, axis))
    count, _, axis = min(choices, key=lambda each: (-each[0], each[1]))
    return axis, count


def _inner_axes(inputs: Sequence[Spec]) -> tuple[int, int]:
    return len(inputs[0].shape) - 1, max(len(inputs[1].shape) - 2, 0)


def accumulated(total: Ref, out: Ref, beta: Arg | None) -> Expr:
    """`total + beta·out`. Integers wrap, as they do in the kernels."""
    dtype = total.spec.dtype if total.spec.dtype.is_inexact else "int64"
    if beta is None:
        return Expr(casting(out.spec.dtype), total)
    return Expr.of("add", dtype, total, Expr.of("multiply", dtype, beta, out))


def matmul_into(
    stream: Stream, site: str, given: dict[str, Any], alpha: Any, beta: Any, after: Any
) -> Token[None]:
    """`Executor.matmul`. `given` holds the tensors by role."""
    tensors = {
        role: checks.tensor("matmul", role, value)
        for role, value in given.items()
        if value is not None or not role.endswith("_scale")
    }
    out = tensors.pop("out")
    if out._spec.dtype.is_complex or any(each._spec.dtype.is_complex for each in tensors.values()):
        _check_complex(tensors, out._spec)
    scalars = tuple(
        checks.scalar("matmul", *pair, out._spec.dtype) for pair in (("alpha", alpha), ("beta", beta))
    )
    primitive = MatMul(tuple(tensors)[2:], scalars[1] != 0)
    return issue(stream, site, primitive, (*tensors.values(), out), 1, scalars, after)


def _check_complex(inputs: Mapping[str, Tensor], out: Spec) -> None:
    """Only BLAS and cuBLAS multiply complex matrices, so these are their terms."""
    if len(inputs) > 2 or any(each._spec.dtype != out.dtype for each in inputs.values()):
        given = ", ".join(f"{role} is {each._spec.dtype}" for role, each in inputs.items())
        raise UsageError(
            f"matmul: {given} and out is {out.dtype}; a complex product takes one dtype and no scales. Use @"
        )
    has_columns = inputs["rhs"].ndim > 1
    for layout in out.layouts.values():
        steps = [step if extent > 1 else 1 for extent, step in zip(layout.shape, layout.strides, strict=True)]
        if min(steps, default=1) < 0 or (has_columns and steps[-1:] not in ([], [1])):
            raise UsageError("matmul: a complex out must lie by rows, forwards. Write out[...] = lhs @ rhs")


def _accumulator(lhs: str, rhs: str, out: str, k: int, *, scaled: bool) -> str:
    if "bool" in (lhs, rhs, out):
        raise UsageError("matmul: bool tensors are not supported; use int8")
    if DType.named(lhs).is_complex:
        return lhs
    integers = not (DType.named(lhs).is_inexact or DType.named(rhs).is_inexact)
    if DType.named(out).is_integer and (scaled or not integers):
        product = "a scaled product" if integers else f"{lhs} by {rhs}"
        raise UsageError(f"matmul: out is {out}, which cannot hold {product}. Use a float dtype for out")
    if integers:
        if not (lhs in _LARGEST and rhs in _LARGEST):
            return "int64"
        # Wrapping at 32 bits is right only for an integer output that is no wider.
        wraps_alike = DType.named(out).is_integer and DType.named(out).itemsize <= 4
        return "int32" if wraps_alike or k * _LARGEST[lhs] * _LARGEST[rhs] < 1 << 31 else "int64"
    return "float64" if "float64" in (lhs, rhs, out) else "float32"


def _scale(role: str, scale: Layout, batch: Shape, count: int) -> Layout:
    """As (*batch, count). It may come flat, or shaped to broadcast against its operand."""
    if scale.dtype != "float32":
        raise UsageError(f"matmul: {role} must be float32, got {scale.dtype}")
    by_row = role == "lhs_scale"
    flat = scale
    if scale.size == 1:
        flat = scale._replace(shape=(), strides=())
    elif len(scale.shape) >= 2:
        kept = scale.shape[-1 if by_row else -2] == 1
        if not kept:
            raise _bad_scale(role, scale, batch, count)
        flat = layouts.indexed(scale, (..., 0) if by_row else (..., 0, slice(None)))
    if not layouts.broadcasts(flat.shape, (*batch, count)):
        raise _bad_scale(role, scale, batch, count)
    return flat.broadcast_to((*batch, count))


def _bad_scale(role: str, scale: Layout, batch: Shape, count: int) -> UsageError:
    each, shape = (
        ("row of lhs", (*batch, count, 1)) if role == "lhs_scale" else ("column of rhs", (*batch, 1, count))
    )
    return UsageError(
        f"matmul: {role} is {scale.shape}; it must have one element, or one for each {each}: "
        f"{(count,)} or {shape}"
    )
