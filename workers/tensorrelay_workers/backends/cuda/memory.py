"""Device memory, from CuPy's default pool, which a user's functions draw on too."""

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.cuda.device import Device

WORTH_RETURNING = 64 << 20


class Memory:
    """The pool gives a freed block only to the stream that it was taken on.

    That is the compute stream, the only one to touch tensors, so whatever reuses a block runs after the work
    that is still in flight on it, and a free needs no wait.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool = device.cupy.get_default_memory_pool()
        self._idle_when_checked = 0

    def allocate(self, nbytes: int) -> Block | None:
        device = self._device
        device.activate()
        try:
            with device.stream:
                # An empty block has a real address too, so nothing downstream meets a null pointer.
                pointer = self._pool.malloc(max(nbytes, 1))
        except device.cupy.cuda.memory.OutOfMemoryError:
            return None
        return Block(pointer.ptr, nbytes, pointer)

    def available(self) -> int:
        self._device.activate()
        room: int = self._device.runtime.memGetInfo()[0]
        if cap := self._pool.get_limit():
            room = min(room, max(cap - self._pool.total_bytes(), 0))
        return room

    def share(self) -> None:
        """Returns the pool's idle memory once that is more than the card has left for other processes.

        Freeing waits for the device, so it is done only while the stream has nothing to do.
        """
        idle = self._pool.free_bytes()
        self._idle_when_checked = min(idle, self._idle_when_checked)
        # Asking the driver is slow next to a small op, so it waits until much more has been freed.
        if idle - self._idle_when_checked < WORTH_RETURNING or not self._device.is_idle():
            return
        if idle > self._device.runtime.memGetInfo()[0]:
            self._pool.free_all_blocks()
        self._idle_when_checked = self._pool.free_bytes()
