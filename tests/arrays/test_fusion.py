"""What is launched together, and that this never changes what a program means."""

import gc
import itertools
import operator
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._passes import fusion
from tests.faults import invariants
from tests.faults.test_interrupts import LIMITS, every_point, interrupt
from tests.support.interpreter import interpreted

HOST = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def simulation():
    with interpreted() as pair:
        yield pair


def spent(ex, work, counter="launches"):
    before = ex.stats().result()[counter]
    result = work()
    return ex.stats().result()[counter] - before, result


def shared(x):
    twice = x * 2
    return tr.where(twice > 5, twice * twice, -twice)


def in_place(x):
    y = x * 2
    y += x
    y *= 3
    return y


def accumulate(x):
    x += 2 * x * x
    return x


def shift(x):
    x[1:] = x[1:] * 2 + 1
    return x


ONE_LAUNCH = {
    "fused": lambda x: tr.sqrt(x * 2 + x[::-1]) / 3,
    "shared intermediate": shared,
    "broadcast intermediate": lambda x: x * (x[0] + 1),
    "reduction": lambda x: tr.sum(x * 2 + 1, axis=0),
    "method": lambda x: (x * 2 > 3).any(),
    "in place on a pending result": in_place,
    "in place": accumulate,
    "assignment": shift,
    "concat": lambda x: tr.concat([x[:1] * 2 + 1, x[1:2], x[2:] ** 2 - x[0]]),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_a_chain_is_one_launch_with_no_temporary(name):
    with interpreted(memory_limit=2 * HOST.nbytes) as (ex, _):
        x = ex.create_dn_tensor(HOST)
        launches, result = spent(ex, lambda: ONE_LAUNCH[name](x))
        assert launches == 1
        assert np.asarray(result).shape == result.shape


def test_ranges_and_random_numbers_that_nobody_keeps_take_no_memory():
    def quarter_circle(shard):
        u, v = (ex.random.uniform(size=100_000, seed=seed, shard=shard) for seed in (0, 1))
        return (u * u + v * v < 1).mean()

    with interpreted(workers=2, memory_limit=4096) as (ex, _):
        assert float(quarter_circle(None)) == float(quarter_circle(0)) == pytest.approx(np.pi / 4, abs=0.005)
        series = tr.exp(-ex.arange(100_000) * 0.5).sum()  # An assert would keep each intermediate.
        assert float(series) == pytest.approx(1 / (1 - np.exp(-0.5)))


def test_a_loop_that_draws_and_joins_is_replayed_with_new_numbers(simulation):
    ex, _ = simulation
    x, rows = ex.create_dn_tensor(np.ones(2)), []
    ex.random.seed(1)
    for step in range(60):
        rows.append(tr.concat([x * step, ex.random.normal(size=3)]))
    found = np.asarray(tr.stack(rows))
    assert ex._stream.replayer._runs
    ex.random.seed(1)
    assert found.tolist() == [[at, at, *np.asarray(ex.random.normal(size=3))] for at in range(60)]


def test_a_reduction_starts_without_being_asked_for(simulation):
    ex, network = simulation
    total = tr.sum(ex.create_dn_tensor(HOST) * 2)
    network.run()
    assert repr(total).endswith(": ready>")


def test_a_result_that_nobody_keeps_is_never_launched_and_a_destroyed_one_is_fused(simulation):
    ex, _ = simulation
    x = ex.create_dn_tensor(HOST)
    assert spent(ex, lambda: (x + 1) is None)[0] == 0
    twice = x * 2
    result = twice + 1
    ex.destroy_dn_tensor(twice)
    assert ex.stats().result().launches == 1
    np.testing.assert_array_equal(np.asarray(result), HOST * 2 + 1)


def test_a_repeated_tensor_op_comes_after_a_pending_reader(simulation):
    ex, _ = simulation
    x, seen = ex.create_dn_tensor(HOST), []
    for _ in range(4):
        seen.append(x + 0)
        ex.tensor_op("add", x, x, x)
    assert [float(each[0, 1]) for each in seen] == [1, 2, 4, 8]


@pytest.mark.parametrize("kind", ["scalars", "inputs", "kept", "squares"])
def test_a_very_long_chain_is_cut(simulation, kind):
    ex, _ = simulation

    def work(x, copy):
        total, terms = x, [x + step for step in range(300)] if kind == "kept" else []
        for step in range(300):
            term = (
                step
                if kind == "scalars"
                else copy(x)
                if kind == "inputs"
                else terms[step]
                if terms
                else total
            )
            total = term * total + x
        return total

    host = np.arange(4)
    x, other = ex.create_dn_tensor(host), ex.create_dn_tensor(np.tile(host, (300, 1)))
    rows = iter(other)
    launches, result = spent(ex, lambda: work(x, lambda _: next(rows)))
    assert 5 < launches - 300 * (kind == "kept") < 40
    np.testing.assert_array_equal(np.asarray(result), work(host, lambda each: each))


def test_results_that_pile_up_are_launched(simulation, monkeypatch):
    monkeypatch.setattr(fusion, "MAX_PENDING", 8)
    x = simulation[0].create_dn_tensor(HOST)
    results = [x * step + 1 for step in range(40)]
    assert sum(repr(each).endswith("pending>") for each in results) <= 4
    assert [float(each[0, 1]) for each in results] == list(range(1, 41))


def test_dropped_inputs_do_not_pile_up_behind_a_pending_result():
    with interpreted(memory_limit=6 * HOST.nbytes) as (ex, _):
        total = ex.create_dn_tensor(HOST)
        for _ in range(30):
            total = total + ex.create_dn_tensor(HOST)
        np.testing.assert_array_equal(np.asarray(total), HOST * 31)


def test_a_dropped_input_makes_room_for_the_next_tensor():
    with interpreted(memory_limit=2 * HOST.nbytes) as (ex, _):
        x = ex.create_dn_tensor(HOST) * 2
        z = ex.create_dn_tensor(HOST)
        assert (float(x[0, 1]), float(z[0, 1])) == (2, 1)


def test_an_input_that_waits_for_a_ref_holds_up_no_write_to_another(simulation):
    ex, network = simulation
    ref, resolve = network.gate()
    free, gated = ex.create_dn_tensor(HOST), ex.create_dn_tensor(HOST, after=[ref])
    result = free * 2 + gated
    token = result.token
    ex.memset(free, 0).result()
    assert not token.done()
    resolve(None)
    np.testing.assert_array_equal(np.asarray(result), HOST * 3)


@pytest.mark.parametrize("waits", ["writer", "reader"])
def test_a_target_that_waits_for_a_ref_holds_up_no_write_to_an_input(simulation, waits):
    ex, network = simulation
    ref, resolve = network.gate()
    free, target = ex.create_dn_tensor(HOST), ex.create_dn_tensor(HOST)
    earlier = ex.memset(target, 1, after=[ref]) if waits == "writer" else ex.read(target, after=[ref])
    target[...] = free * 2
    ex.memset(free, 0).result()
    assert not earlier.done()
    resolve(None)
    np.testing.assert_array_equal(np.asarray(target), HOST * 2)


@pytest.mark.parametrize("seed", range(6))
def test_a_chain_on_a_lost_tensor_never_runs_on_the_replacement(seed):
    with interpreted(seed) as (ex, network):
        lost = ex.create_dn_tensor(HOST)
        network.run()
        network.crash(network.workers[0], "killed")
        network.run()
        new = ex.create_dn_tensor(HOST)

        def assign():
            lost[...] = new * 2
            return lost

        for work in (assign, lambda: lost + new):
            network.run()
            with pytest.raises(tr.WorkerLostError):
                work().token.result()


def test_cancelling_a_kept_intermediate_fails_what_was_built_on_it(simulation):
    twice = simulation[0].create_dn_tensor(HOST) * 2
    result = twice + 1
    assert twice.token.cancel()
    with pytest.raises(tr.OpCancelledError):
        np.asarray(result)


def test_a_pending_result_is_lost_with_its_worker_and_cancelled_with_its_executor():
    with interpreted() as (ex, network):
        lost = ex.create_dn_tensor(HOST) * 2
        network.run()
        network.crash(network.workers[0], "killed")
        network.run()
        with pytest.raises(tr.WorkerLostError):
            np.asarray(lost + ex.create_dn_tensor(HOST))
        late = ex.create_dn_tensor(HOST) * 2
    with pytest.raises(tr.OpCancelledError):
        late.token.result()
    with pytest.raises(tr.UsageError, match="closed"):
        late + 1


def test_a_loop_that_changes_only_scalars_and_sizes_compiles_nothing_after_its_first_turn(ex):
    state = {"x": ex.create_dn_tensor(np.float32([1, 2, 3])), "y": ex.create_dn_tensor(np.float32([1, 2, 3]))}

    def turn(step, rows, columns):
        grid = ex.create_dn_tensor(np.ones((rows, columns), np.float32))
        common = state["x"] * state["y"] / 9
        state.update(x=common + step, y=common - step)
        del common
        return float(tr.sum((grid * step + grid[0]) ** step, axis=1)[0]), float(state["x"][0])

    turn(3, 5, 8)
    sizes = [(2, 7, 33), (1, 64, 6), (0.5, 3, 1000), (0, 300, 2)]
    assert spent(ex, lambda: [turn(*each) for each in sizes], "compiles")[0] == 0


class Twin:
    """A tensor and what NumPy makes of the same steps. `poisoned` is shared by the views of a buffer."""

    def __init__(self, tensor, host, poisoned):
        self.tensor, self.host, self.poisoned = tensor, host, poisoned


def fail(_):
    raise ArithmeticError


def run_twins(ex, network, chance):
    twins = []

    def view():
        twin = chance.choice(twins)
        cut = chance.choice([None] * 5 + [lambda x: x.T, lambda x: x[::-1]])
        return twin if cut is None else Twin(cut(twin.tensor), cut(twin.host), twin.poisoned)

    def expression(depth):
        if not depth:
            return view()
        a, b, number = expression(depth - 1), expression(chance.randrange(depth)), chance.randrange(9)
        op = chance.choice([lambda x, y: x + y, lambda x, y: x * y + number, lambda x, y: x - y[:1]])
        return Twin(op(a.tensor, b.tensor), op(a.host, b.host), [a.poisoned[0] or b.poisoned[0]])

    def check(twin):
        if twin.poisoned[0]:
            with pytest.raises(tr.OpError, match="ArithmeticError"):
                np.asarray(twin.tensor)
        else:
            np.testing.assert_array_equal(np.asarray(twin.tensor), twin.host)

    def step():
        move = chance.randrange(12) if len(twins) > 1 else 0
        if move == 0:
            host = np.array([[chance.randrange(9) for _ in range(3)] for _ in range(3)])
            twins.append(Twin(ex.create_dn_tensor(host), host, [False]))
        elif move <= 3:
            twins.append(expression(chance.randrange(4)))
        elif move == 4:
            twins.pop(chance.randrange(len(twins)))
        elif move == 5:
            target, value = view(), expression(chance.randrange(3))
            target.tensor += value.tensor
            target.host += value.host
            target.poisoned[0] |= value.poisoned[0]
        elif move == 6:
            target, value = view(), expression(chance.randrange(3))
            target.tensor[1:], target.host[1:] = value.tensor[0] + 1, value.host[0] + 1
            target.poisoned[0] |= value.poisoned[0]
        elif move == 7:
            value = expression(chance.randrange(3))
            total = Twin(tr.sum(value.tensor * 2, axis=0), (value.host * 2).sum(axis=0), value.poisoned[:])
            other = view()
            twins.append(
                Twin(
                    other.tensor + total.tensor,
                    other.host + total.host,
                    [other.poisoned[0] or total.poisoned[0]],
                )
            )
        elif move == 8:
            target = view()
            ex.memset(target.tensor, 5)
            target.host[...], target.poisoned[0] = 5, False
        elif move == 9 and chance.random() < 0.2:
            target = view()
            with pytest.raises(tr.OpError):
                ex.call(fail, target.tensor, writes=[target.tensor]).result()
            target.poisoned[0] = True
        elif move == 10:
            check(view())

    for _ in range(chance.randint(5, 60)):
        step()
        network.run(chance.randrange(4))
    while twins:
        check(twins.pop())


@pytest.mark.parametrize("first", range(0, 120, 60))
def test_random_expressions_writes_views_and_failures_mean_what_they_do_in_numpy(first, monkeypatch):
    for seed in range(first, first + 60):
        chance = random.Random(seed)
        monkeypatch.setattr(fusion, "MAX_OPS", chance.choice([3, 96]))
        monkeypatch.setattr(fusion, "MAX_PENDING", chance.choice([4, 4096]))
        monkeypatch.setattr(fusion, "ALLOWANCE", chance.choice([0, 1 << 20]))
        with interpreted(seed) as (ex, network):
            run_twins(ex, network, chance)
            gc.collect(1)
            ex.stats()
            network.run()
            invariants.check_nothing_is_left(ex._stream, network)


@every_point
def test_ctrl_c_anywhere_loses_no_earlier_op_and_applies_none_twice(stride):
    with interpreted(limits=LIMITS) as (ex, network):
        network.flakiness = 0
        for at in itertools.count(0, stride):
            x = ex.create_dn_tensor([1])
            kept = x * 2
            other = (kept + 1) * 2
            x += kept
            interrupted = interrupt(lambda: ex.read(x * 2 + other), at)  # noqa: B023
            assert [int(each) for each in (x, kept, other)] == [3, 2, 6]
            if not interrupted:
                break
        assert at > 100


@pytest.mark.parametrize("replicated", [False, True])
def test_in_place_ops_from_several_threads_all_count(cpu_ex, replicated):
    total = (cpu_ex.replicate if replicated else cpu_ex.create_dn_tensor)([0]) + 0

    def count(_):
        for _ in range(300):
            operator.iadd(total, 1)
            total.token  # noqa: B018

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert {int(each) for each in getattr(total, "shards", [total])} == {1200}
