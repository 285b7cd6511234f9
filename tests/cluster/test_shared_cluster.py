"""A cluster as a team has it: a head with no GPU and no CuPy, a GPU node, and several jobs."""

import contextlib
import functools
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import tensorrelay as tr
import tensorrelay_workers
from tensorrelay._client.request import Request, Wanted
from tensorrelay._cluster import connection, reservation
from tensorrelay._cluster.session import Session
from tensorrelay.jobs import SearchIndex, _seeded
from tensorrelay.jobs._resume import Run
from tensorrelay.jobs._sources import open_corpus
from tests.jobs import iterative
from tests.jobs.reference import assert_exact, normal
from tests.support.gates import eventually
from tests.support.nodes import NODE, TwoNodes, whole
from tests.support.sandbox import Sandbox, in_child

pytestmark = pytest.mark.slow

CUPY = """
import os, sys
if "HAS_CUPY" not in os.environ:
    raise ModuleNotFoundError(name="cupy")
from tests.support.cuda import install
install()
del sys.modules["cupy"]
import cupy
"""
JOBS = ["heat", *["search", "kmeans", "solve"] * bool(os.environ.get("TENSORRELAY_TEST_FULL"))]


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        (sandbox.folder / "cupy.py").write_text(CUPY)
        (sandbox.folder / "gpu-node").mkdir()
        yield sandbox


@pytest.fixture(scope="module")
def child(sandbox):
    return sandbox.child()


class Nodes(TwoNodes):
    def restore(self):
        """What is in the folder `gpu-node` comes first on its path."""
        path = os.pathsep.join([os.path.abspath("gpu-node"), os.environ["PYTHONPATH"]])
        variables = {"CUDA_VISIBLE_DEVICES": "0", "HAS_CUPY": "1", "PYTHONPATH": path}
        with mock.patch.dict(os.environ, variables), connection.quiet():
            resources = {"accelerator_type:T4": 1, "ssd": 2}
            self.second = self._cluster.add_node(**NODE | {"num_cpus": 2}, num_gpus=1, resources=resources)


@functools.cache
def nodes():
    return Nodes()


@functools.cache
def mixed():
    nodes()
    return tr.Executor({"cuda": 1, "cpu": 1}, gpus_per_worker=0.5, accelerator_type="T4")


def groups():
    return [row for row in ray.util.placement_group_table().values() if row["state"] != "REMOVED"]


def free(resource):
    return ray.available_resources().get(resource, 0)


@contextlib.contextmanager
def on_the_gpu_node(files):
    for name, text in files.items():
        Path("gpu-node", name).parent.mkdir(exist_ok=True)
        Path("gpu-node", name).write_text(text)
    try:
        yield
    finally:
        for folder in Path("gpu-node").iterdir():
            shutil.rmtree(folder)


@in_child
def test_a_node_with_no_tensorrelay_or_another_is_named_with_the_remedy():
    """It comes first, as a later test leaves idle processes that have imported the real one."""
    mixed()
    elsewhere = f"__path__ = {list(tensorrelay_workers.__path__)}"
    for words, files in {
        "cannot import Tensorrelay": {"tensorrelay_workers/__init__.py": "raise ModuleNotFoundError"},
        "has Tensorrelay 0.0.1": {
            "tensorrelay-0.0.1.dist-info/METADATA": "Name: tensorrelay\nVersion: 0.0.1"
        },
        "has another build": {"tensorrelay_workers/__init__.py": elsewhere},
    }.items():
        problem = f"node {nodes().second.node_id} at 127.0.0.1 {words}.*Install the driver's"
        with on_the_gpu_node(files), pytest.raises(tr.UsageError, match=problem):
            tr.Executor(1, device="cpu", resources={"ssd": 1})
        assert len(groups()) == 1
    with on_the_gpu_node({}):
        shutil.copytree(tensorrelay_workers.__path__[0], "gpu-node/tensorrelay_workers")
        with tr.Executor(1, device="cpu", resources={"ssd": 1}) as ex:
            assert "gpu-node" in ex.call(lambda: tensorrelay_workers.__file__).result(60)


