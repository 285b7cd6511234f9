"""Refuses a capture whose block leaves another tensor in a place that the graph took one from.

A loop would read the new tensor in its next iteration, and a replay goes on with the old one. So all that the
block's names reach is mapped before the block, and compared after it.
"""

from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, FrameType, NoneType
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._core.capture import Capture
from tensorrelay._core.handle import Buffer, Handle
from tensorrelay._core.sparse import SparseMatrix
from tensorrelay._ops import scopes
from tensorrelay._ops.scopes import Scope
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout, Shape

LIBRARY_DEPTH = 2
"""How many objects of libraries' classes a path may go through. Beyond a logger lies the whole heap."""
_INERT = frozenset((str, bytes, NoneType, BuiltinFunctionType, FrameType))


class _Tensor(NamedTuple):
    """Unlike a handle, it keeps no memory alive."""

    views: tuple[tuple[Buffer, Layout], ...]


class _Array(NamedTuple):
    shape: Shape


class _Holder:
    """What an object held: a `_Holder`, a `_Tensor`, an `_Array` or a number for each of its places."""

    __slots__ = ("identity", "places")

    def __init__(self, value: object) -> None:
        self.identity = id(value)
        self.places: dict[str, Any] = {}


class Bindings:
    def __init__(self, frame: FrameType) -> None:
        """`frame` is the one that enters the capture."""
        self._scopes = scopes.of_block(frame)
        self._walker = scopes.Walker(self._scopes)
        self._before = [self._map(scope) for scope in self._scopes]

    def _map(self, scope: Scope) -> _Holder:
        root = _Holder(scope)
        # The values are held until the end, so that no id comes twice.
        seen: dict[int, tuple[_Holder, Any]] = {id(scope): (root, scope)}
        # By how many libraries' objects lie on the way to them, so that each is met by its best path.
        levels: list[list[tuple[_Holder, Any]]] = [[seen[id(scope)]], *([] for _ in range(LIBRARY_DEPTH))]
        for depth, level in enumerate(levels):
            for holder, value in level:
                for place, item in self._walker.places(value):
                    if type(item) in _INERT:
                        continue
                    if (leaf := _leaf(item)) is not None:
                        if not depth or isinstance(leaf, _Tensor):
                            holder.places[place] = leaf
                    elif id(item) in seen:
                        holder.places[place] = seen[id(item)][0]
                    elif (deeper := depth + self._walker.is_a_librarys(item)) <= LIBRARY_DEPTH:
                        holder.places[place] = _Holder(item)
                        seen[id(item)] = holder.places[place], item
                        levels[deeper].append(seen[id(item)])
        _prune([holder for holder, _ in seen.values()])
        return root

    def require_unchanged(self, capture: Capture) -> None:
        used = {buffer for entry in capture.entries for buffer in entry.buffers}
        for path, old, new in self._changes():
            if isinstance(old, _Tensor):
                if any(buffer in used for buffer, _ in old.views):
                    raise UsageError(
                        f"capture: `{path}` is rebound within the block, so a replay would go on using the "
                        "tensor that it held before. Write into that tensor: p[...] = r + p, not p = r + p. "
                        "To swap two tensors, capture two steps, there and back"
                    )
            elif _is_computed_from(capture, old, new):
                raise UsageError(
                    f"capture: `{path}` is rebound from a host value to a tensor within the block, so every "
                    "replay would start from that value again. Make it a tensor before the block, and write "
                    "into it: total += x.sum()"
                )

    def _changes(self) -> Iterator[tuple[str, Any, _Tensor]]:
        """Each place that now holds a tensor that it did not: its path, what it held, and the tensor."""
        waiting = [("", before, scope) for before, scope in zip(self._before, self._scopes, strict=True)]
        seen = {}
        # Breadth first, so that an error gives the shortest path.
        for path, holder, value in waiting:
            for place, item in self._walker.places(value) if holder.places else ():
                if (old := holder.places.get(place)) is None:
                    continue
                new = _leaf(item)
                if isinstance(old, _Holder):
                    if new is not None or (id(old), id(item)) in seen:
                        continue
                    is_rebound = old.identity != id(item)
                elif not isinstance(new, _Tensor) or (isinstance(old, _Tensor) and old == new):
                    continue
                else:
                    is_rebound = True
                if place == scopes.LAST and isinstance(new, _Tensor) and not _are_alike(old, new):
                    continue
                # Such as the variable of an inner loop.
                if is_rebound and isinstance(value, Scope) and not value.carries(place, self._walker.code):
                    continue
                if isinstance(new, _Tensor):
                    yield path + place, old, new
                else:
                    seen[id(old), id(item)] = item
                    waiting.append((path + place, old, item))


def _prune(holders: list[_Holder]) -> None:
    """Drops the places that lead to nothing that could be rebound."""
    parents: defaultdict[_Holder, list[_Holder]] = defaultdict(list)
    useful: list[_Holder] = []
    for holder in holders:
        for item in holder.places.values():
            (parents[item] if type(item) is _Holder else useful).append(holder)
    kept = set()
    for holder in useful:
        if holder not in kept:
            kept.add(holder)
            useful += parents[holder]
    for holder in holders:
        holder.places = {
            place: item for place, item in holder.places.items() if type(item) is not _Holder or item in kept
        }


def _leaf(value: Any) -> Any:
    kind = type(value)  # Not `isinstance`, which would run a proxy's `__class__`.
    if issubclass(kind, Handle):
        return _Tensor(((value._buffer, value._layout),))
    if kind is ShardedTensor or kind is SparseMatrix:
        handles = value._shards if kind is ShardedTensor else [part.rows.values for part in value._parts]
        return _Tensor(tuple((each._buffer, each._layout) for each in handles))
    if kind is np.ndarray and value.dtype != object:
        return _Array(value.shape)
    return value if kind in (int, float, bool) or issubclass(kind, np.number) else None


def _are_alike(old: Any, new: _Tensor) -> bool:
    """Whether a list that ended in one and now ends in the other may be a loop's history."""
    return isinstance(old, _Tensor) and old.views[0][1][:2] == new.views[0][1][:2]


def _is_computed_from(capture: Capture, old: Any, new: _Tensor) -> bool:
    """Whether the op that makes `new` takes this host value, which is otherwise only a placeholder."""
    made = {buffer for buffer, _ in new.views if buffer.capture is capture}
    if isinstance(old, _Array):
        return bool(made) and any(each._layout.shape == old.shape for each in capture.constants)
    makers = (entry for entry in capture.entries if entry.buffers[-1] in made)
    return any(isinstance(entry.args, list | tuple) and old in entry.args for entry in makers)
