"""An executor as the array API's device, and the executors whose `with` blocks are open."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from tensorrelay._api import conversion
from tensorrelay._ir.site import here
from tensorrelay._ops import progress
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError

_open: list[Stream] = []
_open_here: ContextVar[tuple[Stream, ...]] = ContextVar("open_executors", default=())


@dataclass(frozen=True, slots=True, repr=False)
class Device:
    """All the workers of one executor. `x.device` gives it, and `device=` takes it."""

    _stream: Stream

    @property
    def id(self) -> int:
        """To a CuPy program, an executor is device 0."""
        return 0

    def synchronize(self) -> None:
        """Blocks until all work so far has ended, and raises the earliest failure that nobody has seen."""
        token = progress.synchronize(self._stream, here("synchronize"))
        conversion.warn_of_blocking(self._stream, "synchronize()", "`await ex.synchronize()`", 3)
        token.result()

    def use(self) -> Self:
        """As in CuPy. Only a `with` block makes another executor the current one."""
        if innermost() not in (None, self._stream):
            raise UsageError("use: the device is not that of the innermost executor. Write `with x.device:`")
        return self

    def __enter__(self) -> Self:
        """Within the block, new arrays go to this executor."""
        enter(self._stream)
        return self

    def __exit__(self, *exception: object) -> None:
        leave(self._stream)

    def __repr__(self) -> str:
        kinds = " and ".join(sorted({info.device for info in self._stream.pool.infos}))
        return f"<Device: an executor of {len(self._stream.workers)} {kinds} workers>"


def enter(stream: Stream) -> None:
    _open.append(stream)
    _open_here.set((*_open_here.get(), stream))


def leave(stream: Stream) -> None:
    """Ends its innermost block, as one may be open within another of the same executor."""
    own = [*_open_here.get()]
    for streams in _open, own:
        if stream in streams:
            del streams[len(streams) - 1 - streams[::-1].index(stream)]
    _open_here.set(tuple(each for each in own if each in _open))


def innermost() -> Stream | None:
    """Of this task or thread. One that has none, such as a thread that a block started, gets the latest."""
    own = [each for each in _open_here.get() if each in _open] or _open[-1:]
    return own[-1] if own else None
