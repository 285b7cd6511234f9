"""Turns what a capture wrote down into one instruction, whose temporaries share memory."""

import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorrelay._ir.instruction import Form, Instruction, Plan
from tensorrelay._ir.placement import PerWorker, mask_of
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.capture import Capture
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.replay import Recorded
from tensorrelay_workers.protocol.signature import MAX_BYTES, READ, WRITE, Operand, Signature


class Input(NamedTuple):
    """A buffer whose values an iteration takes from before. Only the user keeps it alive."""

    buffer: Buffer
    worker: int
    layout: Layout
    site: str
    """The first op that reads it."""


class Lowered(NamedTuple):
    plan: Plan | None
    """None for a graph with no ops."""
    buffers: Sequence[Buffer]
    inputs: Sequence[Input]


class _Op(NamedTuple):
    """One worker's share of a captured instruction."""

    site: str
    signature: Signature
    packed: bytes
    buffers: Sequence[Buffer]
    args: Any


@dataclass(slots=True)
class _Use:
    """What one iteration does with a buffer on a worker."""

    nbytes: int
    last: int = 0
    covered: bool = False
    written: bool = False
    input: Input | None = None

    def operand(self, position: int) -> Operand:
        access = READ * (self.input is not None) | WRITE * self.written
        return Operand(
            "", access, position, Layout("uint8", (self.nbytes * self.covered,), (1,), 0, self.nbytes)
        )


def lower(capture: Capture, new_buffer: Callable[[int], Buffer], gpus: Container[int]) -> Lowered:
    """Under the lock, with the garbage collected. `new_buffer` takes the mask of its workers."""
    by_worker = _by_worker(capture)
    members, inputs, signatures = sorted(by_worker), list[Input](), {}
    buffers: dict[Buffer, int] = {}
    spares: list[Buffer] = []
    # Where the data goes depends on its values in these two, so the hosts route it.
    patterns = {op.signature.params.get("pattern") for ops in by_worker.values() for op in ops}
    direct = all(worker in gpus for worker in members) and not patterns & {"route", "partition"}
    for rank, worker in enumerate(members):
        ops = list(_with_fills(capture, list(_without_needless_copies(capture, by_worker[worker]))))
        uses = _uses(worker, ops)
        lasting = {buffer: use for buffer, use in uses.items() if buffer.handles or use.input}
        places, sizes = _share_out(ops, {key: use for key, use in uses.items() if key not in lasting})
        places = {key: len(lasting) + at for key, at in places.items()} | _numbered(lasting)
        # The last stands for what the worker records, which goes when it does.
        own = [_Use(nbytes, covered=True, written=True) for nbytes in (*sizes, 0)]
        spares += (new_buffer(mask_of(members)) for _ in own[len(spares) :])
        inputs += [use.input for use in lasting.values() if use.input]

        forms, sites = _numbered(each.packed for each in ops), _numbered(each.site for each in ops)
        params = {
            "pattern": "replay",
            "members": members,
            "rank": rank,
            "buffers": [buffers.setdefault(each, len(buffers)) for each in (*lasting, *spares[: len(own)])],
            "collectives": capture.collectives,
            "direct": direct,
            "forms": list(forms),
            "sites": list(sites),
            "ops": [
                Recorded(forms[op.packed], sites[op.site], [places[buffer] for buffer in op.buffers], op.args)
                for op in ops
            ],
        }
        operands = tuple(use.operand(at) for at, use in enumerate((*lasting.values(), *own)))
        signatures[worker] = Signature("collective", operands, params)
    if not members:
        return Lowered(None, (), ())
    form = Form(signatures, len(buffers))
    for worker, packed in form.packed.items():
        if len(packed) > MAX_BYTES:
            raise UsageError(
                f"capture: worker {worker}'s {len(by_worker[worker]):,} ops take over {MAX_BYTES >> 20} MiB "
                "to write down. Capture one iteration of the loop, and replay it with times="
            )
    plan = Plan([Instruction(form, tuple(range(len(buffers))))], writes=[at for at, _ in form.writes])
    return Lowered(plan, list(buffers), inputs)


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _by_worker(capture: Capture) -> dict[int, list[_Op]]:
    ops: dict[int, list[_Op]] = {}
    collectives = 0
    for site, form, buffers, args in capture.entries:
        for worker, signature in form.signatures.items():
            own = args[worker] if type(args) is PerWorker else args
            used = [buffers[at].on(worker) for at in form.positions(worker)]
            op = _Op(
                site, signature, form.packed[worker], used, (collectives, *own) if form.is_collective else own
            )
            ops.setdefault(worker, []).append(op)
        collectives += form.is_collective
    return ops


