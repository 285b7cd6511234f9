"""Looks into the user's program: the names that a block can rebind, and the places that they lead to.

It reads objects' storage directly, so none of their properties or other hooks run.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

import numpy as np

from tensorrelay._api.capture import bytecode
from tensorrelay._api.sparse import SparseMatrix
from tensorrelay._ops.handle import Handle
from tensorrelay._ops.tensor_op import TensorOpArgs

Place: TypeAlias = tuple[str, Any]
"""How it is spelt after its holder, then its name or key: `(".", "u")`, `("[", 0)` or `("", "variable")`."""
LAST: Place = ("[", -1)
"""The place that `history.append(step(history[-1]))` rebinds."""
FEW = 64
"""A container of more items is first searched in bulk, as it is most likely plain data."""
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_OURS = ("tensorrelay._", "tensorrelay_workers.")
_SEQUENCES = (list, tuple, deque, np.ndarray)
_CONTAINERS = (dict, *_SEQUENCES, SimpleNamespace, ModuleType, type)
_FRAMES = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_WRAPPERS = ("builtins", "itertools", "functools", "_thread")
"""Their classes, such as `enumerate`, `partial` and `threading.local`, hold objects under no name."""
_ACTIVE = (Handle, SparseMatrix, FunctionType, *_FRAMES)
_MACHINERY = ("__builtins__", "__loader__", "__spec__")
_NOWHERE: dict[str, Any] = {}
_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Scope:
    """The names of a frame that is about to run a block."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._start = frame.f_lasti

    def block(self) -> list[bytecode.Access]:
        """What the block's own code does. The frame has reached the block's end."""
        listed = bytecode.accesses(self.frame.f_code)
        return [each for each in listed if self._start < each.offset < self.frame.f_lasti]

    def carries(self, name: str, other_code: Iterable[CodeType]) -> bool:
        """Whether the block may read what the name held before it: itself, or in a function that it calls."""
        code = self.frame.f_code
        is_private = name in code.co_varnames and name not in code.co_cellvars
        callees = (
            each for outer in (code, *other_code) for each in bytecode.nested(outer) if each is not code
        )
        if not is_private and any(name in bytecode.outer_names(each) for each in callees):
            return True
        return bytecode.is_live(code, self._start, name)


def of_block(frame: FrameType) -> list[Scope]:
    """That of the `with` statement, and those of any context managers between it and the capture."""
    scopes, at = [], frame
    while True:
        if not _is_contextlib(at):
            scopes.append(Scope(at))
        enters = _is_contextlib(at) or at.f_code.co_name in ("__enter__", "__aenter__")
        if at.f_back is None or not (enters or (_is_contextlib(at.f_back) and at.f_code.co_flags & _YIELDS)):
            return scopes
        at = at.f_back


