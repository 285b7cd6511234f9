"""Says where the time of a trace went."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorrelay._text import columns, size
from tensorrelay._trace.track import COMPILE, COMPUTE, DRIVER, PEERS, TRANSFER, USES, Track
from tensorrelay_workers.protocol.questions import MOVES

LINES = 5

_MEANINGS = {
    COMPUTE: "running ops",
    TRANSFER: "moving data. Keep tensors where they are used, or move fewer and larger ones",
    COMPILE: "waiting for kernels. A second run finds them in the cache",
    PEERS: "waiting for other workers. Even out their shares, or give each more work between exchanges",
    DRIVER: "waiting for the driver or an ObjectRef. Await less often, or capture the loop and replay it",
}


def of(tracks: Sequence[Track], workers: int, seconds: float, lost: Collection[int], unfinished: int) -> str:
    # One that was given nothing to do would blame the driver for a share of any run.
    used = [track for track in tracks if track.timeline.spans] or tracks
    some = f"{len(used)} of " * (0 < len(used) < workers)
    lines = [f"{_duration(seconds)} on {some}{workers} worker{'s' * (workers != 1)}"]
    if uses := _ranked(track.uses for track in used):
        use, spent = uses[0]
        lines[0] += f", {spent / sum(each for _, each in uses):.0%} of it {_MEANINGS[use]}."
        lines += ["", *_table(tracks)]
    if busiest := _ranked(map(_by_line, tracks))[:LINES]:
        lines += ["", "The lines that took longest, summed over the workers:"]
        lines += _indented([[_duration(spent), site] for site, spent in busiest], figures=1)
    if heaviest := _ranked(map(_sent_by_line, tracks))[:LINES]:
        lines += ["", "The lines that moved most data between workers:"]
        lines += _indented([[size(int(nbytes)), site] for site, nbytes in heaviest], figures=1)
    if moves := [each for track in tracks for each in track.timeline.details if each.what in MOVES]:
        spills = sum(each.what == "spill" for each in moves)
        lines += ["", f"Memory was full. Buffers spilled: {spills:,}; fetched back: {len(moves) - spills:,}."]
        lines[-1] += (
            f" That took {_duration(sum(each.ended - each.began for each in moves))} of the ops' time."
        )
    if unfinished:
        lines.append(f"The trace ended with {unfinished:,} op{'s' * (unfinished != 1)} unfinished.")
    for track in tracks:
        if track.worker.index in lost:
            start = _duration(track.timeline.began + track.shift)
            lines.append(
                f"Worker {track.worker.index} was lost. Its replacement's timeline begins at {start}."
            )
        if track.timeline.is_cut_short:
            covered = _duration(track.timeline.ended + track.shift)
            lines.append(f"Worker {track.worker.index}'s timeline was full after {covered}, and ends there.")
    missing = sorted(set(range(workers)) - {track.worker.index for track in tracks})
    lines += [f"Worker {index} gave no timeline: it was lost, or did not answer." for index in missing]
    return "\n".join(lines)


def _table(tracks: Sequence[Track]) -> list[str]:
    on_gpu = any(track.timeline.on_device for track in tracks)
    rows = [["worker", COMPUTE, TRANSFER, *(f"for {use}" for use in USES[2:]), *["GPU busy"] * on_gpu]]
    for track in tracks:
        busy = sum(ended - began for _, began, ended in track.timeline.on_device)
        spent = [*(track.uses[use] for use in USES), *[busy] * on_gpu]
        rows.append(
            [str(track.worker.index), *(f"{each / (sum(track.uses.values()) or 1):.0%}" for each in spent)]
        )
    return _indented(rows, figures=len(rows[0]))


def _indented(rows: Sequence[Sequence[str]], *, figures: int) -> list[str]:
    """The first `figures` columns are aligned to the right."""
    return [f"  {line}" for line in columns(rows, right=range(figures))]


def _ranked(tables: Iterable[Mapping[str, float]]) -> list[tuple[str, float]]:
    totals: defaultdict[str, float] = defaultdict(float)
    for table in tables:
        for name, spent in table.items():
            totals[name] += spent
    return sorted((each for each in totals.items() if each[1] > 0), key=lambda each: -each[1])


def _by_line(track: Track) -> dict[str, float]:
    """A GPU's host only starts the work, so there it is the device's times that count."""
    timed = ({track.site(op_id): ended - began} for op_id, began, ended in track.timeline.on_device)
    return track.by_line | dict(_ranked(timed))


def _sent_by_line(track: Track) -> dict[str, float]:
    return dict(_ranked({track.site(op_id): nbytes} for op_id, nbytes in track.timeline.sent_bytes.items()))


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
