"""The line that submitted an op, at the cost of a dictionary look-up rather than a stack walk."""

import sys
from types import CodeType

_MAX_SITES = 1 << 14
# The code object is kept so that its id cannot be reused. Hashing one would read all of its bytecode.
_sites: dict[tuple[str, int, int], tuple[str, CodeType]] = {}


def here(op: str) -> str:
    """Names the op and the line that called the caller, as in `matmul at train.py:12`."""
    try:
        frame = sys._getframe(2)
    except ValueError:  # Called straight from C, as the body of a thread.
        return f"{op} at an unknown line"
    key = (op, id(frame.f_code), frame.f_lasti)
    known = _sites.get(key)
    if known is None:
        if len(_sites) >= _MAX_SITES:
            _sites.clear()
        path = frame.f_code.co_filename.encode(errors="backslashreplace").decode()
        known = _sites[key] = f"{op} at {path}:{frame.f_lineno}", frame.f_code
    return known[0]


def op_of(site: str) -> str:
    return site.partition(" ")[0]
