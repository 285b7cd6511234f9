"""The signature of a user's C or CUDA C kernel, read from the source's own parameter list.

This is no C parser: it follows only the plainest macros. The compiler is made to confirm what it read.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorrelay_workers.protocol.dtypes import DTYPES, INTEGERS
from tensorrelay_workers.protocol.errors import UsageError

MAX_PARAMETERS = 256

_NAMED = {
    **{f"{dtype}_t": dtype for dtype in INTEGERS},
    **dict.fromkeys(("size_t", "uintptr_t"), "uint64"),
    **dict.fromkeys(("ssize_t", "ptrdiff_t", "intptr_t"), "int64"),
    **dict.fromkeys(("bool", "_Bool"), "bool"),
    **dict.fromkeys(("_Float16", "__half", "half"), "float16"),
    **dict.fromkeys(("__bf16", "__nv_bfloat16", "nv_bfloat16"), "bfloat16"),
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "float": "float32",
    "double": "float64",
    "void": "void",
}
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}
_RESTRICT = {"restrict", "__restrict", "__restrict__"}
_QUALIFIERS = ("const", "volatile")
_AS_BITS = {"uint16": ("float16", "bfloat16"), "uint8": ("float8_e4m3fn",)}
_SCALAR_CODES = {"bool": "?", "float32": "f", "float64": "d"} | dict(zip(INTEGERS, "bhiqBHIQ", strict=True))

_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"|(?<![0-9])'(?:\\.|[^'\\\n])*'""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\r?\n|[^\n])*", re.MULTILINE)
_ATTRIBUTE = re.compile(r"\b(?:__attribute__|__launch_bounds__|__maxnreg__|__cluster_dims__)\s*\(")
_TYPEDEF = re.compile(r"\btypedef\s([\w\s*]{1,80}?)\b(\w+)\s*;", re.ASCII)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w++)([\w \t*]*)$", re.MULTILINE | re.ASCII)
_TEST = re.compile(r"(!?)\s*(?:([01])|defined\b\s*\(?\s*(\w+)\s*\)?)", re.ASCII)
_CUDA_MACROS = ("__cplusplus", "__CUDACC__", "__CUDACC_RTC__", "__CUDA_ARCH__")
_FOREIGN_MACROS = ("_WIN32", "_WIN64", "_MSC_VER")
_WORD = re.compile(r"[A-Za-z_]\w*|\S", re.ASCII)
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Parameter(NamedTuple):
    name: str
    spelling: str
    """Its type in C, made only of words that this module knows."""
    dtype: str
    """Of the value, or of what it points to; "void" for anything."""
    pointer: bool
    const: bool
    restrict: bool

    @property
    def written(self) -> bool:
        return self.pointer and not self.const

    @property
    def code(self) -> str:
        """For `struct`."""
        return "Q" if self.pointer else _SCALAR_CODES[self.dtype]

    def points_to(self, dtype: str) -> bool:
        """A float that C lacks may come as its bits."""
        return self.pointer and (self.dtype in (dtype, "void") or dtype in _AS_BITS.get(self.dtype, ()))

    def __str__(self) -> str:
        return f"{self.spelling}{'' if self.pointer else ' '}{self.name}"


class Declaration(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]
    start: int
    """Where it is first declared in the source."""
    has_linkage: bool
    """Whether that says `extern "C"`."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


class _Head(NamedTuple):
    start: int
    words: list[str]
    name: str
    parameters: str
    has_body: bool


@functools.lru_cache(256)
def parse(source: str, name: str, *, cuda: bool) -> Declaration:
    """The kernel is the function called `name`, or else the only one that could be."""
    uncommented = _NOT_CODE.sub(_blank, source)
    # A header may define a macro that looks undefined here, and so make a branch live after all.
    for text in _without_dead_branches(uncommented, cuda), uncommented:
        code = _DIRECTIVE.sub(_blank, text)
        aliases = {alias: meaning for meaning, alias in _TYPEDEF.findall(code)} | dict(_DEFINE.findall(text))
        declared = [head for head in _heads(code, aliases) if ("__global__" in head.words) == cuda]
        heads = [head for head in declared if head.has_body]
        named = [head for head in heads if head.name == name]
        found = named or [head for head in heads if "static" not in head.words and "void" in head.words]
        if found:
            break
    if len({head.name for head in found}) != 1:
        wanted = "__global__ void" if cuda else "void"
        seen = ", ".join(head.name for head in found) or "none"
        hint = ". CUDA C needs the target GPU" if not cuda and "__global__" in code else ""
        raise UsageError(
            f"the source must define one {wanted} function, or one with the kernel's name, outside any "
            f"namespace or macro; found {seen:.200}{hint}"
        )
    head = found[0]
    if "void" not in head.words or "*" in head.words or "template" in head.words:
        raise UsageError(
            f"{head.name} must return void and not be a template. Write results through a pointer"
        )
    texts = [] if head.parameters.strip() in ("", "void") else head.parameters.split(",")
    if len(texts) > MAX_PARAMETERS:
        raise UsageError(f"{head.name} has {len(texts)} parameters; the limit is {MAX_PARAMETERS}")
    parameters = tuple(_parameter(text, at, aliases) for at, text in enumerate(texts))
    first = next(each for each in declared if each.name == head.name)
    return Declaration(head.name, parameters, first.start, "extern" in first.words)


def _blank(match: re.Match[str]) -> str:
    """Keeps every position and line."""
    return re.sub(r"[^\n]", " ", match[0])


