"""Saving and restoring. Workers move the values, and the driver commits the manifest.

So a save to a folder that the nodes do not share fails at once, rather than on the day it is needed.
"""

import itertools
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import op_of
from tensorrelay._ops import checks, files, joins, placing
from tensorrelay._ops.bind import bind
from tensorrelay._ops.checkpoint_order import Commit, Ticket
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes import replicas
from tensorrelay._passes.capture import NO_FILES
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import manifest, shards
from tensorrelay_workers.files.arrays import write_error
from tensorrelay_workers.files.manifest import Entry, Form
from tensorrelay_workers.protocol.errors import OpError, UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.signature import READ, WRITE

logger = logging.getLogger("tensorrelay")


def save(stream: Stream, site: str, path: Any, tensors: Any, after: Any) -> Token[None]:
    stream.refuse_in_capture(site, NO_FILES)
    folder, after = _folder(site, path), checks.dependencies(stream, site, after)
    if not isinstance(tensors, Mapping):
        raise UsageError(f'save: expected a dict such as {{"name": tensor}}, got {type(tensors).__name__}')
    tensors = dict(tensors)
    forms = {name: _form(name, tensor) for name, tensor in tensors.items()}
    checks.require_usable(stream, site, [*tensors.values()])
    try:
        os.makedirs(folder, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise UsageError(
            f"save: a checkpoint is a folder, and {folder} cannot be one: {error.strerror}"
        ) from None
    except OSError as error:
        raise UsageError(f"save: {write_error(folder, error)}") from None
    try:
        manifest.check_renames(folder)
    except UsageError as error:
        raise UsageError(f"save: {error}") from error.__cause__

    save_id, numbers = uuid.uuid4().hex, itertools.count()
    writes: dict[str, list[Token[Any]]] = {name: [] for name in tensors}
    with stream.lock:
        stream.wait_for_capacity(stream.workers)
        with stream.client.withdrawing():
            checks.require_usable(stream, site, [*tensors.values()])
            for tensor in tensors.values():
                replicas.require_equal(stream, site, tensor._value)
            ops = [] if tensors else [joins.wait(stream, site, after)]
            for name, tensor in tensors.items():
                for part, _ in files.parts(tensor):
                    if writes[name] and forms[name].placement == "replicated":
                        # It writes nothing, but a copy that is poisoned or lost fails the save.
                        ops.append(bind(site, files.Access("wait", READ), part, may_wait=False).token)
                    else:
                        task = partial(shards.write, folder, manifest.file_name(save_id, next(numbers)), name)
                        ops.append(files.submit(site, part, READ, task, after))
                        writes[name].append(ops[-1])
            commit = stream.client.token(site, Commit)
            commit.save_id, commit.forms = save_id, forms
            _Saving(stream, commit, Ticket(stream.client, site, folder, commit), ops, writes)
    return commit


class _Saving:
    """Sees a save through, from its workers' writes to its commit. All of it runs under the lock."""

    def __init__(
        self,
        stream: Stream,
        commit: Commit,
        ticket: Ticket,
        ops: list[Token[Any]],
        writes: dict[str, list[Token[Any]]],
    ) -> None:
        self._stream = stream
        self._commit = commit
        self._ticket = ticket
        self._ops = ops
        self._writes = writes
        self._written = joins.wait(stream, commit._site, ops)
        commit._sources = [each._id for each in (*ops, *ticket.earlier)]
        stream.table.listen(self._written, self._fail_early)
        stream.table.listen(commit, self._stop)
        stream.table.listen(commit, self._report)
        stream.table.when_ended([*ops, self._written, *ticket.earlier], self._conclude)

    def _fail_early(self, written: Token[Any]) -> None:
        if written._failure is not None:
            self._stream.table.settle(self._commit, written._failure)

    def _stop(self, _: Token[Any]) -> None:
        for op in self._ops:
            self._stream.table.abort(op, Failure.cancelled(op._id, op._site))

    def _report(self, _: Token[Any]) -> None:
        """A cancellation is never raised, and a failure only once, so nothing else may tell of this save."""
        commit, closed = self._commit, self._stream.loop.closed
        if commit._failure is None or commit.withdrawn or (commit._waiters and not closed):
            return
        fate = (
            "may not have been committed" if commit._stands else "was abandoned, and left no new checkpoint"
        )
        cause = closed or " ".join(commit._failure.message.partition("\n\n")[0].split())
        logger.error("%s %s in %s: %s", commit._site, fate, self._ticket.folder, cause)

    def _conclude(self) -> None:
        commit, ticket = self._commit, self._ticket
        self._fail_early(self._written)
        if commit.done():
            files.absorb(self._stream, self._ops, commit._failure)
            ticket.finish(partial(manifest.remove, ticket.folder, commit.save_id.__eq__), lambda *_: None)
            return
        commit._stands = True
        entries = [
            Entry(name, form, tuple(write._outcome() for write in self._writes[name]))
            for name, form in commit.forms.items()
        ]
        ticket.finish(
            partial(manifest.commit, ticket.folder, commit.save_id, entries, ticket.saves), self._committed
        )

    def _committed(self, _: None, error: BaseException | None) -> None:
        commit = self._commit
        if isinstance(error, UsageError):
            error = UsageError(f"{error}. The driver and every node must share the folder")
        elif isinstance(error, OSError):
            error = UsageError(write_error(self._ticket.folder, error))
        self._stream.table.settle(commit, None if error is None else _failure(error, commit))


def restore(stream: Stream, site: str, path: Any) -> dict[str, Any]:
    stream.refuse_in_capture(site, NO_FILES)
    folder, ticket = _folder(site, path), None
    loads: list[Token[Any]] = []
    try:
        # The ticket comes first, so that another thread's save cannot remove what the manifest lists.
        with stream.lock, stream.client.withdrawing():
            ticket = Ticket(stream.client, site, folder)
            pending = ticket.pending()
        entries = {} if pending else _entries(folder)
        forms = pending.forms if pending else {name: entry.form for name, entry in entries.items()}
        tensors = {name: _blank(stream, form) for name, form in forms.items()}
        stream.wait_for_capacity(stream.workers)
        with stream.lock, stream.client.withdrawing():
            waiting = []
            for name, x in tensors.items():
                own = [
                    (name, files.submit(site, part, WRITE, None), corner) for part, corner in files.parts(x)
                ]
                tokens = [token for _, token, _ in own]
                files.count_once(stream, tokens)
                waiting += own
                loads += tokens
            if pending is None:
                _start(stream, folder, waiting, entries)
            else:
                for token in loads:
                    token._sources = (pending._id,)
                stream.table.when_ended(ticket.earlier, partial(_follow, stream, folder, waiting, pending))
            ticket.end_after(loads)
    except BaseException:
        if ticket is not None:
            with stream.lock:
                ticket.end_after(loads)
        raise
    return tensors


def _entries(folder: str) -> dict[str, Entry]:
    try:
        return {entry.name: entry for entry in manifest.read(folder)}
    except UsageError as error:
        raise type(error)(f"restore: {error}") from error.__cause__


_Gated = Sequence[tuple[str, Token[Any], tuple[int, ...]]]
"""For each op that waits to be told what to read: its tensor's name, its token and its shard's corner."""


def _start(stream: Stream, folder: str, waiting: _Gated, entries: Mapping[str, Entry]) -> None:
    for name, token, corner in waiting:
        stream.table.resolve(token, 0, Plain(partial(shards.read, folder, entries[name], corner)))


def _follow(stream: Stream, folder: str, waiting: _Gated, save: Commit) -> None:
    """The handles were made for what a save was to write. If it failed, the last checkpoint may fit them."""

    def found(entries: dict[str, Entry], error: BaseException | None) -> None:
        if error is None and {name: entry.form for name, entry in entries.items()} == save.forms:
            _start(stream, folder, waiting, entries)
            return
        for _, token, _ in waiting:
            cause = error or UsageError(f"another program has replaced the checkpoint in {folder}")
            stream.table.resolve(token, 0, save._failure or _failure(cause, waiting[0][1]))

    stream.loop.host.background("transfer", partial(_entries, folder), stream.loop.locked(found))


def _failure(error: BaseException, token: Token[Any]) -> Failure:
    return Failure(token._id, OpError, f"{error}\n  in {token._site}")


def _folder(site: str, path: Any) -> str:
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text or "://" in text:
        raise UsageError(
            f"{op_of(site)}: expected the path of a folder that every node sees, got {path!r:.80}"
        )
    try:
        return os.path.realpath(os.path.expanduser(text))
    except UnicodeError as error:
        raise UsageError(f"{op_of(site)}: {path!r:.80} is not a path: {error}") from None


def _form(name: Any, x: Any) -> Form:
    if not isinstance(name, str):
        raise UsageError(f"save: a name must be a str, got {name!r:.80}")
    spec = checks.tensor("save", repr(name), x)._spec
    dtype, axis = str(spec.dtype), spec.placement.axis
    if not spec.is_sharded:
        return Form(dtype, x.shape, "dense", worker=x._worker)
    if axis is None:
        return Form(dtype, x.shape, "replicated")
    return Form(dtype, x.shape, "split", axis=axis, halo=placing.halo_of(x))


def _blank(stream: Stream, form: Form) -> Tensor:
    placement = Placement.on(form.worker % len(stream.workers))
    if form.placement != "dense":
        placement = placing.spread(
            stream, "restore", form.shape, form.axis if form.placement == "split" else None
        )
    return placing.fresh(stream, "restore", form.dtype, form.shape, placement, form.halo)
