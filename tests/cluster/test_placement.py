from collections import Counter

import pytest

import tensorrelay as tr
from tensorrelay._cluster import placement
from tensorrelay._cluster.placement import WORKER_BYTES, Node, Seat, place, reseat, shortage


@pytest.fixture(autouse=True)
def _no_hidden_gpu(monkeypatch):
    monkeypatch.setattr(placement.glob, "glob", lambda _: [])


def node(name, cpus=4, gpus=0, room=100):
    return Node(name, cpus, gpus, room * WORKER_BYTES)


def spread(placed):
    return Counter(seat.node for seat in placed.seats)


def test_dead_nodes_are_left_out():
    table = [
        {"NodeID": "b", "Alive": True, "Resources": {"CPU": 2.0, "GPU": 1.0, "memory": 9.0}},
        {"NodeID": "c", "Alive": False, "Resources": {}},
        {"NodeID": "a", "Alive": True, "Resources": {}},
    ]
    assert Node.alive(table) == [Node("a", 0, 0, 0), Node("b", 2, 1, 9)]


def test_the_default_is_a_worker_a_gpu():
    placed = place([node("head"), node("a", gpus=2), node("b", gpus=1)], None, "auto")
    assert (placed.device, placed.gpu_share, spread(placed)) == ("cuda", 1, {"a": 2, "b": 1})


def test_the_default_without_a_gpu_is_a_worker_a_core_up_to_eight_a_node():
    placed = place([node("a", cpus=64)], None, "auto")
    assert (placed.device, placed.gpu_share, placed.seats) == ("cpu", 0, [Seat("a", 8)] * 8)


def test_the_default_never_asks_for_more_than_fits():
    assert len(place([node("a", cpus=8, room=3)], None, "cpu").seats) == 3


def test_a_nodes_threads_are_shared_out_among_its_workers():
    placed = place([node("a", cpus=12), node("b", cpus=4)], 4, "cpu")
    assert Counter(placed.seats) == {Seat("a", 4): 3, Seat("b", 4): 1}
    assert place([node("a", cpus=2)], 5, "cpu").seats == [Seat("a", 1)] * 5


def test_a_head_with_no_cpu_gets_workers_only_when_it_is_alone():
    assert spread(place([node("head", cpus=0), node("a")], 6, "cpu")) == {"a": 6}
    assert place([node("head", cpus=0)], None, "cpu").seats == [Seat("head", 1)]


@pytest.mark.parametrize("workers", range(1, 17))
def test_workers_that_share_gpus_fit_on_them(workers):
    placed = place([node("a", gpus=1), node("b", gpus=1)], workers, "cuda")
    assert len(placed.seats) == workers
    assert max(spread(placed).values()) * placed.gpu_share <= 1
    assert shortage(placed, {"GPU": 2, "memory": workers * WORKER_BYTES}) is None


@pytest.mark.parametrize(
    ("nodes", "device", "room"),
    [([node("a", room=3), node("b", room=2)], "cpu", 5), ([node("a", gpus=1)], "cuda", 8)],
)
def test_too_many_workers_are_refused_with_the_limit(nodes, device, room):
    assert len(place(nodes, room, device).seats) == room
    for workers in (room + 1, 10**400):
        with pytest.raises(tr.UsageError, match=f"can place {room}:"):
            place(nodes, workers, device)


def test_a_gpu_that_ray_missed_is_an_error_unless_it_is_switched_off(monkeypatch):
    monkeypatch.setattr(placement.glob, "glob", lambda _: ["/dev/nvidia0"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(tr.UsageError, match="cuda12 or cuda13"):
        place([node("a")], None, "auto")
    assert place([node("a")], None, "cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert place([node("a")], None, "auto").device == "cpu"


def test_a_shortage_says_what_is_needed_and_what_is_free():
    placed = place([node("a", gpus=2)], 2, "cuda")
    assert "needs 2 GPUs, but 0.5 are free" in shortage(placed, {"GPU": 0.5, "memory": 1 << 40})
    assert "needs 512 MiB of Ray's memory, but 0 MiB" in shortage(placed, {"GPU": 2})


def test_a_replacement_moves_only_if_its_node_is_dead_and_another_has_room():
    a, b = node("a"), node("b")
    placed = place([a, b], 2, "cpu")
    assert reseat([a, b], placed, 1) == Seat("b", 4)
    assert reseat([a], placed, 1) == Seat("a", 2)
    assert reseat([node("a", room=1)], placed, 1) == Seat("b", 4)
