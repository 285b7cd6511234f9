"""The embedded Ray, in interpreters that have no other. Each sandbox also fails on any use of the network."""

import asyncio
import ipaddress
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer
from unittest import mock

import numpy as np
import psutil
import pytest

import tensorrelay as tr
from tests.support.sandbox import Sandbox, in_child

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def notebook():
    with Sandbox(extras=True) as sandbox:
        yield sandbox, sandbox.child()


@pytest.fixture
def child(notebook):
    sandbox, child = notebook
    yield child
    sandbox.require_only(child)
    assert not sandbox.lines("refused")


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def descendants():
    return psutil.Process().children(recursive=True)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tensorrelay")]


def work(ex):
    a = ex.create_dn_tensor(np.ones(100_000, np.float32))
    ex.tensor_op("add", a, a, a)
    assert (ex.read(a.to(len(ex.workers) - 1)).result(120) == 2).all()


def stuck(ex):
    """A token whose function is running, and never ends."""
    mark = Path(f"stuck-{time.time_ns()}").absolute()
    token = ex.call(lambda: (mark.touch(), time.sleep(1000)))
    until(mark.exists)
    return token


def check_only_loopback_is_used():
    guarded, listening = Path("guarded").read_text().split(), 0
    for process in [psutil.Process(), *descendants()]:
        try:
            is_python, connections = "python" in Path(process.exe()).name, process.net_connections()
        except psutil.NoSuchProcess:
            continue
        if is_python and connections:
            assert str(process.pid) in guarded, process
        for connection in connections:
            listening += connection.status == psutil.CONN_LISTEN
            for end in filter(None, [connection.laddr, connection.raddr]):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (process, connection)
    assert listening > 3


def ctrl_c_when(condition):
    threading.Thread(target=lambda: (until(condition), os.kill(os.getpid(), signal.SIGINT))).start()


def report_a_connection():
    # Only the audit event: there is no socket.
    with pytest.raises(PermissionError):
        sys.audit("socket.connect", None, ("outside.invalid", 80))


def test_the_sandbox_refuses_and_records_a_use_of_the_network(sandbox):
    sandbox.child().run(report_a_connection)
    assert "outside.invalid" in sandbox.lines("refused")[0]
    (sandbox.folder / "refused").unlink()


