"""Pinned host memory for the buffers that leave a full GPU.

A copy goes straight between its block and this memory, on a stream of its direction, so both directions and
the kernels run at once. The compute stream waits for a copy only when it next needs the block.
"""

from collections.abc import Callable
from typing import Any

from tensorrelay_workers.backends.base import Block, Copy, HostMemory
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.memory import OUT_OF_MEMORY


class Pinned(HostMemory):
    """Pinning is slower than the bus and stalls the device, so released memory is kept for its size."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.idle: list[Any] = []
        self._held = 0
        self._streams: dict[int, Any] = {}

    def save(self, block: Block, share: Callable[[int], float]) -> Copy | None:
        if (memory := self._take(block.nbytes, share)) is None:
            return None
        copy = _InPinned(self, memory)
        copy.event = self.move(
            memory.ptr, block.address, block.nbytes, self.device.runtime.memcpyDeviceToHost
        )
        return copy

    def move(self, target: int, origin: int, nbytes: int, kind: int) -> Any:
        """Starts a copy behind the work so far, and gives the event that follows it."""
        device = self.device
        device.activate()
        if kind not in self._streams:
            self._streams[kind] = device.cupy.cuda.Stream(non_blocking=True)
        stream = self._streams[kind]
        stream.wait_event(device.mark(device.stream))
        device.runtime.memcpyAsync(target, origin, nbytes, kind, stream.ptr)
        return device.mark(stream)

    def take_idle(self) -> list[Any]:
        """The caller drops it, which frees it, once the compute stream has caught up."""
        idle, self.idle = self.idle, []
        self._held -= sum(memory.size for memory in idle)
        return idle

    def _take(self, nbytes: int, share: Callable[[int], float]) -> Any:
        if nbytes in (sizes := [memory.size for memory in self.idle]):
            return self.idle.pop(sizes.index(nbytes))
        self.device.activate()
        most = share(self._held)
        if self._held - sum(sizes) + nbytes > most:
            return None
        if self._held + nbytes > most:
            self.device.mark(self.device.stream).synchronize()
            self.take_idle()
        try:
            memory = self.device.cupy.cuda.PinnedMemory(nbytes)
        except self.device.runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            return None
        self._held += nbytes
        return memory


class _InPinned(Copy):
    is_asynchronous = True

    def __init__(self, pinned: Pinned, memory: Any) -> None:
        super().__init__(memory.size)
        self.event: Any = None
        """Follows its latest move, until the compute stream has been made to wait for that."""
        self._pinned = pinned
        self._memory = memory

    def restore(self, block: Block) -> None:
        kind = self._pinned.device.runtime.memcpyHostToDevice
        self.event = self._pinned.move(block.address, self._memory.ptr, self.nbytes, kind)

    def settle(self) -> None:
        if self.event is not None:
            self._pinned.device.activate()
            self._pinned.device.stream.wait_event(self.event)
            self.event = None

    def release(self) -> None:
        # Whatever takes the memory next starts behind the compute stream.
        self.settle()
        self._pinned.idle.append(self._memory)
