"""Notices the end of the program, and tells one that is ending well from one that is failing."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable

_ABORT_SECONDS = 3
"""On SIGTERM, Ray's native handler sets an alarm that aborts the process after this long."""
_SHUTDOWN_SECONDS = 30

_child_handlers: dict[int, list[Callable[[], None]]] = {}
"""By process id, as a fork inherits its parent's."""


def register(handler: Callable[[], None]) -> None:
    """Like `atexit.register`, but also in a forked child of `multiprocessing`, which skips those handlers."""
    atexit.register(handler)
    if multiprocessing.parent_process() is not None:
        fresh = [handler]
        if (handlers := _child_handlers.setdefault(os.getpid(), fresh)) is fresh:
            threading.Thread(target=_run_last, args=(fresh,), name="tensorrelay-exit", daemon=False).start()
        else:
            handlers.append(handler)


def unregister(handler: Callable[[], None]) -> None:
    atexit.unregister(handler)
    if handler in (handlers := _child_handlers.get(os.getpid(), [])):
        handlers.remove(handler)


def _run_last(handlers: list[Callable[[], None]]) -> None:
    """A child does wait for its threads, so this one outlasts the others, the main thread included."""
    this = threading.current_thread()
    while others := [t for t in threading.enumerate() if t is not this and not t.daemon and t.is_alive()]:
        others[0].join()
    for handler in handlers[::-1]:
        handler()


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


def acknowledge_sigterm() -> bool:
    """Whether the exit is the `sys.exit` that `ray.init` makes of SIGTERM. If so, gives it time to finish."""
    # Ray's alarm is the only trace of the signal.
    if terminated := 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= _ABORT_SECONDS:
        signal.alarm(_SHUTDOWN_SECONDS)
    return terminated
