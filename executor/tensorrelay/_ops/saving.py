"""Sees a checkpoint or a file through, from its workers' writes to its commit."""

import logging
from collections.abc import Callable
from typing import Any

from tensorrelay._client.token import Token
from tensorrelay._ops import files, joins
from tensorrelay._ops.checkpoint_order import Commit, Ticket
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.files.errors import write_error
from tensorrelay_workers.protocol.errors import OpError, UsageError
from tensorrelay_workers.protocol.failure import Failure

logger = logging.getLogger("tensorrelay")


class Saving:
    """It runs under the lock, but for `publish` and `discard`, one of which ends it on another thread."""

    def __init__(
        self,
        stream: Stream,
        commit: Commit,
        ticket: Ticket,
        ops: list[Token[Any]],
        kind: str,
        publish: Callable[[], None],
        discard: Callable[[], None],
    ) -> None:
        self._stream = stream
        self._commit = commit
        self._ticket = ticket
        self._ops = ops
        self._kind = kind
        self._publish = publish
        self._discard = discard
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
            "may not have been committed"
            if commit._stands
            else f"was abandoned, and left no new {self._kind}"
        )
        cause = closed or " ".join(commit._failure.message.partition("\n\n")[0].split())
        logger.error("%s %s in %s: %s", commit._site, fate, self._ticket.folder, cause)

    def _conclude(self) -> None:
        commit, ticket = self._commit, self._ticket
        self._fail_early(self._written)
        if commit.done():
            files.absorb(self._stream, self._ops, commit._failure)
            ticket.finish(self._discard, lambda *_: None)
            return
        commit._stands = True
        ticket.finish(self._publish, self._committed)

    def _committed(self, _: None, error: BaseException | None) -> None:
        commit = self._commit
        if isinstance(error, OSError):
            error = UsageError(write_error(self._ticket.folder, error))
        self._stream.table.settle(commit, None if error is None else failure_of(error, commit))


def failure_of(error: BaseException, token: Token[Any]) -> Failure:
    return Failure(token._id, OpError, f"{error}\n  in {token._site}")
