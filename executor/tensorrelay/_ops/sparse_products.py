"""The primitives of the sparse ops. A dense operand has a *line* for each row or column of the matrix."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorrelay._ir import views
from tensorrelay._ir.basics import Copy
from tensorrelay._ir.placement import PerWorker, Placement, volume, whole, within
from tensorrelay._ir.primitive import Kernel, Primitive
from tensorrelay._ir.program import Arg, Expr, Ref, casting
from tensorrelay._ir.spec import Spec
from tensorrelay._ops.folds import map_own
from tensorrelay._ops.gathers import Bincount, TakeAlong
from tensorrelay._ops.ordering import Sort
from tensorrelay._ops.products import accumulated
from tensorrelay._ops.scans import Scan
from tensorrelay._passes.reshard.builder import Builder, Composite, part_of
from tensorrelay._passes.reshard.exchange import Exchange
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.region import Region, Scratch
from tensorrelay_workers.protocol.signature import READ, WRITE

_ROLES = ("indptr", "indices", "values", "by_column", "by_row", "halo")
_THIN = 8
"""A halo this many times smaller than the worker's own part is kept apart, which saves copying that part."""


class Window(NamedTuple):
    """Which columns of the matrix a worker has the lines of: see kernels/sparse.h."""

    first: int = 0
    low: int = 0
    skip: int = 0


class _Kernel(Primitive):
    kind: str
    canonical: bool
    reads_output: bool
    windows: PerWorker[Window] | None = None

    def lower(self, worker: int, *operands: Region) -> Kernel:
        output = "values" if self.kind == "sddmm" else "by_row"
        regions = (*operands[:3], *(each.viewed(_as_matrix(each.layout)) for each in operands[3:]))
        uses = [
            (role, WRITE | READ * self.reads_output if role == output else READ, region)
            for role, region in zip(_ROLES, regions, strict=False)
        ]
        window = Window() if self.windows is None else self.windows[worker]
        return Kernel(self.kind, uses, {"canonical": self.canonical, **window._asdict()})


def _as_matrix(layout: Layout) -> Layout:
    if len(layout.shape) == 2:
        return layout
    return layout._replace(shape=(*layout.shape, 1), strides=(*layout.strides, 1))


def _lines(ref: Ref, axis: int) -> Ref:
    return ref.viewed(views.permuted(ref.spec, (1, 0))) if axis else ref


class Product(Composite):
    """An `spmm` reads indptr, indices, values and by_column, and writes by_row. An `sddmm` reads indptr,
    indices, by_column and by_row, and writes values. The scalars are alpha and beta."""

    has_kernel = False
    kind: str
    rows: Placement
    touched: PerWorker[tuple[int, int]]
    """The range of columns that each worker's rows have entries in. It fetches only those lines."""
    canonical: bool
    reads_output: bool
    axes: tuple[int, int]
    """Those along which by_column and by_row have their lines."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (indptr, indices, *others), (out,) = inputs, outputs
        if self.kind == "sddmm":
            by_column, by_row = map(_lines, others, self.axes)
            self._multiply(plan, (indptr, indices, out, by_column, plan.aligned(by_row, self.rows)), 2)
            return
        by_row = out
        if out.spec.placement[1:] != self.rows[1:] and len({*out.spec.layouts, *self.rows.workers}) > 1:
            by_row = (
                plan.copied(out, self.rows)
                if self.reads_output
                else plan.new(out.spec.dtype, out.spec.shape, self.rows)
            )
        self._multiply(plan, (indptr, indices, others[0], _lines(others[1], self.axes[0]), by_row), 4)
        if by_row is not out:
            plan.by_rule(Copy(), [by_row], [out])

    def _multiply(self, plan: Builder, refs: Sequence[Ref], output: int) -> None:
        """`refs` are in the kernel's order."""
        exchange = Exchange([ref for at, ref in enumerate(refs) if at != output], [refs[output]])
        found = {worker: self._fetch(exchange, refs[3], worker) for worker in self.rows.workers}
        windows = PerWorker({worker: window for worker, (window, *_) in found.items()})
        kernel = _Kernel(self.kind, self.canonical, self.reads_output, windows)
        if not exchange.scratch:
            plan.local(kernel, *refs, scalars=None, workers=self.rows.workers)
            return
        plan.note_gathered(max(exchange.scratch.values()))
        for worker, (_, lines, halo) in found.items():
            regions = [
                lines if at == 3 else Region(slot, spec.layouts[worker])
                for at, (slot, spec) in enumerate(refs)
            ]
            exchange.compute(
                worker, kernel.lower(worker, *regions, *halo), 0, needs_peers=worker in exchange.scratch
            )
        plan.exchange(exchange, None)

    def _fetch(self, exchange: Exchange, x: Ref, worker: int) -> tuple[Window, Region, list[Region]]:
        """Where a worker finds the lines of the columns that it touches: in one region, or with a halo."""
        (low, high), rest, held = self.touched[worker], whole(x.spec.shape[1:]), x.spec.boxes.get(worker)
        own = None if held is None or held[1:] != rest else Region(x.slot, x.spec.layouts[worker])
        first, last = held[0] if held and own else (0, 0)
        shared = max(min(high, last) - max(low, first), 0)
        if own and shared == high - low:
            return Window(first), own, []
        skip, scratch = shared if _THIN * (high - low - shared) <= shared else 0, Scratch()
        halo = scratch.take(x.spec.dtype, (high - low - skip, *x.spec.shape[1:]))
        exchange.scratch[worker] = scratch.used
        for start, stop, origin in (
            [(low, first, low), (last, high, low + skip)] if skip else [(low, high, low)]
        ):
            box = ((start, max(start, stop)), *rest)
            for part, source, layout in x.spec.pieces(box, worker) if volume(box) else ():
                target = halo.viewed(halo.layout.cut(within(part, ((origin, high), *rest))))
                exchange.move(source, Region(x.slot, layout), worker, target)
        return (Window(first, low, skip), own, [halo]) if own and skip else (Window(low), halo, [])


