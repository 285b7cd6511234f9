"""Lets a replicated tensor be used as a whole only while its copies are equal.

Only a user who holds the copies, through `.shards` or `from_shards`, can write them apart, so tracking starts
there. If only some have been written, a use of the whole is refused. If all have, or a user's function has
had one, the workers first compare checksums, and poison the tensor if those differ. All of it runs under the
lock.
"""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ir.primitive import Kernel, Primitive
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._passes.buffers import Buffer, Doubt, Replicas, Value
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.backends.reduction import checksum
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

View: TypeAlias = tuple[Buffer, Layout]
"""One worker's part of a value."""

_REMEDY = "Write the whole tensor, or each shard alike, or spread one with ex.broadcast(tensor.shards, root)"


def views(*values: Value) -> list[View]:
    return [(buffer.on(worker), layout) for buffer, spec in values for worker, layout in spec.layouts.items()]


def groups_of(copies: Sequence[View]) -> list[Replicas]:
    """Those in which each of these views lies."""
    return [group for group in copies[0][0].replicas if all(_touches(group, *view) for view in copies)]


def _touches(group: Replicas, buffer: Buffer, layout: Layout) -> bool:
    part = group.parts.get(buffer)
    if part is None or part.size == part.capacity:
        return part is not None and layout.size > 0
    return Region(0, part).overlaps(Region(0, layout))


def _doubt(stream: Stream, group: Replicas) -> Doubt:
    """A capture has a doubt of its own, which starts empty: its ops do not run yet."""
    capture = stream.capture()
    return group.doubt if capture is None else capture.doubts.setdefault(group, Doubt())


def _clear(stream: Stream, group: Replicas) -> None:
    if (capture := stream.capture()) is None:
        group.doubt = Doubt()
    else:
        capture.doubts[group] = Doubt()
        capture.cleared.add(group)


# What happens to the copies


def expose(value: Value) -> None:
    """The user is given the copies of a replicated tensor."""
    if len(copies := views(value)) > 1 and not groups_of(copies):
        _track({buffer: layout.whole for buffer, layout in copies})


def declare(stream: Stream, value: Value) -> None:
    """The user promises that its copies are equal."""
    parts = dict(copies := views(value))
    if len(copies) > 1 and not any(group.parts == parts for group in copies[0][0].replicas):
        _track(parts)
    overwritten(stream, copies)


def _track(parts: dict[Buffer, Layout]) -> None:
    group = Replicas(parts)
    for buffer in parts:
        living = [other for other in buffer.replicas if sum(not each.freed for each in other.parts) > 1]
        buffer.replicas, buffer.is_special = (*living, group), True


def written(stream: Stream, site: str, value: Value, *, is_read: bool) -> None:
    """An op writes the value, every copy alike. `is_read` says that the op keeps some of it."""
    copies, is_whole = views(value), value[1].placement.kind is Kind.REPLICATED
    wholes = [group for group in groups_of(copies) if is_whole and len(group.parts) == len(copies)]
    equal = [group for group in wholes if not _doubt(stream, group)]
    for buffer, layout in copies:
        for group in buffer.replicas:
            if group not in equal and _touches(group, buffer, layout):
                _doubt(stream, group).written[buffer] = site
    if wholes and not is_read:
        overwritten(stream, copies)


def lent(stream: Stream, site: str, value: Value) -> None:
    for buffer, layout in views(value):
        for group in buffer.replicas:
            if _touches(group, buffer, layout):
                _doubt(stream, group).lent = site


def copied(stream: Stream, site: str, source: Value, target: Value) -> None:
    """A copy from one to another has brought both into line, or else a comparison will show it."""
    if len(ends := views(source, target)) == 2 and ends[0][0] is not ends[1][0]:
        for group in groups_of(ends):
            _doubt(stream, group).written.setdefault(ends[0][0], site)


