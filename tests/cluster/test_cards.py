"""Which card each worker opens, on nodes with several, where Ray leaves CUDA_VISIBLE_DEVICES alone."""

import functools
import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay._client.request import Request, Wanted
from tensorrelay._cluster import connection, reservation
from tensorrelay._cluster.session import Session
from tests.support.gates import eventually
from tests.support.nodes import NODE, TwoNodes
from tests.support.sandbox import Sandbox, in_child

pytestmark = pytest.mark.slow

CARDS = ["2", "3", "5", "7"]
CUPY = """
import sys
from tests.support.cuda import install
install()
del sys.modules["cupy"]
import cupy
"""
COUNTS = [5, *[6, 9] * bool(os.environ.get("TENSORRELAY_TEST_FULL"))]


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        (sandbox.folder / "cupy.py").write_text(CUPY)
        yield sandbox


@pytest.fixture(scope="module")
def child(sandbox):
    return sandbox.child()


class Nodes(TwoNodes):
    def restore(self, cards=CARDS):
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(cards)}
        with mock.patch.dict(os.environ, variables), connection.quiet():
            self.second = self._cluster.add_node(**NODE, num_gpus=len(cards))


@functools.cache
def nodes():
    os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    return Nodes()


def cards_used():
    """On a worker: the cards that Ray gave it, and those that any of its threads has made a call on."""
    runtime = sys.modules["cupy"].cuda.runtime
    return ray.get_gpu_ids(), sorted(runtime._gpu.cards_used)


def on_a_thread_of_the_users():
    with ThreadPoolExecutor() as thread:
        thread.submit(sys.modules["cupy"].cuda.runtime.memGetInfo).result()


def share_four_cards(workers):
    nodes()
    with tr.Executor(workers) as ex:
        np.testing.assert_array_equal(np.asarray(ex.shard(np.arange(20.0))), np.arange(20.0))
        ex.call(on_a_thread_of_the_users, on=workers - 1).result(60)
        seen = [ex.call(cards_used, on=index).result(60) for index in range(workers)]
    assert [used for _, used in seen] == [given for given, _ in seen]
    crowds = Counter(card for (card,), _ in seen)
    assert (sorted(crowds), max(crowds.values()) - min(crowds.values())) == (CARDS, 1)


@pytest.mark.parametrize("workers", COUNTS)
def test_workers_use_every_card_evenly_and_each_only_the_one_that_ray_gave_it(child, workers):
    child.run(share_four_cards, workers)


def start_cuda():
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def address():
    return nodes().address


def work_on_the_last_card(address):
    hook = {"worker_process_setup_hook": f"{__name__}.start_cuda"}
    with connection.quiet():
        ray.init(address=address, runtime_env=hook)
    try:
        eventually(lambda: ray.available_resources().get("GPU") == 4)
        assert ray.util.placement_group([{"GPU": 3}]).wait(60)
        with tr.Executor(1) as ex:
            with ex.trace("trace.json"):
                x = ex.create_dn_tensor(np.ones((30, 30), np.float32))
                with ex.capture() as graph:
                    x += 1
                graph.replay(times=2)
                assert ex.read(x @ x).result(120)[0, 0] == 270
            return ex.call(start_cuda).result(60), *ex.call(cards_used).result(60)
    finally:
        ray.shutdown()


def test_a_worker_whose_process_has_already_started_cuda_keeps_to_its_card_on_every_thread(sandbox, child):
    assert sandbox.child().run(work_on_the_last_card, child.run(address)) == (len(CARDS), ["7"], ["7"])


def reserved(workers):
    """With no processes, as the first test shows that the workers of one bundle get its card."""
    request = Request.checked(Wanted.checked(workers), None, None, None)
    held = reservation.Reservation(request, Session.current())
    held.reserve()
    return held


def crowds(held):
    return sorted(Counter((seat.group.id, seat.bundle) for seat in held.seats).values())


def lose_the_second_node(held):
    gone = nodes().second.node_id
    nodes().kill_second()
    eventually(lambda: not held.is_alive(gone))
    return [index for index, seat in enumerate(held.seats) if seat.node == gone]


@in_child
def test_the_workers_of_a_dead_node_share_the_cards_of_its_replacement_as_evenly():
    nodes()
    eventually(lambda: ray.available_resources().get("GPU") == 4)
    held = reserved(9)
    with ThreadPoolExecutor(9) as threads:
        moves = threads.map(held.reseat, lose_the_second_node(held))
        nodes().restore()
        list(moves)
    assert (crowds(held), {seat.node for seat in held.seats}) == ([2, 2, 2, 3], {nodes().second.node_id})
    held.release()


@in_child
def test_workers_share_the_cards_that_are_left_by_others_or_by_a_death():
    nodes().restore(["0"])
    eventually(lambda: ray.available_resources().get("GPU") == 5)
    others = ray.util.placement_group([{"GPU": 1}])
    assert others.wait(60)
    with mock.patch.object(reservation, "CHOICE_SECONDS", 0.5):
        held = reserved(6)
    assert crowds(held) == [1, 1, 2, 2]
    held.release()
    ray.util.remove_placement_group(others)

    held = reserved(6)
    assert crowds(held) == [1, 1, 1, 1, 2]
    for index in lose_the_second_node(held):
        held.reseat(index)
    assert crowds(held) == [1, 1, 2, 2]
    held.release()
