"""Which names a piece of the user's code reads."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType

_VERBS = ("LOAD", "STORE", "DELETE")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_GLOBALS = frozenset(dis.opmap[f"{verb}_{scope}"] for verb in _VERBS for scope in ("NAME", "GLOBAL"))
_NAMING = _GLOBALS.union(dis.haslocal, dis.hasfree)
_NO_FALL_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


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
        if (verb := _verb(each, name)) is not None:
            if verb == "LOAD":
                return True
            continue
        waiting += (position[entry.target] for entry in handlers if entry.start <= each.offset < entry.end)
        if each.opcode in _JUMPS:
            waiting.append(position[each.argval])
        if not each.opname.startswith(_NO_FALL_THROUGH):
            waiting.append(at + 1)
    return False


def _verb(instruction: dis.Instruction, name: str) -> str | None:
    """What it does first to the name. One instruction may stand for two, as STORE_FAST_LOAD_FAST does."""
    if instruction.opcode not in _NAMING:
        return None
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    verbs = [word for word in instruction.opname.split("_") if word in _VERBS]
    return next((verb for verb, named in zip(verbs, names, strict=False) if named == name), None)
