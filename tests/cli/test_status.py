"""`tensorrelay status`, and the same figures in Ray's metrics."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay._client.queue import WINDOW
from tensorrelay._cluster import connection, survey
from tensorrelay.cli import main
from tensorrelay.cli._checks import CHECKS
from tensorrelay_workers.actors import status_store
from tests.support.sandbox import Sandbox

pytestmark = pytest.mark.slow


def status(*args):
    return CliRunner().invoke(main, ["status", *args], catch_exceptions=False)


def parsed(result):
    """Ray's thread for logs may print into the runner's stream too."""
    assert result.exit_code == 0, result.stderr
    return json.JSONDecoder().raw_decode(result.stdout, result.stdout.index('{\n  "clusters"'))[0]


def eventually(look, holds):
    deadline = time.monotonic() + 60
    while not holds(seen := look()):
        assert time.monotonic() < deadline, seen
        time.sleep(0.05)
    return seen


def name_of(ex):
    return ex._stream.client.transport.name


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)


@pytest.fixture
def address(cluster):
    return cluster.get_runtime_context().gcs_address


@pytest.fixture
def look(address):
    """What `status --json` says of the executor of that name, or None."""

    def at(name):
        executors = parsed(status("--json", "--address", address))["executors"]
        return next((each for each in executors if each["id"] == name), None)

    return at


def scrape(ray, name):
    """The executor's series at the node's Prometheus endpoint, by name and worker."""
    from prometheus_client.parser import text_string_to_metric_families
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    (node,) = ray.nodes()
    url = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as answer:
        lines = [line for line in answer.read().decode().splitlines() if "ray_tensorrelay_" in line]
    return {
        (sample.name.removeprefix("ray_tensorrelay_"), sample.labels.get("worker") or None): sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.labels["executor"] == name
    }


# Ray exports its metrics only every 10 s.
@pytest.mark.parametrize("scrapes", [False, True], ids=["shown", "exported"])
async def test_a_stuck_executors_figures_are_shown_and_exported(
    cluster, address, look, gate, tmp_path, scrapes
):
    ops, (ref, resolve) = 3 * WINDOW, gate()
    async with tr.Executor(2, device="cpu", memory_limit=1 << 30) as ex:
        name = name_of(ex)
        assert [(each["state"], each["has_work"]) for each in look(name)["workers"]] == [("up", False)] * 2
        x, y = (ex.create_dn_tensor(np.ones(1 << 8, np.float32), on=on) for on in (0, 1))
        for tensor in x, x, y:
            await ex.memset(tensor, 1)
        stats = await ex.stats()
        for _ in range(3):
            ex.memset(y, 1, after=[ref])
        ex.call(wait_for_file, tmp_path / "go", on=0)
        for _ in range(ops):
            ex.memset(x, 1)

        def is_settled(seen):
            first, second = seen["workers"]
            queued = first["driver_queued_ops"], first["worker_queued_ops"]
            return all(queued) and sum(queued) == ops and second["held_ops"] == 3

        try:
            await asyncio.to_thread(eventually, lambda: look(name), is_settled)
            with ex._stream.lock:
                seen, text = look(name), status("--address", address).stdout
                expected = {("unfinished_tokens", None): ops + 4}
                for worker, counts in zip(seen["workers"], stats.workers, strict=True):
                    assert {key: worker[key] for key in counts if key != "workers"}.items() <= dict(
                        counts
                    ).items()
                    index = str(worker["index"])
                    expected |= {(key, index): worker[key] for key in status_store.GAUGES if key in worker}
                    expected |= {(f"{key}_total", index): worker[key] for key in status_store.COUNTERS}
                    expected["worker_up", index] = 1
                    del expected["process_bytes", index]
                if scrapes:
                    exported = eventually(
                        lambda: scrape(cluster, name), lambda got: expected.items() <= got.items()
                    )
                    assert exported.keys() - expected.keys() == {("process_bytes", on) for on in "01"}
        finally:
            (tmp_path / "go").touch()
            resolve()
        assert (seen["pid"], seen["job"]) == (os.getpid(), cluster.get_runtime_context().get_job_id())
        assert [worker["pid"] for worker in seen["workers"]] == [worker.pid for worker in ex.workers]
        first, second = (line.split() for line in text.partition(name)[2].splitlines()[2:4])
        assert first[:2] + first[4:11] == ["0", "cpu", "unix", "1.0", "KiB", "of", "1.0", "GiB", "1"]
        assert (first[-3:-1], __file__ in first[-1], second[-1]) == (["call", "at"], True, "waiting")
    assert look(name) is None


def refuse_shared_memory(error):
    """On a worker. With None, it ends that."""
    from tensorrelay_workers.comm import shared, writer

    def refuse(*_):
        raise error

    shared.Writer, shared.SHORTAGE_SECONDS = writer.Writer if error is None else refuse, 0


def reopen_shared_memory(actor):
    actor._host.post(lambda: actor._channels.to_peers._hang_up(1))


def test_a_neighbours_refusal_is_shown_by_status_and_doctor_while_it_lasts(
    cluster, cpu_ex, address, look, monkeypatch
):
    ex, name = cpu_ex, name_of(cpu_ex)
    line = "Worker 0 reaches worker 1 through Ray: its shared memory cannot be opened: Permission denied"
    monkeypatch.setenv("RAY_ADDRESS", address)
    ex.call(refuse_shared_memory, PermissionError(13, "Permission denied"), on=0).result(60)
    try:
        cluster.get(ex._stream.client.pool.queues[0].peer.actor.__ray_call__.remote(reopen_shared_memory))
        assert ex.read(ex.create_dn_tensor([3]).to(1)).result(60) == [3]
        eventually(lambda: status().stdout, lambda text: f"\n  {line}" in text)
        finding = CHECKS["cluster"]()
        assert (finding.verdict, f"Executor {name}: {line}" in finding.text) == ("warn", True)
    finally:
        ex.call(refuse_shared_memory, None, on=0).result(60)
        ex.create_dn_tensor([3]).to(1).token.result(60)
    eventually(lambda: look(name), lambda seen: not seen["workers"][0]["peers_by_ray"])


class Holder:
    def __init__(self):
        self.ex = tr.Executor(1, device="cpu")

    def describe(self):
        return name_of(self.ex), os.getpid(), self.ex.workers[0].pid


def test_the_frozen_are_shown_the_dead_are_not_and_their_records_are_swept(
    cluster, address, look, monkeypatch
):
    from ray.experimental.internal_kv import _internal_kv_list

    holder = cluster.remote(num_cpus=0)(Holder).remote()
    name, driver, worker = cluster.get(holder.describe.remote())
    try:
        # Frozen, the driver cannot notice the death, let alone replace the worker.
        os.kill(driver, signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
        seen = eventually(lambda: look(name), lambda seen: seen["workers"][0]["state"] == "lost")
        assert (seen["program"], seen["workers"][0]["pid"]) == ("ray::Holder", worker)
        assert seen["workers"][0]["live_bytes"] is None
        monkeypatch.setattr(survey, "SILENT_SECONDS", -1)
        heading, _, row = status("--address", address).stdout.partition(name)[2].splitlines()[:3]
        assert ("silent for" in heading, row.split()[-1]) == (True, "lost")
    finally:
        os.kill(driver, signal.SIGKILL)
    eventually(lambda: look(name), lambda seen: seen is None)
    assert _internal_kv_list(name, namespace=status_store.NAMESPACE)
    with tr.Executor(1, device="cpu"):
        eventually(lambda: _internal_kv_list(name, namespace=status_store.NAMESPACE), lambda keys: not keys)


def test_watching_prints_a_line_each_time_until_ctrl_c_and_is_no_job(cluster, address):
    jobs = len(cluster._private.state.jobs())
    command = [sys.executable, "-m", "tensorrelay", "status", "--watch", "--json"]
    with subprocess.Popen(
        command,
        env=os.environ | {"RAY_ADDRESS": address},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        try:
            assert [json.loads(watcher.stdout.readline())["clusters"] for _ in range(2)] == [[address]] * 2
        finally:
            watcher.send_signal(signal.SIGINT)
        assert (watcher.communicate(timeout=60)[1], watcher.returncode) == (b"", 0)
    assert len(cluster._private.state.jobs()) == jobs


def test_with_no_ray_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(connection, "running_here", set)
    result = status()
    assert (result.exit_code, "no Ray is running" in result.stderr, "--address" in result.stderr) == (
        1,
        True,
        True,
    )


def test_a_head_that_is_gone_or_mute_is_an_error_and_hides_no_other(monkeypatch, address):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        gone = f"127.0.0.1:{bound.getsockname()[1]}"
        monkeypatch.setattr(connection, "running_here", lambda: {gone, address})
        result = status("--json")
        assert (parsed(result)["clusters"], gone in result.stderr) == ([address], True)
        bound.listen()
        monkeypatch.setattr(survey, "ANSWER_SECONDS", 0.2)
        for wrong, words in (
            (gone, "no answer in 0.2 s"),
            (f"http://{gone}", "ray job submit"),
            ("x", "host:port"),
        ):
            result = status("--address", wrong)
            assert (result.exit_code, words in result.stderr) == (1, True)


def hold_an_embedded_executor():
    import ray

    global held
    held = tr.Executor(1)
    return ray.get_runtime_context().gcs_address, ray.nodes()[0]["MetricsExportPort"]


def find_it(address):
    assert address in connection.running_here()
    connection.running_here = lambda: {address}  # The others on this machine are not the test's.
    return parsed(status("--json"))["executors"]


def complaint(address):
    return status("--address", address).stderr


def test_an_embedded_executor_is_found_and_says_nothing_where_ray_has_no_metrics_agent():
    with Sandbox() as sandbox:
        # As if ray[default] were not installed.
        for package in "aiohttp", "aiohttp_cors", "grpc", "opencensus", "opentelemetry", "prometheus_client":
            (sandbox.folder / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
        job, onlooker = sandbox.child(), sandbox.child()
        address, port = job.run(hold_an_embedded_executor)
        assert port <= 0
        assert [each["pid"] for each in onlooker.run(find_it, address)] == [job.process.pid]
        assert job.output.count("\n") == job.output.count("authentication token") <= 1
        assert onlooker.output == ""
        (sandbox.folder / ".ray/auth_token").unlink()
        assert "RAY_AUTH_TOKEN" in sandbox.child().run(complaint, address)
