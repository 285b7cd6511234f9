import contextlib
import math
from collections import Counter

import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay import jobs
from tensorrelay._client.request import Wanted
from tensorrelay._cluster import placement
from tensorrelay._cluster.placement import WORKER_BYTES, Floor, Node, misfit, shortage
from tensorrelay.cli import main


@pytest.fixture(autouse=True)
def _no_hidden_gpu(monkeypatch):
    monkeypatch.setattr(placement.glob, "glob", lambda _: [])


def node(name, cpus=4, gpus=0, room=100, kind=None, **custom):
    kinds = {f"accelerator_type:{kind}": 1} if kind else {}
    return Node(name, {"CPU": cpus, "GPU": gpus, "memory": room * WORKER_BYTES, **kinds, **custom})


def place(nodes, *args, **options):
    return placement.place(nodes, Wanted.checked(*args, **options))


def spread(*args, **options):
    return Counter(place(*args, **options)[1])


def test_dead_nodes_are_left_out():
    table = [{"NodeID": name, "Alive": name != "c", "Resources": {name: 1.0}} for name in "bca"]
    assert Node.alive(table) == [Node("a", {"a": 1}), Node("b", {"b": 1})]


def test_the_default_is_a_worker_a_gpu():
    needs, nodes = place([node("head"), node("a", gpus=2), node("b", gpus=1)])
    assert needs == [("cuda", {"GPU": 1, "memory": WORKER_BYTES})] * 3
    assert Counter(nodes) == {"a": 2, "b": 1}


def test_the_default_without_a_gpu_is_a_worker_a_core_up_to_eight_a_node():
    assert place([node("a", cpus=64)]) == ([("cpu", {"memory": WORKER_BYTES})] * 8, ["a"] * 8)


def test_the_default_never_asks_for_more_than_fits():
    assert spread([node("a", cpus=8, room=3)]) == {"a": 3}
    assert spread([node("a", gpus=4, ssd=1), node("b", gpus=1)], resources={"ssd": 0.5}) == {"a": 2}


@pytest.mark.parametrize(
    ("how", "workers", "expected"),
    [
        (None, 4, {"a": 1, "b": 3}),
        ("spread", 4, {"a": 2, "b": 2}),
        ("pack", 4, {"b": 4}),
        ("pack", 6, {"a": 6}),
        ("pack", 9, {"a": 8, "b": 1}),
    ],
)
def test_workers_follow_the_cores_unless_packed_or_spread(how, workers, expected):
    assert spread([node("a", cpus=4, room=8), node("b", cpus=12, room=5)], workers, placement=how) == expected


def test_a_head_with_no_cpu_gets_workers_only_when_no_other_node_is_there_or_awaited():
    head = node("head", cpus=0)
    assert spread([head, node("a")], 6) == {"a": 6}
    assert spread([head]) == {"head": 1}
    needs, chosen = place([head], start_timeout=60)
    assert chosen is None
    assert "a node that has a CPU" in misfit([head], Wanted.checked(start_timeout=60), needs)
    assert misfit([head, node("a")], Wanted.checked(start_timeout=60), needs) is None


def test_custom_resources_choose_a_node_with_no_cpu_though_the_cluster_may_grow():
    assert spread([node("a"), node("b", cpus=0, ssd=1)], resources={"ssd": 1}, start_timeout=60) == {"b": 1}


@pytest.mark.parametrize("workers", range(1, 17))
def test_workers_that_share_gpus_fit_on_them(workers):
    needs, nodes = place([node("a", gpus=1), node("b", gpus=1)], workers, "cuda")
    assert len(nodes) == workers
    assert max(Counter(nodes).values()) * needs[0].bundle["GPU"] <= 1


@pytest.mark.parametrize("how", [None, "pack", "spread"])
@pytest.mark.parametrize("gpus", [[4], [2, 2], [1, 3], [1, 1, 6]])
def test_more_workers_than_gpus_use_them_all_as_evenly_as_possible(gpus, how):
    nodes = [node(str(at), gpus=count) for at, count in enumerate(gpus)]
    for workers in range(sum(gpus) + 1, 8 * sum(gpus) + 1):
        wanted = Wanted.checked({"cpu": 1, "cuda": workers}, placement=how)
        bundles = placement.on_chosen_nodes(nodes, wanted, *placement.place(nodes, wanted))
        assert sorted(index for bundle in bundles for index in bundle.workers) == list(range(workers + 1))
        crowds = [len(bundle.workers) for bundle in bundles if bundle.total().bundle.get("GPU") == 1]
        assert (len(crowds), max(crowds) - min(crowds) <= 1) == (sum(gpus), True)


def test_a_share_that_the_user_gives_is_all_that_is_reserved():
    nodes, wanted = [node("a", gpus=4)], Wanted.checked(5, gpus_per_worker=0.25)
    bundles = placement.on_chosen_nodes(nodes, wanted, *placement.place(nodes, wanted))
    assert [bundle.total().bundle["GPU"] for bundle in bundles] == [0.25] * 5


def test_an_accelerator_type_chooses_the_gpus_and_leaves_cpu_workers_free():
    nodes = [node("a", gpus=2, kind="T4"), node("b", gpus=1, room=2, kind="H100"), node("c", cpus=8)]
    assert spread(nodes, accelerator_type="T4") == {"a": 2}
    needs, chosen = place(nodes, {"cpu": 3, "cuda": 2}, accelerator_type="H100")
    assert [need.device for need in needs] == ["cpu"] * 3 + ["cuda"] * 2
    assert (chosen, needs[-1].bundle["GPU"]) == (["a", "c", "c", "b", "b"], 0.5)


