"""The public exceptions."""

import numpy as np


class Error(Exception):
    """Base of every error that Tensorrelay raises."""


class UsageError(Error, ValueError):
    """A mistake in a call, raised at that call. Most such mistakes are a ValueError in NumPy too."""


class OpError(Error):
    """An op, a user's function or an ObjectRef that it waited for failed."""


class LinAlgError(OpError, np.linalg.LinAlgError):
    """A matrix was singular or not positive definite, or a decomposition did not converge."""


class CompileError(Error):
    """A kernel did not compile. The message holds the compiler's log."""


class OutOfMemoryError(Error):
    """An op needed more memory than its worker may use. The worker lives on."""


class WorkerLostError(Error):
    """A worker died, and its tensors with it."""


class OpCancelledError(Error):
    """The op, or one that it depends on, was cancelled."""


class PerformanceWarning(UserWarning):
    """An op has to gather or replicate a large tensor that the program did not ask it to move."""
