"""A Ray of this process's own, which stays on loopback and leaves no process behind."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import ray

from tensorrelay._cluster.session import Session
from tensorrelay_workers.actors import ray_internals
from tensorrelay_workers.protocol.errors import UsageError

_HIDE_GPUS = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"


def start() -> tuple[Session, threading.Thread]:
    """The thread ends once the session has, and all of Ray's processes are gone."""
    started: Future[Session] = Future()
    # Linux kills Ray's processes when the thread that started them ends, so this one lasts as long as Ray.
    keeper = threading.Thread(target=_keep, args=(started,), name="tensorrelay-ray", daemon=True)
    keeper.start()
    return started.result(), keeper


def _keep(started: Future[Session]) -> None:
    try:
        _init()
        roots = [psutil.Process(pid) for pid in ray_internals.started_pids()]
        family = _family(roots)
        sweeper = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("sweeper.py"), *(str(p.pid) for p in family)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        session = Session.current()
        session.stoppers.add(lambda: family.extend(_family(roots)))
    except BaseException as error:
        with contextlib.suppress(Exception):
            ray.shutdown()
        started.set_exception(error)
        return
    started.set_result(session)
    session.over.wait()
    with sweeper, ray_internals.shutdown_lock:
        # Ray's agents and workers would notice in a few seconds, after this process may have gone.
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        sweeper.kill()
    _outlive(family)


def _init() -> None:
    with quiet():
        try:
            ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
        except Exception as error:
            raise UsageError(
                f"Executor: Ray did not start on this machine: {error}. If the machine is very busy, try "
                "again. `tensorrelay doctor` checks the installation"
            ) from error


def _family(roots: list[Any]) -> list[Any]:
    family = list(roots)
    for root in roots:
        with contextlib.suppress(psutil.Error):
            family += root.children(recursive=True)
    return family


def _outlive(processes: list[Any]) -> None:
    """A zombie counts as gone: in a container there may be nobody to reap an orphan."""
    deadline = time.monotonic() + 2
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Makes a `ray.init` with no dashboard listen on loopback alone and contact nothing else."""
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # The default of the newer Rays. The older ones warn at each start unless it is set.
        _HIDE_GPUS: os.environ.get(_HIDE_GPUS, "0"),
    }
    saved = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        with ray_internals.on_loopback():
            yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
