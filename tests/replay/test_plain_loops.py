"""Automatic replay: a loop that repeats gives what its ops would have given one by one."""

import contextlib
import random
import threading
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

import tensorrelay as tr
from tensorrelay._client import commands
from tensorrelay._client.commands import Commands
from tensorrelay._ir import windows
from tensorrelay._passes import calls, replay
from tensorrelay._passes.replay import Replayer
from tensorrelay_workers.runtime import player, worker
from tensorrelay_workers.runtime.player import Player
from tests.faults import invariants
from tests.faults.simulation import simulated
from tests.support import loops
from tests.support.interpreter import interpreted
from tests.support.values import examples


@contextlib.contextmanager
def looping(seed, workers, **settings):
    """A simulated executor whose thresholds a short loop crosses."""
    choose = random.Random(seed).choice
    limits = {
        replay: {
            "LEAST_CALLS": choose([1, 8]),
            "MOST_CALLS": choose([20, 1024]),
            "FEWEST_CALLS": choose([0, 4]),
        },
        player: {
            "WARM_OPS": choose([1, 1, 1 << 30]),
            "LEAST_OPS": choose([1, 3]),
            "SLICE_SECONDS": choose([0, 1, 1]),
        },
        worker: {"TICK_SECONDS": choose([0.005, 1000, 1000])},
        calls: {"WARM_UP": 1},
        commands: {"MAX_NAMES": choose([60, 8192, 8192])},
        windows: {"POSITIONS": choose([0, 2]), "_visited": {}},
    }
    with interpreted(seed, workers, limits=limits, **settings) as (ex, network):
        yield ex, network
        ex.stats().result()
        network.run()
        invariants.check_nothing_is_left(ex._stream, network)


@contextlib.contextmanager
def counting_played():
    """Gathers how many rows of templates each call of the workers' player ran."""
    counts, play = [], Player.play

    def counted(self, cursor, *args):
        played = play(self, cursor, *args)
        counts.append(played.stop - cursor.at)
        return played

    with mock.patch.object(Player, "play", counted):
        yield counts


