"""Looks into the user's program: the names that a block can rebind, and the places that they lead to.

It reads objects' storage directly, so none of their properties or other hooks run.
"""

import functools
import gc
import inspect
import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import (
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
from typing import Any

import numpy as np

from tensorrelay._ops import bytecode
from tensorrelay._ops.tensor_op import TensorOpArgs

LAST = "[-1]"
"""The place that `history.append(step(history[-1]))` rebinds."""
_FEW = 64
"""A container of more items is taken for data, and only those of its items that can hold a tensor count."""
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_OURS = ("tensorrelay._", "tensorrelay_workers.")
_CONTAINERS = (
    dict,
    list,
    tuple,
    deque,
    np.ndarray,
    SimpleNamespace,
    functools.partial,
    MethodType,
    GeneratorType,
    CoroutineType,
    ModuleType,
    type,
)
_NOWHERE: dict[str, Any] = {}
_YIELDS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Scope:
    """The names of a frame that is about to run a block."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame
        self._start = frame.f_lasti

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

    def is_a_librarys(self, value: Any) -> bool:
        """Whether it is an object of a library's class, other than a plain container."""
        kind = type(value)
        if kind is FunctionType:
            return not self._is_users(value.__globals__)
        return not (issubclass(kind, _CONTAINERS) or self._is_users_class(kind))

    def places(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Each is spelt as the end of an expression, such as `.u` or `[0]`."""
        kind = type(value)
        if kind is Scope:
            yield from (value.frame.f_globals | _variables(value.frame)).items()
        elif kind is FunctionType:
            yield from self._of_function(value)
        elif kind is MethodType:
            yield from ((".__self__", value.__self__), (".__func__", value.__func__))
        elif kind is GeneratorType or kind is CoroutineType:
            if frame := value.gi_frame if kind is GeneratorType else value.cr_frame:
                yield from _named("'s variable ", _variables(frame))
        elif issubclass(kind, ModuleType):
            names = ModuleType.__getattribute__(value, "__dict__")
            if self._is_users(names):
                yield from _named(".", names)
        elif issubclass(kind, type):
            if self._is_users_class(value):
                yield from _named(".", vars(value))
                yield ".__bases__", value.__bases__
        elif id(value) in self._globals or kind is FrameType:
            return
        elif kind is TensorOpArgs or not str(kind.__module__).startswith(_OURS):
            yield from _items(value)
            yield from _attributes(value)

    def _of_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from ((f"'s variable {name}", held) for held in gc.get_referents(cell))
        yield from ((".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__))
        yield from _named(".", vars(function))
        if self._is_users(names := function.__globals__):
            self.code.add(code)
            mentioned = {name for each in bytecode.nested(code) for name in bytecode.outer_names(each)}
            yield from ((f"'s global {name}", names[name]) for name in mentioned if name in names)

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


def _named(prefix: str, names: Any) -> Iterator[tuple[str, Any]]:
    # A copy, as other threads go on running.
    return ((f"{prefix}{name}", value) for name, value in names.copy().items() if name != "__builtins__")


def _variables(frame: FrameType) -> dict[str, Any]:
    given = frame.f_locals
    variables = dict(given)
    # Before Python 3.13 a function's frame keeps this snapshot, which would keep dropped tensors alive.
    if type(given) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            given.pop(name, None)
    return variables


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in _without_data(list(dict.items(value)), dict.values(value)):
            yield (f"[{key!r}]" if _is_literal(key) else f"[<{type(key).__name__} at {id(key):#x}>]"), item
    elif base := next((each for each in (list, tuple, deque, np.ndarray) if issubclass(kind, each)), None):
        if base is not np.ndarray:
            items = list(base.__iter__(value))
        else:
            items = list(np.asarray(value).flat) if np.asarray(value).dtype == object else []
        yield from ((f"[{at}]", item) for at, item in _without_data(enumerate(items), items))
        if items:
            yield LAST, items[-1]


def _is_literal(key: Any) -> bool:
    return type(key) in (str, int, bool, float) or (type(key) is tuple and all(map(_is_literal, key)))


def _without_data(pairs: Iterable[tuple[Any, Any]], values: Collection[Any]) -> Iterable[tuple[Any, Any]]:
    return pairs if len(values) <= _FEW else itertools.compress(pairs, [*map(gc.is_tracked, values)])


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind.__module__ == "builtins" and kind not in (staticmethod, classmethod):
        return
    yield ".__class__", kind
    for base in kind.__mro__:
        for name, member in [*vars(base).items()]:
            if type(member) is MemberDescriptorType and name != "__dict__":
                try:
                    yield f".{name}", member.__get__(value)
                except AttributeError:  # An empty slot.
                    continue
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return
    if type(attributes) is dict:
        yield from _named(".", attributes)
