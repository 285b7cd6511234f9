"""Writing a tensor as one .npy file or Zarr array. Workers write a draft, and the driver renames it."""

import math
import os
import uuid
from functools import partial
from typing import Any, cast

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import op_of
from tensorrelay._ops import checks, files, memory, placing
from tensorrelay._ops.bind import bind
from tensorrelay._ops.checkpoint_order import Commit, Ticket
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.saving import Saving
from tensorrelay._passes import replicas
from tensorrelay._passes.capture import NO_FILES
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import drafts
from tensorrelay_workers.files.drafts import Draft, NpyDraft, ZarrDraft
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import resized
from tensorrelay_workers.protocol.signature import READ

_SHORTEST_RUN = 4096
"""In bytes. A worker whose stretches of a .npy file would be shorter is given whole rows first."""


def write(stream: Stream, site: str, path: Any, x: Any, after: Any) -> Token[None]:
    op = op_of(site)
    stream.refuse_in_capture(site, NO_FILES)
    x, after = checks.tensor(op, "the second argument", x), checks.dependencies(stream, site, after)
    checks.require_usable(stream, site, [x])
    draft = _draft(site, path, x)
    try:
        with files.prefixed(op):
            draft.create()
        with stream.lock:
            stream.wait_for_capacity(stream.workers)
            with stream.client.withdrawing():
                checks.require_usable(stream, site, [x])
                replicas.require_equal(stream, site, x._value)
                ops = _submit(site, draft, x, after)
                commit = stream.client.token(site, Commit)
                commit.save_id, commit.forms = draft.save_id, {}
                ticket = Ticket(stream.client, site, draft.target, commit)
                Saving(
                    stream, commit, ticket, ops, "file", partial(draft.commit, ticket.saves), draft.discard
                )
    except BaseException:
        draft.discard()
        raise
    return commit


def _draft(site: str, path: Any, x: Tensor) -> Draft:
    op, target = op_of(site), files.shared_path(site, path, "a file")
    suffix, dtype = os.path.splitext(os.fsdecode(path).rstrip("/"))[1].lower(), str(x._spec.dtype)
    if suffix not in (".npy", ".zarr"):
        raise UsageError(f"{op}: the name must end in .npy or .zarr, got {os.fsdecode(path)!r:.200}")
    if x.dtype.kind not in "biufc" or x.dtype.isbuiltin != 1:
        raise UsageError(f"{op}: {suffix} has no {dtype}. Write x.astype('float32'), or keep it with ex.save")
    if suffix == ".npy":
        return NpyDraft(target, uuid.uuid4().hex, dtype, x.shape)
    placement = x._spec.placement
    chunks = drafts.chunks_for(x.shape, x.dtype.itemsize, placement.axis, len(placement.workers))
    return ZarrDraft(target, uuid.uuid4().hex, dtype, x.shape, chunks)


def _submit(site: str, draft: Draft, x: Tensor, after: Any) -> list[Token[Any]]:
    axis = x._spec.placement.axis
    if axis is None:
        (first, corner), *others = files.parts(x)
        # The others write nothing, but a copy that is poisoned or lost fails the write.
        waits = [bind(site, files.Access("wait", READ), part, may_wait=False).token for part, _ in others]
        return [files.submit(site, first, READ, partial(draft.write, corner), after), *waits]
    if isinstance(draft, ZarrDraft):
        return _by_chunks(site, draft, x, axis, after)
    run = math.prod(x.shape[axis:]) * x.dtype.itemsize // len(x._spec.placement.workers)
    if run < _SHORTEST_RUN < math.prod(x.shape[:axis]):
        longest = max(range(axis), key=x.shape.__getitem__)
        x = memory.copied(site, x, placing.spread(x._stream, op_of(site), x.shape, longest))
    return [files.submit(site, part, READ, partial(draft.write, at), after) for part, at in files.parts(x)]


def _by_chunks(site: str, draft: ZarrDraft, x: Tensor, axis: int, after: Any) -> list[Token[Any]]:
    """A chunk is written by the worker that has its start. Only those that straddle shards are moved."""
    ops, step, length = [], draft.chunks[axis], x.shape[axis]
    for part, corner in files.parts(x):
        stop = corner[axis] + part.shape[axis]
        first = min(-(-corner[axis] // step) * step, stop)
        last = stop if stop == length else max(first, stop // step * step)
        ops.append(
            files.submit(site, part, READ, partial(draft.write_span, corner, axis, first, last), after)
        )
        if last < stop:
            shared = cast(Any, x)[*[slice(None)] * axis, last : last + step]
            own = memory.copied(site, shared, Placement.on(part._worker))
            ops.append(
                files.submit(site, own, READ, partial(draft.write, resized(corner, axis, last)), after)
            )
    return ops
