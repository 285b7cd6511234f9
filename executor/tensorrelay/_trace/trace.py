"""The scope of a trace."""

import errno
import json
import os
import time
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import anyio
import anyio.to_thread

from tensorrelay._client.client import START_TRACE
from tensorrelay._client.token import Token
from tensorrelay._passes.stream import Stream
from tensorrelay._trace import chrome, summary
from tensorrelay._trace.track import Track
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.questions import MAX_SLICES, Question

PATIENCE = 30.0
"""Seconds for which a worker's timeline is waited for."""
HURRIED_PATIENCE = 3.0
"""The same when the block ends on an exception."""


class _Submitted(dict[int, tuple[str, float]]):
    """It stops growing some time after the timelines do, so that a long trace cannot exhaust memory."""

    limit = 0

    def __setitem__(self, op_id: int, entry: tuple[str, float]) -> None:
        if len(self) < self.limit:
            dict.__setitem__(self, op_id, entry)


class Trace:
    """`with ex.trace(path) as trace:` writes a timeline of the block. `async with` does not block a loop."""

    def __init__(self, stream: Stream, site: str, path: Any) -> None:
        """Internal."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"trace: needs the path of a file, got {path!r:.80}")
        self.summary = ""
        """Where the time went, once the block has ended."""
        self._stream, self._site, self._path = stream, site, Path(path).absolute()
        self._began = 0.0
        self._incarnations: list[int] = []

    def __enter__(self) -> Self:
        client = self._stream.client
        self._stream.refuse_in_capture(self._site)
        self._write("a", "")  # So that a bad path shows before the run, not after it.
        with client.lock:
            client.require_open(self._site)
            if client.commands.traced is not None:
                raise UsageError("trace: this executor is being traced already. End that block first")
            self._began, self._incarnations = (
                time.monotonic(),
                [queue.incarnation for queue in client.pool.queues],
            )
            client.commands.traced = traced = _Submitted(
                (op_id, (token._site, self._began)) for op_id, token in client.table.unsettled.items()
            )
            traced.limit = 2 * MAX_SLICES * len(client.pool.queues)
            for queue in client.pool.queues:
                queue.controls.append(START_TRACE)
            client.loop.wake()
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        patience = HURRIED_PATIENCE
        try:
            if error is None:
                self._drained().result()
                patience = PATIENCE
        finally:
            self._finish(patience, error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        patience = HURRIED_PATIENCE
        try:
            if error is None:
                await self._drained()
                patience = PATIENCE
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self._finish, patience, error)

    def __str__(self) -> str:
        return self.summary

    def _drained(self) -> Token[None]:
        """Ends with the work so far, however that ends, unless some waits for an ObjectRef of the user's."""
        client = self._stream.client
        with client.lock:
            if client.loop.closed:
                return Token.finished(client, self._site)
            self._stream.fusion.flush()
            token: Token[None] = client.token(self._site)
            earlier = [] if any(client.table.outside.values()) else [*client.table.unsettled.values()][:-1]
            client.table.when_ended(earlier, lambda: client.table.settle(token, None))
            return token

    def _finish(self, patience: float, raised: BaseException | None) -> None:
        client, asked = self._stream.client, time.monotonic()
        with client.lock:
            submitted, client.commands.traced = client.commands.traced or {}, None
            unfinished = sum(len(token._waits_on()) for token in client.table.unsettled.values())
            lost = {
                queue.index for queue in client.pool.queues if queue.incarnation not in self._incarnations
            }
            for queue in client.pool.queues:
                # A worker that is still starting is not asked, and would trace for the rest of its life.
                if queue.peer is None:
                    queue.controls = [control for control in queue.controls if control != START_TRACE]
        timelines = client.pool.questions.ask(client.pool.queues, Question.END_TRACE, patience)
        window = self._began, asked, time.monotonic()
        addressed = {
            op_id for each in timelines.values() for op_id, *_, step in each.sent if isinstance(step, int)
        }
        tracks = [
            Track(client.pool.infos[queue.index], timeline, submitted, addressed, *window)
            for queue, timeline in timelines.items()
        ]
        self.summary = summary.of(tracks, len(client.pool.queues), asked - self._began, lost, unfinished)
        document = {"traceEvents": chrome.events(tracks), "metadata": {"summary": self.summary}}
        try:
            self._write("w", json.dumps(document, separators=(",", ":")))
        except UsageError as error:
            if raised is None:
                raise
            raised.add_note(str(error))

    def _write(self, mode: str, text: str) -> None:
        try:
            with self._path.open(mode) as file:
                file.write(text)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            if getattr(error, "errno", None) == errno.ENOSPC:
                cause = f"the disk is full ({cause})"
                if mode == "w" and self._path.is_file():
                    self._path.unlink()  # Perfetto cannot open a part of one.
            raise UsageError(f"trace: cannot write {self._path}: {cause}") from None
