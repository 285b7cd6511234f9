"""The path that each set of GPU workers takes to one another. Their first collective opens and proves it."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.communicator import HOST, IPC, NCCL, Communicator, PathError
from tensorrelay_workers.engine.op import Job
from tensorrelay_workers.runtime.meeting import Meeting

ATTEMPTS = 4
"""Of a collective to have all of its ranks commit. After that it goes through the host, which needs none."""
MAX_COMMUNICATORS = 32
"""Each holds memory on the card."""

OPENING = "they are still opening a direct path"

_OPEN, _USE = "open", "use"


class Seat(NamedTuple):
    node: str = ""
    refusal: str = ""
    """Why NCCL may not carry this worker's data to another node."""


@dataclass(eq=False)
class Path:
    name: str = HOST
    why: str = OPENING
    communicator: Communicator | None = None
    is_dropped: bool = False
    sent_bytes: int = 0
    retired: list[Communicator] = field(default_factory=list)
    """Those of the paths before it, whose memory peers may have mapped until they have opened this one."""

    def drop(self) -> None:
        self.is_dropped = True
        if self.communicator is not None:
            self.communicator.abort()

    @property
    def is_sound(self) -> bool:
        return not (self.is_dropped or (self.communicator is not None and self.communicator.is_aborted))

    @contextmanager
    def dropped_on_failure(self) -> Iterator[None]:
        """A rank that is broken off leaves no device waiting, and its peers' ranks are broken off too."""
        try:
            yield
        except BaseException:
            self.drop()
            raise


class Paths:
    def __init__(self, backend: Backend, seat: Seat) -> None:
        self._backend = backend
        self._seat = seat
        self._paths: dict[tuple[int, ...], Path] = {}

    def describe(self) -> list[dict[str, Any]]:
        """For `tensorrelay status`. Any thread may ask."""
        return [
            {"workers": [*workers], "path": path.name, "why": path.why, "sent_bytes": path.sent_bytes}
            for workers, path in sorted(self._paths.copy().items())
            if path.is_sound
        ]

    def forget(self, worker: int) -> None:
        """That worker has died, or has been replaced."""
        for workers, path in self._paths.items():
            if worker in workers:
                path.drop()

    def convene(self, meeting: Meeting) -> Generator[Job | None, None, Path | None]:
        """Ends once all ranks have started. They all get a path, on which they must issue before they next
        step aside, or they all get None and go through the host."""
        workers = meeting.workers
        if not self._backend.is_idle():
            yield from meeting.mover.fence()
        yield from meeting.gather(None)
        for _ in range(ATTEMPTS):
            # The leader's view counts.
            path = self._paths.get(workers)
            own = _OPEN if path is None or not path.is_sound else HOST if path.name == HOST else _USE
            if (verdict := (yield from meeting.announce(own))) == HOST:
                break
            if verdict == _OPEN:
                with (path := self._replace(workers)).dropped_on_failure():
                    yield from self._open(meeting, path)
                continue
            is_committed = yield from meeting.commit(lambda: self._is_usable(workers))
            if is_committed:
                return self._paths[workers]
            if is_committed is False and path is not None:
                path.drop()
        return None

    def _is_usable(self, workers: tuple[int, ...]) -> bool:
        path = self._paths.get(workers)
        return path is not None and path.is_sound and path.communicator is not None

    def _replace(self, workers: tuple[int, ...]) -> Path:
        old, new = self._paths.get(workers, Path()), Path()
        old.drop()
        new.retired = [*old.retired, *filter(None, [old.communicator])]
        self._paths[workers] = new
        return new

    def _open(self, meeting: Meeting, path: Path) -> Generator[Job | None, None, None]:
        def close() -> None:
            for each in path.retired:
                each.close()

        def create() -> bytes:
            close()
            path.communicator = self._backend.communicator(name, meeting.rank, len(meeting.workers))
            if path.is_dropped:
                path.drop()
            return path.communicator.greeting

        def connect() -> None:
            assert path.communicator is not None
            path.retired.clear()
            path.communicator.connect(greetings)

        held = sum(each.is_sound and each.name != HOST for each in self._paths.values())
        seats = yield from meeting.share((self._backend.card(), *self._seat, held))
        name, why = _choose(seats)
        if name != HOST:
            # The time limit must not run while a peer is busy with something else. Nothing is made before
            # that is sure, since a communicator holds memory until its successor has been opened.
            if not (yield from meeting.commit(lambda: True)):
                path.drop()
                return
            try:
                with meeting.alone():
                    greetings = yield from _all_do(meeting, create)
                yield from _all_do(meeting, connect)
            except PathError as error:
                if path.communicator is not None:
                    path.communicator.abort()
                    path.retired.append(path.communicator)
                    path.communicator = None
                if name == IPC:  # Its slots would otherwise stay for as long as the workers live.
                    with suppress(PathError):
                        yield from _all_do(meeting, close)
                        yield path.retired.clear
                name, why = HOST, f"{'CUDA IPC' if name == IPC else 'NCCL'} failed on {error}"
        path.name, path.why = name, why


def _choose(seats: Sequence[Sequence[Any]]) -> tuple[str, str]:
    cards, nodes, refusals, held = zip(*seats, strict=True)
    if max(held) >= MAX_COMMUNICATORS:
        return HOST, f"one of them has {MAX_COMMUNICATORS} communicators already"
    if len({*cards}) == 1:
        return IPC, "they share a card"
    if len({*cards}) < len(cards):
        # NCCL would need a communicator for each pair, and several that run at once can deadlock.
        if len({*nodes}) == 1:
            return IPC, "only some of them share a card, and all are on one node"
        return HOST, "they are on several nodes, and NCCL takes only one worker of each card"
    if len({*nodes}) > 1 and any(refusals):
        return HOST, max(refusals)
    return NCCL, "each has its own card"


def _all_do(meeting: Meeting, work: Callable[[], Any]) -> Generator[Job | None, None, list[Any]]:
    """Does it off the loop, and gives every rank's result. If one raises PathError, all do."""
    outcome: list[Any] = [None, None]

    def job() -> None:
        try:
            outcome[0] = work()
        except PathError as error:
            outcome[1] = f"worker {meeting.workers[meeting.rank]}: {error}"

    yield job
    results, errors = zip(*(yield from meeting.share(outcome)), strict=True)
    if any(errors):
        # A rank that has failed makes the others run out of time.
        raise PathError(min(filter(None, errors), key=lambda error: error.endswith("in time")))
    return [*results]
