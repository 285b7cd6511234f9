"""The C functions that the table of ops calls, of which a kernel gets only those that it needs.

Each paragraph of a header defines one name, and may use those before it. It is written once for both
floats: `$T` is the type, `$U` the unsigned type of its size, `$f` the suffix of its names and literals,
`$digits` the bits of its fraction and `$bias` that of its exponent. `${m}name` is the C library's function.
"""

import functools
import re
from importlib import resources
from string import Template

_HEADERS = ("arithmetic.h", "coefficients.h", "exponential.h", "trigonometric.h", "random.h", "complex.h")
_FLOATS = (
    {"T": "f32", "U": "u32", "f": "f", "digits": "23", "bias": "127"},
    {"T": "f64", "U": "u64", "f": "", "digits": "52", "bias": "1023"},
)
_DEFINITION = re.compile(
    r"^(?:INLINE \w+|static const \w+|#define|typedef struct \{.*\}) (\w+)", re.MULTILINE
)
_COMMENT = re.compile(r"/\*.*?\*/\n?", re.DOTALL)
_WORD = re.compile(r"\b[A-Za-z_]\w*")


def needed_by(code: str, math_prefix: str) -> str:
    wanted = set(_WORD.findall(code))
    found = []
    for name, (text, words) in reversed(_definitions(math_prefix).items()):
        if name in wanted:
            found.append(f"\n{text}\n")
            wanted |= words
    return "".join(reversed(found))


@functools.cache
def _definitions(math_prefix: str) -> dict[str, tuple[str, frozenset[str]]]:
    """The text of each, and the words in it."""
    definitions = {}
    for header in _HEADERS:
        code = _COMMENT.sub("", resources.files(__package__).joinpath(header).read_text(encoding="utf-8"))
        for paragraph in code.split("\n\n"):
            for names in _FLOATS:
                text = Template(paragraph.strip()).substitute(names, m=math_prefix)
                if defined := _DEFINITION.match(text):
                    definitions[defined[1]] = text, frozenset(_WORD.findall(text))
    return definitions
