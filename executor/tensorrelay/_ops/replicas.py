"""Lets a replicated tensor be used as a whole only while its copies are equal.

If only some have been written, the call is refused. If all have, or a user's function has had one, the
workers compare checksums before the op, and poison the tensor if those differ. All of it runs under the lock.
"""

from collections.abc import Sequence

from tensorrelay._core import replicas
from tensorrelay._core.capture import Capture
from tensorrelay._core.handle import Buffer
from tensorrelay._core.replicas import Doubt, Replicas, View
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._ops import checks, collectives
from tensorrelay_workers.backends.reduction import checksum
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE

_REMEDY = "Write the whole tensor, or each shard alike, or spread one with ex.broadcast(tensor.shards, root)"


def require_equal(site: str, copies: Sequence[View]) -> None:
    """Before an op reads these as one tensor."""
    first, groups = copies[0][0], replicas.groups_of(copies)
    if (capture := first.driver.capture()) is not None:
        from_before = not capture.cleared.issuperset(groups) if groups else first.capture is not capture
        if from_before:
            capture.wholes.setdefault(tuple(copies), site)
    for group in groups:
        if doubt := group.current:
            _settle(site, group, doubt, [buffer for buffer, _ in copies])


def require_inputs_equal(capture: Capture) -> None:
    """Before a replay, and at the end of a capture for the sake of the next iteration."""
    for copies, site in [*capture.wholes.items()]:
        if copies[0][0].replicas:
            require_equal(site, copies)


def replayed(capture: Capture, written: Sequence[Buffer]) -> None:
    """Notes what a graph leaves of the copies that it writes."""
    for group in {group for buffer in written for group in buffer.replicas}:
        own = capture.doubts.get(group)
        if own is not None and group in capture.cleared:
            group.doubt = Doubt(dict(own.written))
        elif own is None or own or group.doubt:
            # With no doubt of its own, the graph is older than the user's hold on the copies.
            group.doubt.written |= {buffer: capture.site for buffer in written if buffer in group.parts}
            group.doubt.written |= own.written if own else {}


def _settle(site: str, group: Replicas, doubt: Doubt, used: Sequence[Buffer]) -> None:
    ahead = next((buffer for buffer in used if buffer in doubt.written), None)
    behind = next((buffer for buffer in used if buffer not in doubt.written), None)
    if ahead is not None and behind is not None:
        raise UsageError(
            f"{op_of(site)}: only some copies of a replicated tensor have been written: "
            f"{doubt.written[ahead]} wrote the one on worker {ahead.lane.index}, and nothing wrote the one "
            f"on worker {behind.lane.index}. {_REMEDY}"
        )
    cause = doubt.lent if ahead is None else doubt.written[ahead]
    if cause:
        before = dict(doubt.written)
        _compare(site, {buffer: group.parts[buffer] for buffer in used}, cause)
        doubt.written = before
        if len(used) == len(group.parts):
            group.clear()


def _compare(site: str, parts: dict[Buffer, Layout], cause: str) -> None:
    driver = next(iter(parts)).driver
    own, every = (
        [
            DenseTensor(driver.new_buffer(buffer.lane.index), Layout.dense("uint64", (size,)))
            for buffer in parts
        ]
        for size in (1, len(parts))
    )
    copies = [DenseTensor(buffer, layout.whole) for buffer, layout in parts.items()]
    for copy, layout, out in zip(copies, parts.values(), own, strict=True):
        driver.submit(site, None, checksum(layout).pack(), (copy, out), (out,), (), may_wait=False)
    collectives.all_gather(driver, site, every, own)
    message = f"the copies of a replicated tensor differ since {cause}. {_REMEDY}"
    for copy, sums in zip(copies, every, strict=True):
        # It claims to write the copy, so that its failure poisons that.
        operands = [("sums", READ, sums._layout), ("x", READ | WRITE, copy._layout)]
        signature = checks.signature("library", operands, (0, 1), function="alike", message=message)
        driver.submit(site, None, signature, (sums, copy), (copy,), (), may_wait=False)