@pytest.mark.parametrize(
    ("nodes", "options", "room"),
    [
        ([node("a", room=3), node("b", room=2)], {}, 5),
        ([node("a", gpus=1)], {}, 8),
        ([node("a", gpus=2)], {"gpus_per_worker": 0.4}, 4),
        ([node("a", gpus=1)], {"gpus_per_worker": 0.05}, 20),
        ([node("a", ssd=0.3), node("b")], {"resources": {"ssd": 0.1}}, 3),
    ],
)
def test_too_many_workers_are_refused_with_the_limit_unless_the_cluster_may_grow(nodes, options, room):
    assert len(place(nodes, room, **options)[1]) == room
    for workers, seconds in (room + 1, None), (room + 1, 0), (10**400, 60):
        with pytest.raises(tr.UsageError, match=f"can place {room}: .*start_timeout"):
            place(nodes, workers, start_timeout=seconds, **options)
    needs, chosen = place(nodes, room + 1, start_timeout=60, **options)
    assert (len(needs), chosen) == (room + 1, None)


@pytest.mark.parametrize(
    ("nodes", "options", "words"),
    [
        ([node("a")], {"gpus_per_worker": 1}, "no GPU"),
        ([node("a", gpus=1, kind="T4")], {"accelerator_type": "H100"}, "'H100'; Ray knows of T4"),
        ([node("a")], {"resources": {"ssd": 1}}, "no node has the resource 'ssd'"),
    ],
)
def test_what_no_node_has_is_named_or_else_awaited_for_one_worker(nodes, options, words):
    with pytest.raises(tr.UsageError, match=words):
        place(nodes, **options)
    (need,), chosen = place(nodes, start_timeout=60, **options)
    assert (chosen, need.bundle.get("GPU", 1)) == (None, 1)


def test_a_gpu_that_ray_missed_is_an_error_unless_it_is_switched_off(monkeypatch):
    monkeypatch.setattr(placement.glob, "glob", lambda _: ["/dev/nvidia0"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(tr.UsageError, match="cuda12 or cuda13"):
        place([node("a")])
    assert place([node("a")], device="cpu")[0][0].device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert place([node("a")])[0][0].device == "cpu"


def test_a_shortage_says_what_is_needed_and_what_is_free():
    needs, _ = place([node("a", gpus=2)], 2)
    assert "needs 2 GPUs, but 0.5 are free" in shortage(needs, {"GPU": 0.5, "memory": 1 << 40})
    assert "scattered" in shortage(needs, {"GPU": 2})
    assert "needs 512 MiB of Ray's memory, but 0 MiB" in shortage(place([node("a")], 2)[0], {})


def test_a_replacement_goes_where_the_others_leave_room():
    (need, _), _ = place([node("a"), node("b")], 2)
    seated = [(need, "a"), (need, "dead")]
    assert Floor([node("a"), node("c")], Wanted.checked(), seated).take(need, 1) == ["c"]
    assert Floor([node("a", room=1)], Wanted.checked(), seated).take(need, 1) is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[
            ({"workers": bad}, "workers")
            for bad in (0, True, math.inf, {}, {"cpu": 0}, {"gpu": 1}, {"cpu": 1.5})
        ],
        ({"workers": {"cuda": 1, "cpu": 1}, "device": "cpu"}, "Leave device out"),
        *[({"gpus_per_worker": bad}, "1, or a fraction") for bad in (0, 2, math.nan, "1")],
        ({"gpus_per_worker": 1, "device": "cpu"}, "for CUDA workers"),
        ({"accelerator_type": "T4", "workers": {"cpu": 1, "cuda": 0}}, "for CUDA workers"),
        ({"accelerator_type": ""}, "accelerator_type"),
        ({"resources": {"GPU": 1}}, "Use gpus_per_worker"),
        *[({"resources": bad}, "resources") for bad in ("ssd", {1: 1}, {"ssd": 0}, {"ssd": "1"})],
        ({"placement": "PACK"}, '"pack" or "spread"'),
        *[({"start_timeout": bad}, "start_timeout") for bad in (-1, math.inf, "5")],
    ],
)
def test_a_bad_option_is_refused_at_the_call(options, words):
    with pytest.raises(tr.UsageError, match=f"Executor: .*{words}"):
        tr.Executor(**options)


def test_every_job_and_command_hands_its_options_to_the_executor(monkeypatch):
    def executor(workers, **options):
        seen.append({"workers": workers, **options})
        raise tr.UsageError("that will do")

    seen, eye = [], [[1.0, 0, 0], [0, 1, 0], [0, 0, 1]]
    monkeypatch.setattr(tr, "Executor", executor)
    options = {"workers": {"cuda": 2, "cpu": 4}, "gpus_per_worker": 0.5, "accelerator_type": "T4"}
    options |= {"resources": {"ssd": 1}, "placement": "pack", "start_timeout": 9}
    flags = (
        "--workers cuda=2,cpu=4 --gpus-per-worker .5 --accelerator-type T4 --placement pack --start-timeout 9"
    )
    for name, args in {"heat": [], "kmeans": [2], "solve": [], "search": [eye]}.items():
        with contextlib.suppress(tr.UsageError):
            getattr(jobs, name)(eye, *args, **options)
        resources = '{"ssd": 1}' if args else "ssd=1"
        CliRunner().invoke(main, ["run", name, *flags.split(), "--resources", resources])
    assert seen == [options | {"device": "auto", "address": None}] * 8
    for bad in "--workers=cuda=x", "--workers=cpu=1,cpu=2", "--workers=0", "--resources=ssd", "--resources={":
        assert "Invalid value" in CliRunner().invoke(main, ["run", "heat", bad]).stderr
