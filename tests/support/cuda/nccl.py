"""The double's NCCL. Ranks may be processes or threads, and pass each message as a file.

A send ends only once it has been received, so ranks that issue in different orders hang, or meet a message of
another size, which is an error. A group is launched only by the second look at the communicator's state.
"""

import ctypes
import itertools
import os
import secrets
import tempfile
import threading
from collections import Counter
from pathlib import Path

from tests.support.cuda.gpu import BLOCKED, ILLEGAL_ADDRESS
from tests.support.cuda.native import Status, require

INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 4, 5, 7


class _Communicator:
    def __init__(self, name, rank, size, card):
        self.name, self.rank, self.size, self.card = name, rank, size, card
        self.error, self.is_aborted = 0, False
        self.counts = Counter()
        self.strangers = {*range(size)} - {rank}
        self.launch = []
        for peer in self.strangers:
            self.put(rank, peer, "hello", card)

    def file(self, sender, receiver, number):
        return Path(tempfile.gettempdir(), f"nccl-{self.name}-{sender}-{receiver}-{number}")

    def put(self, sender, receiver, number, data):
        file = self.file(sender, receiver, number)
        file.with_suffix(".part").write_bytes(data)
        file.with_suffix(".part").rename(file)

    def take(self, sender, number):
        if not (file := self.file(sender, self.rank, number)).exists():
            return None
        data = file.read_bytes()
        file.unlink()
        return data

    def state(self):
        for peer in [*self.strangers]:
            if (card := self.take(peer, "hello")) is not None:
                self.strangers.remove(peer)
                self.error = self.error or INVALID_USAGE * (card == self.card)
        if self.launch:
            self.launch.pop(0)()
        return self.error or IN_PROGRESS * bool(self.strangers or self.launch)


class Nccl:
    def __init__(self, gpu):
        self._gpu = gpu
        self.live = {}
        self._handles = itertools.count(1 << 40)
        self._thread = threading.local()

    def ncclGetUniqueId(self, out):
        ctypes.memmove(out, secrets.token_hex(64).encode(), 128)

    def ncclCommInitRankConfig(self, out, size, name, rank, config):
        nbytes, (magic, version, blocking) = (
            ctypes.c_size_t.from_address(config).value,
            (ctypes.c_uint * 3).from_address(config + 8),
        )
        require(nbytes >= 20 and magic == 0xCAFEBEEF and version >= 21400, INVALID_ARGUMENT)
        assert blocking == 0, "a communicator that blocks cannot be aborted safely"
        card = f"{os.environ.get('NCCL_HOSTID')} {self._gpu.uuid()}".encode()
        handle = ctypes.c_void_p.from_address(out).value = next(self._handles)
        self.live[handle] = _Communicator(bytes(name)[-16:].decode(), rank, size, card)
        raise Status(IN_PROGRESS)

    def ncclCommGetAsyncError(self, handle, out):
        ctypes.c_int.from_address(out).value = self.live[handle].state()

    def ncclCommAbort(self, handle):
        own = self.live.pop(handle)
        own.is_aborted = True
        for file in Path(tempfile.gettempdir()).glob(f"nccl-{own.name}-{own.rank}-*"):
            file.write_bytes(b"")
            file.unlink(missing_ok=True)

    def ncclGroupStart(self):
        self._thread.group = []

    def ncclSend(self, address, count, data_type, peer, handle, stream):
        self._add(True, address, count, data_type, peer, handle, stream)

    def ncclRecv(self, address, count, data_type, peer, handle, stream):
        self._add(False, address, count, data_type, peer, handle, stream)

    def _add(self, sends, address, count, data_type, peer, handle, stream):
        own = self.live[handle]
        require(not (own.error or own.strangers or own.launch), INVALID_ARGUMENT)
        require(data_type == 1 and 0 <= peer < own.size and peer != own.rank, INVALID_ARGUMENT)
        self._thread.group.append((own, stream, (sends, peer, address, count)))

    def ncclGroupEnd(self):
        if group := self._thread.group:
            ((own, stream),) = {each[:2] for each in group}
            is_captured = self._gpu.queues[stream].capture is not None
            kernel = self._kernel(own, [each[2] for each in group], bytes([is_captured]))
            own.launch = [lambda: None, lambda: self._gpu.submit(stream, kernel, "nccl")]
            raise Status(IN_PROGRESS)

    def _kernel(self, own, transfers, is_captured):
        unfinished = {}

        def is_over(sends, peer, address, count, number):
            if sends:
                return not own.file(own.rank, peer, number).exists()
            if (data := own.take(peer, number)) is None:
                return False
            if (data[:1], len(data) - 1) != (is_captured, count):
                own.error = INVALID_USAGE
                return False
            ctypes.memmove(address, data[1:], count)
            return True

        def run():
            if not own.is_aborted:
                if not all(self._gpu.device.holds(address, count) for *_, address, count in transfers):
                    return ILLEGAL_ADDRESS
                for transfer in () if unfinished else transfers:
                    sends, peer, address, count = transfer
                    own.counts[sends, peer] += 1
                    unfinished[transfer] = number = own.counts[sends, peer]
                    if sends:
                        own.put(own.rank, peer, number, is_captured + ctypes.string_at(address, count))
                for transfer, number in [*unfinished.items()]:
                    if is_over(*transfer, number):
                        del unfinished[transfer]
                if unfinished:
                    return BLOCKED
            return None

        return run