@in_child
def test_cpu_and_gpu_workers_share_one_group_and_every_kind_of_op():
    ex = mixed()
    assert os.environ["RAY_AUTH_MODE"] == "token"
    places = [(worker.device, worker.node) for worker in ex.workers]
    assert places == [("cuda", nodes().second.node_id), ("cpu", nodes().head.node_id)]
    assert [len(group["bundles"]) for group in groups()] == [2]
    eventually(lambda: (free("CPU"), free("GPU")) == (3, 0.5))
    assert (
        ex.call(lambda: ray.get(ray.remote(ray.util.get_current_placement_group).remote())).result(60) is None
    )

    for size in (3, 300_000):
        host = np.arange(size, dtype=np.int32)
        x = ex.from_ref(ray.put(host)).result(60)
        y = x.to(1)
        ex.all_reduce([x, y])
        assert [ex.read(each.to(1 - each.worker)).result(60)[-1] for each in (x, y)] == [2 * size - 2] * 2
    kinds = [ex.call(lambda array: type(array).__module__, each).result(60) for each in (x, y)]
    assert [kind.partition(".")[0] for kind in kinds] == ["cupy", "numpy"]

    x = ex.shard(np.arange(4.0))
    with ex.capture() as graph:
        x += x.sum()
    assert graph.replay(times=2).result(60) == 2
    assert np.asarray(x).tolist() == [36, 37, 38, 39]

    for target, mark, prefix in (tr.KernelTarget.CPU, 1, ""), (tr.KernelTarget.GPU, 2, "__global__"):
        source = f"{prefix} void which(double *out) {{ out[0] = {mark}; }}"
        ex.kernels.register("which", 1, tr.KernelPrecision.F64, target, 2, [], source)
    for shard in x.shards:
        ex.launch("which", shard, grid=1, block=1)
    assert np.asarray(x).tolist() == [2, 37, 1, 39]
    assert "cupy" not in sys.modules


def compute_replicas_on_mixed_workers():
    x = mixed().replicate(np.random.default_rng(0).standard_normal((9, 1000), "float32"))
    results = {
        "functions": tr.sin(x * 100) + tr.tanh(x),
        "in place": abs(x).__ipow__(0.3),
        "product": x @ x.T,
        "sum": x.sum(axis=1),
        "softmax": tr.softmax(x),
    }
    return [name for name, y in results.items() if len({np.asarray(copy).tobytes() for copy in y.shards}) > 1]


def test_cpu_and_gpu_workers_hold_the_same_bits_of_a_replicated_tensor(child):
    assert child.run(compute_replicas_on_mixed_workers) == []


def run_on_mixed_workers(job):
    ex = mixed()
    if job == "heat":
        grid = _seeded.plate(6, 0)
        assert (Run(ex, iterative.plate(grid, 4)).finish() == iterative.diffused(grid, 4)).all()
    elif job == "search":
        corpus, queries = normal(300, 16), normal(5, 16)
        assert_exact(SearchIndex(ex, corpus).search(queries), corpus, queries, 10)
    elif job == "kmeans":
        data = _seeded.blobs(60, 3, 3, 0)
        found = Run(ex, iterative.clustering(data, 3)).finish()
        expected = [data[found.labels == label].mean(axis=0) for label in range(3)]
        np.testing.assert_allclose(found.centres, expected, rtol=1e-4, atol=1e-4)
        assert (np.square(data[:, None] - found.centres).sum(axis=2).argmin(axis=1) == found.labels).all()
    else:
        matrix = _seeded.conduction(4, 0)
        np.testing.assert_allclose(matrix @ Run(ex, iterative.system(matrix)).finish().x, 1, atol=1e-6)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_runs_on_mixed_workers(child, job):
    child.run(run_on_mixed_workers, job)


@in_child
def test_a_node_without_the_file_is_named_with_the_remedy():
    ex = mixed()
    np.save("corpus.npy", normal(4, 2))
    corpus, (closed, resolve) = open_corpus("corpus.npy"), nodes().gate()
    x = ex.zeros(3)
    saving = ex.save("checkpoint", {"x": x}, after=closed)
    os.remove("corpus.npy")
    shutil.rmtree("checkpoint")
    resolve()
    for call, name in (lambda: SearchIndex(ex, corpus), "corpus.npy"), (saving.result, "checkpoint"):
        with pytest.raises(tr.Error, match=f"Every node must see {os.path.abspath(name)}") as caught:
            call()
        assert f"on node {ex.workers[0].node}" in str(caught.value)
        assert "Traceback" not in str(caught.value)


def negate(ex, on):
    x = ex.create_dn_tensor(np.int16([os.getpid() % 100, 7]), on=on)
    ex.tensor_op("not", x, None, x)
    assert ex.read(x).result(60).tolist() == [1 - os.getpid() % 100, -6]
    return x


def first_job():
    first_job.tensor = negate(mixed(), 1)
    return nodes().address, nodes().second.node_id


def second_job(address, gpu_node):
    second_job.ex = ex = tr.Executor(2, device="cpu", address=address, placement="pack")
    assert [worker.node for worker in ex.workers] == [gpu_node] * 2
    assert ex.stats().result(60).live_tensors == 0
    kept = negate(ex, 1)
    stats = ex.stats().result(60)
    assert (stats.compiles, stats.cache_hits, stats.live_tensors, kept.worker) == (0, 1, 1, 1)


def first_job_is_alone_again():
    eventually(lambda: len(groups()) == 1)
    assert mixed().read(first_job.tensor).result(60).tolist() == [1 - os.getpid() % 100, -6]


