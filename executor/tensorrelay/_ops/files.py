"""Ops that move one worker's part of a tensor to or from a file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir.primitive import Kernel
from tensorrelay._ir.site import op_of
from tensorrelay._ops.bind import bind
from tensorrelay._ops.checkpoint_order import finish_writes, pending_writes
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Local
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import sources
from tensorrelay_workers.files.stored import StoredArray
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.region import Region

Task = Callable[[Any], Any]
"""A function of `tensorrelay_workers.files` that lacks only its tensor."""


class Access(Local):
    """An op of the kind `file`, or a `wait`, which only fails if its tensor has."""

    kind: str
    access: int

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return Kernel(self.kind, [("tensor", self.access, operands[0])])


@contextmanager
def prefixed(op: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{op}: {error}") from error.__cause__


def find(stream: Stream, op: str, source: Any) -> StoredArray | None:
    """None if the values are in this process."""
    listed = source if isinstance(source, list | tuple) else [source]
    if listed and all(map(sources.is_path, listed)):
        finish_writes(stream.client, listed)
    # Only the stored array can tell where an open Zarr array or a link in a folder leads.
    pending = pending_writes(stream.client)
    with prefixed(op):
        stored = sources.find(source)
    if stored is None or not (late := [pending[path] for path in stored.paths if path in pending]):
        return stored
    for commit in late:
        commit.result()
    with prefixed(op):
        return sources.find(source)


def shared_path(site: str, path: Any, kind: str) -> str:
    text = os.fsdecode(path) if sources.is_path(path) else ""
    if not text or "\0" in text or "://" in text:
        raise UsageError(f"{op_of(site)}: expected the path of {kind} that every node sees, got {path!r:.80}")
    try:
        return os.path.realpath(os.path.expanduser(text))
    except UnicodeError as error:
        raise UsageError(f"{op_of(site)}: {path!r:.80} is not a path: {error}") from None


def parts(x: Tensor) -> list[tuple[Tensor, Shape]]:
    """A dense view of each worker's part, with where that starts in the whole."""
    boxes = x._spec.boxes.items()
    return [
        (x._view("file", x._spec.shard(worker)), tuple(start for start, _ in box)) for worker, box in boxes
    ]


def submit(site: str, part: Tensor, access: int, task: Task | None, after: Any = ()) -> Token[Any]:
    """With no task, the op waits for the caller to resolve its external dependency with one."""
    args, externals = (None, (None,)) if task is None else (Plain(task), ())
    # The node is part of the site, as a file that only some nodes see is the likeliest failure.
    where = f"{site}, on node {part._stream.client.pool.infos[part._worker].node}"
    return bind(
        where, Access("file", access), part, scalars=args, after=after, externals=externals, may_wait=False
    ).token


def count_once(stream: Stream, tokens: Sequence[Token[Any]]) -> None:
    stream.table.when_ended(tokens, partial(absorb, stream, tokens))


def absorb(stream: Stream, tokens: Sequence[Token[Any]], reported: Failure | None = None) -> None:
    """One bad file or full disk fails several ops. Only `reported`, or else the first, has to be seen."""
    own = [token._failure for token in tokens if token._failure and token._failure.origin == token._id]
    for failure in own:
        if failure.origin != (reported or own[0]).origin:
            stream.table.unseen.see(failure)
