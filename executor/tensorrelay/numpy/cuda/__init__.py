"""The part of `cupy.cuda` that has a meaning here. The current executor is the one device.

Its ops keep the program's order, which is all that any use of streams and events could ask for. So a stream
is the same as any other, and waiting for one waits for all work.
"""

import sys
import time
from typing import Any, ClassVar, NoReturn, Self

from tensorrelay._api import devices
from tensorrelay.numpy._base import stream_of
from tensorrelay.numpy._missing import missing
from tensorrelay.numpy.cuda import runtime
from tensorrelay_workers.protocol.errors import UsageError

__all__ = [
    "Device", "Event", "Stream", "get_current_stream", "get_device_id", "get_elapsed_time", "is_available",
    "runtime",
]  # fmt: skip


def Device(device: Any = None) -> devices.Device:
    if isinstance(device, devices.Device):
        return device
    runtime.setDevice(device or 0)
    return devices.Device(stream_of())


get_device_id = runtime.getDevice


def is_available() -> bool:
    """There is always an executor to be had, on CPUs if not on GPUs."""
    return True


class Event:
    """`record` blocks until all work so far has ended, and then reads this process's clock."""

    def __init__(self, block: bool = False, disable_timing: bool = False, interprocess: bool = False) -> None:
        self._is_timed = not disable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._is_timed:
            runtime.deviceSynchronize()
            self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        if not self._is_timed:
            runtime.deviceSynchronize()

    @property
    def done(self) -> bool:
        """It blocks until that is so."""
        self.synchronize()
        return True


def get_elapsed_time(start_event: Event, end_event: Event) -> float:
    """In milliseconds."""
    if start_event._seconds is None or end_event._seconds is None:
        raise UsageError("get_elapsed_time: both events must have been recorded, and without disable_timing")
    return (end_event._seconds - start_event._seconds) * 1e3


class Stream:
    null: ClassVar["Stream"]
    ptds: ClassVar["Stream"]

    def __init__(
        self, null: bool = False, non_blocking: bool = False, ptds: bool = False, priority: Any = None
    ) -> None:
        pass

    def synchronize(self) -> None:
        runtime.deviceSynchronize()

    @property
    def done(self) -> bool:
        """It blocks until that is so."""
        self.synchronize()
        return True

    def record(self, event: Event | None = None) -> Event:
        event = event or Event(disable_timing=True)
        event.record()
        return event

    def wait_event(self, event: Event) -> None:
        """Later ops come after it anyway."""

    def use(self) -> Self:
        return self

    __enter__ = use

    def __exit__(self, *exception: object) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        raise missing("cuda.Stream", name)


Stream.null = Stream.ptds = Stream()


def get_current_stream(device_id: int = -1) -> Stream:
    return Stream.null


stream = device = sys.modules[__name__]
"""CuPy has these names in two modules of its own too, as in `cuda.stream.Stream`."""


def __getattr__(name: str) -> NoReturn:
    raise missing("cuda", name)
