"""What a driver posts for `tensorrelay status`."""

import os
import sys
import time
from functools import partial

import psutil
import ray

from tensorrelay._cluster.session import Session
from tensorrelay._cluster.survey import ANSWER_SECONDS, Board
from tensorrelay._core.driver import Driver
from tensorrelay._core.lane import Lane
from tensorrelay_workers.actors.board import NAMESPACE, Poster, Record
from tensorrelay_workers.actors.ray_internals import Store, Tables, in_task_or_actor


def post_driver(name: str, driver: Driver, session: Session) -> Poster:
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
    return Poster(name, partial(_sample, identity, driver), session, _sweep)


def _script() -> str:
    """Without its arguments, which may hold secrets."""
    path = sys.argv[0] if sys.argv else ""
    name = os.path.basename(path.removesuffix(f"{os.sep}__main__.py"))
    return "python" if name in ("", "-", "-c") else name


def _sample(identity: Record, driver: Driver) -> Record:
    workers = [
        {
            **vars(info),
            "worker_up": int(lane.peer is not None),
            "has_work": lane.submitted > lane.settled,
            "driver_queued_ops": _unsent(lane),
        }
        for lane, info in zip(driver.lanes, driver.crew.infos, strict=True)
    ]
    return identity | {"unfinished_tokens": len(driver.unsettled), "workers": workers}


def _unsent(lane: Lane) -> int:
    # With no lock held, the open queue may be sealed between these two looks. A note has the op id 0.
    filling = lane.queue
    queues = [filling, *(batch[0] for batch in lane._sealed.copy() if batch[0] is not filling)]
    return sum(len(ids) - ids.count(0) for ids in (queue[::2] for queue in queues))


def _sweep() -> None:
    """A process that was killed leaves its record, so each executor clears away those before it."""
    Board(Store.own(NAMESPACE, ANSWER_SECONDS), Tables.own()).sweep()
