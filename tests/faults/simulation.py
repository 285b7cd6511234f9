"""One seeded schedule: a random program, run by the real driver and engines while things go wrong."""

import collections
import contextlib
import gc
import logging
import random
from types import SimpleNamespace
from unittest import mock

import tensorrelay as tr
from tensorrelay._api import lifetime
from tensorrelay._api.capture import scopes
from tensorrelay._client import commands, credits, queue
from tensorrelay._client.client import Client
from tensorrelay._client.transport import FIRST_LOSS
from tensorrelay._ops import transfer
from tensorrelay._passes.reshard import builder
from tensorrelay_workers.comm import connection, link, remote
from tensorrelay_workers.engine import engine
from tensorrelay_workers.protocol import payload
from tensorrelay_workers.runtime import mover, patterns, replay, schedule, scheduler, worker
from tests.faults import invariants
from tests.faults.network import CHANNELS, Network
from tests.support import oracle
from tests.support.programs import Program

SIDE = 6
TENSOR_BYTES = SIDE * SIDE * 4


def small_limits(choose):
    """Shrinks every threshold until a program of tens of tiny ops crosses it."""
    batch, inline = choose([1, 4, 64]), choose([0, 64, 1 << 18])
    return {
        queue: {"BATCH": batch, "WINDOW": 2 * batch},
        commands: {"LIMIT": 4 * batch, "MAX_NAMES": choose([3, 8192])},
        credits: {"BUDGET": choose([1, 2 * TENSOR_BYTES])},
        transfer: {"INLINE_BYTES": inline},
        payload: {"INLINE_BYTES": inline},
        engine: {"SLICE": choose([1, 10, 5000])},
        worker: {"SLOW": choose([3.02, 20_000]), "MAX_STEPS": choose([2, 4096])},
        builder: {"SMALL_BYTES": choose([0, 1 << 20])},
        patterns: {"CHUNK_BYTES": choose([16, 64, 1 << 20])},
        schedule: {"WINDOW": choose([1, 2])},
        replay: {"INTERVAL_SECONDS": choose([0, 0.01, 1]), "SLOW_SECONDS": choose([0, 1])},
        scheduler: {"RUN_SECONDS": choose([0, 1])},
        mover: {"BREATH": choose([0, 1 << 20]), "DIRECT_BYTES": choose([1, 1 << 20])},
        connection: {"SMALL": choose([40, 1 << 16]), "SLICE_BYTES": choose([32, 1 << 20])},
        link: {"ACK_BYTES": choose([0, 1 << 20])},
        remote: {"ACK_BYTES": choose([0, 1 << 20])},
        # These programs rebind nothing, and their captures would search the whole simulation for that.
        scopes: {"of_block": lambda frame: []},
    }


@contextlib.contextmanager
def simulated(
    seed, workers, *, memory_limit=None, spill_dir=None, limits=None, channels="ray", checked=True, cards=None
):
    """An executor on a `Network`. A call that would wait runs the network instead.

    Unless it is `checked`, no invariant is looked at and no message is lost.
    """

    events = collections.Counter()

    def is_due(owner, ops):
        """A check walks every op that is under way, so with many it comes only after every few events."""
        events[owner] += 1
        return events[owner] % (1 + ops // 6) == 0

    def check(event):
        if is_due("driver", len(client.table.unsettled)):
            invariants.check_client(client)
        for process in network.workers:
            # A worker changes only in events of its own.
            is_own = process.alive and event.startswith(f"{process.name} ")
            if is_own and is_due(process.name, len(process.worker.engine._held)):
                invariants.check_worker(process)

    def wait():
        assert network.step(), "a call waits for capacity that will never come"

    with contextlib.ExitStack() as stack:
        for module, values in (limits or {}).items():
            stack.enter_context(mock.patch.multiple(module, **values))
        network = Network(
            seed,
            memory_limit=memory_limit,
            spill_dir=spill_dir,
            after_each_event=check if checked else len,
            channels=channels,
            cards=cards,
        )
        network.flakiness *= checked
        peers = [network.spawn(index, FIRST_LOSS + index) for index in range(workers)]
        client = Client(network, peers)
        client._capacity = SimpleNamespace(wait=wait, notify_all=lambda: None)
        with mock.patch.object(lifetime, "launch", return_value=client):
            ex = tr.Executor(memory_limit=memory_limit)
        stack.callback(ex._lifetime.end)
        yield ex, network


def run_schedule(seed, most_workers=3, favourite=None, spill_dir=None):
    """Raises AssertionError if a rule is broken. Gives the trace and every op's outcome."""
    chance = random.Random(f"schedule {seed}")
    memory_limit = chance.choice([None, None, 3 * TENSOR_BYTES])
    if spill_dir is not None:
        memory_limit = (2 + seed % 3) * TENSOR_BYTES
    deaths, pace = chance.choice([0, 0, 0.02, 0.08]), chance.choice([1, 6, 40])
    limits = small_limits(chance.choice)
    logging.disable(logging.ERROR)
    try:
        workers = chance.randint(1, most_workers)
        options = {"memory_limit": memory_limit, "limits": limits, "channels": CHANNELS[seed % len(CHANNELS)]}
        with simulated(seed, workers, spill_dir=spill_dir, **options) as (ex, network):
            program = Program(ex, seed, SIDE, network.gate, faults=chance.random() < 0.8, favourite=favourite)
            network.is_gated = lambda: not all(gate.is_open for gate in program.gates)
            for _ in range(chance.randint(5, 70)):
                program.step()
                network.run(chance.randrange(pace))
                if chance.random() < deaths:
                    network.break_a_worker()
                if network.wires is not None and chance.random() < network.flakiness:
                    network.wires.cut()
                if chance.random() < 0.2:
                    with ex._stream.lock:  # As a caller that waits does.
                        ex._stream.client.waits.send()
                        ex._stream.client.waits.read()
                if chance.random() < 0.05:
                    network.run()
                    oracle.check_nothing_is_stranded(program)
            if chance.random() < 0.5:
                network.run()
                oracle.check_nothing_is_stranded(program)
            program.finish()
            barrier = ex.synchronize()
            network.run()
            assert barrier.done(), "synchronize hangs"
            oracle.check_nothing_goes_unreported(program, barrier)
            oracle.check_outcomes(program, memory_is_limited=memory_limit is not None)
            ex.stats()
            network.run()
            if network.stored:
                gc.collect()
            invariants.check_nothing_is_left(ex._stream, network)
            return network.trace, [repr(entry.token) for entry in program.entries]
    except Exception as error:
        error.add_note(
            f"seed {seed}: run_schedule({seed}, {most_workers}, {favourite!r}, {spill_dir!r}) repeats it"
        )
        raise
    finally:
        logging.disable(logging.NOTSET)
