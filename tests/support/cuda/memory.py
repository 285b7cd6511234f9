"""The double's memory: plain and pinned allocations, CUDA's stream-ordered pool, and CuPy's own pool."""

import ctypes
from collections import defaultdict
from types import SimpleNamespace

from tests.support.cuda.api import CUDARuntimeError
from tests.support.cuda.gpu import ALIGNMENT, OUT_OF_MEMORY


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"out of memory allocating {size:,} bytes with {total:,} allocated")


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class _Held:
    """Memory that calls `release` when its last pointer goes."""

    def __init__(self, ptr, size, release):
        self.ptr, self.size, self._release = ptr, size, release

    def __del__(self):
        self._release()


def define(cupy, gpu, pool):
    cuda = cupy.cuda

    class Memory:
        def __init__(self, size):
            self.ptr = None
            cuda.runtime._check(gpu.refusal_of_unsafe_call())
            self.ptr, self.size = gpu.allocate(size), size
            if self.ptr is None:
                raise CUDARuntimeError(OUT_OF_MEMORY)

        def __del__(self):
            if self.ptr is not None:
                gpu.freed.append((self.ptr, self.size))

    class PinnedMemory:
        def __init__(self, size, flags=0):
            cuda.runtime._check(gpu.refusal_of_unsafe_call())
            gpu.synchronise()
            self.ptr, self.size = gpu.pinned.map(size), size

    class PinnedMemoryPointer:
        # Only a C type can offer the buffer protocol before Python 3.12.
        def __new__(cls, mem, offset):
            pointer = (ctypes.c_char * (mem.size - offset)).from_address(mem.ptr + offset)
            pointer.mem, pointer.ptr = mem, mem.ptr + offset
            return pointer

    def malloc_async(size):
        cuda.runtime._check()
        stream = cuda.get_current_stream().ptr
        if (address := pool.take(size, stream)) is None:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        return MemoryPointer(_Held(address, size, lambda: pool.freed.append((address, size, stream))), 0)

    def malloc(size):
        return MemoryPointer(Memory(size), 0)

    class MemoryPool:
        """As CuPy's does, it gives a freed block at once to the next request on the same stream. It cuts a
        smaller request from the idle block that fits best, and cannot give that block back meanwhile.

        Such a piece has an address of its own, so that it ends at a page that faults.
        """

        def __init__(self, allocator=None):
            self._allocator = allocator or malloc
            self._idle = defaultdict(list)
            """By stream and size."""
            self._cut = []
            self._sizes = {}
            """Of every block. Held by its pointer alone, one could be collected with it."""

        def malloc(self, size):
            cuda.runtime._use()
            size, stream = -(-size // ALIGNMENT) * ALIGNMENT, cuda.get_current_stream().ptr
            with gpu.lock:
                idle = self._idle[stream, size]
                if not idle and (piece := self._piece(stream, size)):
                    return piece
                block = idle.pop() if idle else self._grow(size)
            return MemoryPointer(_Held(block.ptr, size, lambda: idle.append(block)), 0)

        def _piece(self, stream, size):
            fits = [key for key, idle in self._idle.items() if idle and key[0] == stream and key[1] > size]
            if not fits:
                return None
            key, address = min(fits), pool.spare(size, stream)
            cut = (self._idle[key].pop(), key[1] - size)
            self._cut.append(cut)

            def release():
                pool.spares[stream, size].append(address)
                self._cut.remove(cut)
                self._idle[key].append(cut[0])

            return MemoryPointer(_Held(address, size, release), 0)

        def _grow(self, size):
            for _ in range(2):
                try:
                    block = self._allocator(size)
                except CUDARuntimeError as error:
                    if error.status != OUT_OF_MEMORY:
                        raise
                    self.free_all_blocks()
                else:
                    self._sizes[block] = size
                    return block
            raise OutOfMemoryError(size, sum(self._sizes.values()))

        def free_all_blocks(self, stream=None):
            with gpu.lock:
                for idle in self._idle.values():
                    while idle:
                        del self._sizes[idle.pop()]

        def free_bytes(self):
            cuda.runtime._use()
            with gpu.lock:
                whole = sum(size * len(idle) for (_, size), idle in self._idle.items())
                return whole + sum(rest for _, rest in self._cut[:])

    allocators = [MemoryPool().malloc]

    def set_allocator(allocator=None):
        allocators[0] = allocator

    def alloc(size):
        return allocators[0](size)

    cuda.memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
    cuda.Memory, cuda.MemoryPointer, cuda.MemoryPool = Memory, MemoryPointer, MemoryPool
    cuda.PinnedMemory, cuda.PinnedMemoryPointer = PinnedMemory, PinnedMemoryPointer
    cuda.malloc_async, cuda.set_allocator, cuda.alloc = malloc_async, set_allocator, alloc
