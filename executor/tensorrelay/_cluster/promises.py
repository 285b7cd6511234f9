"""The driver's end of the relay, which makes ObjectRefs for tokens."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorrelay_workers.actors.relay import MAX_PENDING, RemoteRelay
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.host import Then
from tensorrelay_workers.protocol.payload import Payload, Stored


class Promises:
    """A relay that dies takes its pending refs with it, and nothing else: later refs get a new one."""

    def __init__(self, call: Callable[..., Any]) -> None:
        """`call(then, method, *args)` calls an actor."""
        self._call = call
        self._relay: Any = None
        self._owing: dict[int, Any] = {}
        """The relay of each promise that has not been kept."""
        self._retired = False

    def make(self, number: int) -> Any:
        relay = self._owing[number] = self._relay or self._start()
        return relay.promise.remote(number)

    def hold(self, number: int, stored: Stored, then: Then) -> None:
        relay = self._owing[number]

        def held(_: Any, error: BaseException | None) -> None:
            # If the token failed meanwhile, its answer may have overtaken this call.
            if error is None and number not in self._owing:
                self._call(_ignore, relay.drop, number)
            then(None, error)

        self._call(held, relay.hold, number, stored)

    def keep(self, number: int, answer: Payload | Failure | None) -> None:
        self._call(_ignore, self._owing.pop(number).keep, number, answer)

    def retire(self) -> None:
        """Ray ends an actor that nobody holds once its calls are done, so pending refs still resolve."""
        relay, self._relay, self._retired = self._relay, None, True
        if relay is not None:
            self._call(_ignore, relay.retire)

    def _start(self) -> Any:
        # Beside the driver, so that it is lost only with the driver's own node.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        relay = RemoteRelay.options(
            num_cpus=0, max_concurrency=MAX_PENDING, scheduling_strategy=here, enable_task_events=False
        ).remote()

        def gone(*_: Any) -> None:
            if self._relay is relay:
                self._relay = None

        if not self._retired:
            self._relay = relay
            self._call(gone, relay.watch)
        return relay


def _ignore(*_: Any) -> None:
    pass
