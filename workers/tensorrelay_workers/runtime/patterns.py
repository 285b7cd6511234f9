"""The schedule of each collective: along a tree for small tensors, and round a ring for large ones.

Every schedule opens with one round up and down the tree, and writes no operand before that is over. So a
worker that writes or completes knows that all the others have good inputs and their memory. Small data rides
on that round. Large data follows it, and so never piles up at a worker that has yet to start.

The tree is binary with twin roots, ranks 0 and 1, which hear from each other at once: two workers take one
exchange. A small schedule lands what it receives at once, and sends only what it has packed, so that each
message can be handled alone. The order in which values are combined depends only on the shape, the dtype and
the ranks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorrelay_workers.protocol.collective import Move, Round
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.region import SCRATCH, Region
from tensorrelay_workers.protocol.signature import Signature
from tensorrelay_workers.runtime.partition import Partitioner
from tensorrelay_workers.runtime.routing import Router
from tensorrelay_workers.runtime.schedule import Compute, Routine, Schedule

CHUNK_BYTES = 16 << 20
"""A hop through the object store costs milliseconds at any size, but smaller chunks overlap more."""
NEAR_CHUNK_BYTES = 1 << 20
"""Through shared memory: those in flight stay in the processor's cache."""
ROUTED = ("route", "partition")
"""The patterns whose traffic depends on the data."""

Chunks = Sequence[Sequence[Region]]
"""For each rank, the chunks of the piece that is its own."""


def schedule_of(signature: Signature, *, agreed: bool = False) -> Schedule:
    schedule = Schedule(signature, agreed=agreed)
    _PATTERNS[signature.params["pattern"]](schedule)
    return schedule


# The tree


def above(rank: int) -> int:
    return 1 - rank if rank < 2 else rank // 2 - 1


def below(rank: int, size: int) -> range:
    return range(2 * rank + 2, min(2 * rank + 4, size))


def _below(plan: Schedule) -> range:
    return below(plan.rank, plan.size)


def _is_under(rank: int, top: int) -> bool:
    while rank > max(top, 1):
        rank = above(rank)
    return rank == top


def _round(
    plan: Schedule,
    items: Callable[[int], Sequence[int]] = lambda peer: (),
    heard: Callable[[int], None] = lambda peer: None,
) -> None:
    """A message each way along every edge, with that neighbour's `items`. `heard` follows a receive."""
    for child in _below(plan):
        plan.receive(child)
        heard(child)
    if plan.size > 1:
        plan.send(above(plan.rank), items(above(plan.rank)))
        plan.receive(above(plan.rank))
        heard(above(plan.rank))
    for child in _below(plan):
        plan.send(child, items(child))


def _landing(plan: Schedule, dst: Region) -> Region:
    """Where to put what a message of the round brings. Only a leaf knows by then that all have started."""
    is_safe = plan.agreed or dst.slot == SCRATCH or not _below(plan)
    return dst if is_safe else plan.temporary(dst.layout.dtype, dst.layout.shape)


def _spread(plan: Schedule, own: Region, pieces: Mapping[int, Region]) -> None:
    """Brings everyone the piece of each other rank, as the item of that number."""
    ranks = [rank for rank, piece in pieces.items() if piece.layout.size]
    landings = {rank: _landing(plan, pieces[rank]) for rank in ranks if rank != plan.rank}

    def lacked_by(peer: int) -> list[int]:
        if peer == above(plan.rank):
            return [rank for rank in ranks if _is_under(rank, plan.rank)]
        return [rank for rank in ranks if not _is_under(rank, peer)]

    def land(peer: int) -> None:
        brought = sorted({*ranks} - {*lacked_by(peer)})
        for rank in brought:
            plan.land(rank, landings[rank])
        for rank in brought if _below(plan) else ():
            plan.pack(rank, landings[rank])

    if plan.rank in ranks and plan.size > 1:
        plan.pack(plan.rank, own)
    _round(plan, lacked_by, land)
    for rank, landing in landings.items():
        plan.copy(pieces[rank], landing)


def _total(plan: Schedule, values: Region) -> Region:
    """A temporary with everyone's values combined."""
    total, spare = (plan.temporary(values.layout.dtype, values.layout.shape) for _ in range(2))
    # The twins end with the same launch on the same operands, and so with the same bits, a NaN's too.
    own, other = (spare, total) if plan.rank == 1 else (total, spare)
    plan.copy(own, values)
    for child in _below(plan):
        plan.receive(child)
        plan.land(0, other)
        plan.combine(own, own, other)
    plan.pack(0, own)
    plan.send(above(plan.rank), (0,))
    plan.receive(above(plan.rank))
    plan.land(0, other if plan.rank < 2 else total)
    if plan.rank < 2:
        plan.combine(total, total, spare)
    if _below(plan):
        plan.pack(0, total)
    for child in _below(plan):
        plan.send(child, (0,))
    return total


# The ring


