"""Decides when to try for a connection, and remembers why there is none."""

from collections.abc import Callable

from tensorrelay_workers.comm.connection import Connection
from tensorrelay_workers.comm.sockets import describe
from tensorrelay_workers.protocol.host import Then

REDIAL_SECONDS = (0.1, 30.0)
"""The least and the most between two tries."""


class Dialler:
    """Only traffic makes it try, so an idle executor does not."""

    def __init__(
        self, now: Callable[[], float], connect: Callable[[Then], None], made: Callable[[Connection], None]
    ) -> None:
        self.refusal = ""
        """Why the last try failed, or the last connection broke."""
        self._now = now
        self._connect = connect
        self._made = made
        self._is_trying = False
        self._pause = 0.0
        self._failed_at = 0.0

    def dial(self) -> None:
        if not self._is_trying and self._now() >= self._failed_at + self._pause:
            self._is_trying = True
            self._connect(self._ended)

    def failed(self, why: str) -> None:
        (least, most), now = REDIAL_SECONDS, self._now()
        is_recent = now < self._failed_at + 2 * most
        self._pause = min(max(2 * self._pause, least), most) if is_recent else least
        self.refusal, self._failed_at = why, now

    def _ended(self, connection: Connection, error: BaseException | None) -> None:
        self._is_trying = False
        if error is None:
            self.refusal = ""
            self._made(connection)
        else:
            self.failed(describe(error))
