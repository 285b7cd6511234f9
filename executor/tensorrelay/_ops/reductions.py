"""Reductions and softmax. Each ends the fused kernel that feeds it.

Along a split axis, each worker reduces its own shard and an all-reduce merges the partial results. Where that
takes several passes, each computes the fused values again, so they are never stored.
"""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._ir import layouts, strategy
from tensorrelay._ir import program as programs
from tensorrelay._ir.basics import Copy, Fill, Fold, bits_of
from tensorrelay._ir.placement import Placement, whole
from tensorrelay._ir.primitive import Kernel, Rounding
from tensorrelay._ir.program import Arg, Expr, Program, Ref, casting
from tensorrelay._ir.site import here
from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ir.windows import Moving, kin_of, shifts_of
from tensorrelay._ops import checks, elementwise, orders, promotion
from tensorrelay._ops.folds import NOWHERE, Aligned, Finish, Slabs, fold, if_best, map_own, widened
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._passes.calls import Ending
from tensorrelay._passes.reshard import tiles
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.fused import MAX_INPUTS, MAX_OPS, TOTAL_WORDS
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region

Axis = int | tuple[int, ...] | None
Share = Aligned | Slabs

_WITHOUT_IDENTITY = ("min", "max", "argmin", "argmax")
_OF_ANY_DTYPE = frozenset(("sum", "prod", "min", "max", "any", "all"))


