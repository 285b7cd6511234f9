"""The line that submitted an op, at the cost of a dictionary look-up rather than a stack walk."""

import sys
from types import CodeType, FrameType

_MAX_SITES = 1 << 14
# The code object is kept so that its id cannot be reused. Hashing one would read all of its bytecode.
_sites: dict[tuple[str, int, int], tuple[str, CodeType]] = {}


def here(op: str) -> str:
    """Names the op and the nearest of the user's lines above the caller, as in `matmul at train.py:12`."""
    try:
        frame: FrameType | None = sys._getframe(2)
    except ValueError:
        frame = None
    while frame is not None:
        key = (op, id(frame.f_code), frame.f_lasti)
        if (known := _sites.get(key)) is not None:
            return known[0]
        if not str(frame.f_globals.get("__name__")).startswith(("tensorrelay._", "tensorrelay.numpy")):
            if len(_sites) >= _MAX_SITES:
                _sites.clear()
            path = frame.f_code.co_filename.encode(errors="backslashreplace").decode()
            _sites[key] = known = f"{op} at {path}:{frame.f_lineno}", frame.f_code
            return known[0]
        frame = frame.f_back
    return f"{op} at an unknown line"  # Called straight from C, as the body of a thread.


def op_of(site: str) -> str:
    return site.partition(" ")[0]
