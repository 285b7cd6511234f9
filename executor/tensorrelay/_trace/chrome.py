"""Tracks as events of Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorrelay._ir.site import op_of
from tensorrelay._trace.track import COMPILE, COMPUTE, DRIVER, PEERS, Track, use_of
from tensorrelay_workers.protocol.questions import MOVES

_OPS, _DEVICE, _SPILLS, _COMPILES = 1, 2, 3, 4
_LEAST_HOP = 1e-6
_WAITS = {
    COMPUTE: "wait for the device",
    COMPILE: "wait for a kernel",
    PEERS: "wait for a peer",
    DRIVER: "wait for the driver",
}

Event = dict[str, Any]


def events(tracks: Sequence[Track]) -> list[Event]:
    return [*(event for track in tracks for event in _slices(track)), *_arrows(tracks)]


def _at(track: Track, thread: int, seconds: float) -> Event:
    # Perfetto takes process 0 for the system's idle task.
    return {"pid": track.worker.index + 1, "tid": _thread(track, thread), "ts": _micros(track, seconds)}


def _thread(track: Track, thread: int) -> int:
    return 1000 * (track.worker.index + 1) + thread


def _micros(track: Track, seconds: float) -> float:
    return round(1e6 * max(seconds + track.shift, 0), 3)


def _slices(track: Track) -> Iterator[Event]:
    worker, timeline = track.worker, track.timeline

    def named(what: str, thread: int, name: str) -> Event:
        return {"ph": "M", "name": what, **_at(track, thread, -track.shift), "args": {"name": name}}

    def drawn(thread: int, category: str, name: str, began: float, ended: float, **args: Any) -> Event:
        at = _at(track, thread, began)
        length = round(_micros(track, ended) - at["ts"], 3)
        return {"ph": "X", "cat": category, "name": name, **at, "dur": length, "args": args}

    def submitted(thread: int, category: str, site: str, began: float, ended: float, **args: Any) -> Event:
        return drawn(thread, category, op_of(site), began, ended, line=site.partition(" at ")[2], **args)

    yield named("process_name", _OPS, f"worker {worker.index} ({worker.device}, node {worker.node[:8]})")
    yield named("thread_name", _OPS, "ops")
    for span in timeline.spans:
        yield submitted(_OPS, use_of(span), track.site(span.op), span.began, span.ended, kind=span.kind)
    for use, began, ended in track.gaps:
        yield drawn(_OPS, "wait", _WAITS[use], began, ended)
    if timeline.on_device:
        yield named("thread_name", _DEVICE, "device")
    for op_id, began, ended in timeline.on_device:
        yield submitted(_DEVICE, "device", track.site(op_id), began, ended)

    if any(detail.what in MOVES for detail in timeline.details):
        yield named("thread_name", _SPILLS, "spilling")

    busy: list[float] = []
    for what, name, began, ended in sorted(timeline.details, key=lambda detail: detail.began):
        if what == "kernels":
            yield submitted(_OPS, "compute", name, began, ended)
        elif what == "wait":
            yield drawn(_OPS, "wait", f"wait for {name}", began, ended)
        elif what in MOVES:
            yield drawn(_SPILLS, "spill", f"{what} {name}", began, ended)
        elif what == "compile":
            # Compiles overlap, and slices on one thread may only nest.
            row = next((row for row, until in enumerate(busy) if until <= began), len(busy))
            if row == len(busy):
                yield named("thread_name", _COMPILES + row, "compiles")
            busy[row : row + 1] = [ended]
            yield drawn(_COMPILES + row, "compile", f"compile {name}", began, ended)


def _arrows(tracks: Sequence[Track]) -> Iterator[Event]:
    """Perfetto ties an end to the last slice begun, even one that is over, so messages get their own."""

    def mark(name: str, at: Event) -> Event:
        return {"ph": "X", "cat": "edge", "name": name, **at, "dur": 0, "args": {}}

    by_worker = {track.worker.index: track for track in tracks}
    # A message for an external dependency leads to its op, and a collective's to where it was taken.
    starts = {
        (span.op, at): span.began for at, track in by_worker.items() for span in track.timeline.spans[::-1]
    }
    sent = ((track, *each) for track in tracks for each in track.timeline.sent.items())
    for number, (source, key, left) in enumerate(sent):
        addressee, sender, receiver, step = key
        target = by_worker.get(receiver)
        start = starts.get((addressee, receiver)) if isinstance(step, int) else None
        if target is None or (came := target.timeline.taken.get(key, start)) is None:
            continue
        # Perfetto drops an arrow that points back in time, as one may between two nodes' clocks.
        left = min(left, came + target.shift - source.shift - _LEAST_HOP)
        tail, head = _at(source, _OPS, left), _at(target, _OPS, came)
        arrow = {"cat": "edge", "name": "edge", "id": number + 1}
        yield mark(f"send to worker {receiver}", tail)
        yield {"ph": "s", **arrow, **tail}
        if key in target.timeline.taken:
            yield mark(f"receive from worker {sender}", head)
        yield {"ph": "f", "bp": "e", **arrow, **head}
