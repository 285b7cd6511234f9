"""A worker's buffers and objects, by id."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.engine.op import Run
from tensorrelay_workers.memory.spill import Spiller
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Windows


class Shifted(list[int]):
    """An op's buffers, where some of its operands are windows."""

    shifts: Sequence[tuple[int, int]]


def shifting(windows: Windows, run: Run) -> Run:
    def shifted(buffers: Sequence[int], args: Any, externals: Sequence[Any]) -> Any:
        own, count = Shifted(buffers), len(args) - windows.shifts
        own.shifts = [(at, args[count + shift]) for at, shift in windows.operands]
        return run(own, args[:count], externals)

    return shifted


class Store:
    """Any allocation may evict a buffer that is not pinned, and a buffer that comes back has a new block."""

    def __init__(self, backend: Backend, spill_dir: str | None) -> None:
        self.backend = backend
        self.blocks: dict[int, Block] = {}
        """Those that the spiller has no copy of. Others are reached through `holding`."""
        self.objects: dict[int, Any] = {}
        self.launches = 0
        self.recordings: dict[int, Any] = {}
        """Captured graphs at their addresses, each under the empty buffer that stands for it."""
        self.using: Sequence[int] = ()
        """The buffers of the op that has the back end. Each op sets it before anything can allocate."""
        self.pins: dict[int, Sequence[int]] = {}
        """The buffers of each rank that has started, by its op."""
        self.spiller = Spiller(backend, self.blocks, self, spill_dir)
        self.copies = self.spiller.copies
        self._lent: set[int] = set()

    def __contains__(self, buffer: int) -> bool:
        """Whether the buffer has values, on the device or off it."""
        return buffer in self.blocks or buffer in self.copies

    def is_resident(self, buffer: int) -> bool:
        return buffer in self.blocks or buffer in self.objects or buffer in self.spiller.clean

    @contextmanager
    def holding(self, operands: Sequence[Operand], buffers: Sequence[int]) -> Iterator[list[Block]]:
        """The operands' blocks. A buffer gets its memory from the first op that uses it and succeeds.

        So a tensor whose creation failed or was cancelled holds nothing, and can still be recovered.
        """
        self.using, fresh, has_missed = buffers, [], False
        try:
            for operand, buffer in zip(operands, buffers, strict=True):
                if buffer in self.blocks:
                    continue
                if buffer in self.copies:
                    self.spiller.bring(buffer, writes=bool(operand.access & WRITE))
                    has_missed = True
                elif operand.access & READ:
                    raise LookupError("the op reads a tensor that has been freed")
                else:
                    layout = operand.layout
                    block = self.blocks[buffer] = self.backend.allocate(layout.capacity * layout.itemsize)
                    fresh.append(buffer)
                    if not operand.covers:
                        self.backend.clear(block)
            if has_missed:
                self.spiller.fetch_ahead()
            blocks = [self.blocks.get(buffer) or self.spiller.clean[buffer] for buffer in buffers]
            for at, shift in buffers.shifts if isinstance(buffers, Shifted) else ():
                blocks[at] = blocks[at].shifted(shift)
            yield blocks
        except BaseException:
            for buffer in fresh:
                self.free(buffer)
            raise

    def lend(self, operands: Sequence[Operand], buffers: Sequence[int]) -> list[Block]:
        """Blocks for the user's code, which may keep them, and may write those that it has not listed."""
        with self.holding(operands, buffers) as blocks:
            for buffer in self.copies.keys() & buffers:
                self.spiller.bring(buffer, writes=True)
        self._lent.update(buffers)
        return blocks

    def is_lent(self, buffer: int, block: Block) -> bool:
        return buffer in self._lent and self.backend.is_shared(block)

    def pinned(self) -> set[int]:
        # A rank may be broken off on the loop thread meanwhile.
        return set(self.using).union(*self.pins.copy().values())

    def pinned_by_others(self) -> int:
        others = {op_id: own for op_id, own in self.pins.copy().items() if own is not self.using}
        # A rank's scratch memory is under its id, negated.
        buffers = {-op_id for op_id in others}.union(*others.values()).difference(self.using)
        blocks = (self.blocks.get(each) or self.spiller.clean.get(each) for each in buffers)
        arenas = (self.recordings[each].nbytes for each in buffers & self.recordings.keys())
        return sum(block.nbytes for block in blocks if block is not None) + sum(arenas)

    def unrecord_idle(self) -> bool:
        idle = self.recordings.keys() - self.pinned()
        for buffer in idle:
            self.unrecord(buffer)
        return bool(idle)

    def unrecord(self, buffer: int) -> None:
        if (recording := self.recordings.pop(buffer, None)) is not None:
            recording.release()

    def free(self, buffer: int) -> None:
        self.objects.pop(buffer, None)
        self.unrecord(buffer)
        if self._lent:
            self._lent.discard(buffer)
        if (block := self.blocks.pop(buffer, None)) is not None:
            self.backend.free(block)
        elif buffer in self.copies:
            self.spiller.forget(buffer)
