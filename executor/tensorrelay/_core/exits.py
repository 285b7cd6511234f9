"""Tells a program that is ending well from one that is failing."""

import sys


def is_success(error: BaseException | None) -> bool:
    """Whether a block that is left on this exception, or on none, ends the program with status 0."""
    if isinstance(error, SystemExit):
        return error.code is None or (isinstance(error.code, int) and error.code == 0)
    # Click's and Typer's `Exit`, known by its shape so that neither is imported.
    return error is None or (isinstance(error, RuntimeError) and getattr(error, "exit_code", None) == 0)


def is_undecided(error: BaseException | None) -> bool:
    """A generator is closed in the same way whether its loop was left by `break` or by Ctrl-C."""
    return isinstance(error, GeneratorExit)


def script_has_failed() -> bool:
    """For an exit handler. Python tells it of an uncaught exception, but not of `sys.exit`'s status."""
    # At a prompt, the last exception may be hours old.
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