def overwritten(stream: Stream, copies: Sequence[View]) -> None:
    """These views have all been given the same values."""
    for group in groups_of(copies):
        if len(copies) == len(group.parts) and all(
            layout == group.parts[buffer] or layout.size == layout.capacity for buffer, layout in copies
        ):
            _clear(stream, group)


def replayed(capture: Capture, written: Iterable[Buffer]) -> None:
    """Notes what a graph leaves of the copies that it writes."""
    leaves = [leaf for buffer in written for leaf in buffer.leaves if leaf.replicas]
    for group in {group for leaf in leaves for group in leaf.replicas}:
        own = capture.doubts.get(group)
        if own is not None and group in capture.cleared:
            group.doubt = Doubt(dict(own.written))
        elif own is None or own or group.doubt:
            # With no doubt of its own, the graph is older than the user's hold on the copies.
            group.doubt.written |= {leaf: capture.site for leaf in leaves if leaf in group.parts}
            group.doubt.written |= own.written if own else {}


# Using the whole


def require_equal(stream: Stream, site: str, value: Value) -> None:
    """Before an op reads the value, which may have any placement."""
    if value[1].placement.kind is not Kind.REPLICATED or len(copies := views(value)) == 1:
        return
    groups = groups_of(copies)
    if (capture := stream.capture()) is not None:
        from_before = (
            not capture.cleared.issuperset(groups) if groups else copies[0][0].capture is not capture
        )
        if from_before:
            capture.wholes.setdefault(value, site)
    for group in groups:
        if doubt := _doubt(stream, group):
            _settle(stream, site, value, group, doubt)


def require_inputs_equal(stream: Stream, capture: Capture) -> None:
    """Before a replay, and at the end of a capture for the sake of the next iteration."""
    for value, site in [*capture.wholes.items()]:
        if value[0].parts is not None:
            require_equal(stream, site, value)


def _settle(stream: Stream, site: str, value: Value, group: Replicas, doubt: Doubt) -> None:
    buffer, spec = value
    used = {worker: buffer.on(worker) for worker in spec.layouts}
    ahead = next((worker for worker, part in used.items() if part in doubt.written), None)
    behind = next((worker for worker, part in used.items() if part not in doubt.written), None)
    if ahead is not None and behind is not None:
        raise UsageError(
            f"{op_of(site)}: only some copies of a replicated tensor have been written: "
            f"{doubt.written[used[ahead]]} wrote the one on worker {ahead}, and nothing wrote the one "
            f"on worker {behind}. {_REMEDY}"
        )
    if cause := doubt.lent if ahead is None else doubt.written[used[ahead]]:
        compare = _Compare(f"the copies of a replicated tensor differ since {cause}. {_REMEDY}")
        tracked = Spec.ragged({worker: group.parts[part] for worker, part in used.items()})
        stream.submit(site, compare, (), (buffer, tracked))
        if len(used) == len(group.parts):
            _clear(stream, group)


class _Checksum(Primitive):
    def lower(self, worker: int, *operands: Region) -> Kernel:
        copy, out = operands
        kind, (bits, total), params = checksum(copy.layout)
        uses = [("input", READ, copy.viewed(bits.layout)), ("output", WRITE, out.viewed(total.layout))]
        return Kernel(kind, uses, params)


class _Compare(Composite):
    message: str

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        (copies,) = outputs
        workers = copies.spec.placement.workers
        own = plan.new("uint64", (len(workers),), Placement.even(workers, 0, len(workers)))
        plan.local(_Checksum(), copies, own)
        plan.local(self, plan.copied(own, Placement.replicated(workers)), copies)

    def lower(self, worker: int, *operands: Region) -> Kernel:
        sums, copy = operands
        # It claims to write the copy, so that its failure poisons that.
        uses = [("sums", READ, sums), ("x", READ | WRITE, copy.viewed(copy.layout.whole))]
        return Kernel("library", uses, {"function": "alike", "message": self.message})
