"""What NCCL and IPC share: a stream beside the compute stream, waits that can be given up, and the proof."""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.backends.communicator import Communicator, PathError, Transfer
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.graphs import Aside
from tensorrelay_workers.protocol.layout import Layout

PROOF_SECONDS = 30.0
STALL_SECONDS = 60.0
SLOWEST_RATE = 10e6
"""Bytes a second. Transfers that take STALL_SECONDS longer than this allows are given up."""

_PROOF = Layout.dense("uint32", (16 << 10,))
_LONGEST_NAP = 5e-4


@contextmanager
def as_path_error(device: Device) -> Iterator[None]:
    try:
        device.activate()
        yield
    except (*device.errors, MemoryError) as error:
        raise PathError(str(error)) from error


class CudaCommunicator(Communicator):
    """All communicators of a worker share one stream, as NCCL's need one order among themselves too."""

    def __init__(self, backend: Backend, device: Device, rank: int, size: int) -> None:
        self._backend = backend
        self._device = device
        self._rank = rank
        self._size = size
        self._side = device.beside(device.stream)
        self._is_issuing = False
        self._tail: tuple[Any, Any] | tuple[()] = ()
        """Events behind its latest work, on the compute stream and beside it."""
        self._aborting = threading.Lock()

    @abstractmethod
    def _connect(self, greetings: Sequence[bytes], deadline: float) -> None: ...

    @abstractmethod
    def _enqueue(self, stream: int, transfers: Sequence[Transfer]) -> None: ...

    @abstractmethod
    def _release(self) -> None:
        """On a thread of its own: ends the device's waits for peers."""

    def connect(self, greetings: Sequence[bytes]) -> None:
        deadline = time.monotonic() + PROOF_SECONDS
        with as_path_error(self._device):
            self._connect(greetings, deadline)
            # The memory stays, since after a failure a transfer may still be under way.
            self._proof = self._device.cupy.cuda.MemoryPointer(
                self._device.cupy.cuda.Memory(2 * _PROOF.nbytes), 0
            )
            for shift in range(1, self._size):
                for is_captured in (False, True):
                    self._prove(shift, deadline, is_captured=is_captured)

    def _prove(self, shift: int, deadline: float, *, is_captured: bool) -> None:
        device, backend, rank, nbytes = self._device, self._backend, self._rank, _PROOF.nbytes
        to, source = (rank + shift) % self._size, (rank - shift) % self._size
        sent = Block(self._proof.ptr, nbytes, self._proof)
        received = sent.shifted(nbytes)

        def pattern(sender: int) -> Any:
            return np.random.default_rng((sender, shift, is_captured)).integers(1 << 32, size=_PROOF.shape)

        def exchange(stream: Any) -> None:
            pair = Transfer(True, to, sent.address, nbytes), Transfer(False, source, received.address, nbytes)
            self._fork(stream, pair)
            device.join(stream)

        backend.upload(sent, _PROOF, pattern(rank).astype(np.uint32))
        with self.issuing():
            if is_captured:
                graph = device.capture(exchange)
                graph.launch(device.stream)
            else:
                exchange(device.stream)
        self._await(self._tail[:1], deadline)
        values = backend.download(received, _PROOF)
        backend.fence()()
        if not np.array_equal(values, pattern(source)):
            raise PathError("a test exchange brought wrong data")

    @contextmanager
    def issuing(self) -> Iterator[None]:
        device = self._device
        device.activate()
        self._is_issuing = True
        try:
            self._check()
            yield
        except BaseException:
            self.abort()
            raise
        finally:
            self._tail = device.mark(device.stream), device.mark(self._side)
            self._is_issuing = False
            if self.is_aborted:
                device.join(device.stream)

    def start(self, transfers: Sequence[Transfer]) -> None:
        self._device.call(Aside(self._device, lambda stream: self._fork(stream, transfers)), b"")

    def join(self) -> None:
        self._device.call(Aside(self._device, None), b"")

    def _fork(self, stream: Any, transfers: Sequence[Transfer]) -> None:
        side = self._device.beside(stream)
        side.wait_event(self._device.mark(stream))
        self._enqueue(side.ptr, transfers)

    def await_kernels(self) -> None:
        self._await(self._tail[:1], math.inf)

    def await_transfers(self, nbytes: int) -> None:
        self._device.activate()
        self._await(self._tail[1:], time.monotonic() + STALL_SECONDS + nbytes / SLOWEST_RATE)

    def _await(self, events: Sequence[Any], deadline: float) -> None:
        def is_done() -> bool:
            self._backend.check()  # After a sticky error CuPy only says that an event is not done.
            return all(event.done for event in events)

        self._poll(is_done, deadline)

    def _poll(self, is_done: Callable[[], bool], deadline: float) -> None:
        """No wait of CUDA's can be interrupted, and none would notice a broken connection."""
        began = time.monotonic()
        try:
            while not is_done():
                self._check()
                if (now := time.monotonic()) > deadline:
                    raise PathError("a peer's GPU did not answer in time")
                time.sleep(min((now - began) / 16, _LONGEST_NAP))
            self._check()
        except BaseException:
            self.abort()
            raise

    def _check(self) -> None:
        if self.is_aborted:
            raise PathError("the GPUs' communicator was aborted, as another collective on it had failed")

    def abort(self) -> None:
        with self._aborting:
            if self.is_aborted:
                return
            self.is_aborted = True
            self._releaser = threading.Thread(target=self._run_release, name="tensorrelay-abort", daemon=True)
            self._releaser.start()
        # The memory of its transfers is about to be freed in the order of the compute stream.
        with suppress(PathError), as_path_error(self._device):
            self._device.join(self._device.stream)

    def _run_release(self) -> None:
        with suppress(PathError), as_path_error(self._device):  # The next fence finds a lost device.
            self._release()
