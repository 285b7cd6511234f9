"""The files that a kernel's source reads, which decide its binary as much as its own text does."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical

_GAP = r"(?:\s|/\*(?s:.*?)\*/)*+"
_DIRECTIVE = re.compile(
    rf"(?:(?:#|%:){_GAP}(?:include|import|embed)|__has_(?:include|embed))(?:_next)?\b{_GAP}\(?{_GAP}"
    r'(?:<([^>\n]+)>|"([^"\n]+)")?'
)
_ASSEMBLER = re.compile(r"\.(?:incbin|include)\s*\\\"")
_PRE_INCLUDE = re.compile(r"--?(?:pre-include|include|imacros)(?!-path)[=\s]*(.*)")
_FOLDER = re.compile(r"(?:-I|--include-path)[=\s]*(.*)")
# Options that read a file which the preprocessor does not see, or that depend on the machine.
_OPAQUE = re.compile(r"@.*|-L.*|-Wl,.*|-f(profile|plugin).*|.*=native|[^-].*\.(o|a|so|c|s)")
_STANDARD = re.compile(
    r"(assert|complex|ctype|errno|fenv|float|inttypes|limits|(tg)?math|string|time|[a-z]*intrin|arm_neon"
    r"|std(align|arg|atomic|bool|def|int|io|lib)|cuda_(fp16|bf16|fp8))\.h"
)


def names(text: str) -> list[str | None]:
    """What its directives name, even in comments and dead branches. None stands for a macro."""
    return [angled or quoted or None for angled, quoted in _DIRECTIVE.findall(re.sub(r"\\\r?\n", "", text))]


def is_opaque(source: KernelSource) -> bool:
    """Whether its binary depends on more than preprocessing shows."""
    return bool(_ASSEMBLER.search(source.text)) or any(map(_OPAQUE.fullmatch, source.options))


def reads_files(source: KernelSource) -> bool:
    return is_opaque(source) or bool(names(source.text) or _values(_PRE_INCLUDE, source.options))


def may_change(source: KernelSource) -> bool:
    """Whether it reads a file that someone might edit while a worker lives, unlike the compiler's own."""
    own = all(
        name and _STANDARD.fullmatch(name) and f"<{name}>" in source.text for name in names(source.text)
    )
    return not own or is_opaque(source) or bool(_values(_PRE_INCLUDE, source.options))


def scan(source: KernelSource) -> bytes | None:
    """For a compiler that cannot just preprocess: a digest of every file that a directive might mean.

    None if one of them is named by a macro or cannot be read.
    """
    folders = [Path(), *map(Path, _values(_FOLDER, source.options))]
    pending = [(Path(), name) for name in (*names(source.text), *_values(_PRE_INCLUDE, source.options))]
    digests: dict[Path, bytes] = {}
    found = []
    while pending:
        beside, name = pending.pop()
        if name is None:
            return None
        for place, folder in enumerate((beside, *folders)):
            try:
                if not (path := folder / name).is_file():
                    continue
                # By its real folder, so that a cycle through ".." ends.
                if (path := path.parent.resolve() / path.name) not in digests:
                    content = path.read_bytes()
                    digests[path] = hashlib.sha256(content).digest()
                    pending += [(path.parent, each) for each in names(content.decode(errors="replace"))]
            except OSError:
                return None
            found.append((name, place, digests[path]))
    return hashlib.sha256(canonical.pack(found)).digest()


def _values(option: re.Pattern[str], options: Sequence[str]) -> list[str]:
    """Each is joined to its option, or is the next word."""
    pairs = itertools.pairwise((*options, ""))
    return [match[1] or following for word, following in pairs if (match := option.fullmatch(word))]
