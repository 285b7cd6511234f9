"""Memory that the double's GPUs share, between processes or threads, and the streams' waits for flags."""

import ctypes
import mmap
import os
import struct

from tests.support.cuda.gpu import BLOCKED, ILLEGAL_ADDRESS, POISONED_BYTES
from tests.support.cuda.native import require

_HANDLE = struct.Struct("4q32s")
_FIXED = 0x10
_map = ctypes.CDLL(None).mmap
_map.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


def _share(gpu, address, descriptor):
    """Puts the file under an allocation's pages."""
    first = address - address % mmap.PAGESIZE
    length = address + gpu.device.size(address) - first
    _map(first, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _FIXED, descriptor, 0)


def export(gpu, address):
    """None unless it is the start of a plain allocation."""
    if address not in gpu.plain:
        return None
    nbytes, descriptor = gpu.device.size(address), os.memfd_create("ipc")
    os.ftruncate(descriptor, address % mmap.PAGESIZE + nbytes)
    os.pwrite(descriptor, ctypes.string_at(address, min(nbytes, POISONED_BYTES)), address % mmap.PAGESIZE)
    _share(gpu, address, descriptor)
    gpu.exported[address] = descriptor
    return _HANDLE.pack(os.getpid(), id(gpu), descriptor, nbytes, gpu.uuid())


def is_on_another_card(gpu, handle):
    return _HANDLE.unpack(handle)[-1].rstrip(b"\0") != gpu.uuid()


def open_handle(gpu, handle):
    """None if it is this GPU's own."""
    pid, owner, theirs, nbytes, _ = _HANDLE.unpack(handle)
    if (pid, owner) == (os.getpid(), id(gpu)):
        return None
    try:
        descriptor = os.open(f"/proc/{pid}/fd/{theirs}", os.O_RDWR)
    except OSError:
        return None
    address = gpu.map(nbytes)
    _share(gpu, address, descriptor)
    gpu.imported[address] = descriptor
    return address


class StreamMemory:
    """The driver's library, for these two calls."""

    def __init__(self, gpu):
        self._gpu = gpu

    def _submit(self, stream, address, flags, work):
        gpu = self._gpu
        require(not flags and address % 4 == 0 and gpu.device.holds(address, 4), 1)
        require(not gpu.refusal(stream, capturable=True), 900)
        word = ctypes.c_int32.from_address(address)
        gpu.submit(stream, lambda: work(word) if gpu.is_live(address, 4) else ILLEGAL_ADDRESS, "flag")

    def cuStreamWaitValue32_v2(self, stream, address, value, flags):
        self._submit(stream, address, flags, lambda word: BLOCKED if word.value < value else None)

    def cuStreamWriteValue32_v2(self, stream, address, value, flags):
        self._submit(stream, address, flags, lambda word: setattr(word, "value", value))
