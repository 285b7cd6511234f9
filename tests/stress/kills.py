"""Kills real workers and nodes under random programs."""

import os
import random
import signal
import threading
import time
from typing import NamedTuple

import ray._private.state

import tensorrelay as tr
from tests.stress import rig
from tests.support import oracle
from tests.support.gates import eventually
from tests.support.nodes import whole
from tests.support.programs import Program

NODE_EVERY = 5


class Kill(NamedTuple):
    of_node: bool
    ops: int
    lost: int
    seconds: float
    """From Ray's record of the death to the failure of the last token that was pending then."""


def run(count, seed):
    nodes, kills = rig.two_nodes(), []
    for first in range(0, count, NODE_EVERY):
        # Replacements leave a dead node, so each node to be killed needs a new executor.
        nodes.restore()
        with tr.Executor(3, device="cpu") as ex:
            last = min(first + NODE_EVERY, count) - 1
            for number in range(first, last + 1):
                with rig.noting(seed + number):
                    kills.append(_kill_under_a_program(nodes, ex, seed + number, of_node=number == last))
                    rig.check_nothing_is_left(ex)
    return kills


def _kill_under_a_program(nodes, ex, seed, *, of_node):
    chance, client, workers = random.Random(f"kill {seed}"), ex._stream.client, whole(ex)
    on_second = [worker for worker in workers if worker.node == nodes.second.node_id]
    victims = on_second if of_node else [chance.choice(workers)]
    assert victims, "no worker is on the second node"
    queues = [client.pool.queues[victim.index] for victim in victims]
    program = Program(ex, seed, chance.choice(rig.SIDES), nodes.gate, faults=chance.random() < 0.5)
    refs, submitted, settled = [], {}, {}

    def steps(count):
        for _ in range(count):
            program.step()
            rig.maybe_take_ref(program, refs)
            with client.lock:
                # What is submitted once the loss is known may also wait for the replacement to start.
                known = any(queue.lost for queue in queues)
                for entry in [] if known else program.entries[len(submitted) :]:
                    submitted[entry.token] = time.time()
                    client.table.listen(entry.token, lambda token: settled.update({token: time.time()}))
            time.sleep(chance.choice([0, 0, 0.002, 0.02]))

    def kill():
        nodes.kill_second() if of_node else os.kill(victims[0].pid, signal.SIGKILL)

    for _ in range(2 * len(workers)):
        program.create()
    steps(chance.randint(20, 80))
    killer = threading.Timer(chance.uniform(0, 0.05), kill)
    killer.start()
    steps(chance.randint(10, 40))
    killer.join()
    eventually(lambda: all(queue.lost for queue in queues), rig.PATIENCE)
    # The gates are still closed, so this shows that nothing doomed waits for one.
    _eventually_passes(lambda: oracle.check_nothing_is_stranded(program))
    steps(chance.randint(0, 30))
    rig.check(program, refs)

    noticed = min(_recorded_death(queue.peer.actor) for queue in queues)
    delays = [settled[token] - max(noticed, at) for token, at in submitted.items() if _was_lost(token)]
    lost = sum(_was_lost(entry.token) for entry in program.entries)
    replaced = whole(ex)
    assert [worker.index for worker in replaced if worker not in workers] == [v.index for v in victims]
    return Kill(of_node, len(program.entries), lost, max([0, *delays]))


def _was_lost(token):
    return token._failure is not None and token._failure.error is tr.WorkerLostError


def _recorded_death(actor):
    def end():
        return ray._private.state.actors(actor._actor_id.hex())["EndTime"] / 1000

    eventually(end, rig.PATIENCE)
    return end()


def _eventually_passes(check):
    deadline = time.monotonic() + rig.PATIENCE
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