class Reduction(Composite):
    op: str
    axes: Shape
    source: Spec
    """Has the shape and the placement of the values."""
    program: Program

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return Fold(self.program, self.op, self.axes).lower(worker, *operands)

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (out,), op, values = outputs, self.op, self._aligned(plan, inputs)
        divisor = [Arg(programs.scalar_count(self.program))] * (op in ("var", "std"))
        is_own = self.source.placement.axis not in self.axes or not out.spec.size
        if op == "softmax":
            self._softmax(plan, inputs, values, out, is_own=is_own)
        else:
            share = self._slabs(plan, inputs) if values is None else Aligned(plan, values, self.axes)
            if is_own:
                share.fold(op, out, *divisor)
            elif op in ("min", "max", "any", "all"):
                plan.all_reduce(self._extreme(plan, share, op, out), "min" if op in ("min", "all") else "max")
            elif op in ("argmin", "argmax"):
                self._position(plan, share, out)
            else:
                self._total(plan, share, op, out, *divisor)
        if is_own:
            is_exact = not (out.spec.dtype.is_inexact or programs.is_approximate(self.program))
            plan.agree(out, Rounding.EXACT if is_exact else Rounding.BY_DEVICE)

    def _budget(self, inputs: Sequence[Ref]) -> int:
        return tiles.budget_of([ref.spec for ref in inputs])

    def _slabs(self, plan: Builder, inputs: Sequence[Ref]) -> Slabs:
        return Slabs(plan, Expr.expanded(self.program, inputs), self.source, self.axes, self._budget(inputs))

    def _aligned(self, plan: Builder, inputs: Sequence[Ref]) -> Expr | None:
        """The values, from inputs that lie where they do, or stored if that takes less memory. None if either
        would take more than a tile."""
        specs, (shape, placement) = [ref.spec for ref in inputs], (self.source.shape, self.source.placement)
        wanted = [strategy.projected(placement, axes) for axes in Rule.broadcasting(specs, shape).inputs]
        copies = [
            Spec.fresh(spec.dtype, spec.shape, to).shard_bytes
            for spec, to in zip(specs, wanted, strict=True)
            if strategy.local_view(spec, to) is None
        ]
        stored = Spec.fresh(self.program[-1][0].dtype, shape, placement)
        has_passes = self.op == "softmax" and placement.axis in self.axes
        is_full = has_passes and (len(inputs) + 2 > MAX_INPUTS or len(self.program) + 6 > MAX_OPS)
        nbytes = stored.shard_bytes if is_full else builtins.min(builtins.sum(copies), stored.shard_bytes)
        if nbytes > self._budget(inputs) and self.source.size and shape:
            return None
        if is_full or builtins.sum(copies) > stored.shard_bytes:
            return Expr(
                casting(stored.dtype), plan.map(Expr.expanded(self.program, inputs), plan.temporary(stored))
            )
        return Expr.expanded(self.program, [*map(plan.aligned, inputs, wanted)])

    def _partial(self, plan: Builder, dtype: str, shape: Shape) -> Ref:
        return plan.new(dtype, shape, Placement.partial(self.source.layouts))

    def _holders(self) -> tuple[list[int], list[int]]:
        """The workers whose shards have positions of the split axis, and the others."""
        spans = self.source.placement.spans
        holders = [worker for worker, (start, stop) in spans.items() if start < stop]
        return holders, [worker for worker in spans if worker not in holders]

    def _extreme(self, plan: Builder, share: Share, op: str, out: Ref) -> Ref:
        """Each worker's own."""
        if op in ("any", "all"):
            return share.fold(op, out)
        self._identity(plan, op, out)
        return share.fold(op, out, workers=self._holders()[0])

    def _identity(self, plan: Builder, op: str, out: Ref) -> None:
        """Of min or max, for the workers that have no values."""
        dtype, (_, others) = out.spec.dtype, self._holders()
        if dtype.is_complex:
            worst = math.inf if op == "min" else -math.inf
            map_own(plan, Expr(programs.loop("complex", dtype, (dtype.real,) * 2), worst, worst), out, others)
            return
        low: Any
        if dtype.is_float:
            high = 448.0 if dtype == "float8_e4m3fn" else math.inf  # That format has no infinity.
            low = -high
        else:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        plan.local(Fill(), out, scalars=(bits_of(high if op == "min" else low, dtype),), workers=others)

    def _total(self, plan: Builder, share: Share, op: str, out: Ref, *divisor: Arg) -> Ref:
        dtype, count = out.spec.dtype, float(math.prod(self.source.shape[axis] for axis in self.axes))
        if not dtype.is_float:
            return plan.all_reduce(share.fold(op, out), op)
        if op in ("sum", "mean") and dtype != "float64":
            # The total of narrower floats is one float64, which a plain all-reduce adds up.
            sums = share.fold("sum", self._partial(plan, "float64", out.spec.shape))
            total = plan.all_reduce(sums, "sum")
            answers = (
                Expr.of("divide", "float64", total, count) if op == "mean" else Expr(casting(dtype), total)
            )
            return map_own(plan, answers, out)
        totals = self._partial(plan, "uint64", (out.spec.size, TOTAL_WORDS[op]))
        share.fold(op, totals, *divisor, unfinished=True)
        merged = plan.all_reduce(totals, op, totals=True)
        plan.local(Finish(op), merged, out, scalars=(count, *(divisor or [count])))
        return out

    def _position(self, plan: Builder, share: Share, out: Ref) -> None:
        """The best value first; then the lowest position among the shards that have it."""
        source, dtype, (holders, others) = self.source, self.program[-1][0].dtype, self._holders()
        assert source.placement.axis is not None
        own, best, at = (self._partial(plan, each, out.spec.shape) for each in (dtype, dtype, "int64"))
        self._identity(plan, self.op[3:], own)
        share.locate(self.op, own, at, holders)
        plan.local(Copy(), own, best)
        plan.all_reduce(best, self.op[3:])
        wholes = dict.fromkeys(source.layouts, whole(source.shape))
        overall = widened(at, self.axes, source.placement.axis, source.boxes, wholes)
        plan.local(Fill(), out, scalars=(NOWHERE,), workers=others)
        plan.all_reduce(map_own(plan, if_best(own, best, overall), out, holders), "min")

    def _softmax(
        self, plan: Builder, inputs: Sequence[Ref], values: Expr | None, out: Ref, *, is_own: bool
    ) -> None:
        """`is_own` says whether each line lies on one worker."""
        if is_own and values is not None:
            fold(plan, values, "softmax", self.axes, out)
            return
        if is_own and (slabs := self._slabs(plan, inputs)).axis not in self.axes:
            slabs.softmax(out)
            return
        wide, shape = out.spec.dtype.accumulator, reduced_shape(self.source.shape, self.axes, True)
        # Values that have to be fetched wait in the result, so that three passes fetch them once.
        values = Expr(casting(wide), values or plan.map(Expr.expanded(self.program, inputs), out))
        if is_own:
            peak = fold(plan, values, "max", self.axes, plan.new(wide, shape, out.spec.placement))
        else:
            own = self._extreme(
                plan, Aligned(plan, values, self.axes), "max", self._partial(plan, wide, shape)
            )
            peak = plan.all_reduce(own, "max")
        grown = Expr.of("exp", wide, Expr.of("subtract", wide, values, peak))
        if is_own:
            total = fold(plan, grown, "sum", self.axes, plan.new(wide, shape, out.spec.placement))
        else:
            total = self._total(
                plan, Aligned(plan, grown, self.axes), "sum", self._partial(plan, wide, shape)
            )
        map_own(plan, Expr.of("divide", wide, grown, total), out)