def _without_needless_copies(capture: Capture, ops: Sequence[_Op]) -> Iterator[_Op]:
    """A host operand that nothing else writes or keeps is read where it was frozen."""
    frozen, stand_ins = {leaf for each in capture.frozen for leaf in each.leaves}, {}
    writes = Counter(
        buffer
        for op in (ops if frozen else ())
        for operand, buffer in zip(op.signature.operands, op.buffers, strict=True)
        if operand.access & WRITE
    )
    for op in ops:
        kind, operands, _ = op.signature
        if kind == "copy" and op.buffers[0] in frozen and operands[0].layout == operands[1].layout:
            src, dst = op.buffers
            if dst.capture is capture and not dst.handles and writes[dst] == 1:
                stand_ins[dst] = src
                continue
        yield op._replace(buffers=[stand_ins.get(each, each) for each in op.buffers]) if stand_ins else op


def _with_fills(capture: Capture, ops: Sequence[_Op]) -> Iterator[_Op]:
    """With a fill wherever an op outside a capture would find a new buffer zeroed."""
    seen: set[Buffer] = set()
    for op in ops:
        kind, operands, _ = op.signature
        for operand, buffer in zip(operands, op.buffers, strict=True):
            if kind == "zeros" or (buffer.capture is capture and buffer not in seen and not operand.covers):
                fill = Signature("fill", (Operand("dst", WRITE, 0, operand.layout.whole),), {})
                yield _Op(op.site, fill, fill.pack(), (buffer,), (0,))
            seen.add(buffer)
        if kind != "zeros":
            yield op


def _uses(worker: int, ops: Sequence[_Op]) -> dict[Buffer, _Use]:
    uses: dict[Buffer, _Use] = {}
    for number, op in enumerate(ops):
        pairs = zip(op.signature.operands, op.buffers, strict=True)
        # An op reads before it writes.
        for operand, buffer in sorted(pairs, key=lambda pair: not pair[0].access & READ):
            layout = operand.layout
            use = uses.setdefault(buffer, _Use(layout.capacity * layout.itemsize))
            if operand.access & READ and not (use.covered or use.input):
                use.input = Input(buffer, worker, layout, op.site)
            use.last = number
            use.covered |= operand.covers
            use.written |= bool(operand.access & WRITE)
    return uses


def _share_out(ops: Sequence[_Op], uses: dict[Buffer, _Use]) -> tuple[dict[Buffer, int], list[int]]:
    """A slot for each temporary, and the slots' sizes. One takes the smallest free slot that fits it."""
    places: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []
    for number, op in enumerate(ops):
        used = [buffer for buffer in dict.fromkeys(op.buffers) if buffer in uses]
        for buffer in used:
            if buffer not in places:
                nbytes = uses[buffer].nbytes
                if free:
                    _, slot = free.pop(min(bisect.bisect_left(free, (nbytes, 0)), len(free) - 1))
                else:
                    slot = len(sizes)
                    sizes.append(0)
                places[buffer], sizes[slot] = slot, max(sizes[slot], nbytes)
        for buffer in used:
            if uses[buffer].last == number:
                bisect.insort(free, (sizes[places[buffer]], places[buffer]))
    return places, sizes
