"""A GPU that does as little as CUDA allows, as late as it allows.

Work waits in its stream until the host waits for it, or for something that was ordered after it. So whatever
relies on an order that it did not ask for meets stale or poisoned memory, every time.
"""

import bisect
import ctypes
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901
CAPTURE_IMPLICIT = 906
CAPTURE_UNJOINED = 904
CAPTURE_ISOLATION = 905
BLOCKED = -1
"""From work that waits for a peer, and is to be tried again."""
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
ALIGNMENT = 64

_GUARDED_ALLOCATIONS = 8192
"""A guard page costs a mapping, and a process has only so many."""
POISONED_BYTES = 1 << 20
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_running = threading.RLock()
"""The shim's state belongs to the process, so all its GPUs share one lock."""


Work = Callable[[], int | None]
"""Gives CUDA's number for its error, or nothing."""


class Capture:
    """What a stream has been given since it began to capture."""

    def __init__(self, mode: int) -> None:
        self.mode = mode
        self.thread = threading.get_ident()
        self.nodes: list[tuple[Work, str | None]] = []
        self.valid = True
        self.forks: list[Queue] = []
        """Streams that have been drawn in. What they are given is put off until it is joined."""


class Queue:
    """One stream's work."""

    def __init__(self, blocking: bool = False) -> None:
        self.blocking = blocking
        self.capture: Capture | None = None
        self.pending: deque[Work] = deque()
        self.finished = 0
        self.submitted = 0


Point = tuple[Queue, int]
"""A place in a stream: what an event records."""


