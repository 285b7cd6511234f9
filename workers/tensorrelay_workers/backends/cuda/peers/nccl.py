"""Between cards: NCCL's sends and receives, on a communicator that does not block and so can be aborted.

Its own reductions are not used. They combine values in another order than the host path does, and treat
NaN and the small floats otherwise.
"""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import byref
from typing import Any

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.communicator import PathError, Transfer
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.libraries import LibraryError, UniqueId
from tensorrelay_workers.backends.cuda.peers.base import CudaCommunicator

IN_PROGRESS = 7
UINT8 = 1
_ERRORS = {1: "a CUDA call failed", 2: "a system call failed", 6: "a peer or the network failed"}


class Config(ctypes.Structure):
    """ncclConfig_t as NCCL 2.14 had it. Later versions give their defaults to the fields that it lacks."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    )


class Nccl(CudaCommunicator):
    def __init__(self, backend: Backend, device: Device, rank: int, size: int) -> None:
        super().__init__(backend, device, rank, size)
        # A graph would otherwise register the pool's memory with its peers, and so keep it from the card.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        try:
            self._nccl = device.open("nccl")
        except (RuntimeError, OSError) as error:
            raise PathError("NCCL is not installed. The cuda12 and cuda13 extras bring it") from error
        self._handle = ctypes.c_void_p()
        self._calling = threading.Lock()
        """An abort frees the handle, so it may not come in the middle of a call."""
        name = UniqueId()
        if rank == 0:
            _call(self._nccl.ncclGetUniqueId, byref(name))
        self.greeting = bytes(name)

    def _connect(self, greetings: Sequence[bytes], deadline: float) -> None:
        name = UniqueId.from_buffer_copy(greetings[0])
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21400, 0)
        with self._calling:
            super()._check()
            _call(
                self._nccl.ncclCommInitRankConfig,
                *(byref(self._handle), self._size, name, self._rank, byref(config)),
            )
        self._deadline = deadline
        self._poll(self._is_ready, deadline)

    def connect(self, greetings: Sequence[bytes]) -> None:
        super().connect(greetings)
        # From here on a launch waits only for room in the device's queue.
        self._deadline = math.inf

    def _enqueue(self, stream: int, transfers: Sequence[Transfer]) -> None:
        nccl = self._nccl
        with self._calling:
            super()._check()
            _call(nccl.ncclGroupStart)
            try:
                for sends, peer, address, nbytes in transfers:
                    function = nccl.ncclSend if sends else nccl.ncclRecv
                    _call(function, address, nbytes, UINT8, peer, self._handle, stream)
            finally:
                _call(nccl.ncclGroupEnd)
        # A thread of NCCL's launches the kernel, and nothing may go on the stream before it has.
        self._poll(self._is_ready, self._deadline)

    def _is_ready(self) -> bool:
        status = ctypes.c_int()
        with self._calling:
            super()._check()
            _call(self._nccl.ncclCommGetAsyncError, self._handle, byref(status))
        if status.value not in (0, IN_PROGRESS):
            raise _failure(status.value)
        return not status.value

    def _check(self) -> None:
        super()._check()
        if self._handle:
            self._is_ready()

    def _release(self) -> None:
        with self._calling:
            handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:  # Its kernels end at once. The call returns when the graphs that hold them have gone.
            _call(self._nccl.ncclCommAbort, handle)

    def close(self) -> None:
        """NCCL keeps for itself what its peers may use."""


def _call(function: Callable[..., None], *args: Any) -> None:
    try:
        function(*args)
    except LibraryError as error:
        if error.status != IN_PROGRESS:
            raise _failure(error.status) from error


def _failure(status: int) -> PathError:
    cause = _ERRORS.get(status, f"error {status}")
    return PathError(f"NCCL says that {cause}; with NCCL_DEBUG=WARN the worker's log has the details")
