"""Sliding windows, as a view."""

from collections.abc import Sequence

from tensorrelay._ir import views
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor, blank
from tensorrelay._ops.manipulation import as_view
from tensorrelay._passes.buffers import ReadOnly
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay_workers.protocol.layout import Layout, Shape, resized


class WithHalo(Composite):
    """Fills each shard of the output with the input's positions from where that worker's shard starts."""

    copies = True
    has_kernel = False

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (source,), (output,) = inputs, outputs
        axis, starts = source.spec.placement.axis, source.spec.placement.bounds
        assert axis is not None
        parts = [
            (
                views.along(output.spec, axis, low, high),
                source.viewed(views.along(source.spec, axis, start, start + high - low)),
            )
            for start, (low, high) in zip(starts, output.spec.placement.spans.values(), strict=False)
            if low < high
        ]
        plan.move(output, parts)


def windows(site: str, x: Tensor, axes: Shape, widths: Shape) -> Tensor:
    """The widths fit. Where a window would span two workers, it views a copy that follows `x`."""
    op, spec = op_of(site), x._spec
    axis, workers = spec.placement.axis, spec.placement.workers
    halo = sum(width - 1 for at, width in zip(axes, widths, strict=True) if at == axis)
    if axis is None or not halo:
        return x._view(op, views.sliding(spec, axes, widths))
    count = spec.shape[axis] - halo
    counts = [min(stop, count) - min(start, count) for start, stop in spec.placement.spans.values()]
    wide = Placement.split(workers, axis, [own and own + halo for own in counts])
    held = Spec.fresh(spec.dtype, resized(spec.shape, axis, wide.bounds[-1]), wide)
    view = Spec.of(
        Placement.split(workers, axis, counts),
        [views.slid(layout, axes, widths) for layout in held.layouts.values()],
        views.slid(Layout.dense(spec.dtype, spec.shape), axes, widths),
    )

    def link() -> Tensor:
        copy = blank(x._stream, held)
        bind(site, WithHalo(), x, out=(copy,))
        # Two workers hold each row of a halo, so a write to one of them could not be carried back.
        return as_view(x, copy, WithHalo(), ReadOnly.WINDOWS)._view(op, view)

    return x._stream.atomically(spec.layouts, link)
