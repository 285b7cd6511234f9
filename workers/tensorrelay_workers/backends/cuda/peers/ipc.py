"""Among workers of one node: each sender has a slot for each peer, which that peer has mapped.

A slot on another card is mapped by peer access. Where the cards have none, opening it fails.

Tensors cannot be mapped, since a pool that exports its memory never gives it back to the card. The streams
hand a slot to and fro by waiting for flags and writing them. Unlike an event between processes, that needs no
word between the hosts and can be captured; unlike a kernel that spins, it leaves the card to the other
worker.
"""

import time
from collections.abc import Sequence

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.communicator import MESSAGE_BYTES, Transfer
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.peers.base import CudaCommunicator, as_path_error

_FULL, _FREE, _SLOTS = 0, 4096, 8192
"""Offsets in a rank's block. By peer: its slot for this rank is full; this rank's slot for it is free."""
_AT_LEAST = _WITH_BARRIER = 0


class Ipc(CudaCommunicator):
    def __init__(self, backend: Backend, device: Device, rank: int, size: int) -> None:
        super().__init__(backend, device, rank, size)
        self._driver = device.open("cuda")
        self._memory = device.cupy.cuda.Memory(_SLOTS + (size - 1) * MESSAGE_BYTES)
        self._blocks = {rank: self._memory.ptr}
        self._rescue = device.cupy.cuda.Stream(non_blocking=True)
        device.runtime.memsetAsync(self._memory.ptr + _FULL, 0, _FREE, self._rescue.ptr)
        self._raise_flags(_FREE)
        self.greeting = bytes(device.runtime.ipcGetMemHandle(self._memory.ptr))

    def _connect(self, greetings: Sequence[bytes], deadline: float) -> None:
        for peer, handle in enumerate(greetings):
            if peer != self._rank:
                self._blocks[peer] = self._device.runtime.ipcOpenMemHandle(handle)

    def _enqueue(self, stream: int, transfers: Sequence[Transfer]) -> None:
        driver, runtime, rank = self._driver, self._device.runtime, self._rank
        for sends, peer, address, nbytes in transfers:
            awaited, raised = (_FREE, _FULL) if sends else (_FULL, _FREE)
            dst, src = (self._slot(rank, peer), address) if sends else (address, self._slot(peer, rank))
            flag = self._blocks[rank] + awaited + 4 * peer
            driver.cuStreamWaitValue32_v2(stream, flag, 1, _AT_LEAST)
            driver.cuStreamWriteValue32_v2(stream, flag, 0, _WITH_BARRIER)
            runtime.memcpyAsync(dst, src, nbytes, runtime.memcpyDeviceToDevice, stream)
            driver.cuStreamWriteValue32_v2(stream, self._blocks[peer] + raised + 4 * rank, 1, _WITH_BARRIER)

    def _slot(self, sender: int, receiver: int) -> int:
        return int(self._blocks[sender]) + _SLOTS + (receiver - (receiver > sender)) * MESSAGE_BYTES

    def _raise_flags(self, start: int) -> None:
        self._device.runtime.memsetAsync(self._memory.ptr + start, 1, _SLOTS - start, self._rescue.ptr)
        self._device.mark(self._rescue).synchronize()

    def _release(self) -> None:
        # The stream lowers each flag that it has waited for, so they are raised until it is through.
        while self._is_issuing or not all(event.done for event in self._tail):
            self._raise_flags(_FULL)
            time.sleep(0)

    def close(self) -> None:
        self._releaser.join()
        with as_path_error(self._device):
            for peer in [*self._blocks.keys() - {self._rank}]:
                self._device.runtime.ipcCloseMemHandle(self._blocks.pop(peer))
