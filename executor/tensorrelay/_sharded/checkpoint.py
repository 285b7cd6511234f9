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

from tensorrelay._arrays import library
from tensorrelay._core.capture import NO_FILES
from tensorrelay._core.driver import Driver
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, files, joins
from tensorrelay._sharded import placing
from tensorrelay._sharded.align import require_equal
from tensorrelay._sharded.checkpoint_order import Commit, Turn
from tensorrelay._sharded.files import corners
from tensorrelay._sharded.placing import Tensor
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.files import manifest, shards
from tensorrelay_workers.files.arrays import write_error
from tensorrelay_workers.files.manifest import Entry, Form
from tensorrelay_workers.protocol.errors import OpError, UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.signature import READ, WRITE

logger = logging.getLogger("tensorrelay")


def save(driver: Driver, site: str, path: Any, tensors: Any, after: Any) -> Token[None]:
    driver.refuse_in_capture(site, NO_FILES)
    folder, after = _folder(site, path), driver.dependencies(site, after)
    if not isinstance(tensors, Mapping):
        raise UsageError(f'save: expected a dict such as {{"name": tensor}}, got {type(tensors).__name__}')
    tensors = dict(tensors)
    forms = {name: _form(name, tensor) for name, tensor in tensors.items()}
    handles = [part for tensor in tensors.values() for part in _sharded(tensor)._shards]
    driver.check(site, 0, ())
    for handle in handles:
        driver.check(site, handle.worker, (handle,))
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
    with driver.lock, driver.turn(site, *handles):
        for tensor in tensors.values():
            require_equal(site, _sharded(tensor))
        ops = [] if tensors else [joins.wait(driver, site, after)]
        for name, tensor in tensors.items():
            for part in _sharded(tensor)._shards:
                if writes[name] and forms[name].placement == "replicated":
                    # It writes nothing, but a replica that is spoiled or lost fails the save.
                    signature = checks.signature("wait", [("replica", READ, part._layout)])
                    ops.append(driver.submit(site, None, signature, (part,), may_wait=False))
                else:
                    task = partial(shards.write, folder, manifest.file_name(save_id, next(numbers)), name)
                    ops.append(files.submit(site, part, READ, task, after))
                    writes[name].append(ops[-1])
        commit = Commit(driver, site, save_id, forms)
        _Saving(commit, Turn(driver, site, folder, commit), ops, writes)
    return commit


class _Saving:
    """Sees a save through, from its workers' writes to its commit. All of it runs under the lock."""

    def __init__(
        self, commit: Commit, turn: Turn, ops: list[Token[Any]], writes: dict[str, list[Token[Any]]]
    ) -> None:
        self._driver = driver = commit._driver
        self._commit = commit
        self._turn = turn
        self._ops = ops
        self._writes = writes
        self._written = joins.wait(driver, commit._site, ops)
        commit._sources = [each._id for each in (*ops, *turn.earlier)]
        driver.listen(self._written, self._fail_early)
        driver.listen(commit, self._stop)
        driver.listen(commit, self._report)
        files.when_ended(driver, [*ops, self._written, *turn.earlier], self._conclude)

    def _fail_early(self, written: Token[Any]) -> None:
        if written._failure is not None:
            self._driver.settle(self._commit, written._failure)

    def _stop(self, _: Token[Any]) -> None:
        for op in self._ops:
            self._driver.abort(op, Failure.cancelled(op._id, op._site))

    def _report(self, _: Token[Any]) -> None:
        """A cancellation is never raised, and a failure only once, so nothing else may tell of this save."""
        commit, closed = self._commit, self._driver.closed
        if commit._failure is None or commit.withdrawn or (commit._waiters and not closed):
            return
        fate = "may not have been committed" if commit._whole else "was abandoned, and left no new checkpoint"
        cause = closed or " ".join(commit._failure.message.partition("\n\n")[0].split())
        logger.error("%s %s in %s: %s", commit._site, fate, self._turn.folder, cause)

    def _conclude(self) -> None:
        commit, turn = self._commit, self._turn
        self._fail_early(self._written)
        if commit.done():
            files.absorb(self._driver, self._ops, commit._failure)
            turn.finish(partial(manifest.remove, turn.folder, commit.save_id.__eq__), lambda *_: None)
            return
        commit._whole = True
        entries = [
            Entry(name, form, tuple(write._outcome() for write in self._writes[name]))
            for name, form in commit.forms.items()
        ]
        turn.finish(
            partial(manifest.commit, turn.folder, commit.save_id, entries, turn.saves), self._committed
        )

    def _committed(self, _: None, error: BaseException | None) -> None:
        commit = self._commit
        if isinstance(error, UsageError):
            error = UsageError(f"{error}. The driver and every node must share the folder")
        elif isinstance(error, OSError):
            error = UsageError(write_error(self._turn.folder, error))
        self._driver.settle(commit, None if error is None else _failure(error, commit))


