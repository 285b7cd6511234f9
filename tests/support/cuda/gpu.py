"""A GPU that does as little as CUDA allows, as late as it allows.

Work waits in its stream until the host waits for it, or for something that was ordered after it. So whatever
relies on an order that it did not ask for meets stale or spoiled memory, every time.
"""

import bisect
import ctypes
import mmap
import threading
from collections import deque
from collections.abc import Callable

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
ALIGNMENT = 64

_GUARDED_ALLOCATIONS = 8192
"""A guard page costs a mapping, and a process has only so many."""
_SPOILED_BYTES = 1 << 20
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_running = threading.RLock()
"""The shim's state belongs to the process, so all its GPUs share one lock."""


class Queue:
    """One stream's work. An item gives CUDA's number for its error, or nothing."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], int | None]] = deque()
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

    def holds(self, address: int, nbytes: int) -> bool:
        at = bisect.bisect_right(self._starts, address) - 1
        return at >= 0 and address + nbytes <= self._starts[at] + self._live[self._starts[at]][0]


class Gpu:
    def __init__(self, capacity: int = 8 << 30) -> None:
        self.lock = _running
        self.capacity = capacity
        self.device = Spans()
        self.pinned = Spans()
        self.queues: dict[int, Queue] = {0: Queue()}
        self.error = 0
        """A sticky error: once set, no more work runs."""
        self.device_synchronisations = 0
        self.spinning_waits = 0
        self.launched: deque[str] = deque(maxlen=1000)
        """The names of the latest kernels and cuBLAS calls."""

    def new_stream(self) -> int:
        with self.lock:
            # CUDA keeps the small numbers for its default streams.
            handle = 0x1000 + len(self.queues)
            self.queues[handle] = Queue()
            return handle

    def submit(self, stream: int, work: Callable[[], int | None]) -> None:
        with self.lock:
            self.queues[stream].pending.append(work)
            self.queues[stream].submitted += 1

    def point(self, stream: int) -> Point:
        return self.queues[stream], self.queues[stream].submitted

    def reach(self, point: Point) -> None:
        queue, count = point
        with self.lock:
            while queue.finished < count and not self.error:
                status = queue.pending.popleft()()
                self.error = self.error or status or 0
                queue.finished += 1

    def synchronise(self) -> None:
        with self.lock:
            self.device_synchronisations += 1
            for stream in list(self.queues):
                self.reach(self.point(stream))

    def allocate(self, nbytes: int) -> int | None:
        with self.lock:
            if self.device.nbytes + nbytes > self.capacity:
                return None
            address = self.device.map(nbytes)
        # All ones are NaN in every float type. The rest of a large allocation stays untouched.
        ctypes.memset(address, 0xFF, min(nbytes, _SPOILED_BYTES))
        return address

    def free(self, address: int) -> None:
        with self.lock:
            self.synchronise()
            self.device.unmap(address)
