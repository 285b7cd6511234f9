"""The signature of a user's C or CUDA C kernel, read from the source's own parameter list.

This is no C parser: it does not preprocess. The compiler is made to confirm what it read.
"""

import functools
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
_TYPEDEF = re.compile(r"\btypedef\s([\w\s]{1,80}?)\s(\w+)\s*;", re.ASCII)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]([\w \t]+)\r?$", re.MULTILINE | re.ASCII)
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
    """Where its definition begins in the source."""
    has_linkage: bool
    """Whether that says `extern "C"`."""

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


class _Head(NamedTuple):
    start: int
    words: list[str]
    name: str
    parameters: str


@functools.lru_cache(256)
def parse(source: str, name: str, *, cuda: bool) -> Declaration:
    """The kernel is the function called `name`, or else the only one that could be."""
    uncommented = _NOT_CODE.sub(_blank, source)
    code = _DIRECTIVE.sub(_blank, uncommented)
    aliases = {alias: text for text, alias in _TYPEDEF.findall(code)} | dict(_DEFINE.findall(uncommented))
    heads = [head for head in _heads(code) if ("__global__" in head.words) == cuda]
    named = [head for head in heads if head.name == name]
    found = named or [head for head in heads if "static" not in head.words and "void" in head.words]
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
    return Declaration(head.name, parameters, head.start, "extern" in head.words)


def _blank(match: re.Match[str]) -> str:
    """Keeps every position and line."""
    return re.sub(r"[^\n]", " ", match[0])


def _heads(code: str) -> Iterator[_Head]:
    """The functions that are defined at the top level."""
    depth = start = 0
    for mark in re.finditer(r"[{};]", code):
        if depth == 0:
            text = code[start : mark.start()]
            # The string of `extern "C" {` is blank by now, and its braces hide nothing.
            if mark[0] == "{" and text.split() != ["extern"]:
                depth = 1
                before, _, after = _without_attributes(text).partition("(")
                words = _WORD.findall(before)
                if words and _IDENTIFIER.fullmatch(words[-1]) and ")" in after:
                    begins = mark.start() - len(text.lstrip())
                    yield _Head(begins, words[:-1], words[-1], after.rpartition(")")[0])
        else:
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        start = mark.end()


def _without_attributes(text: str) -> str:
    while match := _ATTRIBUTE.search(text):
        depth, end = 1, match.end()
        while depth and end < len(text):
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        text = f"{text[: match.start()]} {text[end:]}"
    return text


def _parameter(text: str, position: int, aliases: dict[str, str]) -> Parameter:
    words = _WORD.findall(text)
    for _ in range(4):
        words = [
            part for word in words for part in (word if word in _NAMED else aliases.get(word, word)).split()
        ]
        del words[64:]
    restrict = bool(_RESTRICT.intersection(words))
    stars = words.count("*") + words.count("[")
    words = [word for word in words[: (*words, "[").index("[")] if word not in _RESTRICT]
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
