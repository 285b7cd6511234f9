"""Keeps the meaning of a view whose shards are no slices of its base's, as after some reshapes.

Such a view has a buffer of its own. While the user holds both, each write to one is copied to the other.
"""

from collections.abc import Sequence

from tensorrelay._passes.buffers import Buffer, Mirror
from tensorrelay._passes.stream import Stream


def link(stream: Stream, mirror: Mirror) -> None:
    stream.replayer.send()
    ends = {each: None for end, _ in (mirror.base, mirror.copy) for each in (end, *end.leaves)}
    mirror.base[0].handles += 1
    for each in ends:
        each.mirrors, each.is_special = (*each.mirrors, mirror), True


def write_through(stream: Stream, site: str, written: Sequence[Buffer]) -> None:
    """After an op that writes these. The lock is held."""
    leaves, done, capture = (
        [leaf for each in written for leaf in each.leaves],
        set[Mirror](),
        stream.capture(),
    )
    first = set(leaves)
    for leaf in leaves:  # It grows, as a copy is a write too.
        for mirror in leaf.mirrors:
            if mirror in done:
                continue
            done.add(mirror)
            forwards = leaf.id != mirror.copy[0].id
            source, target = (mirror.base, mirror.copy) if forwards else (mirror.copy, mirror.base)
            if (primitive := mirror.forwards if forwards else mirror.backwards) is None:
                continue
            # A graph that writes both has copied for itself. What it makes has no values until a replay.
            if not any(each in first or each.capture not in (None, capture) for each in target[0].leaves):
                stream.submit(site, primitive, [source], target)
                leaves += target[0].leaves