@contextmanager
def _streaming(plan: Schedule) -> Iterator[None]:
    if not plan.agreed:
        _round(plan)
    start = len(plan.actions)
    yield
    plan.meter(start)


def _circuits(chunks: Chunks) -> Iterator[list[Region | None]]:
    """A circuit of the ring takes one chunk of each rank's, which bounds what is in flight."""
    for circuit in range(max(map(len, chunks))):
        yield [piece[circuit] if circuit < len(piece) else None for piece in chunks]


def _gather_circuit(plan: Schedule, circuit: Sequence[Region | None]) -> None:
    rank, size = plan.rank, plan.size
    for step in range(size - 1):
        if leaving := circuit[(rank - step) % size]:
            if step == 0:
                plan.pack(0, leaving)
            plan.send((rank + 1) % size, (0,))
        if arriving := circuit[(rank - step - 1) % size]:
            plan.receive((rank - 1) % size, brief=step == size - 2)
            plan.land(0, arriving)


def _reduce_circuit(
    plan: Schedule, circuit: Sequence[Region | None], room: Region, result: Region | None
) -> None:
    """Each chunk starts at the rank after its own, and gains everyone's values on its way there."""
    rank, size = plan.rank, plan.size
    for step in range(size - 1):
        if leaving := circuit[(rank - step - 1) % size]:
            plan.pack(0, room.dense(leaving.layout.shape) if step else leaving)
            plan.send((rank + 1) % size, (0,))
        if values := circuit[(rank - step - 2) % size]:
            so_far = room.dense(values.layout.shape)
            plan.receive((rank - 1) % size, brief=True)
            plan.land(0, so_far)
            plan.combine(result if result and step == size - 2 else so_far, so_far, values)


def _room(plan: Schedule, chunks: Chunks) -> Region:
    largest = max((chunk.layout for piece in chunks for chunk in piece), key=lambda layout: layout.size)
    return plan.temporary(largest.dtype, (largest.size,))


def _chunk_bytes(plan: Schedule) -> int:
    return min(CHUNK_BYTES, NEAR_CHUNK_BYTES) if plan.params["near"] else CHUNK_BYTES


def _chunks(plan: Schedule, pieces: Sequence[Region]) -> Chunks:
    return [list(piece.chunks(_chunk_bytes(plan))) for piece in pieces]


# The patterns