@in_child
def test_an_embedded_ray_stays_on_loopback_and_outlives_the_thread_that_made_it():
    assert "ray" not in sys.modules
    # What a `ray start` that was killed leaves behind.
    Path("ray").mkdir(exist_ok=True)
    Path("ray/ray_current_cluster").write_text("127.0.0.1:1")
    with ThreadPoolExecutor(1) as thread:
        ex = thread.submit(tr.Executor, 2).result()
    with ex:
        work(ex)
        check_only_loopback_is_used()
        actors = [queue.peer.actor for queue in ex._stream.client.pool.queues]
        assert {sys.modules["ray"].get(actor.listen.remote(False)) for actor in actors} == {
            "an embedded executor opens no port"
        }
        assert Path(".ray/auth_token").exists()
        with pytest.raises(tr.UsageError, match=r"asked for 100,000 workers, but this cluster can place \d"):
            tr.Executor(100_000)
        with pytest.raises(tr.UsageError, match=r"no GPU.*cuda12 or cuda13"):
            tr.Executor(device="cuda")
        work(ex)
    assert not {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"} & set(os.environ)
    until(lambda: not our_threads())


@in_child
def test_a_notebook_can_make_interrupt_and_remake_an_executor():
    async def cells():
        # A kernel's loop leaves Ctrl-C to Python, where asyncio.run would turn it into a cancellation.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ctrl_c_when(descendants)
        with pytest.raises(KeyboardInterrupt), tr.Executor(1):
            pass
        until(lambda: not our_threads())
        assert not descendants()

        abandoned = asyncio.create_task(tr.Executor(1).__aenter__())
        await asyncio.sleep(0.3)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        ex = tr.Executor(1)
        token = stuck(ex)
        until(lambda: "tensorrelay-launch" not in [thread.name for thread in our_threads()])
        ctrl_c_when(lambda: token._waiters)
        # A second Ctrl-C comes in the middle of Ray's shutdown.
        ex._stream.client.transport._session.stoppers.add(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt) as second, ex:
            token.result()
        assert isinstance(second.value.__context__, KeyboardInterrupt)
        with pytest.raises(tr.OpCancelledError):
            await token

        async with tr.Executor(1) as ex:
            assert await ex.call(int, 7) == 7

    asyncio.run(cells())
    until(lambda: not our_threads())


@in_child
def test_ray_shutdown_settles_a_busy_executors_tokens_and_starts_no_other_ray():
    import ray

    ex = tr.Executor(2)
    token, large, ends = stuck(ex), np.ones(1 << 18), []

    def churn():
        try:
            while True:
                ex.read(ex.create_dn_tensor(large, on=1, copy=len(ends) % 2 == 0)).result()
                ends.append(None)
        except tr.Error as error:
            ends.append(error)

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    until(lambda: len(ends) > 10)
    ray.shutdown()
    with pytest.raises(tr.UsageError, match=r"ray\.shutdown"):
        ex.create_dn_tensor(large)
    with pytest.raises(tr.WorkerLostError, match=r"ray\.shutdown"):
        token.result(0)
    with pytest.raises(tr.UsageError, match="has shut down"):
        _ = token.ref
    for thread in threads:
        thread.join()
    ex.close()
    assert sum(isinstance(end, tr.Error) for end in ends) == 3
    assert not ray.is_initialized()
    until(lambda: not our_threads())


@in_child
def test_a_ray_that_does_not_start_is_an_error_of_ours_that_gives_the_cause():
    failing = mock.patch("ray.init", side_effect=Exception("The node timed out"))
    with failing, pytest.raises(tr.UsageError, match="Ray did not start on this machine: The node timed out"):
        tr.Executor(1)


@in_child
def test_a_wrong_address_fails_clearly():
    import ray

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(tr.UsageError, match=r"cannot join the Ray at 127\.0\.0\.1:\d+: .*refused"):
            tr.Executor(address=f"localhost:{closed.getsockname()[1]}")
    with TCPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(tr.UsageError, match="may be its dashboard"):
            tr.Executor(address=f"127.0.0.1:{server.server_address[1]}")
    for address in ["localhost", "127.0.0.1:99999", "ray://127.0.0.1:1"]:
        with pytest.raises(tr.UsageError, match="host:port"):
            tr.Executor(address=address)
    assert not ray.is_initialized()


def forget_to_close_with_refs_out():
    import ray

    with tr.Executor(1) as ex:
        ref = ex.read(ex.create_dn_tensor(np.arange(100_000))).ref
    assert ray.get(ray.remote(lambda array: array[-1]).remote(ref)) == 99_999
    ex = tr.Executor(1)
    _ = ex.call(time.sleep, 1).ref
    check_only_loopback_is_used()


def test_a_script_that_imports_ray_first_and_never_closes_leaves_no_process(sandbox):
    child = sandbox.child()
    child.end_with(forget_to_close_with_refs_out)
    assert child.process.wait(120) == 0, child.output
    sandbox.require_only()


def fail_without_closing():
    stuck(tr.Executor(1))
    raise ArithmeticError


def test_a_script_that_fails_leaves_no_process(sandbox):
    child = sandbox.child()
    child.end_with(fail_without_closing)
    assert child.process.wait(120) == 1
    assert child.output.endswith("ArithmeticError\n")
    sandbox.require_only()


def wait_forever():
    with tr.Executor(1) as ex:
        token = stuck(ex)
        Path("waiting").touch()
        token.result()


@pytest.mark.parametrize("moment", ["starting", "working"])
def test_ctrl_c_leaves_no_process(sandbox, moment):
    child = sandbox.child()
    child.end_with(wait_forever)
    until((sandbox.folder / "waiting").exists if moment == "working" else lambda: sandbox.processes()[1:])
    child.press_ctrl_c()
    assert child.process.wait(120) in (1, -signal.SIGINT), child.output
    assert child.output.splitlines()[-1].startswith("KeyboardInterrupt")
    sandbox.require_only()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_driver_that_is_killed_leaves_no_process(sandbox, how):
    child = sandbox.child()
    child.end_with(wait_forever)
    until((sandbox.folder / "waiting").exists)
    child.process.send_signal(how)
    assert child.process.wait(120) == -how
    # Left to themselves, Ray's agents stay for a minute.
    sandbox.require_only(seconds=45)
