"""An executor as the array API's device, and the executors whose `with` blocks are open."""

from contextvars import ContextVar
from dataclasses import dataclass

from tensorrelay._passes.stream import Stream

_open: list[Stream] = []
_open_here: ContextVar[tuple[Stream, ...]] = ContextVar("open_executors", default=())


@dataclass(frozen=True, slots=True, repr=False)
class Device:
    """All the workers of one executor. `x.device` gives it, and `device=` takes it."""

    _stream: Stream

    def __repr__(self) -> str:
        kinds = " and ".join(sorted({info.device for info in self._stream.pool.infos}))
        return f"<Device: an executor of {len(self._stream.workers)} {kinds} workers>"


def enter(stream: Stream) -> None:
    _open.append(stream)
    _open_here.set((*_open_here.get(), stream))


def leave(stream: Stream) -> None:
    if stream in _open:
        _open.remove(stream)
    _open_here.set(tuple(each for each in _open_here.get() if each in _open))


def innermost() -> Stream | None:
    """Of this task or thread. One that has none, such as a thread that a block started, gets the latest."""
    own = [each for each in _open_here.get() if each in _open] or _open[-1:]
    return own[-1] if own else None
