"""Lets an actor that holds an executor exit.

After `ray.actor.exit_actor()` Ray waits for every call that the actor has made, and an executor keeps one
open to each worker. The actor would stay for good, and its workers and their GPUs with it.
"""

import threading
from collections.abc import Callable

import ray

from tensorrelay._client.client import Client
from tensorrelay_workers.actors import ray_internals

LOOK_SECONDS = 1


def close_with_the_actor(client: Client, close: Callable[[str], None]) -> None:
    """Once the work so far is done, as an async actor's other requests run to their end."""
    why = "the actor that holds the executor has exited"

    def look() -> None:
        # Ray has no hook for it.
        if ray_internals.actor_is_exiting():
            drain()
        else:
            client.transport.host.later(LOOK_SECONDS, look)

    @client.loop.locked
    def drain() -> None:
        barrier = client.barrier("the exit of the executor's actor")
        client.table.listen(barrier, lambda _: threading.Thread(target=close, args=(why,)).start())

    if ray.get_runtime_context().get_actor_id():
        client.transport.host.post(look)
