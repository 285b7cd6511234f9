"""Removes the placement groups of an executor that dies inside a task or an actor.

Ray would keep them, and so their GPUs, until the whole job ends.
"""

import asyncio
import contextlib
import threading
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from tensorrelay_workers.actors.cache import on_the_head
from tensorrelay_workers.actors.ray_internals import in_task_or_actor

CLAIM_SECONDS = 60
"""An owner that has not called `guard` by then died before it could."""


class ReaperActor:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._itself = ray.get_runtime_context().current_actor
        self._unclaimed = threading.Timer(CLAIM_SECONDS, self._end)
        self._unclaimed.start()

    async def hold(self) -> None:
        """Never returns, so its ObjectRef fails when, and only when, its caller dies."""
        await asyncio.Event().wait()

    async def guard(self, held: list[Any]) -> None:
        self._unclaimed.cancel()
        with contextlib.suppress(RayError):
            await held[0]
        self._end()

    def _end(self) -> None:
        for group, row in ray.util.placement_group_table().items():
            if row["name"].startswith(self._prefix):
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
        ray.kill(self._itself)


_RemoteReaper: Any = ray.remote(ReaperActor)


def appoint_reaper(prefix: str) -> Any:
    """For this process's groups whose names start so. A job's driver needs none, and gets None."""
    if not in_task_or_actor():
        return None
    options = {"lifetime": "detached", "num_cpus": 0, "enable_task_events": False}
    reaper = _RemoteReaper.options(**options, **on_the_head()).remote(prefix)
    reaper.guard.remote([reaper.hold.remote()])
    return reaper
