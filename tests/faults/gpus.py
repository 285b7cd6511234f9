"""Communicators for simulated workers, as strict as NCCL's.

A send and its receive end together, and only once both are at the front of their workers' streams. So ranks
that issue in different orders hang, and an abort leaves rubbish in what was being received.
"""

import ctypes
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial

from tensorrelay_workers.backends.base import Recorder
from tensorrelay_workers.backends.communicator import MESSAGE_BYTES, Communicator, PathError

HANG_SECONDS = 60
_current = threading.local()


class _Killed(BaseException):
    pass


class _Job:
    """Work that may block. It has a thread, which runs only while the simulation waits for it."""

    def __init__(self, gpu, work, then):
        self._gpu, self._then, self._outcome = gpu, then, None
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work):
        _current.job = self
        self._go.acquire()
        try:
            self._outcome = work(), None
        except (Exception, _Killed) as error:
            self._outcome = None, error
        del work
        self._paused.release()

    def resume(self):
        self._go.release()
        self._paused.acquire()
        if self._outcome is not None:
            outcome, self._outcome = self._outcome, None
            self._gpu.jobs.remove(self)
            self._gpu.process.post(partial(self._then, *outcome))

    def block(self, is_done):
        process = self._gpu.process
        began = process.now()
        while not is_done():
            waited = process.now() - began
            assert waited < HANG_SECONDS, "a stream hangs"
            process.at(max(waited / 2, 1e-3), "poll", self.resume)
            self._paused.release()
            self._go.acquire()
            if self._gpu.is_off:
                raise _Killed


class Gpu:
    """Gives a simulated worker's back end a card, and the stream on which its transfers run."""

    def __init__(self, process, card):
        self.process, self.is_off = process, False
        self.stream, self.jobs = deque(), []
        backend, release = process.backend, process.backend._release

        def checked_release(block):
            addresses = [each.address for _, group in self.stream for each in group]
            assert not any(0 <= each - block.address < block.nbytes for each in addresses), (
                "freed under a transfer"
            )
            release(block)

        backend.card, backend.recorder, backend._release = (
            lambda: card,
            partial(Recorder, backend),
            checked_release,
        )
        backend.communicator = lambda path, rank, size: _Communicator(self, rank)

    def run(self, work, then):
        self.jobs.append(job := _Job(self, work, then))
        job.resume()

    def switch_off(self):
        self.is_off = True
        self.stream.clear()
        while self.jobs:
            self.jobs[0].resume()

    def advance(self):
        """Says whether a transfer has ended."""
        own, group = self.stream[0] if self.stream else (None, [])
        for send in [each for each in group if each.sends]:
            peer = own.peers[send.peer]
            theirs = peer.gpu.stream[0][1] if peer.gpu.stream and peer.gpu.stream[0][0] is peer else []
            for receive in [each for each in theirs if not each.sends and each.peer == own.rank]:
                assert send.nbytes == receive.nbytes, "the ends of a transfer disagree"
                ctypes.memmove(receive.address, send.address, send.nbytes)
                for gpu, transfers, ended in (self, group, send), (peer.gpu, theirs, receive):
                    transfers.remove(ended)
                    if not transfers:
                        gpu.stream.popleft()
                return True
        return False


class _Communicator(Communicator):
    def __init__(self, gpu, rank):
        self.gpu, self.rank, self._network = gpu, rank, gpu.process.network
        self.greeting = b"%d" % len(self._network.communicators)
        self._network.communicators.append(self)

    def connect(self, greetings):
        self._check()
        self.peers = [self._network.communicators[int(each)] for each in greetings]

    @contextmanager
    def issuing(self):
        try:
            self._check()
            yield
        except BaseException:
            self.abort()
            raise

    def start(self, transfers):
        self._check()
        ends = [(not each.sends, each.peer) for each in transfers]
        assert len({*ends}) == len(ends)
        assert ends == sorted(ends, key=lambda end: end[0])
        assert all(each.peer != self.rank and 0 < each.nbytes <= MESSAGE_BYTES for each in transfers)
        self.gpu.stream.append((self, [*transfers]))

    def join(self):
        """Kernels run as they are launched here, so it is the host that waits."""
        groups = [group for _, group in self.gpu.stream]

        def is_done():
            while any(process.gpu.advance() for process in self._network.workers):
                pass
            return self.is_aborted or not any(groups)

        _current.job.block(is_done)
        self._check()

    def await_kernels(self):
        self._check()

    def await_transfers(self, nbytes):
        self.join()

    def _check(self):
        if self.is_aborted:
            raise PathError("the communicator was aborted")

    def abort(self):
        self.is_aborted = True
        for entry in [each for each in self.gpu.stream if each[0] is self]:
            self.gpu.stream.remove(entry)
            while entry[1]:
                if not (transfer := entry[1].pop()).sends:
                    ctypes.memset(transfer.address, 0x5A, transfer.nbytes)

    def close(self):
        assert self.is_aborted
