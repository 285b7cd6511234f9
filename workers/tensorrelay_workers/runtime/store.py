"""A worker's buffers and objects, by id."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.protocol.signature import READ, Operand
from tensorrelay_workers.runtime.recording import Recording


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
            yield [self.blocks[buffer] for buffer in buffers]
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
