"""Where NumPy raises a TypeError, an IndexError or the like, the UsageError is one too."""

import numpy as np

from tensorrelay_workers.protocol.errors import UsageError


class OutOfRange(UsageError, IndexError):
    pass


class NoSuchAxis(OutOfRange, np.exceptions.AxisError):
    pass


class BadMatrix(UsageError, np.linalg.LinAlgError):
    pass


class Overflow(UsageError, OverflowError):
    pass


class Unsupported(UsageError, TypeError):
    pass
