"""Copies between the host and tensors, overlapped with compute.

A large copy moves in chunks: host array, pinned ring, the ring's twin on the device, tensor, or the reverse.
Only the hop over the bus runs on a copy stream. It touches no tensor, so it never waits for a kernel that
does, and no tensor has to outlive it. The hop on the device is far faster than the bus, and is where a
strided tensor is gathered or scattered.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Block
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.kernels import THREADS, Axes, words
from tensorrelay_workers.backends.cuda.ring import Ring, Slot
from tensorrelay_workers.kernels.source import Compiler, KernelSource
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.layout import Layout

CHUNK_BYTES = 4 << 20
SMALL_BYTES = 64 << 10
"""Up to here the calls of a second hop cost more than the copy, so it goes straight on the compute stream."""


class Transfers:
    def __init__(self, device: Device, compiler: Compiler) -> None:
        self._device = device
        self.load: Callable[[KernelSource], int] = lambda source: device.load(
            compiler.compile(source), source.name
        )
        """A worker puts its cache in this place."""
        self._up = Ring(device)
        self._down = Ring(device)

    def upload(self, block: Block, layout: Layout, host: NDArray[Any]) -> None:
        if layout.size == 0:
            return
        device, runtime, ring = self._device, self._device.runtime, self._up
        device.activate()
        direct = layout.nbytes <= SMALL_BYTES and layout.is_contiguous
        first = 0
        for piece in _pieces(host, CHUNK_BYTES // layout.itemsize):
            nbytes = piece.size * layout.itemsize
            slot = ring.take(nbytes)
            np.copyto(slot.pinned.view(DTYPES[layout.dtype]).reshape(piece.shape), piece, casting="equiv")
            if direct:
                origin = block.address + layout.byte_offset
                runtime.memcpyAsync(origin, slot.host, nbytes, runtime.memcpyHostToDevice, device.stream.ptr)
            else:
                runtime.memcpyAsync(slot.twin, slot.host, nbytes, runtime.memcpyHostToDevice, ring.stream.ptr)
                slot.event = device.mark(ring.stream)
                device.stream.wait_event(slot.event)
                self._hop(block, layout, first, piece.size, slot.twin, inward=True)
            slot.event = device.mark(device.stream)
            first += piece.size

    def download(self, block: Block, layout: Layout) -> NDArray[Any]:
        """The array is whole once every slot of `unfinished` has finished."""
        device, runtime, ring = self._device, self._device.runtime, self._down
        device.activate()
        result = np.empty(layout.shape, DTYPES[layout.dtype])
        flat = result.reshape(-1)
        direct = layout.nbytes <= SMALL_BYTES and layout.is_contiguous
        step = CHUNK_BYTES // layout.itemsize
        for first in range(0, layout.size, step):
            piece = flat[first : first + step]
            slot = ring.take(piece.nbytes)
            if direct:
                origin, stream = block.address + layout.byte_offset, device.stream
            else:
                self._hop(block, layout, first, piece.size, slot.twin, inward=False)
                origin, stream = slot.twin, ring.stream
                stream.wait_event(device.mark(device.stream))
            runtime.memcpyAsync(slot.host, origin, piece.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
            slot.target = piece.view(np.uint8)
            slot.event = device.mark(stream)
        return result

    def copy(self, dst: Block, dst_layout: Layout, src: Block, src_layout: Layout) -> None:
        """Within the device, where a contiguous tensor stands in for the twin."""
        if (size := dst_layout.size) == 0:
            return
        self._device.activate()
        if src_layout.is_contiguous:
            self._hop(dst, dst_layout, 0, size, src.address + src_layout.byte_offset, inward=True)
        else:
            assert dst_layout.is_contiguous
            self._hop(src, src_layout, 0, size, dst.address + dst_layout.byte_offset, inward=False)

    def unfinished(self) -> tuple[Slot, ...]:
        """What a fence must wait for beyond the compute stream, which every upload ends on."""
        return self._down.unfinished()

    def _hop(self, block: Block, layout: Layout, first: int, count: int, dense: int, *, inward: bool) -> None:
        """Moves `count` elements, from the `first` in C order, between a tensor and a dense address."""
        device, itemsize = self._device, layout.itemsize
        origin = block.address + layout.byte_offset
        if layout.is_contiguous:
            there = origin + first * itemsize
            dst, src = (there, dense) if inward else (dense, there)
            kind = device.runtime.memcpyDeviceToDevice
            device.runtime.memcpyAsync(dst, src, count * itemsize, kind, device.stream.ptr)
        else:
            axes = Axes.of(layout.shape, layout.strides)
            arguments = words(origin, dense, first, count, itemsize, inward) + axes.pack()
            device.launch(self._strided, -(-count // THREADS), THREADS, arguments)

    @cached_property
    def _strided(self) -> int:
        # A transfer has no plan to bring its kernel ahead of time. One small kernel serves every layout.
        return self.load(kernels.source("transfer", {}))


def _pieces(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` elements that cover an array in C order, whatever its strides."""
    if array.size <= limit:
        yield array
    elif (row := math.prod(array.shape[1:])) > limit:
        for part in array:
            yield from _pieces(part, limit)
    else:
        step = limit // row
        for start in range(0, len(array), step):
            yield array[start : start + step]
