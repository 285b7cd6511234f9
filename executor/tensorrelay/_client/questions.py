"""Asks the workers something outside the order of their ops, so that even a held or busy one answers."""

import concurrent.futures
import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tensorrelay._client.loop import Loop
from tensorrelay._client.queue import CommandQueue
from tensorrelay_workers.protocol.messages import Control
from tensorrelay_workers.protocol.questions import Question


class Questions:
    """An answer comes as the result of an op whose id is negative."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._numbers = itertools.count(-1, -1)
        self._open: dict[int, tuple[CommandQueue, Future[Any]]] = {}

    def ask(
        self, queues: Sequence[CommandQueue], question: Question, patience: float
    ) -> dict[CommandQueue, Any]:
        """Blocks. Gives the answers that came in time."""
        loop = self._loop
        asked: dict[int, tuple[CommandQueue, Future[Any]]] = {}
        try:
            with loop.lock:
                for queue in queues:
                    if queue.peer is not None and not (queue.lost or loop.closed):
                        number = next(self._numbers)
                        asked[number] = self._open[number] = queue, Future()
                        queue.controls.append((Control.ASK, number, question, None))
                loop.hand_over()
            concurrent.futures.wait([future for _, future in asked.values()], patience)
        finally:
            with loop.lock:
                for number in asked:
                    self.hear(number, None)
        answers = {queue: future.result() for queue, future in asked.values()}
        return {queue: answer.value for queue, answer in answers.items() if answer and answer.value}

    def hear(self, number: int, answer: Any) -> None:
        if number in self._open:
            self._open.pop(number)[1].set_result(answer)

    def give_up(self, queue: CommandQueue) -> None:
        for number in [number for number, (asked, _) in self._open.items() if asked is queue]:
            self.hear(number, None)