def test_two_jobs_share_kernels_and_no_tensor_and_a_killed_one_leaves_no_group(sandbox, child):
    other = sandbox.child()
    other.run(second_job, *child.run(first_job))
    other.process.kill()
    child.run(first_job_is_alone_again)


@in_child
def test_workers_that_do_not_all_fit_take_nothing():
    mixed()
    with pytest.raises(tr.UsageError, match=r"needs 1 GPUs, but 0\.5 are free after 0\.2 s.*start_timeout"):
        tr.Executor({"cpu": 1, "cuda": 2}, start_timeout=0.2)
    with pytest.raises(tr.UsageError, match=r"not grown enough in 0\.1 s: .*'H100'; Ray knows of T4"):
        tr.Executor(accelerator_type="H100", start_timeout=0.1)
    with pytest.raises(tr.UsageError, match=r"TPU.*whole numbers"):
        tr.Executor(resources={"TPU": 1.5}, start_timeout=60)
    assert len(groups()) == 1


@in_child
def test_the_chosen_nodes_are_awaited_while_ray_frees_them():
    mixed()
    last = ray.util.placement_group([{"ssd": 2}])
    eventually(lambda: [group["state"] for group in groups()] == ["CREATED"] * 2)
    wanted = Wanted.checked(1, "cpu", resources={"ssd": 1}, start_timeout=120)
    held = reservation.Reservation(Request.checked(wanted, None, None, None), Session.current())
    with mock.patch.object(reservation, "CHOICE_SECONDS", 120), ThreadPoolExecutor() as thread:
        reserving = thread.submit(held.reserve)
        eventually(lambda: any(group["stats"]["scheduling_attempt"] > 2 for group in groups()))
        ray.util.remove_placement_group(last)
        reserving.result(120)
    held.release()
    assert held.seats[0].tied


class Replica:
    async def start(self, **options):
        self.ex = await tr.Executor(1, **options).__aenter__()

    async def serve(self, refs):
        x = await self.ex.from_ref(refs[0])
        return await self.ex.read(x).ref, await self.ex.read(x)

    async def leave(self):
        ray.actor.exit_actor()


def task():
    with tr.Executor(1, device="cpu", resources={"ssd": 1}) as ex:
        return ex.workers[0].node, ray.get(ex.call(int, 7).ref)


@in_child
def test_an_executor_works_in_a_task_or_a_replica_and_its_group_dies_with_them():
    mixed()
    own = ray.util.placement_group([{"CPU": 1}] * 2)
    capturing = {"scheduling_strategy": PlacementGroupSchedulingStrategy(own, -1, True)}
    answer, replica = ray.remote(task).options(**capturing).remote(), ray.remote(Replica)
    replica = replica.options(**capturing).remote()
    leaver = ray.remote(Replica).remote()
    ray.get([replica.start.remote(gpus_per_worker=0.5), leaver.start.remote(device="cpu")], timeout=120)
    served = ray.get([replica.serve.remote([ray.put([n, 5])]) for n in range(3)], timeout=120)
    assert np.array(served).tolist() == [[[n, 5]] * 2 for n in range(3)]
    assert ray.get(answer, timeout=120) == (nodes().second.node_id, 7)
    assert len(groups()) == 4
    leaver.leave.remote()
    ray.kill(replica)
    ray.util.remove_placement_group(own)
    eventually(lambda: len(groups()) == 1 and (free("GPU"), free("ssd")) == (0.5, 2))
    actors = ray._private.state.actors
    ended = [row for row in actors().values() if row["ActorClassName"] in ("ReaperActor", "Replica")]
    assert len(ended) == 5
    eventually(lambda: all(actors(row["ActorID"])["State"] == "DEAD" for row in ended))


@in_child
def test_a_cluster_gets_time_to_grow_for_a_start_and_for_a_replacement():
    ex, gone = mixed(), nodes().second.node_id
    nodes().kill_second()
    eventually(lambda: "GPU" not in ray.cluster_resources())
    with pytest.raises(tr.UsageError, match="no GPU"):
        tr.Executor(device="cuda")
    with ThreadPoolExecutor() as thread:
        starting = thread.submit(tr.Executor, gpus_per_worker=0.5, start_timeout=120)
        eventually(lambda: [group["state"] for group in groups()].count("PENDING") == 2)
        # The surviving bundle of a group that has lost one still takes a replacement.
        survivor = ex.workers[1]
        os.kill(survivor.pid, signal.SIGKILL)
        nodes().restore()
        with starting.result(120) as grown:
            assert [worker.node for worker in grown.workers] == [nodes().second.node_id]
    eventually(lambda: ex.workers[1].pid != survivor.pid and ex.workers[0].node != gone)
    assert [worker.node for worker in whole(ex)] == [nodes().second.node_id, survivor.node]
    assert ex.read(ex.create_dn_tensor([1, 2]).to(1)).result(60).tolist() == [1, 2]
    ex.close()
    assert not groups()
