"""Saving and restoring. Workers move the values, and the driver commits the manifest.

So a save to a folder that the nodes do not share fails at once, rather than on the day it is needed.
"""

import itertools
import os
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Placement
from tensorrelay._ops import checks, files, joins, placing
from tensorrelay._ops.bind import bind
from tensorrelay._ops.checkpoint_order import Commit, Ticket
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.saving import Saving, failure_of
from tensorrelay._passes import replicas
from tensorrelay._passes.capture import NO_FILES
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files import manifest, shards
from tensorrelay_workers.files.errors import write_error
from tensorrelay_workers.files.manifest import Entry, Form
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.signature import READ, WRITE


def save(stream: Stream, site: str, path: Any, tensors: Any, after: Any) -> Token[None]:
    stream.refuse_in_capture(site, NO_FILES)
    folder, after = files.shared_path(site, path, "a folder"), checks.dependencies(stream, site, after)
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
            ticket = Ticket(stream.client, site, folder, commit)
            discard = partial(manifest.remove, folder, save_id.__eq__)
            Saving(
                stream, commit, ticket, ops, "checkpoint", partial(_publish, ticket, commit, writes), discard
            )
    return commit


def _publish(ticket: Ticket, commit: Commit, writes: Mapping[str, list[Token[Any]]]) -> None:
    entries = [
        Entry(name, form, tuple(write._outcome() for write in writes[name]))
        for name, form in commit.forms.items()
    ]
    try:
        manifest.commit(ticket.folder, commit.save_id, entries, ticket.saves)
    except UsageError as error:
        raise UsageError(f"{error}. The driver and every node must share the folder") from error


def restore(stream: Stream, site: str, path: Any) -> dict[str, Any]:
    stream.refuse_in_capture(site, NO_FILES)
    folder, ticket = files.shared_path(site, path, "a folder"), None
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
            stream.table.resolve(token, 0, save._failure or failure_of(cause, waiting[0][1]))

    stream.loop.host.background("transfer", partial(_entries, folder), stream.loop.locked(found))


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
