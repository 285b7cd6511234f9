"""What the planner makes of an op: the instructions that carry it out, for any buffers and scalars."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorrelay._ir.placement import mask_of
from tensorrelay._ir.spec import Spec
from tensorrelay_workers.protocol.signature import WRITE, Signature


class Form:
    """All of an instruction but its buffers and scalars.

    Each worker is told its own signature once, under the form's number. From then on the same bytes go to
    all of them.
    """

    __slots__ = (
        "is_collective",
        "mask",
        "nbytes",
        "packed",
        "signatures",
        "uses",
        "weight",
        "workers",
        "writes",
    )

    def __init__(self, signatures: Mapping[int, Signature], buffers: int, weight: int = 1) -> None:
        self.signatures = signatures
        self.packed = {worker: signature.pack() for worker, signature in signatures.items()}
        self.nbytes = sum(map(len, self.packed.values()))
        self.workers = tuple(signatures)
        self.mask = mask_of(signatures)
        self.is_collective = signatures[self.workers[0]].is_collective
        self.weight = weight
        """What it counts as among the work in flight to a worker."""
        self.uses = [0] * buffers
        """For each buffer, the mask of the workers that use it."""
        written: dict[int, int] = {}
        for worker, signature in signatures.items():
            for at, operand in zip(self.positions(worker), signature.operands, strict=True):
                self.uses[at] |= 1 << worker
                if operand.access & WRITE:
                    written[at] = written.get(at, 0) | 1 << worker
        self.writes = tuple(written.items())
        """The position of each buffer that it writes, with the mask of the workers that do."""

    def positions(self, worker: int) -> Sequence[int]:
        """For each operand of a worker's signature, a position among the instruction's buffers."""
        signature = self.signatures[worker]
        return signature.params["buffers"] if self.is_collective else range(len(signature.operands))


class Instruction(NamedTuple):
    form: Form
    slots: tuple[int, ...]
    """Its buffers, as positions among the op's operands and then its temporaries."""
    scalars: Sequence[Any] | None = None
    """Constants, `PerWorker`s and `Arg`s, or None for the op's own scalars as they are."""
    is_held: bool = True
    """Whether the op's `after=` applies to it."""
    frees: tuple[int, ...] = ()
    """The temporaries of which it is the last use."""


class Plan(NamedTuple):
    instructions: Sequence[Instruction]
    results: Sequence[Spec] = ()
    """The new tensors, whose slots follow those of the operands that were given."""
    temporaries: Sequence[int] = ()
    """The mask of the workers of each."""
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    """Positions among the operands that were given."""
    gathered: int = 0
    """The bytes of the largest operand that has to be gathered or replicated whole."""
    lookups: int = 0
    """Whether the kernel registry had a say in it."""
    calls: dict[str, Any] = {}  # noqa: RUF012
    """For automatic replay: what stands for it at each site."""
    takes_shifts: bool = False
    """Whether the shifts of the operands that are windows must follow the op's scalars."""


class Step(NamedTuple):
    """An instruction of a `Series`."""

    site: str
    form: Form
    slots: tuple[int, ...]
    args: Any
    """Constants and `Arg`s, or a `PerWorker` of those."""


class Free(NamedTuple):
    slot: int
    mask: int


class Series:
    """Many instructions, for any buffers and scalars. A worker is sent them once, as a *template*."""

    __slots__ = ("entries", "parts", "scalars", "steps")

    def __init__(
        self, entries: Sequence[Step | Free], scalars: int, parts: Mapping[int, Mapping[int, int]]
    ) -> None:
        self.entries = entries
        self.steps = [each for each in entries if isinstance(each, Step)]
        self.scalars = scalars
        """How many it takes."""
        self.parts = parts
        """For the slot of a buffer that has parts, the slot that stands for it on each of its workers."""
