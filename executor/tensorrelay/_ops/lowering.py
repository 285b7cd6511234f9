"""Turns what a capture wrote down into one signature a worker, whose temporaries share memory."""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorrelay._core.capture import Capture, Entry, unpacked
from tensorrelay._core.handle import Buffer, Handle
from tensorrelay._ops import checks
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.replay import Recorded
from tensorrelay_workers.protocol.signature import MAX_BYTES, READ, WRITE, Operand, Signature


class Input(NamedTuple):
    """A buffer whose values a turn takes from before. Only the user keeps it alive."""

    buffer: Buffer
    layout: Layout
    site: str
    """The first op that reads it."""


class Share(NamedTuple):
    """One worker's."""

    signature: bytes
    buffers: Sequence[Buffer]
    written: Sequence[int]
    """Positions among `buffers`."""


class Lowered(NamedTuple):
    shares: Sequence[Share]
    inputs: Sequence[Input]
    kept: Sequence[Handle]
    """On every buffer that is no input."""


@dataclass(slots=True)
class _Use:
    """What one turn does with a buffer."""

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


def lower(capture: Capture) -> Lowered:
    """Under the lock, with the garbage collected."""
    by_worker: dict[int, list[Entry]] = {}
    for entry in _spelt_out(capture):
        by_worker.setdefault(entry.buffers[0].lane.index, []).append(entry)
    members = sorted(by_worker)
    shares, inputs, kept = [], [], list(capture.constants)
    for rank, worker in enumerate(members):
        entries = by_worker[worker]
        uses = _uses(entries)
        lasting = {buffer: use for buffer, use in uses.items() if buffer.handles or use.input}
        places, sizes = _share_out(entries, {key: use for key, use in uses.items() if key not in lasting})
        places = {key: len(lasting) + at for key, at in places.items()} | _numbered(lasting)
        # The last stands for what the worker records, which goes when it does.
        own = [_Use(nbytes, covered=True, written=True) for nbytes in (*sizes, 0)]
        buffers = [*lasting, *(capture.driver.new_buffer(worker) for _ in own)]
        pairs = list(zip(buffers, (*lasting.values(), *own), strict=True))
        inputs += [use.input for _, use in pairs if use.input]
        kept += [_Pin(buffer) for buffer, use in pairs if not use.input]

        forms, sites = _numbered(each.signature for each in entries), _numbered(each.site for each in entries)
        params = {
            "pattern": "replay",
            "members": members,
            "rank": rank,
            "collectives": capture.collectives,
            "forms": list(forms),
            "sites": list(sites),
            "ops": [
                Recorded(forms[signature], sites[site], [places[buffer] for buffer in used], args)
                for site, signature, used, args in entries
            ],
        }
        operands = tuple(use.operand(at) for at, (_, use) in enumerate(pairs))
        if len(signature := Signature("collective", operands, params).pack()) > MAX_BYTES:
            raise UsageError(
                f"capture: worker {worker}'s {len(entries):,} ops take over {MAX_BYTES >> 20} MiB to write "
                "down. Capture one turn of the loop, and replay it with times="
            )
        shares.append(Share(signature, buffers, [at for at, (_, use) in enumerate(pairs) if use.written]))
    return Lowered(shares, inputs, kept)


def whole(buffer: Buffer) -> Handle:
    """A handle that only keeps the buffer alive, or names it to the driver."""
    return Handle(buffer, _NOTHING)


class _Pin(Handle):
    """Is counted apart, so that one graph's hold on a tensor does not hide its rebinding in another."""

    __slots__ = ()

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer, _NOTHING)
        buffer.pins += 1

    def _end(self, by: str) -> None:
        self._buffer.pins -= 1
        super()._end(by)


_NOTHING = Layout.dense("uint8", (0,))


def _numbered(items: Any) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _without_needless_copies(capture: Capture) -> Iterator[Entry]:
    """A host operand that nothing else writes or keeps is read where it was frozen."""
    frozen, stand_ins = {each._buffer for each in capture.constants}, {}
    writes = Counter(
        buffer
        for entry in (capture.entries if frozen else ())
        for operand, buffer in zip(unpacked(entry.signature).operands, entry.buffers, strict=True)
        if operand.access & WRITE
    )
    for entry in capture.entries:
        kind, operands, _ = unpacked(entry.signature)
        if kind == "copy" and entry.buffers[0] in frozen and operands[0].layout == operands[1].layout:
            src, dst = entry.buffers
            if dst.capture is capture and not dst.handles and writes[dst] == 1:
                stand_ins[dst] = src
                continue
        yield (
            entry._replace(buffers=[stand_ins.get(each, each) for each in entry.buffers])
            if stand_ins
            else entry
        )


def _spelt_out(capture: Capture) -> Iterator[Entry]:
    """Its entries, with a fill wherever an op outside a capture would find a new buffer zeroed."""
    seen: set[Buffer] = set()
    for entry in _without_needless_copies(capture):
        kind, operands, _ = unpacked(entry.signature)
        for operand, buffer in zip(operands, entry.buffers, strict=True):
            if kind == "zeros" or (buffer.capture is capture and buffer not in seen and not operand.covers):
                layout = operand.layout.whole
                yield Entry(entry.site, checks.signature("fill", [("dst", WRITE, layout)]), (buffer,), (0,))
            seen.add(buffer)
        if kind != "zeros":
            yield entry


def _uses(entries: Sequence[Entry]) -> dict[Buffer, _Use]:
    uses: dict[Buffer, _Use] = {}
    for number, entry in enumerate(entries):
        pairs = zip(unpacked(entry.signature).operands, entry.buffers, strict=True)
        # An op reads before it writes.
        for operand, buffer in sorted(pairs, key=lambda pair: not pair[0].access & READ):
            layout = operand.layout
            use = uses.setdefault(buffer, _Use(layout.capacity * layout.itemsize))
            if operand.access & READ and not (use.covered or use.input):
                use.input = Input(buffer, layout, entry.site)
            use.last = number
            use.covered |= operand.covers
            use.written |= bool(operand.access & WRITE)
    return uses


def _share_out(entries: Sequence[Entry], uses: dict[Buffer, _Use]) -> tuple[dict[Buffer, int], list[int]]:
    """A slot for each temporary, and the slots' sizes. One takes the smallest free slot that fits it."""
    places: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []
    for number, entry in enumerate(entries):
        used = [buffer for buffer in dict.fromkeys(entry.buffers) if buffer in uses]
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
