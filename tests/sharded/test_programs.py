"""Whatever works on one worker works on many, with NumPy's values and no refusal."""

import gc
import random

import pytest

from tests.faults import invariants
from tests.support.array_programs import ArrayProgram, small_limits
from tests.support.interpreter import interpreted
from tests.support.values import examples


def run(seed, workers):
    with interpreted(seed, workers, limits=small_limits(random.Random(seed))) as (ex, network):
        network.flakiness = 0
        program = ArrayProgram(ex, seed)
        for _ in range(25):
            program.step()
        while program.values:
            program.check(program.values.pop())
        ex.synchronize().result()
        if network.stored:
            gc.collect()
        ex.stats().result()
        network.run()
        invariants.check_nothing_is_left(ex._stream, network)


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.parametrize("seed", examples(8, 400))
def test_a_random_program_equals_numpy_and_leaves_nothing(seed, workers):
    run(1000 * workers + seed, workers)
