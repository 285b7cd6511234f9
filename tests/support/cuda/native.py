"""Gives a double's methods the C interface of a library, so that arguments pass through real conversions."""

import ctypes
import traceback
from types import SimpleNamespace

from tensorrelay_workers.backends.cuda.libraries import C_TYPES, PROTOTYPES

MISUSE = 999


class Status(Exception):
    """What the real function would return."""


def require(holds, status):
    if not holds:
        raise Status(status)


def exported(name, double):
    def function(entry, letters):
        def call(*args):
            try:
                getattr(double, entry)(*args)
            except Status as status:
                return status.args[0]
            except BaseException:  # ctypes would only print it, and give 0.
                traceback.print_exc()
                return MISUSE
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *map(C_TYPES.get, letters))(call)

    return SimpleNamespace(**{entry: function(entry, letters) for entry, letters in PROTOTYPES[name].items()})
