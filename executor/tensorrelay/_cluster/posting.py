"""What a driver posts for `tensorrelay status`."""

import os
import sys
import time
from functools import partial

import psutil
import ray

from tensorrelay._client.client import Client
from tensorrelay._client.downlink import Downlink
from tensorrelay._cluster.session import Session
from tensorrelay._cluster.survey import ANSWER_SECONDS, StatusStore
from tensorrelay_workers.actors.ray_internals import Store, Tables, in_task_or_actor
from tensorrelay_workers.actors.status_store import NAMESPACE, Poster, Record


def post_driver(name: str, client: Client, session: Session) -> Poster:
    with session:
        context = ray.get_runtime_context()
        # Ray titles a worker's process after the task or actor in it.
        program = psutil.Process().cmdline()[0] if in_task_or_actor() else _script()
        identity = {
            "job": context.get_job_id(),
            "program": program.strip().removesuffix(".__init__"),
            "node": context.get_node_id(),
            "pid": os.getpid(),
            "started": time.time(),
        }
    return Poster(name, partial(_sample, identity, client), session, _sweep)


def _script() -> str:
    """Without its arguments, which may hold secrets."""
    path = sys.argv[0] if sys.argv else ""
    name = os.path.basename(path.removesuffix(f"{os.sep}__main__.py"))
    return "python" if name in ("", "-", "-c") else name


def _sample(identity: Record, client: Client) -> Record:
    workers = [
        {
            **vars(info),
            "worker_up": int(queue.peer is not None),
            "has_work": queue.submitted > queue.settled,
            "driver_queued_ops": queue.count_unsent(),
            **_channel(queue.link),
        }
        for queue, info in zip(client.pool.queues, client.pool.infos, strict=True)
    ]
    return identity | {"unfinished_tokens": len(client.table.unsettled), "workers": workers}


def _channel(link: Downlink | None) -> Record:
    return {} if link is None else dict(zip(("channel", "channel_refusal"), link.describe(), strict=True))


def _sweep() -> None:
    """A process that was killed leaves its record, so each executor clears away those before it."""
    StatusStore(Store.own(NAMESPACE, ANSWER_SECONDS), Tables.own()).sweep()