class Spans:
    """Live allocations of one kind, each ending at a page that faults."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._live: dict[int, tuple[int, mmap.mmap]] = {}
        self.nbytes = 0

    def map(self, nbytes: int) -> int:
        nbytes = -(-nbytes // ALIGNMENT) * ALIGNMENT
        usable = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, usable + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + usable
        if len(self._live) < _GUARDED_ALLOCATIONS:
            _mprotect(end, mmap.PAGESIZE, 0)
        start = end - nbytes
        bisect.insort(self._starts, start)
        self._live[start] = nbytes, pages
        self.nbytes += nbytes
        return start

    def unmap(self, start: int) -> None:
        self._starts.remove(start)
        self.nbytes -= self._live.pop(start)[0]

    def size(self, start: int) -> int:
        return self._live[start][0]

    def holds(self, address: int, nbytes: int) -> bool:
        at = bisect.bisect_right(self._starts, address) - 1
        return at >= 0 and address + nbytes <= self._starts[at] + self._live[self._starts[at]][0]


class Gpu:
    def __init__(self, capacity: int = 8 << 30) -> None:
        self.lock = _running
        self.capacity = capacity
        self.has_pools = self.has_peer_access = True
        self.freed: deque[tuple[int, int]] = deque()
        """Plain allocations that have ended. Finalisers add to it, and so take no lock."""
        self._taken = 0
        self.device = Spans()
        self.card: str | None = None
        """For GPUs of one process that stand for different cards."""
        self.plain: set[int] = set()
        self.exported: dict[int, int] = {}
        self.imported: dict[int, int] = {}
        """The files under shared allocations. One that has been freed loses its permissions."""
        self.pinned = Spans()
        self.queues: dict[int, Queue] = {0: Queue()}
        self.error = 0
        """A sticky error: once set, no more work runs."""
        self.device_synchronisations = 0
        self.spinning_waits = 0
        self.launched: deque[str] = deque(maxlen=1000)
        """The names of the latest kernels and cuBLAS calls."""
        self.graph_launches = 0
        self.visible: list[str] | None = None
        """The cards of CUDA_VISIBLE_DEVICES, which CUDA reads once, at the first call that needs a device."""
        self.cards_used: set[str] = set()
        """Every card that was current on a thread as it made a call. One memory stands for them all."""
        self.captures: list[Queue] = []
        """The streams that are capturing."""

    def cards(self) -> list[str]:
        if self.visible is None:
            self.visible = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")
        return self.visible

    def uuid(self) -> bytes:
        return (self.card or min(self.cards_used)).encode()

    def is_live(self, address: int, nbytes: int) -> bool:
        """Whether the memory is still there, a peer's too."""
        return self.device.holds(address, nbytes) and not any(
            0 <= address - start < self.device.size(start) and not os.fstat(file).st_mode & 0o700
            for start, file in self.imported.items()
        )

    def new_stream(self, blocking: bool) -> int:
        with self.lock:
            # CUDA keeps the small numbers for its default streams.
            handle = 0x1000 + len(self.queues)
            self.queues[handle] = Queue(blocking)
            return handle

    def submit(self, stream: int, work: Work, name: str | None = None) -> None:
        with self.lock:
            if (capture := self.queues[stream].capture) is not None:
                capture.nodes.append((work, name))
                return
            if name is not None:
                self.launched.append(name)
            self.queues[stream].pending.append(work)
            self.queues[stream].submitted += 1

    def refusal(self, stream: int, *, capturable: bool) -> int:
        """CUDA's error for a call on a stream, or 0. A refused call invalidates the captures in its way."""
        if stream == 0:
            return self._poison(lambda queue: queue.blocking, CAPTURE_IMPLICIT)
        own = self.queues[stream]
        if own.capture is not None and not own.capture.valid:
            return CAPTURE_INVALIDATED
        return 0 if capturable else self._poison(lambda queue: queue is own, CAPTURE_UNSUPPORTED)

    def refusal_of_device_wait(self) -> int:
        return self._poison(lambda queue: True, CAPTURE_UNSUPPORTED)

    def refusal_of_unsafe_call(self) -> int:
        """For what CUDA calls potentially unsafe: allocating, freeing and waiting for other work."""
        thread = threading.get_ident()

        def forbids(queue: Queue) -> bool:
            mode = queue.capture.mode
            return mode == GLOBAL or (mode == THREAD_LOCAL and queue.capture.thread == thread)

        return self._poison(forbids, CAPTURE_UNSUPPORTED)

    def _poison(self, hit: Callable[[Queue], bool], status: int) -> int:
        if not self.captures:
            return 0
        with self.lock:
            poisoned = [queue for queue in self.captures if hit(queue)]
            for queue in poisoned:
                queue.capture.valid = False
        return status if poisoned else 0

    def refuse_library(self, name: str, stream: int) -> None:
        """CuPy itself does this, so the capture stays valid."""
        if self.queues[stream].capture is not None:
            raise NotImplementedError(f"calling {name} API during stream capture is currently unsupported")

    def point(self, stream: int) -> Point:
        return self.queues[stream], self.queues[stream].submitted

    def advance(self, point: Point) -> bool:
        """Says whether it has come to the point, or to an error."""
        queue, count = point
        with self.lock:
            while queue.finished < count and not self.error:
                if (status := queue.pending[0]()) == BLOCKED:
                    return False
                queue.pending.popleft()
                self.error = self.error or status or 0
                queue.finished += 1
        return True

    def reach(self, point: Point) -> None:
        while not self.advance(point):
            time.sleep(1e-4)

    def synchronise(self) -> None:
        self.device_synchronisations += 1
        for stream in list(self.queues):
            self.reach(self.point(stream))

    def room(self) -> int:
        with self.lock:
            while self.freed:
                address, nbytes = self.freed.popleft()
                self.synchronise()
                self.device.unmap(address)
                self.plain.remove(address)
                if (file := self.exported.pop(address, None)) is not None:
                    os.fchmod(file, 0)
                    os.close(file)
                self._taken -= nbytes
            return self.capacity - self._taken

    def reserve(self, nbytes: int) -> bool:
        """Takes some of the card's memory, or gives it back."""
        with self.lock:
            if is_possible := nbytes <= self.room():
                self._taken += nbytes
            return is_possible

    def map(self, nbytes: int) -> int:
        with self.lock:
            address = self.device.map(nbytes)
        # All ones are NaN in every float type. The rest of a large allocation stays untouched.
        ctypes.memset(address, 0xFF, min(nbytes, POISONED_BYTES))
        return address

    def allocate(self, nbytes: int) -> int | None:
        if not self.reserve(nbytes):
            return None
        self.plain.add(address := self.map(nbytes))
        return address
