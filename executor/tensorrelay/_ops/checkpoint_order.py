"""Keeps an executor's writes and reads of one path in program order. No worker can: they span workers."""

import fnmatch
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from tensorrelay._client.client import Client
from tensorrelay._client.token import Token
from tensorrelay_workers.files.manifest import Form
from tensorrelay_workers.protocol.host import Then

_QUEUES: dict[tuple[Client, str], list["Ticket"]] = {}
"""The tickets that have not ended. Closing a client settles every token, and so empties its queues."""


class Commit(Token[None]):
    """A save's token. Once it `_stands`, its manifest is being written, and it is too late to cancel."""

    _owner: Client
    save_id: str
    forms: dict[str, Form]
    withdrawn = False
    """Whether its own `cancel` has stopped it."""

    def cancel(self) -> bool:
        with self._owner.lock:
            if self._stands or self._done:
                return not self._done
            self.withdrawn = True
            return super().cancel()


class Ticket:
    """A place in a folder's queue, taken under the lock. It ends only after `earlier` has."""

    def __init__(self, client: Client, site: str, folder: str, commit: Commit | None = None) -> None:
        self.folder = folder
        self._client = client
        self._commit = commit
        self._over: Token[None] = client.token(site)
        self._over._sources = () if commit is None else (commit._id,)
        self._over._saves = commit is not None
        self._queue = _QUEUES.setdefault((client, folder), [])
        self.earlier = [ticket._over for ticket in self._queue[-1:]]
        client.table.listen(self._over, self._leave)
        self._queue.append(self)

    def pending(self) -> Commit | None:
        """The latest save that may yet commit."""
        commits = (ticket._commit for ticket in reversed(self._queue))
        return next((commit for commit in commits if commit is not None and not commit.done()), None)

    def saves(self) -> set[str]:
        """Those whose files are not to be removed. Any thread may ask."""
        with self._client.lock:
            return {ticket._commit.save_id for ticket in self._queue if ticket._commit is not None}

    def finish(self, work: Callable[[], Any], then: Then) -> None:
        """Ends the ticket with work on the disk, which the loop thread must not wait for."""

        def worked(result: Any, error: BaseException | None) -> None:
            then(result, error)
            self.end_after(())

        if not (loop := self._client.loop).closed:
            loop.host.background("transfer", work, loop.locked(worked))

    def end_after(self, ops: Sequence[Token[Any]]) -> None:
        table = self._client.table
        self._over._sources = [each._id for each in (*ops, *self.earlier)]
        table.when_ended([*ops, *self.earlier], partial(table.settle, self._over, None))

    def _leave(self, _: Token[Any]) -> None:
        self._queue[:] = [ticket for ticket in self._queue if ticket is not self]
        if not self._queue:
            _QUEUES.pop((self._client, self.folder), None)


def pending_writes(client: Client) -> dict[str, Commit]:
    """The latest write under way at each path."""
    if not _QUEUES:
        return {}
    with client.lock:
        queues = [queue for (owner, _), queue in [*_QUEUES.items()] if owner is client and queue]
        return {queue[0].folder: commit for queue in queues if (commit := queue[0].pending())}


def finish_writes(client: Client, paths: Sequence[str | os.PathLike[str]]) -> None:
    """Blocks until what this executor is writing at or under these paths is there, for a load's shape."""
    for target, commit in pending_writes(client).items():
        holders = [target, *map(str, PurePath(target).parents)]
        for given in map(_resolved, paths):
            if given in holders or any(fnmatch.fnmatch(each, given) for each in holders):
                commit.result()


def finish_uses(path: str) -> None:
    """Blocks until no executor reads or writes a path, so that this process may write it."""
    target = _resolved(path)
    for (client, folder), queue in [*_QUEUES.items()]:
        if folder == target:
            with client.lock:
                last = queue[-1:]
            for ticket in last:
                ticket._over.result()


def _resolved(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(os.fsdecode(path).replace("\0", "")))