def reduce(
    site: str,
    op: str,
    x: Any,
    axis: Any,
    keepdims: bool,
    dtype: Any = None,
    correction: float | None = None,
    result: DType | None = None,
) -> Tensor:
    """The values are cast to `dtype` first. The result has that dtype too, unless `result` names one."""
    stream, spec = checks.tensor(op, "x", x)._stream, x._spec
    axes = axis if axis is None else tuple(sorted(checks.axes(op, axis, spec.shape)))
    name = None if dtype is None else checks.dtype(op, dtype)
    if op not in _OF_ANY_DTYPE and (name or spec.dtype).is_complex:
        return _of_complex(
            site, op, elementwise.in_dtype(site, x, name or spec.dtype), axes, keepdims, correction
        )
    call, count = _check(site, op, spec.moving or spec, axes, bool(keepdims), name, result or name)
    divisor: Sequence[Any] = () if correction is None else (builtins.max(count - float(correction), 0.0),)
    if call.has_windows:
        divisor = (*divisor, *shifts_of(spec))
    with stream.lock:
        out = blank(stream, call.output)
        out._buffer.is_number = not call.output.shape
        if len(call.output.shape) > 1:
            orders.inherit(out, (x,))
        if op in ("argmin", "argmax"):
            out._buffer.interval = 0, count - 1
        buffers, is_odd = (x._buffer, out._buffer), x._buffer.is_special or x._ended
        if is_odd or not stream.replayer.takes(call, buffers, divisor):
            elementwise.submit(stream, call, (x,), 1, buffers, divisor)
    return out


def _of_complex(
    site: str, op: str, x: Tensor, axes: Shape | None, keepdims: bool, correction: float | None
) -> Tensor:
    """The reductions whose kernels take only real values, made of others."""
    apply = functools.partial(elementwise.apply, site)
    if op == "mean":
        total = reduce(site, "sum", x, axes, keepdims)
        count = math.prod(x.shape if axes is None else [x.shape[axis] for axis in axes])
        return apply("complex", *(apply("divide", apply(part, total), count) for part in ("real", "imag")))
    if op in ("var", "std"):
        spreads = (
            reduce(site, "var", apply(part, x), axes, keepdims, None, correction) for part in ("real", "imag")
        )
        variance = apply("add", *spreads)
        return variance if op == "var" else apply("sqrt", variance)
    if op not in ("argmin", "argmax"):
        promotion.require_real(op, x._spec.dtype)
    # With a NaN among the values the extreme is one too, and equals none of them.
    extreme = reduce(site, op[3:], x, axes, True)
    return reduce(
        site, "argmax", apply("logical_or", apply("equal", x, extreme), apply("isnan", x)), axes, keepdims
    )


