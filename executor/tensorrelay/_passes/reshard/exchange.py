"""Writes down a collective that copies regions between workers and runs kernels on what arrives."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorrelay._ir.primitive import Kernel, Use
from tensorrelay._ir.program import Ref
from tensorrelay_workers.protocol.collective import Move, Round
from tensorrelay_workers.protocol.region import SCRATCH, Region
from tensorrelay_workers.protocol.signature import READ, WRITE, Signature


@dataclass
class _Round:
    sends: list[tuple[int, int, Region]] = field(default_factory=list)
    receives: list[tuple[int, int, Region]] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    early: int = 0


class Exchange:
    def __init__(self, inputs: Sequence[Ref], outputs: Sequence[Ref], cleared: Container[int] = ()) -> None:
        """Its moves and kernels must write every element of the outputs. In the slots that are `cleared`,
        they read only what they have written."""
        self.scratch: defaultdict[int, int] = defaultdict(int)
        """Bytes, by worker."""
        self._inputs, self._outputs, self._cleared = inputs, outputs, cleared
        self._rounds: defaultdict[int, defaultdict[int, _Round]] = defaultdict(lambda: defaultdict(_Round))
        self._read: defaultdict[int, set[int]] = defaultdict(set)
        self._traffic: Counter[tuple[int, bool]] = Counter()
        self._moves = 0

    @property
    def traffic(self) -> int:
        """The most bytes that a worker sends or receives."""
        return max(self._traffic.values(), default=0)

    @property
    def round_count(self) -> int:
        return 1 + max((max(rounds, default=-1) for rounds in self._rounds.values()), default=-1)

    def move(self, source: int, src: Region, target: int, dst: Region, number: int = 0) -> None:
        """`number` is that of the round."""
        self._rounds[source][number].sends.append((target, self._moves, src))
        self._rounds[target][number].receives.append((source, self._moves, dst))
        self._read[source].add(src.slot)
        self._moves += 1
        if source != target:
            self._traffic[source, True] += src.layout.nbytes
            self._traffic[target, False] += src.layout.nbytes

    def compute(self, worker: int, kernel: Kernel, number: int, *, needs_peers: bool) -> None:
        own = self._rounds[worker][number]
        own.early += own.early == len(own.kernels) and not needs_peers
        own.kernels.append(kernel)
        self._read[worker].update(region.slot for _, access, region in kernel.uses if access & READ)

    def ranks(
        self, signed: Callable[[int, Kernel], Signature]
    ) -> dict[int, tuple[list[Use], dict[str, Any]]]:
        """For each member in order, its operands and its own params."""
        members = sorted({*self._rounds, *(worker for ref in self._outputs for worker in ref.spec.layouts)})
        rank_of = {worker: rank for rank, worker in enumerate(members)}
        return {worker: self._rank(worker, rank_of, signed) for worker in members}

    def _rank(
        self, worker: int, rank_of: dict[int, int], signed: Callable[[int, Kernel], Signature]
    ) -> tuple[list[Use], dict[str, Any]]:
        read = {slot for slot in self._read[worker] if slot not in self._cleared}
        held = [(ref, READ) for ref in self._inputs if ref.slot in read]
        held += [(ref, WRITE | READ * (ref.slot in read)) for ref in self._outputs]
        uses: list[Use] = [
            ("tensor", access, Region(slot, spec.layouts[worker]))
            for (slot, spec), access in held
            if worker in spec.layouts
        ]
        position = {SCRATCH: SCRATCH} | {region.slot: at for at, (*_, region) in enumerate(uses)}

        def moves(ends: list[tuple[int, int, Region]]) -> list[Move]:
            return [Move(rank_of[peer], item, position[slot], layout) for peer, item, (slot, layout) in ends]

        rounds = [
            Round(
                moves(own.sends),
                moves(own.receives),
                [
                    (signed(worker, kernel).pack(), [position[region.slot] for *_, region in kernel.uses])
                    for kernel in own.kernels
                ],
                own.early,
            )
            for _, own in sorted(self._rounds[worker].items()) or [(0, _Round())]
        ]
        return uses, {"rounds": rounds, "scratch": self.scratch[worker]}