def _is_contextlib(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "contextlib"


class Walker:
    """Gives an object's places. It stays out of libraries' modules, classes and globals, for speed."""

    def __init__(self, scopes: Collection[Scope]) -> None:
        self.code: set[CodeType] = set()
        """That of the user's functions met so far."""
        self._globals = {id(scope.frame.f_globals) for scope in scopes}
        """A notebook's shell holds them too, as a plain dict."""
        self._verdicts: dict[int, bool] = {}
        self._packages = {_package(scope.frame.f_globals.get("__name__")) for scope in scopes}
        self._packages -= {"tensorrelay"}  # A job's modules hold no state.

    def distance(self, value: Any) -> int:
        """How far it leads out of the user's program. Beyond a logger lies the whole heap."""
        kind = type(value)
        if kind is FunctionType:
            return 0 if self._is_users(value.__globals__) else 2
        if issubclass(kind, _CONTAINERS) or kind.__module__ in _WRAPPERS or self._is_users_class(kind):
            return 0
        return 2 if _package(kind.__module__) in sys.stdlib_module_names else 1

    def places(self, value: Any) -> Iterator[tuple[Place, Any]]:
        kind = type(value)
        if kind is Scope:
            yield from _named("", value.frame.f_globals | _variables(value.frame))
        elif kind is FunctionType:
            yield from self._of_function(value)
        elif kind is MethodType:
            yield from _named(".", {"__self__": value.__self__, "__func__": value.__func__})
        elif kind in _FRAMES:
            if frame := getattr(value, _FRAMES[kind]):
                yield from _named("'s variable ", _variables(frame))
                yield from _unnamed(each for each in gc.get_referents(value) if _is_iterator(each))
        elif issubclass(kind, ModuleType):
            names = ModuleType.__getattribute__(value, "__dict__")
            if self._is_users(names):
                yield from _named(".", names)
        elif issubclass(kind, type):
            if self._is_users_class(value):
                yield from _named(".", {**vars(value), "__bases__": value.__bases__})
        elif id(value) in self._globals:
            return
        elif kind in (dict, list, tuple):
            yield from _items(value)
        elif kind is TensorOpArgs or not str(kind.__module__).startswith(_OURS):
            yield from _items(value)
            yield from _attributes(value)
            if kind.__module__ in _WRAPPERS:
                yield from _unnamed(gc.get_referents(value))

    def _of_function(self, function: FunctionType) -> Iterator[tuple[Place, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from ((("'s variable ", name), held) for held in gc.get_referents(cell))
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        yield from _named(".", vars(function) | defaults)
        if self._is_users(names := function.__globals__):
            self.code.add(code)
            mentioned = {name for each in bytecode.nested(code) for name in bytecode.outer_names(each)}
            yield from ((("'s global ", name), names[name]) for name in mentioned if name in names)

    def _is_users_class(self, kind: type) -> bool:
        return self._is_users(getattr(sys.modules.get(str(kind.__module__)), "__dict__", _NOWHERE))

    def _is_users(self, names: dict[str, Any]) -> bool:
        """Takes a module's globals."""
        if (verdict := self._verdicts.get(id(names))) is None:
            package, path = _package(names.get("__name__")), names.get("__file__")
            installed = not isinstance(path, str) or path.startswith(_INSTALLED)
            verdict = package in self._packages or not (installed or package.startswith("tensorrelay"))
            self._verdicts[id(names)] = verdict
        return verdict


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def spelt(place: Place) -> str:
    return f"[{place[1]!r}]" if place[0] == "[" else f"{place[0]}{place[1]}"


def _named(prefix: str, names: dict[str, Any]) -> Iterator[tuple[Place, Any]]:
    # A copy, as other threads go on running.
    return (((prefix, name), value) for name, value in names.copy().items() if name not in _MACHINERY)


def _unnamed(values: Iterable[Any]) -> Iterator[tuple[Place, Any]]:
    return ((("'s ", f"<{type(each).__name__} at {id(each):#x}>"), each) for each in values)


def _is_iterator(value: Any) -> bool:
    return type(value) in _FRAMES or (type(value).__module__ in _WRAPPERS and hasattr(value, "__next__"))


def _variables(frame: FrameType) -> dict[str, Any]:
    given = frame.f_locals
    variables = dict(given)
    # Before Python 3.13 a function's frame keeps this snapshot, which would keep dropped tensors alive. It is
    # also what `locals()` gives, so it stays as it is if anything but the frame and this function holds it.
    if type(given) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(given) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            given.pop(name, None)
    return variables


def _items(value: Any) -> Iterator[tuple[Place, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        if not _is_data(dict.values(value)):
            for key, item in [*dict.items(value)]:
                yield ("[", key if _is_literal(key) else f"<{type(key).__name__} at {id(key):#x}>"), item
    elif base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        if base is not np.ndarray:
            items = list(base.__iter__(value))
        else:
            items = list(np.asarray(value).flat) if np.asarray(value).dtype == object else []
        if items and not _is_data(items):
            yield from ((("[", at), item) for at, item in enumerate(items))
            yield LAST, items[-1]


def _is_literal(key: Any) -> bool:
    return type(key) in (str, int, bool, float) or (type(key) is tuple and all(map(_is_literal, key)))


def _is_data(items: Collection[Any]) -> bool:
    """Whether there are many, and they lead to no tensor or function. It takes no Python step for an item."""
    if len(items) <= FEW:
        return False
    level, seen = [*items], set[int]()
    while level := [*filter(gc.is_tracked, level)]:
        kinds = {*map(type, level)}
        if any(issubclass(kind, _ACTIVE) for kind in kinds):
            return False
        followed = {kind for kind in kinds if not issubclass(kind, type | ModuleType)}
        fresh = dict(zip(map(id, level), level, strict=True))
        level = [*map(fresh.get, fresh.keys() - seen)]
        seen.update(fresh)
        level = gc.get_referents(*itertools.compress(level, map(followed.__contains__, map(type, level))))
    return True


@functools.lru_cache(1024)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (member for base in kind.__mro__[:-1] for member in [*vars(base).items()])
    return [
        (name, each) for name, each in members if type(each) is MemberDescriptorType and name != "__dict__"
    ]


def _attributes(value: Any) -> Iterator[tuple[Place, Any]]:
    kind: Any = type(value)
    yield (".", "__class__"), kind
    for name, member in _slots(kind):
        with contextlib.suppress(AttributeError):  # An empty slot.
            yield (".", name), member.__get__(value)
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return
    if type(attributes) is dict:
        yield from _named(".", attributes)