def _without_dead_branches(text: str, cuda: bool) -> str:
    """Blanks what a plain `#if 0` or `#ifdef` rules out. Where it cannot tell, every branch stays."""
    macros = dict.fromkeys(_CUDA_MACROS, cuda) | dict.fromkeys(_FOREIGN_MACROS, False)
    # For each open `#if`: whether it is in live text, and whether one of its branches was surely taken.
    nest: list[tuple[bool, bool]] = []
    pieces, end, live = [], 0, True
    for directive in _DIRECTIVE.finditer(text):
        piece, end = text[end : directive.end()], directive.end()
        pieces.append(piece if live else re.sub(r"[^\n]", " ", piece))
        _, word, subject, *_ = *_WORD.findall(directive[0]), "", ""
        if word in ("define", "undef") and live:
            macros[subject] = word == "define"
        if word in ("if", "ifdef", "ifndef"):
            nest.append((live, False))
        if word == "endif" and nest:
            live = nest.pop()[0]
        elif word in ("if", "ifdef", "ifndef", "elif", "else") and nest:
            tests = {"ifdef": f"defined {subject}", "ifndef": f"!defined {subject}", "else": "1"}
            holds = _holds(tests.get(word, directive[0].partition(word)[2]), macros)
            around, taken = nest[-1]
            live, nest[-1] = around and not taken and holds is not False, (around, taken or bool(holds))
    return "".join((*pieces, text[end:]))


def _holds(test: str, macros: dict[str, bool]) -> bool | None:
    if not (match := _TEST.fullmatch(test.strip())):
        return None
    negated, digit, macro = match.groups()
    if macro and macro not in macros and macro.startswith("_"):
        return None  # It may be one of the compiler's own.
    return (macros.get(macro, False) if macro else digit == "1") != bool(negated)


def _heads(code: str, aliases: dict[str, str]) -> Iterator[_Head]:
    """The functions that are declared at the top level."""
    depth = start = 0
    for mark in re.finditer(r"[{};]", code):
        if depth == 0:
            text = code[start : mark.start()]
            # The string of `extern "C" {` is blank by now, and its braces hide nothing.
            if mark[0] != "}" and _expanded(_WORD.findall(text), aliases) != ["extern"]:
                depth = int(mark[0] == "{")
                if head := _head(text, start, aliases, has_body=bool(depth)):
                    yield head
        else:
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        start = mark.end()


def _head(text: str, start: int, aliases: dict[str, str], *, has_body: bool) -> _Head | None:
    plain = _without_attributes(text)
    opening = closing = plain.rfind(")")
    depth = 1
    while depth and opening > 0:
        opening -= 1
        depth += {"(": -1, ")": 1}.get(plain[opening], 0)
    if depth:
        return None
    # A macro or a _Pragma needs no semicolon, so one may come before the function's own words.
    own = plain.rfind(")", 0, opening) + 1
    if "void" not in _expanded(_WORD.findall(plain[own:opening]), aliases):
        own = 0
    *words, name = "", *_WORD.findall(plain[own:opening])
    if not _IDENTIFIER.fullmatch(name):
        return None
    begins = start + len(text) - len(text[own:].lstrip())
    return _Head(begins, _expanded(words, aliases), name, plain[opening + 1 : closing], has_body)


def _without_attributes(text: str) -> str:
    """Keeps every position."""
    end = 0
    while match := _ATTRIBUTE.search(text, end):
        depth, end = 1, match.end()
        while depth and end < len(text):
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        text = text[: match.start()].ljust(end) + text[end:]
    return text


def _expanded(words: list[str], aliases: dict[str, str]) -> list[str]:
    for _ in range(4):
        # A source's own `__global__` or `int64_t` is there for a compiler that lacks it.
        texts = (
            word if word in _NAMED or word == "__global__" else aliases.get(word, word) for word in words
        )
        words = list(itertools.islice((part[0] for text in texts for part in _WORD.finditer(text)), 256))
    return words


def _parameter(text: str, position: int, aliases: dict[str, str]) -> Parameter:
    words = [word for word in _expanded(_WORD.findall(text), aliases) if word != "register"]
    restrict = bool(_RESTRICT.intersection(words))
    brackets = words.count("[")
    words = [word for word in words[: (*words, "[").index("[")] if word not in _RESTRICT]
    stars = words.count("*") + brackets
    name = f"arg{position + 1}"
    known = words and (words[-1] in _INTEGER_WORDS or words[-1] in _QUALIFIERS)
    if len(words) > 1 and _IDENTIFIER.fullmatch(words[-1]) and not known:
        name = words.pop()
    pointee = words[: (*words, "*").index("*")]
    base = [word for word in pointee if word not in _QUALIFIERS]
    dtype = _dtype(base)
    if dtype is None or stars > 1 or (not stars and dtype not in _SCALAR_CODES):
        raise UsageError(
            f"the parameter {' '.join(text.split())!r:.80} must be a bool, an integer, a float or a double, "
            "or a pointer to a tensor's elements. Cast to any other type inside the kernel"
        )
    qualifiers = [word for word in _QUALIFIERS if stars and word in pointee]
    spelling = " ".join([*qualifiers, *base, *"*" * stars])
    return Parameter(name, spelling, dtype, bool(stars), "const" in qualifiers, restrict)


def _dtype(words: list[str]) -> str | None:
    if len(words) == 1 and words[0] in _NAMED:
        return _NAMED[words[0]]
    if not words or not _INTEGER_WORDS.issuperset(words):
        return None
    bits = 8 if "char" in words else 16 if "short" in words else 64 if "long" in words else 32
    return DTYPES[f"{'u' * ('unsigned' in words)}int{bits}"].name
