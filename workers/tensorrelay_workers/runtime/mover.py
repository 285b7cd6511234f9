"""Carries out a schedule's actions, as a coroutine that steps aside whenever it has to wait."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Backend, Block, DeviceLostError, Launch
from tensorrelay_workers.engine.op import Job
from tensorrelay_workers.protocol.collective import Loan
from tensorrelay_workers.protocol.dtypes import DTYPES
from tensorrelay_workers.protocol.host import Host
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.payload import bytes_of
from tensorrelay_workers.runtime.mailbox import Mailbox
from tensorrelay_workers.runtime.schedule import Action, Compute, Land, Pack, Peers, Receive, Routine, Send

BREATH = 8 << 20
"""Bytes that a rank moves before it lets the worker look at the outside."""
DIRECT_BYTES = 512 << 10
"""From this size a connection reads a payload from its tensor and writes it to its tensor. That saves two
copies, and costs the sender a wait for the acknowledgement."""

_BYTE = np.dtype(np.uint8)


class Kernel(NamedTuple):
    launch: Launch
    is_slow: bool
    """Whether it runs off the loop thread, which meanwhile goes on answering."""


class Mover:
    """Serves one rank. Its items last from one `run` to the next."""

    def __init__(
        self,
        host: Host,
        backend: Backend,
        mailbox: Mailbox,
        collective: int,
        wake: Callable[[], None],
        patience: Callable[[], float],
        peers: "PeersOf",
    ) -> None:
        """`patience` gives the seconds for which it blocks for a message before it steps aside."""
        self.items: dict[int, NDArray[Any]] = {}
        self._host = host
        self.backend = backend
        self.worker = mailbox.index
        self._mailbox = mailbox
        self.collective = collective
        self.wake = wake
        self._patience = patience
        self._peers = peers
        self._downloading = False
        self._moved = self._received = 0
        self._loans: dict[Loan, list[NDArray[np.uint8]]] = {}
        self._windows: dict[tuple[Block, Layout], NDArray[np.uint8] | None] = {}

    def run(
        self,
        actions: Sequence[Action],
        members: Sequence[int],
        blocks: Mapping[int, Block],
        kernels: Sequence[Kernel] = (),
        tag: int = 0,
        scalars: Sequence[Any] = (),
    ) -> Iterator[Job | None]:
        """`tag` tells the messages of this schedule from that of the rank's others."""
        backend, mailbox, items, collective = self.backend, self._mailbox, self.items, self.collective
        loans, landed = self._loans, -1
        try:
            # A `match` on classes would take as long as all the rest of a small hop.
            for at, action in enumerate(actions):
                if type(action) is Pack:
                    item, (slot, layout) = action
                    if (window := self._window(blocks[slot], layout)) is not None:
                        items[item] = window
                    else:
                        items[item] = backend.download(blocks[slot], layout)
                        self._downloading = backend.asynchronous
                elif type(action) is Send:
                    peer, step, names = action
                    if self._downloading and names:
                        yield from self.fence()
                    while mailbox.addresses.get(members[peer]) is None:
                        yield None
                    self._send(members[peer], (tag, step), names)
                elif type(action) is Receive:
                    peer, step, brief = action
                    if brief and (window := self._landing(actions[at + 1 : at + 2], blocks)) is not None:
                        landed = at + (yield from self._receive_into(window, members[peer], (tag, step)))
                        continue
                    message = mailbox.wait(collective, members[peer], (tag, step), brief, self._patience())
                    while message is None:
                        self._moved = 0
                        yield None
                        message = mailbox.take(collective, members[peer], (tag, step), brief)
                    for position, name in enumerate(message.items):
                        items[name] = np.frombuffer(message.payloads[position], _BYTE)
                    continue  # What is brief must land before anything else happens.
                elif type(action) is Land and at != landed:
                    item, (slot, layout) = action
                    values, window = items[item], self._window(blocks[slot], layout)
                    if loans:
                        self._recall(window)
                    if window is not None:
                        window[:] = values
                    else:
                        typed = values.view(DTYPES[layout.dtype]).reshape(layout.shape)
                        backend.upload(blocks[slot], layout, typed)
                    self._moved += values.nbytes
                elif type(action) is Compute:
                    if loans:
                        yield from self._await_loans(None)
                    yield from run_kernel(kernels, action, blocks, scalars if action.is_own else ())
                elif type(action) is Routine:
                    yield from self._await_loans(None)
                    yield from action.run(self._peers(self, action, members, blocks, kernels, tag))
                    self._windows.clear()  # Its regions depend on the data, and so do not come again.
                if self._moved > BREATH:
                    yield from self.breathe()
            if loans:
                yield from self._await_loans(None)
        finally:
            # A rank that is broken off leaves no channel reading memory that is about to be freed.
            if loans:
                self._recall(None)

    def _send(self, worker: int, step: tuple[int, int], names: Sequence[int]) -> None:
        payloads, nbytes = [], 0
        for name in names:
            payload = self.items[name]
            if payload.dtype is not _BYTE or payload.strides != (1,):
                payload = bytes_of(payload)
            payloads.append(payload)
            nbytes += len(payload)
        # A GPU's downloads lie in its pinned ring, which does not wait for a loan.
        loan = Loan(self.wake) if nbytes >= DIRECT_BYTES and not self.backend.asynchronous else None
        self._mailbox.send(self.collective, worker, step, names, payloads, loan)
        if loan is not None and loan.recall is not None:
            self._loans[loan] = payloads
        else:
            self._moved += nbytes

    def _landing(self, following: Sequence[Action], blocks: Mapping[int, Block]) -> NDArray[np.uint8] | None:
        """Where a brief message is going, if it is large and could be received there."""
        if following and type(land := following[0]) is Land and land.region.layout.nbytes >= DIRECT_BYTES:
            return self._window(blocks[land.region.slot], land.region.layout)
        return None

    def _receive_into(
        self, window: NDArray[np.uint8], sender: int, step: tuple[int, int]
    ) -> Generator[None, None, bool]:
        """Says whether the payload is in place. Otherwise it is an item, as after any receive."""
        mailbox, collective, memory = self._mailbox, self.collective, window.data
        yield from self._await_loans(window)
        mailbox.expect(collective, sender, step, memory)
        try:
            # Not between two chunks, when the next would find no place waiting for it.
            if self._received > BREATH:
                self._received = 0
                yield from self.breathe()
            message = mailbox.wait(collective, sender, step, True, self._patience())
            while message is None:
                self._moved = self._received = 0
                yield None
                message = mailbox.take(collective, sender, step, True)
        finally:
            mailbox.expect(collective, sender, step, None)
        self.items[message.items[0]] = np.frombuffer(message.payloads[0], _BYTE)
        is_in_place = message.payloads[0] is memory
        self._received += len(memory) * is_in_place
        return is_in_place

    def _lent(self, window: NDArray[np.uint8] | None) -> list[Loan]:
        """The loans that a write to the window would change; with None, to any memory."""
        for loan in [loan for loan in self._loans if loan.recall is None]:
            del self._loans[loan]
        return [
            loan
            for loan, payloads in self._loans.items()
            if window is None or any(np.may_share_memory(window, each) for each in payloads)
        ]

    def _await_loans(self, window: NDArray[np.uint8] | None) -> Iterator[None]:
        while self._lent(window):
            yield

    def _recall(self, window: NDArray[np.uint8] | None) -> None:
        """For when it cannot step aside, as with a brief item in hand."""
        for loan in self._lent(window):
            if loan.recall is not None:
                loan.recall()

    def breathe(self) -> Iterator[None]:
        """Lets the worker look at the outside."""
        self._moved = 0
        self._host.post(self.wake)
        yield

    def fence(self) -> Iterator[None]:
        """Ends when the device has caught up."""
        yield from self.in_background("fence", self.backend.fence())
        self._downloading = False

    def in_background(self, pool: str, wait: Callable[[], None]) -> Iterator[None]:
        """Ends when a wait has, and raises what that did. The worker meanwhile goes on with other ops."""
        ended: list[BaseException | None] = []

        def then(_: Any, error: BaseException | None) -> None:
            if isinstance(error, DeviceLostError):
                raise error
            ended.append(error)
            self.wake()

        self._host.background(pool, wait, then)
        while not ended:
            yield
        if ended[0] is not None:
            raise ended[0]

    def count(self, nbytes: int) -> None:
        """Notes data that has left for peers by another way."""
        self._mailbox.count(self.collective, nbytes)

    def _window(self, block: Block, layout: Layout) -> NDArray[np.uint8] | None:
        """A region's own bytes, if they are on the host and in one piece."""
        try:
            return self._windows[block, layout]
        except KeyError:
            direct = not self.backend.asynchronous and layout.is_contiguous
            window = bytes_of(self.backend.array(block, layout, writable=True)) if direct else None
            self._windows[block, layout] = window
            return window


PeersOf = Callable[[Mover, Routine, Sequence[int], Mapping[int, Block], Sequence[Kernel], int], Peers]
"""Gives what a routine works with. The last four arguments are those of `Mover.run`."""


def run_kernel(
    kernels: Sequence[Kernel], action: Compute, blocks: Mapping[int, Block], scalars: Sequence[Any]
) -> Iterator[Job]:
    launch, is_slow = kernels[action.kernel]
    job = partial(launch, [blocks[slot] for slot in action.slots], scalars)
    if is_slow:
        yield job
    else:
        job()