@functools.lru_cache(CACHED)
def _check(
    site: str,
    op: str,
    source: Spec | Moving,
    axes: Shape | None,
    keepdims: bool,
    dtype: DType | None,
    result: DType | None,
) -> tuple[Ending, int]:
    """Also gives how many values go into each answer."""
    spec = kin_of(source)
    axes = tuple(range(len(spec.shape))) if axes is None else axes
    shape, placement = spec.shape, spec.placement
    if op in _WITHOUT_IDENTITY and 0 in (shape[axis] for axis in axes):
        raise UsageError(f"{op}: shape {shape} has no elements along the axes {axes}, so there is no {op}")
    if op == "mean" and dtype is not None and not dtype.is_float:
        raise UsageError(f"mean: dtype must be a float dtype, got {dtype}")
    if op == "softmax":
        dtype = result = spec.dtype if spec.dtype.is_float else DType.named("float64")
    else:
        shape = reduced_shape(shape, axes, keepdims)
        if (split := placement.axis) is not None:
            gone = 0 if keepdims else builtins.sum(axis < split for axis in axes)
            placement = placement.along(None if split in axes else split - gone)
    name = result or result_dtype(op, spec.dtype)
    elementwise.warn_if_lossy(site, spec.dtype, dtype or spec.dtype)
    layouts.require_sane(op, shape, name)
    sink = functools.partial(Reduction, op, axes, spec)
    call = Ending(
        site,
        casting(dtype or spec.dtype),
        source,
        spec,
        sink,
        Spec.fresh(name, shape, placement),
        op in ("var", "std"),
    )
    if spec.placement.axis in axes and len(spec.layouts) > 1:  # An all-reduce leaves this on every worker.
        call.gathered = math.prod(reduced_shape(spec.shape, axes, False)) * call.output.dtype.itemsize
    return call, math.prod(spec.shape[axis] for axis in axes)


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if at in axes else extent for at, extent in enumerate(shape) if keepdims or at not in axes)


def result_dtype(op: str, dtype: str) -> str:
    if op in ("argmin", "argmax", "any", "all"):
        return "int64" if op.startswith("arg") else "bool"
    if DType.named(dtype).is_inexact or op in ("min", "max"):
        return DType.named(dtype).real if op in ("var", "std") else dtype
    return "float64" if op in ("mean", "var", "std") else "uint64" if dtype.startswith("u") else "int64"


def sum(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Integers sum in 64 bits unless `dtype` says otherwise."""
    return reduce(here("sum"), "sum", x, axis, keepdims, dtype)


def prod(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Integers multiply in 64 bits unless `dtype` says otherwise."""
    return reduce(here("prod"), "prod", x, axis, keepdims, dtype)


def mean(x: Any, /, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    """Of integers it is float64, and of nothing NaN."""
    return reduce(here("mean"), "mean", x, axis, keepdims, dtype)


def var(
    x: Any, /, axis: Axis = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Any:
    """The divisor is the count less `correction`, for which `ddof` is NumPy's name."""
    return reduce(here("var"), "var", x, axis, keepdims, None, _either("var", correction, ddof))


def std(
    x: Any, /, axis: Axis = None, *, correction: float = 0, ddof: float = 0, keepdims: bool = False
) -> Any:
    """The square root of `var`."""
    return reduce(here("std"), "std", x, axis, keepdims, None, _either("std", correction, ddof))


def _either(op: str, correction: Any, ddof: Any) -> float:
    first, second = checks.number(op, "correction", correction), checks.number(op, "ddof", ddof)
    if first and second:
        raise UsageError(f"{op}: correction and ddof are two names for one thing. Give one of them")
    return first or second


def min(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """NaN passes on."""
    return reduce(here("min"), "min", x, axis, keepdims)


def max(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """NaN passes on."""
    return reduce(here("max"), "max", x, axis, keepdims)


def argmin(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The first NaN, or else the first of the least. Over several axes it counts in C order."""
    return reduce(here("argmin"), "argmin", x, axis, keepdims)


def argmax(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The first NaN, or else the first of the greatest. Over several axes it counts in C order."""
    return reduce(here("argmax"), "argmax", x, axis, keepdims)


def any(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Whether some element is not zero."""
    return reduce(here("any"), "any", x, axis, keepdims)


def all(x: Any, /, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """Whether no element is zero."""
    return reduce(here("all"), "all", x, axis, keepdims)


def softmax(x: Any, /, axis: Axis = -1) -> Any:
    """`exp(x − max) / sum` along the axes. Of integers it is float64."""
    return reduce(here("softmax"), "softmax", x, axis, False)
