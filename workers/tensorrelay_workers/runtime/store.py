"""A worker's buffers and objects, by id."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.engine.op import Run
from tensorrelay_workers.protocol.signature import READ, Operand, Windows
from tensorrelay_workers.runtime.recording import Recording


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
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.blocks: dict[int, Block] = {}
        self.objects: dict[int, Any] = {}
        self.launches = 0
        self.recordings: dict[int, Recording] = {}
        """Each under the empty buffer that stands for it."""

    @contextmanager
    def holding(self, operands: Sequence[Operand], buffers: Sequence[int]) -> Iterator[list[Block]]:
        """The operands' blocks. A buffer gets its memory from the first op that uses it and succeeds.

        So a tensor whose creation failed or was cancelled holds nothing, and can still be recovered.
        """
        fresh = []
        try:
            for operand, buffer in zip(operands, buffers, strict=True):
                if buffer not in self.blocks:
                    if operand.access & READ:
                        raise LookupError("the op reads a tensor that has been freed")
                    layout = operand.layout
                    block = self.blocks[buffer] = self.backend.allocate(layout.capacity * layout.itemsize)
                    fresh.append(buffer)
                    if not operand.covers:
                        self.backend.clear(block)
            blocks = [self.blocks[buffer] for buffer in buffers]
            for at, shift in buffers.shifts if isinstance(buffers, Shifted) else ():
                blocks[at] = blocks[at].shifted(shift)
            yield blocks
        except BaseException:
            for buffer in fresh:
                self.free(buffer)
            raise

    def unrecord(self, buffer: int) -> None:
        if (recording := self.recordings.pop(buffer, None)) is not None:
            recording.release()

    def free(self, buffer: int) -> None:
        self.objects.pop(buffer, None)
        self.unrecord(buffer)
        if (block := self.blocks.pop(buffer, None)) is not None:
            self.backend.free(block)