def restore(driver: Driver, site: str, path: Any) -> dict[str, Any]:
    driver.refuse_in_capture(site, NO_FILES)
    folder, turn = _folder(site, path), None
    loads: list[Token[Any]] = []
    try:
        # The turn comes first, so that another thread's save cannot remove what the manifest lists.
        with driver.lock, driver.turn(site):
            turn = Turn(driver, site, folder)
            pending = turn.pending()
        entries = {} if pending else _entries(folder)
        forms = pending.forms if pending else {name: entry.form for name, entry in entries.items()}
        tensors = {name: _blank(driver, site, form) for name, form in forms.items()}
        parts = {name: _sharded(tensor) for name, tensor in tensors.items()}
        with driver.lock, driver.turn(site, *(shard for x in parts.values() for shard in x._shards)):
            gated = []
            for name, x in parts.items():
                tokens = [files.submit(site, shard, WRITE, None) for shard in x._shards]
                files.when_ended(driver, tokens, partial(files.absorb, driver, tokens))
                gated += [(name, *pair) for pair in zip(tokens, corners(x), strict=True)]
                loads += tokens
            if pending is None:
                _start(driver, folder, gated, entries)
            else:
                for token in loads:
                    token._sources = (pending._id,)
                files.when_ended(driver, turn.earlier, partial(_follow, driver, folder, gated, pending))
            turn.end_after(loads)
    except BaseException:
        if turn is not None:
            with driver.lock:
                turn.end_after(loads)
        raise
    return tensors


def _entries(folder: str) -> dict[str, Entry]:
    try:
        return {entry.name: entry for entry in manifest.read(folder)}
    except UsageError as error:
        raise type(error)(f"restore: {error}") from error.__cause__


_Gated = Sequence[tuple[str, Token[Any], tuple[int, ...]]]
"""For each op that waits to be told what to read: its tensor's name, its token and its shard's corner."""


def _start(driver: Driver, folder: str, gated: _Gated, entries: Mapping[str, Entry]) -> None:
    for name, token, corner in gated:
        driver.open(token, 0, Plain(partial(shards.read, folder, entries[name], corner)))


def _follow(driver: Driver, folder: str, gated: _Gated, save: Commit) -> None:
    """The handles were made for what a save was to write. If it failed, the last checkpoint may fit them."""

    def found(entries: dict[str, Entry], error: BaseException | None) -> None:
        if error is None and {name: entry.form for name, entry in entries.items()} == save.forms:
            _start(driver, folder, gated, entries)
            return
        for _, token, _ in gated:
            cause = error or UsageError(f"another program has replaced the checkpoint in {folder}")
            driver.open(token, 0, save._failure or _failure(cause, gated[0][1]))

    driver.transport.host.background("transfer", partial(_entries, folder), driver.locked(found))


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
    if not isinstance(x, ShardedTensor):
        x = checks.tensor("save", repr(name), x)
        return Form(x.dtype.name, x.shape, "dense", worker=x.worker)
    if x.axis is None:
        return Form(x.dtype.name, x.shape, "replicated")
    return Form(x.dtype.name, x.shape, "split", axis=x.axis, halo=x._margins.halo.width if x._margins else 0)


def _blank(driver: Driver, site: str, form: Form) -> Tensor:
    if form.placement == "dense":
        return library.blank(driver, site, form.worker % len(driver.lanes), form.dtype, form.shape)
    layout = placing.spread(driver, "restore", form.shape, form.axis if form.placement == "split" else None)
    return placing.blank(driver, site, form.dtype, form.shape, *layout, form.halo)


def _sharded(x: Tensor) -> ShardedTensor:
    return ShardedTensor([x], None) if isinstance(x, DenseTensor) else x
