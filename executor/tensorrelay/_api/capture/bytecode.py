"""Which variables, attributes and items a piece of the user's code reads, and whether before it sets them."""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_VERBS = ("LOAD", "STORE", "DELETE")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_GLOBALS = frozenset(dis.opmap[f"{verb}_{scope}"] for verb in _VERBS for scope in ("NAME", "GLOBAL"))
_NAMING = _GLOBALS.union(dis.haslocal, dis.hasfree)
_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


ANY = object()
"""The key of an item that is not a constant."""


class Access(NamedTuple):
    offset: int
    verb: str
    """LOAD, STORE or DELETE; or UPDATE, for the store of an augmented assignment."""
    place: tuple[str, Any]
    """`("", variable)`, `(".", attribute)` or `("[", key)`."""
    owner: Any = None
    """The name just before an attribute or an item, if that is known."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function, class and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(1 << 14)
def outer_names(code: CodeType) -> frozenset[str]:
    """The globals that it loads, and the variables that it takes from enclosing functions."""
    loads = (each for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return frozenset((*code.co_freevars, *(each.argval for each in loads)))


def is_live(code: CodeType, start: int, name: str) -> bool:
    """Whether some path from the instruction after the offset `start` loads the name before it stores it."""
    disassembly = dis.Bytecode(code)
    instructions, handlers = [*disassembly], disassembly.exception_entries  # type: ignore[attr-defined]
    position = {each.offset: at for at, each in enumerate(instructions)}
    waiting, seen = [next(at for offset, at in position.items() if offset > start)], set()
    while waiting:
        if (at := waiting.pop()) in seen:
            continue
        seen.add(at)
        each = instructions[at]
        if (verb := next((verb for verb, named in _variables(each) if named == name), None)) is not None:
            if verb == "LOAD":
                return True
            continue
        waiting += (position[entry.target] for entry in handlers if entry.start <= each.offset < entry.end)
        if each.opcode in _JUMPS:
            waiting.append(position[each.argval])
        if not each.opname.startswith(_NO_FALL_THROUGH):
            waiting.append(at + 1)
    return False


def updates(listed: Iterable[Access], place: tuple[str, Any]) -> bool:
    """Whether these accesses read a place and then set it, as `self.total = self.total + x` does."""
    first: dict[Any, str] = {}
    for _, verb, each, owner in listed:
        if each == place:
            if verb == "UPDATE" or (verb == "STORE" and first.get(owner, first.get(None)) == "LOAD"):
                return True
            first.setdefault(owner, verb)
    return False


@functools.lru_cache(1 << 14)
def accesses(code: CodeType) -> list[Access]:
    """In the order of the source."""
    found: list[Access] = []
    operands: list[dis.Instruction] = []
    """The instructions so far, less those that only shuffle the stack."""
    previous = ""
    asks = not {"get", "getattr", "hasattr"}.isdisjoint(code.co_names)
    for each in dis.get_instructions(code):
        verb, _, what = each.opname.replace("BINARY", "LOAD").partition("_")
        if each.opcode in _NAMING:
            found += (Access(each.offset, verb, ("", name)) for verb, name in _variables(each))
        elif what in ("ATTR", "METHOD") and verb in _VERBS:
            verb = "UPDATE" if previous == "SWAP" else verb
            found.append(Access(each.offset, verb, (".", each.argval), _name(operands[-1])))
        elif what == "SUBSCR":
            key = operands[-1].argval if operands[-1].opname == "LOAD_CONST" else ANY
            if previous == "COPY":  # Its store is the one that follows the value, with no key of its own.
                found.append(Access(each.offset, "UPDATE", ("[", key)))
            elif previous != "SWAP" and key is not ANY:
                found.append(Access(each.offset, verb, ("[", key), _name(operands[-2])))
        elif each.opname == "CONTAINS_OP" or (asks and verb == "CALL"):
            # As in `"velocity" not in state` and `getattr(self, "velocity", None)`.
            keys = [operand.argval for operand in operands[-3:] if operand.opname == "LOAD_CONST"]
            found += (Access(each.offset, "LOAD", (kind, key)) for key in keys for kind in ".[")
        if each.opname not in ("EXTENDED_ARG", "PRECALL"):
            previous = each.opname
            operands += [each] * (previous not in ("COPY", "SWAP"))
    return found


def _name(instruction: dis.Instruction) -> Any:
    return (
        instruction.argval[-1]
        if isinstance(instruction.argval, tuple) and instruction.argval
        else instruction.argval
    )


def _variables(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Each verb with its variable. One instruction may stand for two, as STORE_FAST_LOAD_FAST does."""
    if instruction.opcode in _NAMING and instruction.opname != "LOAD_FAST_AND_CLEAR":
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        yield from zip(
            (word for word in instruction.opname.split("_") if word in _VERBS), names, strict=False
        )
