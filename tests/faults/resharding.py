"""One seeded schedule of array code whose ops move data between workers, while things go wrong.

An op here is several instructions that the program does not see, so this does not predict which ops fail. It
requires that whatever can be read has NumPy's values, and that each error has a cause.
"""

import gc
import logging
import random

import numpy as np

import tensorrelay as tr
from tensorrelay._passes.reshard import builder
from tests.faults import invariants, simulation
from tests.support import array_programs
from tests.support.interpreter import interpreted
from tests.support.program_records import Gate


class _Program(array_programs.ArrayProgram):
    """It never waits, so that a fault meets many ops in flight."""

    def __init__(self, ex, seed):
        super().__init__(ex, seed)
        self.reads, self.gates, self.causes = [], [], set()

    def check(self, value):
        self.reads.append((self.ex.read(value[0]), value[1].copy()))

    def hold(self, network, *, may_fail):
        """Puts a write behind a gate, and so the ops that follow it."""
        tensor, twin = self.operand()
        gate = Gate(*network.gate(), fails=may_fail and self.random.random() < 0.3)
        self.gates.append(gate)
        self.causes |= {tr.OpError} if gate.fails else set()
        self.ex.memset(tensor, 1, after=gate.ref)
        twin[...] = 1

    def open_gates(self):
        while self.gates:
            self.gates.pop(self.random.randrange(len(self.gates))).open()

    def cancel(self):
        if self.values and self.random.choice(self.values)[0].token.cancel():
            self.causes.add(tr.OpCancelledError)


def run_schedule(seed, spill_dir=None, cards=None):
    """Raises AssertionError if a rule is broken. Gives the trace, and every read's error or None."""
    chance = random.Random(f"resharding {seed}")
    limits = simulation.small_limits(chance.choice) | array_programs.small_limits(chance)
    workers, memory_limit = chance.randint(2, 5), chance.choice([None, None, None, 3000])
    if spill_dir is not None:
        memory_limit = chance.choice([600, 1500, 3000])
    options = {"memory_limit": memory_limit, "spill_dir": spill_dir, "limits": limits, "cards": cards}
    if cards is not None:
        limits[builder] |= {"HOST_BYTES": 0}
    logging.disable(logging.ERROR)
    try:
        with interpreted(seed, workers, **options) as (ex, network):
            program = _Program(ex, seed)
            program.causes |= {tr.OutOfMemoryError} if memory_limit else set()
            _play(program, network, chance)
            barrier = ex.synchronize()
            network.run()
            assert barrier.done(), "synchronize hangs"
            trace, errors = [*network.trace], [_judge(program, *read) for read in program.reads]
            assert program.causes or not barrier._failure, f"{barrier!r} has no reason to fail"
            program.reads.clear()
            gc.collect()
            ex.stats()
            network.run()
            invariants.check_nothing_is_left(ex._stream, network)
            return trace, errors
    except Exception as error:
        error.add_note(f"seed {seed}: resharding.run_schedule({seed}, {spill_dir!r}, {cards!r}) repeats it")
        raise
    finally:
        logging.disable(logging.NOTSET)


def _play(program, network, chance):
    deaths, cancels, pace = chance.choice([0, 0, 0.1]), chance.choice([0, 0.2]), chance.choice([1, 40, 400])
    network.is_gated = lambda: bool(program.gates)
    for _ in range(chance.randint(3, 16)):
        program.step()
        network.run(chance.randrange(pace))
        if chance.random() < 0.15:
            program.open_gates() if program.gates else program.hold(network, may_fail=bool(cancels))
        if chance.random() < cancels:
            program.cancel()
        if chance.random() < deaths:
            network.break_a_worker()
            program.causes.add(tr.WorkerLostError)
    program.open_gates()
    while program.values:
        program.check(program.values.pop())


def _judge(program, token, expected):
    assert token.done(), f"{token!r} hangs"
    if (failure := token._failure) is None:
        np.testing.assert_array_equal(token.result(), expected, str(program.log), strict=True)
        return None
    assert failure.error in program.causes, f"{token!r} has no reason to fail with {failure.message}"
    return failure.error
