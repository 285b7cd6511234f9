"""Keeps an executor's saves and restores of one folder in program order. No worker can: they span workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorrelay._core.driver import Driver
from tensorrelay._core.token import Token
from tensorrelay._ops import files
from tensorrelay_workers.files.manifest import Form
from tensorrelay_workers.protocol.host import Then

_LINES: dict[tuple[Driver, str], list["Turn"]] = {}
"""The turns that have not ended. Closing a driver settles every token, and so empties its lines."""


class Commit(Token[None]):
    """A save's token. Once it is `_whole` its manifest is being written, and it is too late to cancel."""

    def __init__(self, driver: Driver, site: str, save_id: str, forms: dict[str, Form]) -> None:
        super().__init__(driver, driver.token(site)._id, None, site, 0)
        driver.unsettled[self._id] = self
        self.save_id = save_id
        self.forms = forms
        self.withdrawn = False
        """Whether its own `cancel` has stopped it."""

    def cancel(self) -> bool:
        with self._driver.lock:
            if self._whole or self._done:
                return not self._done
            self.withdrawn = True
            return super().cancel()


class Turn:
    """A place in a folder's line, taken under the lock. It ends only after `earlier` has."""

    def __init__(self, driver: Driver, site: str, folder: str, commit: Commit | None = None) -> None:
        self.folder = folder
        self._driver = driver
        self._commit = commit
        self._over = driver.token(site)
        self._over._sources = () if commit is None else (commit._id,)
        self._over._saves = commit is not None
        self._line = _LINES.setdefault((driver, folder), [])
        self.earlier = [turn._over for turn in self._line[-1:]]
        driver.listen(self._over, self._leave)
        self._line.append(self)

    def pending(self) -> Commit | None:
        """The latest save that may yet commit."""
        commits = (turn._commit for turn in reversed(self._line))
        return next((commit for commit in commits if commit is not None and not commit.done()), None)

    def saves(self) -> set[str]:
        """Those whose files are not to be removed. Any thread may ask."""
        with self._driver.lock:
            return {turn._commit.save_id for turn in self._line if turn._commit is not None}

    def finish(self, work: Callable[[], Any], then: Then) -> None:
        """Ends the turn with work on the disk, which the loop thread must not wait for."""

        def worked(result: Any, error: BaseException | None) -> None:
            then(result, error)
            self.end_after(())

        if not self._driver.closed:
            self._driver.transport.host.background("transfer", work, self._driver.locked(worked))

    def end_after(self, ops: Sequence[Token[Any]]) -> None:
        self._over._sources = [each._id for each in (*ops, *self.earlier)]
        files.when_ended(self._driver, [*ops, *self.earlier], partial(self._driver.settle, self._over, None))

    def _leave(self, _: Token[Any]) -> None:
        self._line[:] = [turn for turn in self._line if turn is not self]
        if not self._line:
            _LINES.pop((self._driver, self.folder), None)