class TransposedProduct(Composite):
    """As an `spmm`, for each worker's transposed rows. The workers' products are summed."""

    has_kernel = False
    rows: Placement
    canonical: bool
    reads_output: bool
    axis: int

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (*matrix, x), (out,), workers = inputs, outputs, self.rows.workers
        operands = (*matrix, plan.aligned(_lines(x, self.axis), self.rows))
        spec, placement = out.spec, out.spec.placement
        if len({*workers, *spec.layouts}) == 1:
            plan.local(_Kernel("spmm", self.canonical, self.reads_output), *operands, out, scalars=None)
            return
        # One worker's share may overflow a narrow output, or round away what the others' leave of it.
        wide = "float64" if "float64" in (matrix[2].spec.dtype, x.spec.dtype, spec.dtype) else "float32"
        dtype = wide if spec.dtype.is_float else spec.dtype
        is_alike = placement.workers == workers
        in_place = is_alike and dtype == spec.dtype and not self.reads_output
        terms = (
            out
            if in_place and placement.axis is None
            else plan.new(dtype, spec.shape, Placement.partial(workers))
        )
        kernel = _Kernel("spmm", self.canonical, False)
        plan.local(kernel, *operands, terms, scalars=(Arg(0), 0.0 if spec.dtype.is_float else 0))
        if is_alike and placement.axis is not None:
            total = out if in_place else plan.new(dtype, spec.shape, placement)
            ranks = {
                at: ([part_of(terms, at, READ), part_of(total, at, WRITE)], dict[str, int]())
                for at in workers
            }
            plan.note_gathered(terms.spec.nbytes)
            plan.collective(
                "reduce_scatter",
                ranks,
                terms.spec.nbytes,
                op="sum",
                axis=placement.axis,
                extents=placement.lengths,
            )
        else:
            total = plan.all_reduce(terms, "sum")
        if not in_place:
            plan.map(accumulated(total, out, Arg(1) if self.reads_output else None), out)


class Transpose(Composite):
    """From each worker's indptr and indices, those of their transpose, and where each of its entries was."""

    has_kernel = False

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (indptr, indices), (new_indptr, new_indices, order) = inputs, outputs
        plan.local(Sort("argsort", 0), indices, order)
        plan.local(
            Scan("sum", 0, new_indptr.spec.dtype),
            _counted(plan, indices, _cut(new_indptr, 1, 0).spec),
            new_indptr,
        )
        # An entry's row is the number of later rows that start at or before it.
        layouts = indices.spec.layouts
        ends = Spec.ragged({at: Layout.dense(each.dtype, (each.size + 1,)) for at, each in layouts.items()})
        rows = plan.temporary(indices.spec)
        plan.local(
            Scan("sum", 0, rows.spec.dtype), _cut(_counted(plan, _cut(indptr, 1, 0), ends), 0, 1), rows
        )
        plan.local(TakeAlong(0), rows, order, new_indices)


def _cut(vectors: Ref, head: int, tail: int) -> Ref:
    """Each worker's vector without some elements at its ends."""
    layouts = vectors.spec.layouts.items()
    return vectors.viewed(Spec.ragged({at: each.cut(((head, each.size - tail),)) for at, each in layouts}))


def _counted(plan: Builder, values: Ref, like: Spec) -> Ref:
    """Each worker's own counts, with the length and the dtype that it has in `like`."""
    counts, cast = (
        plan.temporary(
            Spec.ragged({at: Layout.dense(dtype, each.shape) for at, each in like.layouts.items()})
        )
        for dtype in ("int64", like.dtype)
    )
    plan.local(Bincount(), values, counts)
    return map_own(plan, Expr(casting(like.dtype), counts), cast)
