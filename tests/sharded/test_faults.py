"""Sharded programs over a network that misbehaves and workers that die."""

import gc
import logging
import random

import numpy as np
import pytest

import tensorrelay as tr
from tests.faults import invariants
from tests.support.interpreter import interpreted
from tests.support.values import examples


def smooth(x):
    x[1:-1] = x[:-2] - x[2:]
    return x


STEPS = [
    lambda x: x - x.max(axis=0),
    lambda x: x * 3 + x.argmin(),
    lambda x: x @ (x.T @ x),
    lambda x: x + x[[5, 0]].sum(axis=0),
    lambda x: smooth(x.reshard(0, halo=1) if isinstance(x, tr.ShardedTensor) else x.copy()),
    lambda x: x.reshard(1).reshard(0) if isinstance(x, tr.ShardedTensor) else x,
]


def run(ex, network, chance):
    host = np.arange(21).reshape(7, 3) % 5
    x, results = ex.shard(host), []
    for _ in range(8):
        step = chance.choice(STEPS)
        x, host = step(x), step(host)
        results.append((ex.read(x), host))
        network.run(chance.randrange(60))
        if chance.random() < 0.1:
            network.break_a_worker()
    return results


@pytest.mark.parametrize("seed", examples(12, 500))
def test_a_program_gives_numpys_values_or_the_loss_and_leaves_nothing(seed, caplog):
    caplog.set_level(logging.CRITICAL)
    chance = random.Random(seed)
    with interpreted(seed, chance.randint(2, 5)) as (ex, network):
        results = run(ex, network, chance)
        ex.synchronize()
        network.run()
        for token, expected in results:
            if "WorkerLostError" in repr(token):
                assert not all(process.alive for process in network.workers)
            else:
                np.testing.assert_array_equal(token.result(), expected)
        del results, token
        gc.collect()
        ex.stats()
        network.run()
        invariants.check_nothing_is_left(ex._stream, network)
