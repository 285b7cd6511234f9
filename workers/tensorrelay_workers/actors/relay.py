"""Makes an ObjectRef for a token. Ray has no promises, but a call that waits to be told its answer is one.

The driver owns the call's result, which therefore outlives this actor and every worker.
"""

import asyncio
from collections import defaultdict
from typing import Any

import ray

from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.payload import Payload, Stored

MAX_PENDING = 1_000_000


class RelayActor:
    def __init__(self) -> None:
        self._answers: defaultdict[int, asyncio.Future[Any]] = defaultdict(asyncio.Future)
        self._held: dict[int, Payload] = {}
        self._retired = asyncio.Event()

    async def promise(self, number: int) -> Any:
        answer = await self._answers[number]
        del self._answers[number]
        if isinstance(answer, Failure):
            raise answer.exception()
        return answer and answer.open()

    async def hold(self, number: int, stored: Stored) -> None:
        """Takes a large answer out of its worker's hands, before the driver decides how the token ends."""
        self._held[number] = await stored.ref

    async def keep(self, number: int, answer: Payload | Failure | None) -> None:
        """A `Stored` answer stands for what `hold` took."""
        held = self._held.pop(number, None)
        self._answers[number].set_result(held if isinstance(answer, Stored) else answer)

    async def drop(self, number: int) -> None:
        self._held.pop(number, None)

    async def watch(self) -> None:
        """Stays open until `retire`, so that the driver hears of this actor's death even while idle."""
        await self._retired.wait()

    async def retire(self) -> None:
        self._retired.set()


RemoteRelay: Any = ray.remote(RelayActor)
