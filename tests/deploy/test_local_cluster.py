"""deploy/local_cluster.py, in a sandbox that refuses the network, and real jobs submitted to it."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support.sandbox import ROOT, Sandbox, is_alive

pytestmark = pytest.mark.slow

NO_CUPY = 'raise ModuleNotFoundError("No module named \'cupy\'", name="cupy")\n'
OWN_SCRIPT = """
import json, sys
import numpy as np, ray, tensorrelay as tr
import workers

try:
    import cupy
except ImportError:
    cupy = None
with tr.Executor() as ex:
    x = ex.shard(np.arange(12, dtype=np.float32).reshape(4, 3))
    facts = {
        "answer": ex.read(tr.sum(x * workers.SCALE, axis=0)).result().tolist(),
        "own code": ex.call(workers.scale, on=1).result(),
        "devices": [worker.device for worker in ex.workers],
        "nodes": len({worker.node for worker in ex.workers}),
        "driver's node": sorted({"CPU", "GPU"} & {
            name for node in ray.nodes() for name in node["Resources"]
            if node["NodeID"] == ray.get_runtime_context().get_node_id()
        }),
        "driver has CuPy": cupy is not None,
    }
print("facts:", json.dumps(facts))
"""
# The double of CuPy, on the nodes that have a GPU.
WORKERS = """
import os

SCALE = 2

def scale():
    return SCALE

def set_up():
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        from tests.support.cuda import install
        install()
"""


def environment():
    return dict(os.environ)


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(extras=True) as sandbox:
        sandbox.bystander = sandbox.child()
        sandbox.environment = sandbox.bystander.run(environment)
        (sandbox.folder / "cupy.py").write_text(NO_CUPY)
        yield sandbox


class Cluster:
    def __init__(self, sandbox, *arguments, **variables):
        self.sandbox = sandbox
        self.log = sandbox.folder / f"cluster-{time.time_ns()}"
        self.seen = set()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, ROOT / "deploy" / "local_cluster.py", *arguments],
                cwd=sandbox.folder,
                env=sandbox.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def family(self):
        found = psutil.Process(self.process.pid).children(recursive=True)
        self.seen.update(found)
        return found

    def until(self, condition):
        deadline = time.monotonic() + 200
        while not (found := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return found

    def find_folder(self):
        """It is known once the first of Ray's processes runs."""
        for process in self.family():
            with contextlib.suppress(psutil.Error, KeyError):
                if process.name() == "gcs_server":
                    self.folder = Path(process.environ()["RAY_TMPDIR"])
                    return self.folder
        return None

    def submit(self, *arguments):
        done = subprocess.run(
            ["sh", "-c", '. "$0" && exec ray job submit "$@"', self.folder / "env", *arguments],
            cwd=self.sandbox.folder,
            env=self.sandbox.environment,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def require_gone(self, status):
        assert self.process.wait(60) == status, self.log.read_text()
        self.sandbox.require_only(self.sandbox.bystander)
        assert not [process for process in self.seen if process.is_running() and is_alive(process.pid)]
        assert not self.folder.exists()
        assert self.sandbox.bystander.process.poll() is None


@pytest.fixture
def start(sandbox):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **variables):
            cluster = Cluster(sandbox, *arguments, **variables)
            stack.enter_context(cluster.process)
            stack.callback(cluster.process.terminate)
            cluster.until(cluster.find_folder)
            return cluster

        yield start


def search_twice(cluster):
    random, folder = np.random.default_rng(0), cluster.sandbox.folder
    corpus, queries = (random.standard_normal((rows, 16), np.float32) for rows in (1001, 5))
    np.save(folder / "corpus.npy", corpus)
    np.save(folder / "queries.npy", queries)
    scores = queries.astype(np.float64) @ corpus.T
    compiled = []
    for out in "first.npz", "second.npz":
        command = f"tensorrelay run search corpus.npy queries.npy --top 3 --device cpu --out {out}"
        output = cluster.submit("--", *command.split())
        assert "on 2 cpu workers" in output
        compiled.append(int(re.search(r"Kernels +(\d+) compiled", output)[1]))
        with np.load(folder / out) as hits:
            np.testing.assert_array_equal(hits["indices"], np.argsort(-scores)[:, :3])
            np.testing.assert_allclose(hits["scores"], -np.sort(-scores)[:, :3], rtol=1e-5)
    assert compiled[0] > 0 == compiled[1]


def run_own_script(cluster):
    project = cluster.sandbox.folder / "project"
    project.mkdir()
    (project / "executor.py").write_text(OWN_SCRIPT)
    (project / "workers.py").write_text(WORKERS)
    hook = json.dumps({"worker_process_setup_hook": "workers.set_up"})
    output = cluster.submit(
        "--working-dir", project, "--runtime-env-json", hook, "--", "python", "executor.py"
    )
    assert json.loads(re.search("facts: (.*)", output)[1]) == {
        "answer": [36, 44, 52],
        "own code": 2,
        "devices": ["cuda", "cuda"],
        "nodes": 2,
        "driver's node": [],
        "driver has CuPy": False,
    }


def require_privacy(cluster):
    address = re.search(r"http://127\.0\.0\.1:\d+", cluster.log.read_text())[0]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/api/jobs/")
    assert (cluster.folder / "token").stat().st_mode & 0o77 == 0
    pids = {process.pid for process in cluster.family()}
    sockets = [each for each in psutil.net_connections() if each.pid in pids]
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 10
    for each in sockets:
        for end in filter(None, [each.laddr, each.raddr]):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, each
    assert not cluster.sandbox.lines("refused")


def test_jobs_run_on_a_private_cluster_whose_head_has_no_gpu_or_cupy_and_ctrl_c_leaves_nothing(
    sandbox, start
):
    cache = str(sandbox.folder / "cache")
    cluster = start("--nodes=2", "--gpus=1", CUDA_VISIBLE_DEVICES="0,1", TENSORRELAY_CACHE_DIR=cache)
    cluster.until(lambda: "The cluster is up" in cluster.log.read_text())
    search_twice(cluster)
    run_own_script(cluster)
    require_privacy(cluster)
    os.killpg(cluster.process.pid, signal.SIGINT)
    cluster.require_gone(0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_start_that_is_interrupted_leaves_nothing(start, number):
    cluster = start()
    os.killpg(cluster.process.pid, number)
    cluster.require_gone(0)


def test_a_start_that_fails_says_why_and_leaves_nothing(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cluster = start(f"--port={taken.getsockname()[1]}")
        cluster.require_gone(1)
    assert re.search("Error: .*occupied", cluster.log.read_text())
