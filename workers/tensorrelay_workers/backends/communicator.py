"""Transfers from device to device among a fixed set of workers, ordered by the devices themselves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

NCCL, IPC, HOST = "nccl", "ipc", "host"
MESSAGE_BYTES = 16 << 20
"""The most that one transfer carries."""


class PathError(Exception):
    """A communicator cannot be opened, or cannot be used any more."""


class Transfer(NamedTuple):
    sends: bool
    peer: int
    """A rank in the communicator."""
    address: int
    nbytes: int


class Communicator(ABC):
    """All ranks must start their transfers in one order, and each only once its peers are about to.

    After any rank has failed, the others may receive anything without an error. So data counts only once
    all have said that they ended well.
    """

    greeting: bytes
    """What the other ranks need of this one."""
    is_aborted = False

    @abstractmethod
    def connect(self, greetings: Sequence[bytes]) -> None:
        """Joins the others, and checks an exchange with each of them. It blocks for a bounded time."""

    @abstractmethod
    def issuing(self) -> AbstractContextManager[None]:
        """Surrounds `start`, `join` and the launch of whatever has recorded them."""

    @abstractmethod
    def start(self, transfers: Sequence[Transfer]) -> None:
        """Runs them behind the work so far, and beside the kernels that follow. It can be recorded.

        There is at most one each way for a peer, and the sends come first.
        """

    @abstractmethod
    def join(self) -> None:
        """Makes the kernels that follow wait for the transfers. It can be recorded."""

    @abstractmethod
    def await_kernels(self) -> None:
        """Blocks until the kernels so far have run, or raises PathError."""

    @abstractmethod
    def await_transfers(self, nbytes: int) -> None:
        """The same for transfers of that size, from any thread, and for a bounded time."""

    @abstractmethod
    def abort(self) -> None:
        """Lets the device go on whatever the peers do. It does not block, and any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """After `abort`: blocks until nothing here uses a peer's memory.

        Keep the object until the peers have closed theirs, since they may use its memory.
        """
