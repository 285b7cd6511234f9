"""Refuses a capture whose block leaves another tensor in a place that the graph took a value from.

A loop would read the new tensor in its next iteration, and a replay goes on with the old value. So all that
the block's variables reach is mapped before the block, and compared after it.
"""

from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, NoneType
from typing import Any, NamedTuple

from tensorrelay._api.capture import bytecode, scopes
from tensorrelay._api.capture.scopes import Place, Scope
from tensorrelay._api.sparse import SparseMatrix
from tensorrelay._ir.spec import Spec
from tensorrelay._ops.handle import Handle
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.capture import Capture
from tensorrelay_workers.protocol.errors import UsageError

REACH = 4
"""The most that a path may lead out of the user's program, by `Walker.distance`."""
MAX_OUTSIDE = 5000
"""The most objects outside the user's program to look at, nearest first. A framework has millions."""
_NUMBERS = frozenset((int, float, bool))
_PLAIN = (list, tuple, dict)
_INERT = _NUMBERS | {str, bytes, NoneType, BuiltinFunctionType, FrameType, CodeType}


class _Tensor(NamedTuple):
    """Unlike a handle, it keeps no memory alive."""

    buffer: Buffer
    spec: Spec


class _Holder:
    """What an object held: a `_Holder`, a `_Tensor`, or the type of a plain value for each of its places."""

    __slots__ = ("identity", "is_mapped", "places")

    def __init__(self, value: object) -> None:
        self.identity = id(value)
        self.is_mapped = False
        self.places: dict[Place, Any] = {}


class _Change(NamedTuple):
    """A place that now holds a tensor that it did not."""

    path: str
    holder: Any
    place: Place
    old: Any
    """As in a `_Holder`, or None if there was no such place."""


