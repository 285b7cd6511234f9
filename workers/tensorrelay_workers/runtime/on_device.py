"""A replay's interval with no word from the host: an iteration is one command buffer, transfers and all."""

from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Bound, CommandBuffer, Gated, Plan, Recorder
from tensorrelay_workers.backends.communicator import Communicator, Transfer
from tensorrelay_workers.protocol.region import SCRATCH
from tensorrelay_workers.protocol.replay import Until
from tensorrelay_workers.runtime.direct import Group, transfers_of


class OnDevice:
    """Part of a `Recording`. Each form is recorded at its first use, and all of it runs off the loop."""

    def __init__(
        self,
        backend: Backend,
        recorder: Recorder,
        programs: Sequence[Any],
        stages: Sequence[Bound | Group | None],
        blocks: Sequence[Block],
        members: Sequence[int],
        rank: int,
    ) -> None:
        """The last of the blocks is the scratch memory."""
        spans = [span for stage in stages if isinstance(stage, list) for span in stage]
        self.sent = sum(span.nbytes for span in spans if span.sends)
        """The bytes that leave in an iteration."""
        self._backend = backend
        self._recorder = recorder
        self._programs = programs
        self._stages = stages
        self._blocks = blocks
        self._members = members
        self._rank = rank
        # Transfers go on in an iteration whose kernels are skipped, so they may write only temporaries.
        self._may_gate = all(span.sends or span.slot == SCRATCH for span in spans)
        self._communicator: Communicator | None = None
        self._plain: CommandBuffer | None = None
        self._gated: tuple[Until, Gated | None] | None = None

    def is_gated(self, until: Until) -> bool:
        """Whether the device can look at `until` by itself, so that an interval may have many iterations."""
        return self._gated is not None and self._gated[0] == until and self._gated[1] is not None

    def run(self, communicator: Communicator | None, times: int, until: Until | None) -> tuple[int, bool]:
        """Gives the number of iterations, and whether this rank knows the last to have set `until`."""
        if communicator is not self._communicator:
            self._communicator, self._plain, self._gated = communicator, None, None
        if until is not None and times > 1:
            if (gated := self._gate(until)) is None:
                raise RuntimeError("the replay's graph could not be made again for a new communicator")
            self._launch(gated, times)
            return gated.outcome()
        self._plain = self._plain or self._recorder.record(self._programs, self._ops())
        self._launch(self._plain, times)
        if until is None:
            return times, False
        self._gate(until)
        if until.layout is None:
            return 1, False
        value = self._backend.download(self._blocks[until.slot], until.layout)
        self._backend.fence()()
        return 1, bool(value)

    def _launch(self, command_buffer: CommandBuffer, times: int) -> None:
        if (communicator := self._communicator) is None:
            command_buffer(times)
            return
        with communicator.issuing():
            command_buffer(times)
        communicator.await_kernels()

    def _ops(self) -> list[Bound]:
        return [stage if isinstance(stage, Bound) else self._bound(stage) for stage in self._stages]

    def _bound(self, group: Group | None) -> Bound:
        communicator = self._communicator
        assert communicator is not None
        transfers = transfers_of(group or [], self._members, self._blocks)

        def launch(*_: Any) -> None:
            communicator.start(transfers) if transfers else communicator.join()

        return Bound(Plan((), lambda _: launch, recordable=True), (), (), (), "a transfer between GPUs")

    def _gate(self, until: Until) -> Gated | None:
        communicator, watcher = self._communicator, self._members.index(until.worker)

        def spread(address: int, nbytes: int) -> None:
            if communicator is not None:
                sends = self._rank == watcher
                peers = {*range(len(self._members))} - {watcher} if sends else {watcher}
                communicator.start([Transfer(sends, peer, address, nbytes) for peer in sorted(peers)])

        if self._gated is None or self._gated[0] != until:
            flag = until.layout and (self._blocks[until.slot], until.layout)
            self._gated = until, self._recorder.gated(self._ops(), flag, spread) if self._may_gate else None
        return self._gated[1]
