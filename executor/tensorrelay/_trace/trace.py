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

from tensorrelay._core.driver import Driver
from tensorrelay._core.token import Token
from tensorrelay._ops import files
from tensorrelay._trace import chrome, summary
from tensorrelay._trace.track import Track
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.questions import MAX_SLICES, Question

PATIENCE = 30.0
"""Seconds for which a worker's timeline is waited for."""
HURRIED_PATIENCE = 3.0
"""The same when the block ends on an exception."""

_START = (Control.ASK, 0, Question.START_TRACE, None)


class _Submitted(dict[int, tuple[str, float]]):
    """It stops growing some time after the timelines do, so that a long trace cannot exhaust memory."""

    limit = 0

    def __setitem__(self, op_id: int, entry: tuple[str, float]) -> None:
        if len(self) < self.limit:
            dict.__setitem__(self, op_id, entry)


class Trace:
    """`with ex.trace(path) as trace:` writes a timeline of the block. `async with` does not block a loop."""

    def __init__(self, driver: Driver, site: str, path: Any) -> None:
        """Internal."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"trace: needs the path of a file, got {path!r:.80}")
        self.summary = ""
        """Where the time went, once the block has ended."""
        self._driver, self._site, self._path = driver, site, Path(path).absolute()
        self._began = 0.0
        self._origins: list[int] = []

    def __enter__(self) -> Self:
        driver = self._driver
        driver.refuse_in_capture(self._site)
        self._write("a", "")  # So that a bad path shows before the run, not after it.
        with driver.lock:
            driver.check(self._site, 0, ())
            if driver.traced is not None:
                raise UsageError("trace: this executor is being traced already. End that block first")
            self._began, self._origins = time.monotonic(), [lane.origin for lane in driver.lanes]
            driver.traced = traced = _Submitted(
                (op_id, (token._site, self._began)) for op_id, token in driver.unsettled.items()
            )
            traced.limit = 2 * MAX_SLICES * len(driver.lanes)
            for lane in driver.lanes:
                lane.controls.append(_START)
            driver.wake()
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
        driver = self._driver
        with driver.lock:
            if driver.closed:
                return Token.finished(driver, self._site)
            driver.fusion.flush()
            token: Token[None] = driver.token(self._site)
            earlier = [] if any(driver.outside.values()) else [*driver.unsettled.values()][:-1]
            files.when_ended(driver, earlier, lambda: driver.settle(token, None))
            return token

    def _finish(self, patience: float, raised: BaseException | None) -> None:
        driver, asked = self._driver, time.monotonic()
        with driver.lock:
            submitted, driver.traced = driver.traced or {}, None
            unfinished = sum(token._lane is not None for token in driver.unsettled.values())
            lost = {lane.index for lane in driver.lanes if lane.origin not in self._origins}
            for lane in driver.lanes:
                # A worker that is still starting is not asked, and would trace for the rest of its life.
                if lane.peer is None:
                    lane.controls = [control for control in lane.controls if control != _START]
        timelines = driver.questions.ask(Question.END_TRACE, patience)
        window = self._began, asked, time.monotonic()
        mailed = {addressee for timeline in timelines.values() for addressee, *_ in timeline.sent}
        tracks = [
            Track(driver.crew.infos[lane.index], timeline, submitted, mailed, *window)
            for lane, timeline in timelines.items()
        ]
        self.summary = summary.of(tracks, len(driver.lanes), asked - self._began, lost, unfinished)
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