class Bindings:
    def __init__(self, frame: FrameType) -> None:
        """`frame` is the one that enters the capture."""
        self._scopes = scopes.of_block(frame)
        self._walker = scopes.Walker(self._scopes)
        self._before = [self._map(scope) for scope in self._scopes]

    def names(self) -> set[str]:
        """The attributes that the block, or a function in its reach, mentions."""
        called = (name for code in self._code() for name in code.co_names)
        return {
            *called,
            *(key for scope in self._scopes for *_, (kind, key), _ in scope.block() if kind == "."),
        }

    def require_unchanged(self, capture: Capture) -> None:
        used = {leaf for entry in capture.entries for buffer in entry.buffers for leaf in buffer.leaves}
        for change in self._changes():
            if not isinstance(change.old, _Tensor):
                if self._is_updated(change):
                    raise UsageError(
                        f"capture: `{change.path}` is read and then rebound to a tensor within the block, so "
                        "every replay would start from its first value again. Make it a tensor before the "
                        "block, and write into that: total += x.sum()"
                    )
            elif not used.isdisjoint(change.old.buffer.leaves):
                own = ", which for an element must be its .copy()" * change.old.buffer.is_element
                raise UsageError(
                    f"capture: `{change.path}` is rebound within the block, so a replay would go on using "
                    f"the tensor that it held before. Write into that tensor{own}: p[...] = r + p, not "
                    "p = r + p. To swap two, capture two steps, there and back. If every iteration is to "
                    "start from the same tensor, set that at the top of the block"
                )

    def _map(self, scope: Scope) -> _Holder:
        root = _Holder(scope)
        # The values are held until the end, so that no id comes twice.
        seen: dict[int, tuple[_Holder, Any]] = {id(scope): (root, scope)}
        # By distance, so that each object is met by its best path.
        levels: list[list[tuple[_Holder, Any]]] = [[seen[id(scope)]], *([] for _ in range(REACH))]
        outside = 0
        for distance, level in enumerate(levels):
            for holder, value in level:
                if (outside := outside + bool(distance)) > MAX_OUTSIDE:
                    return root
                holder.is_mapped = True
                for place, item in self._walker.places(value):
                    if type(item) in _INERT:
                        holder.places[place] = type(item)
                    elif (tensor := _tensor(item)) is not None:
                        holder.places[place] = tensor
                    elif id(item) in seen:
                        holder.places[place] = seen[id(item)][0]
                    elif (further := distance + self._walker.distance(item)) <= REACH:
                        holder.places[place] = _Holder(item)
                        seen[id(item)] = holder.places[place], item
                        levels[further].append(seen[id(item)])
        return root

    def _changes(self) -> Iterator[_Change]:
        waiting: list[tuple[str, _Holder, Any]] = [
            ("", before, scope) for before, scope in zip(self._before, self._scopes, strict=True)
        ]
        seen = {}
        # Breadth first, so that an error gives the shortest path.
        for path, holder, value in waiting:
            if not holder.is_mapped or (
                not holder.places and type(value) in _PLAIN and len(value) > scopes.FEW
            ):
                continue  # It was out of reach, or plain data.
            for place, item in self._walker.places(value):
                if type(item) in _INERT:
                    continue
                old, new = holder.places.get(place), _tensor(item)
                if new is not None:
                    if new != old and (not isinstance(old, _Tensor) or self._is_carried(value, place)):
                        yield _Change(path + scopes.spelt(place), value, place, old)
                elif not isinstance(old, _Holder) or (id(old), id(item)) in seen:
                    continue
                elif old.identity == id(item) or self._is_carried(value, place):
                    seen[id(old), id(item)] = item
                    waiting.append((path + scopes.spelt(place), old, item))

    def _is_carried(self, holder: Any, place: Place) -> bool:
        """Whether the block may have read what was there. It has not, for the variable of an inner loop."""
        if isinstance(holder, Scope):
            return holder.carries(place[1], self._walker.code)
        if place == scopes.LAST:
            return any(each.place == place for listed in self._accesses(holder) for each in listed)
        return True

    def _is_updated(self, change: _Change) -> bool:
        """Whether the code computes the tensor from what was there, which is otherwise only a placeholder."""
        kind, key = change.place
        if kind not in (".", "["):
            places = [] if change.old is None else [("", key)]
        else:
            places = [change.place, *[("[", bytecode.ANY)] * (kind == "[" and change.old in _NUMBERS)]
        listings = self._accesses(change.holder, key if kind not in (".", "[") else None)
        return any(bytecode.updates(listed, place) for listed in listings for place in places)

    def _accesses(self, holder: Any, variable: str | None = None) -> Iterator[list[bytecode.Access]]:
        """Those of the block, of the functions in its reach, and of the holder's methods.

        With a `variable`, only those of the code that shares it.
        """
        yield from (scope.block() for scope in self._scopes if variable is None or scope is holder)
        members = (member for base in type(holder).__mro__ for member in vars(base).values())
        for code in self._code(*(each.__code__ for each in members if type(each) is FunctionType)):
            if variable is None or variable in bytecode.outer_names(code):
                yield bytecode.accesses(code)

    def _code(self, *more: CodeType) -> list[CodeType]:
        """What the block may call: closures and special methods, and what it or they mention by name."""
        mentioned = {
            each.place[1] for scope in self._scopes for each in scope.block() if each.place[0] != "["
        }
        left, called = {*self._walker.code, *more}, list[CodeType]()
        while found := {code for code in left if code.co_name in mentioned or _is_called_unnamed(code)}:
            left -= found
            called += (code for outer in found for code in bytecode.nested(outer))
            mentioned.update(name for code in called for name in (*code.co_names, *code.co_freevars))
        return called


def _is_called_unnamed(code: CodeType) -> bool:
    is_special = code.co_name.startswith(("__", "<")) and code.co_name != "__init__"
    return is_special or code.co_qualname.endswith(f"<locals>.{code.co_name}")


def _tensor(value: Any) -> _Tensor | None:
    kind = type(value)  # Not `isinstance`, which would run a proxy's `__class__`.
    if issubclass(kind, Handle):
        return _Tensor(*value._value)
    return _Tensor(*value._rows.values._value) if kind is SparseMatrix else None
