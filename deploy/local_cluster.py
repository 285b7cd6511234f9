#!/usr/bin/env python3
"""Runs a Ray head and N nodes on this machine, on loopback and with token authentication, until Ctrl-C."""

import contextlib
import ctypes
import os
import secrets
import shlex
import shutil
import signal
import site
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import click
import psutil

_PR_SET_CHILD_SUBREAPER = 36


class Shape(NamedTuple):
    nodes: int
    cpus: int
    gpus: int
    port: int | None


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--nodes", type=click.IntRange(min=1), default=2, help="Nodes beside the head.")
@click.option("--cpus", type=click.IntRange(min=1), default=1, help="CPUs a node. The head has none.")
@click.option("--gpus", type=click.IntRange(min=0), default=0, help="GPUs a node. The head has none.")
@click.option(
    "--port", type=click.IntRange(1024, 65535), help="For jobs and the dashboard.  [default: 8265 up]"
)
def main(**options: Any) -> None:
    # These stay pending until they are asked for, so a second Ctrl-C cannot cut the clean-up short.
    awaited = {signal.SIGCHLD, signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        awaited.add(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # Orphans become this process's children, so what it started is exactly its descendants.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Not under TMPDIR: the paths of Ray's sockets have to fit 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="tr-", dir="/tmp"))
    try:
        # Ray's start has waits that no signal ends, so it runs in a process that can be killed.
        parent = os.getpid()
        if not (keeper := os.fork()):
            keep(folder, Shape(**options), parent)
        while signal.sigwait(awaited) == signal.SIGCHLD:
            if keeper in reap():
                sys.exit(1)
    finally:
        stop(folder)


def keep(folder: Path, shape: Shape, parent: int) -> NoReturn:
    """Starts the cluster, and stops it when its head or the parent has died."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        head = start(folder, shape)
        while os.getppid() == parent:
            if dead := head.dead_processes():
                raise RuntimeError(f"the head's {dead[0]} has died")
            time.sleep(0.2)
    except Exception as error:
        click.echo(f"Error: {error}", err=True)
    finally:
        stop(folder)
        os._exit(1)  # Ray's own threads would keep trying to reach the head.


def start(folder: Path, shape: Shape) -> Any:
    """Gives the head once every node has joined."""
    cards = deal_gpus(shape)
    (folder / "token").touch(0o600)
    (folder / "token").write_text(secrets.token_hex(32))
    settings = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        # Every node has the address 127.0.0.1. At any other, even 127.0.0.2, Ray listens on all interfaces.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": str(folder),
    }
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS"):
        os.environ.pop(name, None)
    programs = os.path.dirname(sys.executable)
    os.environ.update(settings, PATH=programs + os.pathsep + os.environ.get("PATH", os.defpath))

    head = start_nodes(folder, shape, cards)

    settings |= {"RAY_ADDRESS": head.address, "RAY_API_SERVER_ADDRESS": f"http://{head.dashboard}"}
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in settings.items()]
    exports += ["unset RAY_AUTH_TOKEN\n", f'export PATH={shlex.quote(programs)}:"$PATH"\n']
    (folder / "env").write_text("".join(exports))
    click.echo(
        f"The cluster is up at {head.address}, and takes jobs at http://{head.dashboard}. "
        "Ctrl-C stops it.\n"
        f"In another shell:\n  . {folder / 'env'}\n  ray job submit -- tensorrelay run search"
    )
    return head


def deal_gpus(shape: Shape) -> list[str]:
    """Each node's CUDA_VISIBLE_DEVICES. Left alone, every node would take the same cards."""
    needed = shape.nodes * shape.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(needed))))
    cards = [card for card in visible.split(",") if card]
    if len(cards) < needed:
        raise ValueError(f"the nodes need {needed} GPUs, but CUDA_VISIBLE_DEVICES names {len(cards)}")
    return [",".join(cards[node * shape.gpus : (node + 1) * shape.gpus]) for node in range(shape.nodes)]


def start_nodes(folder: Path, shape: Shape, cards: list[str]) -> Any:
    # Ray reads its settings as it is imported.
    from tensorrelay_workers.actors.ray_internals import NodeStarter

    starter = NodeStarter()
    if (missing := starter.dashboard_error) is not None:
        raise RuntimeError(f'Ray cannot take jobs ({missing}). Run `pip install ".[cluster]"` in a clone')

    # The API server asks cloud metadata addresses who it is, unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    own_home: Any = mock.patch.dict(os.environ, HOME=str(folder), PYTHONUSERBASE=site.getuserbase())

    # Each node would otherwise count all of the machine's memory as its own.
    share = starter.system_bytes // (shape.nodes + 1)
    store = min(share // 4, shutil.disk_usage("/dev/shm").free // (shape.nodes + 1))
    common: dict[str, Any] = {"memory": share * 3 // 4, "object_store_memory": store}
    common |= {"dashboard_agent_listen_port": 0, "min_worker_port": 0, "max_worker_port": 0}

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jobs = {"include_dashboard": True, "dashboard_port": shape.port}
    head = starter.start_head(own_home, num_cpus=0, num_gpus=0, no_monitor=True, **jobs, **common)
    common |= {"gcs_address": head.address, "include_log_monitor": False}
    for visible in cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        starter.start_node(num_cpus=shape.cpus, num_gpus=shape.gpus, **common)
    return head


def reap() -> list[int]:
    """Gives the children that have ended."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return ended


def stop(folder: Path) -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        reap()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
