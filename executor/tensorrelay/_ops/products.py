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
from tensorrelay._ir.basics import Fill
from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ir.primitive import Kernel, Outline, Rounding, Use
from tensorrelay._ir.program import Arg, Expr, Ref, casting
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import bind as binding
from tensorrelay._ops import checks
from tensorrelay._ops.bind import bind
from tensorrelay._passes.reshard import tiles
from tensorrelay._passes.reshard.builder import Builder, Composite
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
        return Kernel("matmul", uses, {"accumulator": accumulator}, ("matmul", name, rhs.dtype))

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
        return Rounding.BY_DEVICE if output.dtype.is_float else Rounding.EXACT

    def _by_inner_axis(self, inputs: Sequence[Spec], out: Spec) -> list[Placement] | None:
        """The inputs' placements for a sum of partial products, if that moves the fewest bytes."""
        inner = _inner_axes(inputs)
        best, least = None, strategy.cost(inputs, self.rule(inputs, out.shape), out.placement) + 1
        for spec, axis in zip(inputs, inner, strict=False):
            if spec.placement.axis == axis:
                wanted = [*map(spec.placement.along, (*inner, *[None] * len(self.scales)))]
                cost = sum(map(strategy.missing, inputs, wanted))
                # Operands that fit as they lie always give a replicated result, unless that is large.
                if cost or out.nbytes > binding.LARGE_BYTES:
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
        wide = dtype.accumulator if dtype.is_float else dtype
        in_place = self.dtype == wide and out.spec.placement == wanted[0].along(None)
        terms = out if in_place else plan.new(wide, out.spec.shape, Placement.partial(wanted[0].workers))
        if any(
            strategy.local_view(spec, to) is None and spec.nbytes > budget * len(to.workers)
            for spec, to in zip(specs, wanted, strict=True)
        ):
            self._in_panels(plan, inputs, terms, wanted[0].spans)
        else:
            aligned = map(plan.aligned, inputs, wanted)
            plan.local(MatMul(self.scales), *aligned, terms, scalars=(Arg(0), 0.0 if wide.is_float else 0))
        total = plan.all_reduce(terms, "sum")
        if not in_place:
            plan.map(accumulated(total, out, Arg(1) if self.reads_out else None), out)

    def _by_parts(self, plan: Builder, inputs: Sequence[Ref], out: Ref, budget: int) -> None:
        """Each worker computes its own part of the output."""
        spec, specs, workers = out.spec, [ref.spec for ref in inputs], out.spec.placement.workers
        if strategy.cost(specs, self.rule(specs, spec.shape), spec.placement) > budget * len(workers):
            # A user's output must keep its values unless the op runs, and a narrow one would round each term.
            can_add = self.dtype == spec.dtype.accumulator and spec.placement.kind is not Kind.REPLICATED
            if can_add and any(
                x.placement.axis == at for x, at in zip(specs, _inner_axes(specs), strict=True)
            ):
                self._in_panels(plan, inputs, out, dict.fromkeys(workers, (0, specs[0].shape[-1])))
                return
            # An early tile would overwrite what later ones need.
            inputs = [plan.apart(ref, out) for ref in inputs]
        plan.by_rule(self, inputs, [out], None)

    def _in_panels(
        self, plan: Builder, inputs: Sequence[Ref], out: Ref, spans: Mapping[int, tuple[int, int]]
    ) -> None:
        """Each worker adds up the products of panels of its span of the inner axis. A panel has one owner."""
        specs = [ref.spec for ref in inputs]
        axes = [*map(list, self.rule(specs, out.spec.shape).inputs)]
        for row, inner in zip(axes, _inner_axes(specs), strict=False):
            row[inner] = len(out.spec.shape)
        boxes = {worker: (*box, spans[worker]) for worker, box in out.spec.boxes.items()}
        tiling = Tiling(
            MatMul(self.scales, True), inputs, [out], Rule((*map(tuple, axes),)), plan.alias, boxes
        )
        plan.local(Fill(), out, scalars=(0,))
        plan.exchange(tiling.exchange, (Arg(0), 1.0 if out.spec.dtype.is_float else 1))


def _inner_axes(inputs: Sequence[Spec]) -> tuple[int, int]:
    return len(inputs[0].shape) - 1, max(len(inputs[1].shape) - 2, 0)


def accumulated(total: Ref, out: Ref, beta: Arg | None) -> Expr:
    """`total + beta·out`. Integers wrap, as they do in the kernels."""
    dtype = total.spec.dtype if total.spec.dtype.is_float else "int64"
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
    scalars = tuple(
        checks.scalar("matmul", *pair, out._spec.dtype) for pair in (("alpha", alpha), ("beta", beta))
    )
    primitive = MatMul(tuple(tensors)[2:], scalars[1] != 0)
    return bind(
        site, primitive, *tensors.values(), out=(out,), scalars=scalars, after=after, stream=stream
    ).token


def _accumulator(lhs: str, rhs: str, out: str, k: int, *, scaled: bool) -> str:
    if "bool" in (lhs, rhs, out):
        raise UsageError("matmul: bool tensors are not supported; use int8")
    integers = not (DType.named(lhs).is_float or DType.named(rhs).is_float)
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
