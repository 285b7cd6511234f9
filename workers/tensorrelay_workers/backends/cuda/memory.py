"""Device memory from CUDA's stream-ordered pool, which the arrays of users' CuPy functions draw on too."""

from collections.abc import Callable
from typing import Any

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.cuda.device import Device

SMALL_BYTES = 1 << 20
"""Blocks up to this size are kept in a pool of CuPy's. That costs no call of the driver, and gives a loop the
same addresses each time, so its graphs need no update. No larger block is there for a small one to pin."""
SLACK_BYTES = 64 << 20
"""Idle memory that is not worth a wait for the stream. CUDA's pool grows by 32 MiB at a time."""

OUT_OF_MEMORY = 2
_UNBOUNDED = (1 << 64) - 1


class Memory:
    """A block is freed in the order of the stream that it was taken on.

    That is the compute stream, the only one to touch tensors, so whatever reuses a block runs after the work
    that is still in flight on it, and a free needs no wait.
    """

    def __init__(self, device: Device, limit: int | None) -> None:
        self.may_be_idle = False
        """Whether anything may have been freed since the worker last had all that was idle given back."""
        self._device = device
        self._limit = limit
        self._runtime = runtime = device.runtime
        self._pool = None
        cuda = device.cupy.cuda
        # Some virtual GPUs have no such pool. There a large block goes straight back to the card.
        self._malloc: Callable[[int], Any] = lambda nbytes: cuda.MemoryPointer(cuda.Memory(nbytes), 0)
        if runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, device.ordinal):
            self._pool, self._malloc = runtime.deviceGetMemPool(device.ordinal), cuda.malloc_async
            # By default, each wait for an event would give back all that is idle.
            threshold = _UNBOUNDED if limit is None else min(limit, _UNBOUNDED)
            runtime.memPoolSetAttribute(self._pool, runtime.cudaMemPoolAttrReleaseThreshold, threshold)
        self._small = cuda.MemoryPool(self._from_cuda)
        self._idle_when_checked = 0
        cuda.set_allocator(self._take)

    def allocate(self, nbytes: int) -> Block | None:
        device = self._device
        device.activate()
        try:
            with device.stream:
                # An empty block has a real address too, so nothing downstream meets a null pointer.
                pointer = self._take(max(nbytes, 1))
        except device.cupy.cuda.memory.OutOfMemoryError:
            return None
        return Block(pointer.ptr, nbytes, pointer)

    def available(self) -> int:
        self._device.activate()
        return int(self._runtime.memGetInfo()[0]) + self._idle()

    def share(self) -> None:
        """After a fence: gives back what is idle, once that is more than the card has left for others."""
        idle = self._idle()
        self._idle_when_checked = min(idle, self._idle_when_checked)
        # Asking for the card's room is slow next to a small op, so it waits until much more has been freed.
        if idle - self._idle_when_checked >= SLACK_BYTES:
            if idle > self._runtime.memGetInfo()[0]:
                self._trim(0)
            self._idle_when_checked = self._idle()

    def give_back(self, keep: int = 0) -> None:
        """Waits for the stream, and returns to the card what is idle beyond a total of `keep`."""
        self._device.activate()
        self._small.free_all_blocks()
        self._device.mark(self._device.stream).synchronize()
        self._trim(keep)

    def _take(self, nbytes: int) -> Any:
        """On the current stream."""
        self.may_be_idle = True
        return self._small.malloc(nbytes) if nbytes <= SMALL_BYTES else self._from_cuda(nbytes)

    def _from_cuda(self, nbytes: int) -> Any:
        if self._limit is not None and self._held() - self._used() < nbytes:
            self._hold_to(self._limit - nbytes)
        if (pointer := self._attempt(nbytes)) is None:
            self.give_back()
            if (pointer := self._attempt(nbytes)) is None:
                raise self._device.cupy.cuda.memory.OutOfMemoryError(nbytes, self._held())
        if self._limit is not None:  # The pool has grown after all if what was idle lay in pieces.
            self._hold_to(self._limit)
        return pointer

    def _attempt(self, nbytes: int) -> Any:
        try:
            return self._malloc(nbytes)
        except self._runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            return None

    def _hold_to(self, nbytes: int) -> None:
        if self._held() > nbytes + SLACK_BYTES and self._idle() > SLACK_BYTES:
            self.give_back(max(nbytes, 0))

    def _trim(self, keep: int) -> None:
        if self._pool is not None:
            self._runtime.memPoolTrimTo(self._pool, keep)

    def _held(self) -> int:
        return self._figure(self._runtime.cudaMemPoolAttrReservedMemCurrent)

    def _used(self) -> int:
        return self._figure(self._runtime.cudaMemPoolAttrUsedMemCurrent)

    def _idle(self) -> int:
        return self._held() - self._used() + int(self._small.free_bytes())

    def _figure(self, attribute: int) -> int:
        return 0 if self._pool is None else int(self._runtime.memPoolGetAttribute(self._pool, attribute))
