"""`tensorrelay status`: the executors of a running cluster. It starts no Ray."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

import tensorrelay as tr
from tensorrelay._text import columns, count, plain, size

WATCH_SECONDS = 1.0

Status = dict[str, Any]

PATHS = {"nccl": "NCCL", "ipc": "CUDA IPC", "host": "host memory"}
_COUNTS = {
    "Tensors": "live_tensors",
    "On driver": "driver_queued_ops",
    "Queued": "worker_queued_ops",
    "Held": "held_ops",
    "Launches": "launches",
    "Compiles": "compiles",
    "Hits": "cache_hits",
    "Faults": "cache_faults",
}


@click.command()
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON instead of text; with --watch, a line each."
)
@click.option(
    "--address", metavar="HOST:PORT", help="The head.  [default: RAY_ADDRESS, or what runs on this machine]"
)
def status(watch: bool, as_json: bool, address: str | None) -> None:
    """Show a cluster's executors, with their workers' memory, queues and cache hits."""
    looks = _looks(address)
    if not watch:
        click.echo(json.dumps(next(looks), indent=2) if as_json else _text(next(looks)))
        return
    with suppress(KeyboardInterrupt):
        for look in looks:
            if as_json:
                click.echo(json.dumps(look))
            else:
                if sys.stdout.isatty():
                    click.clear()
                click.echo(f"{time.strftime('%H:%M:%S')}\n{_text(look)}\n")
            time.sleep(WATCH_SECONDS)


def _looks(address: str | None) -> Iterator[Status]:
    """Raises once no cluster answers."""
    # Here, because they import Ray.
    from tensorrelay._cluster import connection
    from tensorrelay._cluster.survey import Survey

    addresses = [named] if (named := connection.named(address)) else sorted(connection.running_here())
    if not addresses:
        raise tr.UsageError(
            "no Ray is running on this machine, so there is no executor. Run this while a job runs, or "
            "name a cluster with --address HOST:PORT"
        )
    surveys: dict[str, Survey] = {}
    while True:
        executors, faults = [], {}
        for each in addresses:
            try:
                surveys[each] = surveys.get(each) or Survey(each)
                executors += surveys[each].executors()
            except tr.UsageError as error:
                faults[each] = str(error)
                surveys.pop(each, None)
        if not (addresses := [each for each in addresses if each not in faults]):
            raise tr.UsageError("; ".join(faults.values()))
        for fault in faults.values():
            click.echo(f"Skipped: {plain(fault)}", err=True)
        yield {"clusters": addresses, "executors": executors}


def _text(look: Status) -> str:
    lines = []
    for cluster in look["clusters"]:
        executors = [each for each in look["executors"] if each["cluster"] == cluster]
        lines.append(f"Ray at {cluster}: {count(len(executors), 'executor')}")
        for each in executors:
            lines += ["", _heading(each)]
            header = ["Worker", "Device", "Host", "Pid", "Channel", "Memory", *_COUNTS, "Doing"]
            lines += ["  " + line for line in columns([header, *map(_row, each["workers"])])]
            lines += ["  " + line for line in (*detours(each), *gpu_paths(each))]
        lines.append("")
    return "\n".join(lines).rstrip()


def detours(executor: Status) -> list[str]:
    """A sentence for each direct channel that could not be opened."""
    lines = []
    for worker in executor["workers"]:
        if why := worker["channel_refusal"]:
            lines.append(f"The driver reaches worker {worker['index']} through Ray: {why}")
        peers: defaultdict[str, list[str]] = defaultdict(list)
        for peer in worker["peers_by_ray"] or ():
            peers[peer["why"]].append(str(peer["index"]))
        for why, indices in peers.items():
            whom = f"worker{'s' * (len(indices) > 1)} {', '.join(indices)}"
            lines.append(f"Worker {worker['index']} reaches {whom} through Ray: {why}")
    return [*map(plain, lines)]


def gpu_paths(executor: Status) -> list[str]:
    """A sentence for each way that sets of GPU workers have found to one another."""
    sets: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for worker in executor["workers"]:
        for path in worker["gpu_paths"] or ():
            if path["workers"][0] == worker["index"]:
                sets[path["path"], path["why"]].append("+".join(map(str, path["workers"])))
    return [
        plain(f"GPU workers {', '.join(own)} use {PATHS[path]}: {why}") for (path, why), own in sets.items()
    ]


def _heading(executor: Status) -> str:
    heading = (
        "Executor {id}: {program}, pid {pid} on {host}, job {job}, since {started}; "
        "unfinished tokens: {unfinished_tokens:,}"
    ).format_map(executor)
    return plain(heading + (f"; {_silence(executor)}" if executor["state"] == "silent" else ""))


def _row(worker: Status) -> list[str]:
    memory = [size(worker[name]) for name in ("live_bytes", "memory_limit_bytes") if worker[name] is not None]
    spilled = f", {size(worker['spilled_bytes'])} spilled" if worker["spilled_bytes"] else ""
    return [
        *(str(worker[name]) for name in ("index", "device")),
        worker["host"] or "-",
        str(worker["pid"]),
        worker["channel"] or "-",
        (" of ".join(memory) or "-") + spilled,
        *("-" if worker[name] is None else f"{worker[name]:,}" for name in _COUNTS.values()),
        _doing(worker),
    ]


def _doing(worker: Status) -> str:
    if worker["state"] != "up":
        return _silence(worker) if worker["state"] == "silent" else "lost"
    if worker["running"]:
        return str(worker["running"])
    if worker["held_ops"] and not worker["worker_queued_ops"]:
        return "waiting"
    return "working" if worker["has_work"] else "idle"


def _silence(process: Status) -> str:
    return f"silent for {process['age_seconds']:,.0f} s"