def _all_reduce(plan: Schedule) -> None:
    (tensor,) = plan.operands
    if plan.size == 1 or not tensor.layout.size:
        _round(plan)
    elif plan.params["small"]:
        plan.copy(tensor, _total(plan, tensor))
    else:
        nbytes = min(_chunk_bytes(plan), -(-tensor.layout.nbytes // plan.size))
        if plan.params.get("totals"):  # No chunk may cut one.
            nbytes = max(nbytes, tensor.layout.shape[-1] * tensor.layout.itemsize)
        boxes = list(tensor.chunks(nbytes))
        chunks = [boxes[rank :: plan.size] for rank in range(plan.size)]
        room = _room(plan, chunks)
        with _streaming(plan):
            for circuit in _circuits(chunks):
                _reduce_circuit(plan, circuit, room, circuit[plan.rank])
                _gather_circuit(plan, circuit)


def _reduce_scatter(plan: Schedule) -> None:
    (values, output), cuts = plan.operands, (plan.params["axis"], plan.params["extents"])
    if plan.size == 1 or not values.layout.size:
        _round(plan)
        if plan.size == 1:
            _move(plan, output, values)
    elif plan.params["small"]:
        plan.copy(output, _total(plan, values).split(*cuts)[plan.rank])
    else:
        pieces, target = values.split(*cuts), output
        if output.overlaps(values) and not output.coincides(pieces[plan.rank]):
            target = plan.temporary(output.layout.dtype, output.layout.shape)
        chunks, results = _chunks(plan, pieces), target.chunks(_chunk_bytes(plan))
        room = _room(plan, chunks)
        with _streaming(plan):
            for circuit in _circuits(chunks):
                _reduce_circuit(plan, circuit, room, next(results, None))
        plan.copy(output, target)


def _broadcast(plan: Schedule) -> None:
    (tensor,), root = plan.operands, plan.params["root"]
    if plan.params["small"]:
        _spread(plan, tensor, {root: tensor})
    else:
        boxes = list(tensor.chunks(_chunk_bytes(plan)))
        chunks = [boxes if rank == root else [] for rank in range(plan.size)]
        with _streaming(plan):
            for circuit in _circuits(chunks):
                _gather_circuit(plan, circuit)


def _all_gather(plan: Schedule) -> None:
    own, output = plan.operands
    pieces = output.split(plan.params["axis"], plan.params["extents"])
    if plan.params["small"] and plan.agreed:
        _move(plan, pieces[plan.rank], own)
        _spread(plan, pieces[plan.rank], dict(enumerate(pieces)))
    elif plan.params["small"]:
        own = plan.aside(own, (piece for rank, piece in enumerate(pieces) if rank != plan.rank))
        _spread(plan, own, dict(enumerate(pieces)))
        _move(plan, pieces[plan.rank], own)
    else:
        with _streaming(plan):
            _move(plan, pieces[plan.rank], own)
            for circuit in _circuits(_chunks(plan, pieces)):
                _gather_circuit(plan, circuit)


def _move(plan: Schedule, dst: Region, src: Region) -> None:
    if not dst.coincides(src):
        plan.copy(dst, plan.aside(src, (dst,)))


def _exchange(plan: Schedule) -> None:
    rounds = [Round(*each) for each in plan.params["rounds"]]
    if plan.params["small"]:
        _exchange_at_once(plan, _Copies(plan, rounds[0]), rounds[0])
        return
    rank, size = plan.rank, plan.size
    with _streaming(plan):
        for each in rounds:
            copies = _Copies(plan, each)
            # In each step of the ring a worker has one peer to send to and one to hear from.
            shifts = {(peer - rank) % size for peer in copies.leaving}
            for shift in sorted(shifts | {(rank - peer) % size for peer in copies.arriving}):
                to, source = (rank + shift) % size, (rank - shift) % size
                flows = (copies.leaving.get(to, {}).values(), copies.arriving.get(source, {}).values())
                streams = [[chunk for part in _chunks(plan, list(flow)) for chunk in part] for flow in flows]
                for sent, received in _circuits(streams):
                    if sent:
                        plan.pack(0, sent)
                        plan.send(to, (0,))
                    if received:
                        plan.receive(source, brief=True)
                        plan.land(0, received)
            for dst, src in copies.local:
                plan.copy(dst, src)
            _compute(plan, each.kernels)


class _Copies:
    """Those of one round: by peer and item, and within the worker. An overwritten source is set aside."""

    def __init__(self, plan: Schedule, moves: Round) -> None:
        self.leaving: dict[int, dict[int, Region]] = {}
        self.arriving: dict[int, dict[int, Region]] = {}
        for peer, item, dst in (_region(plan, each) for each in moves.receives):
            self.arriving.setdefault(peer, {})[item] = dst
        for peer, item, src in (_region(plan, each) for each in moves.sends):
            if peer == plan.rank and src.coincides(self.arriving[peer][item]):
                del self.arriving[peer][item]
            else:
                self.leaving.setdefault(peer, {})[item] = src
        written = [dst for items in self.arriving.values() for dst in items.values()]
        for peer, items in self.leaving.items():
            # Small messages have all left before anything is written.
            if peer == plan.rank or not plan.params["small"]:
                items.update({item: plan.aside(src, written) for item, src in items.items()})
        targets = self.arriving.pop(plan.rank, {})
        self.local = [(targets[item], src) for item, src in self.leaving.pop(plan.rank, {}).items()]


def _slot(plan: Schedule, operand: int) -> int:
    return SCRATCH if operand == SCRATCH else plan.operands[operand].slot


def _region(plan: Schedule, move: Sequence[Any]) -> tuple[int, int, Region]:
    peer, item, operand, layout = Move(*move)
    return peer, item, Region(_slot(plan, operand), Layout(*layout))


def _compute(plan: Schedule, kernels: Sequence[tuple[bytes, Sequence[int]]]) -> None:
    for packed, operands in kernels:
        plan.actions.append(Compute(len(plan.kernels), tuple(_slot(plan, at) for at in operands), True))
        plan.kernels.append(Signature.unpack(packed))


def _exchange_at_once(plan: Schedule, copies: _Copies, moves: Round) -> None:
    """What is for a neighbour in the tree rides on the round, and the rest goes straight."""
    neighbours, leaving = set() if plan.agreed else {above(plan.rank), *_below(plan)}, copies.leaving
    for items in leaving.values():
        for item, src in items.items():
            plan.pack(item, src)
    for peer in sorted(leaving.keys() - neighbours):
        plan.send(peer, list(leaving[peer]))
    landed: list[tuple[Region, Region]] = []

    def land(peer: int) -> None:
        for item, dst in copies.arriving.pop(peer, {}).items():
            landed.append((dst, _landing(plan, dst)))
            plan.land(item, landed[-1][1])

    if not plan.agreed:
        _round(plan, lambda peer: list(leaving.get(peer, ())), land)
    for dst, src in (*copies.local, *landed):
        plan.copy(dst, src)
    _compute(plan, moves.kernels[: moves.early])
    for peer, items in copies.arriving.items():
        plan.receive(peer)
        for item, dst in items.items():
            plan.land(item, dst)
    _compute(plan, moves.kernels[moves.early :])


def _route(plan: Schedule) -> None:
    router = Router(plan)
    plan.actions.append(Routine(router.check))
    with _streaming(plan):
        plan.actions.append(Routine(router.run, plan.params["direct"]))


def _partition(plan: Schedule) -> None:
    with _streaming(plan):
        plan.actions.append(Routine(Partitioner(plan).run, plan.params["direct"]))


_PATTERNS = {
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "exchange": _exchange,
    "route": _route,
    "partition": _partition,
}