def check_loop(ex, text, pause=lambda: None):
    dense = len(ex.workers) == 1
    left = loops.run(
        text,
        ex.create_dn_tensor if dense else ex.shard,
        ex.create_dn_tensor if dense else ex.replicate,
        pause,
    )
    for ours, expected in zip(left, loops.run(text, np.copy, np.copy), strict=True):
        np.testing.assert_array_equal(ex.read(ours).result(60), expected, text)


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_random_loops_give_numpys_values_whatever_the_workers_and_the_links_do(workers):
    with counting_played() as played:
        for seed in range(workers * 100, workers * 100 + 16 // workers):
            chance = random.Random(seed)
            with looping(seed, workers) as (ex, network):
                check_loop(ex, loops.source(seed, 40), lambda: network.run(chance.choice([0, 0, 0, 0, 30])))  # noqa: B023
    assert sum(played) > 100 or workers > 2


def test_random_loops_run_natively_give_numpys_values(ex):
    before = ex.stats().result().live_tensors
    for seed in examples(2, 20):
        check_loop(ex, loops.source(seed, 240))
    assert ex.stats().result().live_tensors == before


@pytest.mark.parametrize("whole", ["x", "rejoined(x)"])
def test_a_loop_over_a_tensor_and_its_shards_is_replayed(whole):
    text = f"""x = {whole}
for i in range(60):
    x[1:-1] = x[2:] + x[:-2] * 5
    t = x + 1
    for part in shards(x): part *= 3
    y += t
    x[i % 20] += x[(i + 7) % 20]
    if i == 50: held = shards(x); x = x * 3
    for part in held: part += i"""
    with (
        looping(0, 2) as (ex, _),
        mock.patch.object(Commands, "submit", autospec=True, side_effect=Commands.submit) as alone,
    ):
        check_loop(ex, text)
    assert alone.call_count < 120


def test_a_loop_that_carries_a_pending_result_needs_few_templates():
    with interpreted() as (ex, _), never_pausing():
        x = y = ex.create_dn_tensor(np.arange(4))
        expected = host = np.arange(4)
        for step in range(600):
            y, expected = (x * 2 + y) * 3 - x * step, (host * 2 + expected) * 3 - host * step
        assert len(ex._stream.replayer._templates) <= 4
        assert not ex._stream.replayer._resting
        assert ex.read(y).result().tolist() == expected.tolist()


def test_an_expression_whose_first_calls_are_warm_is_still_one_kernel():
    with interpreted() as (ex, _):
        x = ex.create_dn_tensor(np.arange(4))
        for _ in range(3):
            y, before = x, ex.stats().result().launches
            for _ in range(20):
                y = y + x
            y = y | x
            assert ex.read(y).result().tolist() == [21 * each | each for each in range(4)]
            assert ex.stats().result().launches == before + 1


def never_pausing():
    """No run is cut short because the machine is busy."""
    return mock.patch.object(Replayer, "_look", lambda self, *_: setattr(self, "_is_timing", False))


def one_by_one():
    return mock.patch.object(Replayer, "opens", return_value=False)


def test_a_loop_launches_and_sends_what_its_ops_would_one_by_one_and_gives_the_same_bits(ex):
    def run():
        host = np.random.default_rng(0).random((64, 8), np.float32)
        x, w, before = ex.shard(host), ex.replicate(host[0]), ex.stats().result()
        for step in range(300):
            p = 1 / (1 + tr.exp(-(x @ w)))
            w -= (x.T @ (p - 0.5)) / (step + 1.0) * (-0.0 if step % 50 == 0 else 0.0 if step % 25 == 0 else 1)
            x[1:-1] = (x[2:] + x[:-2]) ** (2 if step % 100 else 1.5) / 5
        bits, after = [ex.read(each).result(60).tobytes() for each in (x, w)], ex.stats().result()
        return bits, after.launches - before.launches, after.sent_bytes - before.sent_bytes

    with one_by_one():
        expected = run()
    assert run() == expected


def test_unseeded_draws_in_a_loop_differ(ex):
    draws = ex.zeros((200, 3))
    for step in range(200):
        draws[step] = ex.random.normal(size=3)
    assert len(np.unique(ex.read(draws).result(60))) > 590


def test_on_a_gpu_a_run_is_one_graph_whose_nodes_are_updated(executors):
    def counts():
        import cupy

        return cupy._library._gpu.graph_launches, cupy._library.updates, len(cupy._library.executables)

    ex = executors("cuda")
    x, expected = ex.zeros(4, dtype="int64"), np.zeros(4, int)
    with never_pausing():
        for sample in range(2):
            before = ex.call(counts, on=0).result(60)
            for step in range(1600):
                x[:2] += x[2:] * 3 + step
                x[2:] = x[:2]
                expected[:] = np.tile(expected[:2] + expected[2:] * 3 + step, 2)
            np.testing.assert_array_equal(ex.read(x).result(60), expected, f"sample {sample}")
    launches, updates, graphs = np.subtract(ex.call(counts, on=0).result(60), before)
    assert 10 <= launches <= 200
    assert 500 <= updates <= 3200
    assert graphs <= 4


@pytest.mark.parametrize("is_sparse", [False, True])
def test_on_a_gpu_a_step_with_products_is_part_of_one_graph(executors, is_sparse):
    def launches():
        import cupy

        return cupy._library._gpu.graph_launches

    ex, turn = executors("cuda"), np.roll(np.eye(8), 1, axis=0)
    a, x, expected = (
        ex.create_sp_mat(sp.csr_array(turn)) if is_sparse else ex.create_dn_tensor(turn),
        ex.zeros(8),
        np.zeros(8),
    )
    ramp = ex.create_dn_tensor(np.arange(8.0))
    with never_pausing():
        for _ in range(2):
            before = ex.call(launches, on=0).result(60)
            for step in range(700):
                x, expected = a @ x + ramp * step, turn @ expected + np.arange(8.0) * step
            np.testing.assert_array_equal(ex.read(x).result(60), expected)
    assert 1 <= ex.call(launches, on=0).result(60) - before <= 40


def outcome(token):
    try:
        return token.result()
    except tr.Error as error:
        return type(error), str(error).partition("\n")[0]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_failure_or_a_cancellation_in_a_loop_poisons_only_its_dependents(workers):
    def run(seed):
        with looping(seed, workers) as (ex, _):
            x, y, z, one = (ex.shard(np.ones(6, int)) for _ in range(4))
            tokens, powers = [], ex.shard(np.ones(6, int))
            for step in range(60):
                ex.memset(powers, -1 if step == 30 else 1)
                x = x + x**powers
                tokens.append(ex.tensor_op("add", y, one, y))
                if step == 40:
                    tokens[-1].cancel()
                if step == 50:
                    tokens.append(ex.memset(y, 0))
                z = z * 3 + z.sum()
            ends = [outcome(ex.read(each)) for each in (x, y, z)]
            outcome(ex.synchronize())
            del x, y, z, one, powers
            return [*map(str, ends), *map(outcome, tokens)]

    for seed in range(2):
        with one_by_one():
            expected = run(seed)
        assert run(seed) == expected
        assert "negative" in expected[0]
        assert [each and each[0] for each in expected[3:]] == [None] * 40 + [tr.OpCancelledError] * 11 + [
            None
        ] * 10


def test_a_failure_in_a_replayed_loop_names_its_line(ex):
    x, table = ex.create_dn_tensor([0]), ex.create_dn_tensor(np.arange(1, 501))
    for _ in range(600):
        x = table[x] + 0
    with pytest.raises(tr.OpError, match=r"(?s)index 500 is out of range.*indexing at .*test_plain_loops.py"):
        ex.read(x).result(60)


def test_a_worker_that_dies_during_a_loop_fails_its_ops_and_leaves_nothing():
    for seed in range(12):
        with looping(seed, 3) as (ex, network):
            x, chance = ex.shard(np.arange(9)), random.Random(seed)
            for step in range(50):
                x[1:] = x[:-1] * 3 + x.sum()
                network.run(chance.choice([0, 0, 40]))
                if step == 20 + seed:
                    network.break_a_worker()
            assert outcome(ex.read(x))[0] is tr.WorkerLostError
            outcome(ex.synchronize())
            del x


def test_a_loop_that_fits_the_memory_limit_op_by_op_fits_it_replayed():
    with looping(1, 1, memory_limit=2400) as (ex, _):
        x = ex.create_dn_tensor(np.ones(100, int))
        for _ in range(100):
            x = x[:99].copy()
            x = x[:98].copy()
            x = tr.concat([x, x[:2]])
        assert ex.read(x).result().tolist() == [1] * 100
        del x


def test_a_late_peer_delays_no_op_that_does_not_need_it():
    with looping(2, 2) as (ex, network):
        x, own, (closed, resolve) = ex.shard(np.arange(4)), ex.create_dn_tensor([0]), network.gate()
        network.is_gated = lambda: True
        ex.memset(x[3:], 3, after=[closed])
        for _ in range(30):
            x[1:] = x[:-1] + 1
            own += 1
        assert ex.read(own).result() == [30]
        resolve(None)
        assert ex.read(x).result().tolist() == [0, 1, 2, 3]
        del x, own


def test_a_worker_is_patient_only_for_a_while_after_a_loop_of_long_ops():
    limits = {calls: {"WARM_UP": 1}, worker: {"cost_of": lambda *_, **__: 5000}}
    with interpreted(limits=limits) as (ex, network):
        x, (process,) = ex.create_dn_tensor([0]), network.workers
        for _ in range(6):
            [ex.memset(x, step) for step in range(8)][-1].result()
        assert process.worker._player.pace > 1
        network.schedule(2 * player.PACED_SECONDS, "pause", lambda: None)
        network.run()
        assert process.worker._player.pace == 1


def test_a_run_that_is_left_open_goes_by_itself(ex):
    x = ex.create_dn_tensor([0])
    tokens = [ex.memset(x, step) for step in range(30)]
    done = threading.Event()
    while not tokens[-1].done():
        done.wait(0.001)
    assert all(token.done() for token in tokens)


def test_closing_settles_the_tokens_of_a_run_that_is_open():
    with simulated(0, 1) as (ex, _):
        x = ex.create_dn_tensor([0])
        tokens = [ex.memset(x, step) for step in range(30)]
    assert all(token.done() for token in tokens)


@pytest.mark.slow
def test_threads_that_loop_at_once_each_get_their_own_values(ex):
    results = {}

    def loop(number):
        x = ex.shard(np.full(8, number))
        for step in range(1500):
            x = x * 3 + step if number % 2 else x + x[::-1]
        results[number] = ex.read(x).result(60)[0]

    threads = [threading.Thread(target=loop, args=(number,)) for number in range(1, 4)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    expected = np.arange(1, 4)
    for step in range(1500):
        expected = np.where(np.arange(1, 4) % 2, expected * 3 + step, expected * 2)
    assert [results[number] for number in range(1, 4)] == expected.tolist()


def test_a_steady_loop_needs_few_templates_and_plans_though_its_index_and_its_scalars_change():
    with interpreted() as (ex, _):
        table, y = ex.create_dn_tensor(np.arange(12_000).reshape(-1, 4)), ex.create_dn_tensor([0] * 4)
        for row in np.random.default_rng(0).permutation(3000).tolist():
            y += table[row] * row
        assert ex.read(y).result()[0] == sum(4 * row * row for row in range(3000))
        assert len(ex._stream.replayer._templates) < 10
        assert len(ex._stream.planner._plans) < 2 * windows.POSITIONS


def test_templates_are_bounded_in_a_program_that_never_repeats_a_run():
    with interpreted(limits={replay: {"KEPT_CALLS": 500, "CREDIT": 1024}}) as (ex, _):
        chance, expected = random.Random(0), np.arange(8)
        tensors = [ex.create_dn_tensor([each]) for each in expected]
        for _ in range(3000):
            a, b = chance.randrange(8), chance.randrange(8)
            ex.memcpy(tensors[a], tensors[b])
            expected[a] = expected[b]
        assert [ex.read(each).result()[0] for each in tensors] == expected.tolist()
        assert ex._stream.replayer._kept <= 500 + 2 * replay.MOST_CALLS
        assert ex._stream.replayer._resting


def share_replayed(loop):
    """The share of a loop's calls that joined a run."""
    answers, opens, takes = [], Replayer.opens, Replayer.takes

    def opening(*args):
        answers.append(opens(*args))
        return answers[-1]

    def taking(*args):
        answers.extend([True] * (is_taken := takes(*args)))
        return is_taken

    with mock.patch.multiple(Replayer, opens=opening, takes=taking):
        loop()
    return np.mean(answers)


def test_a_loop_that_collects_small_results_in_a_list_stays_replayed():
    with interpreted() as (ex, _):
        x, history = ex.create_dn_tensor([0, 1]), []

        def loop():
            for _ in range(200):
                x[...] += 1
                history.append(x.max() * 2)

        assert share_replayed(loop) > 0.9
        assert len(ex._stream.replayer._templates) < 5
        assert [int(history[step]) for step in (0, 100, 199)] == [4, 204, 402]


def test_the_first_rows_of_an_epoch_are_replayed_like_the_others():
    with interpreted() as (ex, _):
        host = np.arange(61 * 4).reshape(-1, 4)
        table, y = ex.create_dn_tensor(host), ex.create_dn_tensor([0] * 4)

        def epoch():
            for row in range(1, 61):
                y[...] += table[row]

        epoch()
        assert share_replayed(epoch) == 1
        assert ex.read(y).result().tolist() == (2 * host[1:].sum(axis=0)).tolist()


def test_a_loop_that_fills_the_rows_of_a_tensor_split_evenly_by_columns_is_replayed():
    with interpreted(0, 2) as (ex, _):
        x, frames = ex.shard(np.arange(4)), ex.shard(np.zeros((100, 4), int), axis=1)

        def loop():
            for step in range(1, 100):
                x[...] += 1
                frames[step] = x

        loop()
        assert share_replayed(loop) == 1
        np.testing.assert_array_equal(ex.read(frames).result()[1:], np.arange(100, 199)[:, None] + range(4))


def test_updating_a_moving_row_in_place_takes_no_memory_and_one_launch():
    with interpreted(memory_limit=100 * 64) as (ex, _):
        x = ex.create_dn_tensor(np.ones((100, 8), int))
        before = ex.stats().result().launches
        for step in range(100):
            x[step] += step
        for step in range(100):
            ex.tensor_op("add", x[step], x[step], x[step])
        assert ex.stats().result().launches - before == 200
        assert ex.read(x).result()[:, 0].tolist() == [*range(2, 202, 2)]


def test_a_view_moves_though_it_has_few_positions_in_each_shard_and_at_each_alignment():
    with interpreted(0, 2) as (ex, _):
        x = ex.shard(np.zeros((96, 3), "int32"))

        def epochs():
            for step in range(2 * 96):
                x[step % 96] += step

        epochs()
        assert share_replayed(epochs) > 0.8
        assert ex.read(x).result()[:, 0].tolist() == [4 * row + 2 * 96 for row in range(96)]


def test_ops_with_different_counts_of_scalars_fetch_the_same_moving_row():
    with interpreted(0, 2, limits={windows: {"POSITIONS": 0, "_visited": {}}}) as (ex, _):
        host = np.arange(32).reshape(-1, 4)
        x, y = ex.shard(host), ex.create_dn_tensor([0] * 4)
        for row in 5, 6:
            for add in lambda a, b: a + b + 8, lambda a, b: a + b + 8 + 0, lambda a, b: a + b:
                assert ex.read(add(y, x[row])).result().tolist() == add(0, host[row]).tolist()
