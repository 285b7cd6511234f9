"""A failure follows its dependencies, goes no further, and arrives whole."""

import inspect
import os
import sys
import threading

import numpy as np
import psutil
import pytest

import tensorrelay as tr
from tests.support.gates import block, eventually
from tests.support.usage import baseline


def fail(*_, message="boom"):
    raise ValueError(message)


def poisoned(ex, on=0):
    x = ex.create_dn_tensor(np.arange(4.0), on=on)
    with pytest.raises(tr.OpError):
        ex.call(fail, x, writes=[x]).result()
    return x


def test_a_failure_reaches_readers_on_any_worker_with_its_line_and_traceback(ex):
    x = ex.create_dn_tensor(np.arange(4.0))
    line = inspect.currentframe().f_lineno + 1
    ex.call(fail, x, writes=[x])
    with pytest.raises(tr.OpError) as caught:
        ex.read(x.copy().to(1)).result(60)
    text = str(caught.value)
    assert text.startswith("ValueError: boom")
    assert f"call at {__file__}:{line}, on worker 0" in text
    assert "raise ValueError(message)" in text
    assert isinstance(caught.value.__cause__, ValueError)


def test_the_earliest_failure_wins_though_it_comes_last(ex, gate):
    ref, resolve = gate()
    first = ex.call(fail, kwargs={"message": "first"}, on=1, after=[ref])
    second = ex.call(fail, kwargs={"message": "second"}, on=0)
    with pytest.raises(tr.OpError):
        second.result()
    dependents = ex.call(int, after=[second, first]), ex.wait(second, first)
    resolve()
    for token in dependents:
        with pytest.raises(tr.OpError, match="ValueError: first"):
            token.result(60)


def test_only_a_write_of_the_whole_buffer_or_recover_clears_the_poison(ex):
    x, y = poisoned(ex), poisoned(ex)
    ex.memset(x[:2], 7).result(60)
    with pytest.raises(tr.OpError):
        ex.read(x[:2]).result()
    with pytest.raises(tr.OpError):
        ex.tensor_op("not", x, None, x).result()
    ex.recover(x)
    ex.memset(y[::-1], 5)
    assert (ex.read(x).result().tolist(), ex.read(y).result().tolist()) == ([7, 7, 2, 3], [5] * 4)


def test_a_failed_reader_poisons_nothing(ex):
    x = ex.create_dn_tensor(np.zeros(2))
    failed = ex.call(fail, x)
    ex.memset(x[:1], 1)
    assert ex.read(x).result(60).tolist() == [1, 0]
    with pytest.raises(tr.OpError):
        failed.result()


def test_a_destroy_frees_even_after_a_failure(ex):
    before = baseline(ex).live_bytes
    x, y = poisoned(ex), ex.create_dn_tensor(np.zeros(4))
    assert ex.destroy_dn_tensor(x).result(60) is None
    with pytest.raises(tr.OpError):
        ex.destroy_dn_tensor(y, after=[ex.call(fail)]).result()
    assert ex.stats().result().live_bytes == before


def test_a_failed_ref_is_an_op_error(ex, gate):
    ref, resolve = gate()
    x = ex.create_dn_tensor(np.ones(2))
    tokens = ex.memset(x, 5, after=[ref]), ex.wait(ref)
    resolve(KeyError("upstream"))
    for token in tokens:
        with pytest.raises(tr.OpError, match="upstream"):
            token.result(60)
    ex.recover(x)
    assert ex.read(x).result().tolist() == [1, 1]


def test_synchronize_raises_unseen_failures_once(cpu_ex):
    cpu_ex.call(fail, kwargs={"message": "first"})
    cpu_ex.call(fail, kwargs={"message": "second"}, on=1)
    with pytest.raises(tr.OpError, match=r"(?s)^ValueError: first.*1 more failed unseen.*second"):
        cpu_ex.synchronize().result(60)
    assert cpu_ex.synchronize().result(60) is None


def test_a_failure_whose_waiter_gave_up_is_logged_instead(cpu_ex, gate, caplog):
    ref, resolve = gate()
    token = cpu_ex.call(fail, after=[ref])
    with pytest.raises(TimeoutError):
        token.result(0)
    resolve()
    assert cpu_ex.synchronize().result(60) is None
    assert "ValueError: boom" in caplog.text


def test_leaving_drains_the_work_and_raises_what_nobody_saw(cluster):
    def leave():
        with tr.Executor(1, device="cpu") as ex:
            ex.call(fail)
            tokens.append(ex.call(abs, -1))

    tokens = []
    with pytest.raises(tr.OpError, match="boom"):
        leave()
    assert tokens[0].result(0) == 1


def test_leaving_on_an_exception_cancels_the_work(cluster, tmp_path):
    ex = tr.Executor(1, device="cpu")
    running, queued = ex.call(block, tmp_path), ex.call(int)
    eventually((tmp_path / "started").exists)
    with pytest.raises(KeyboardInterrupt), ex:
        raise KeyboardInterrupt
    for token in (running, queued):
        with pytest.raises(tr.OpCancelledError):
            token.result(0)
    with pytest.raises(tr.UsageError, match="closed"):
        ex.call(int)
    ex.close()


class Picky(Exception):
    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")


def raise_unpicklable():
    raise RuntimeError("holds a lock", threading.Lock())


def raise_unloadable():
    raise Picky(7, "needs two arguments")


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (raise_unpicklable, "RuntimeError.*holds a lock"),
        (raise_unloadable, "Picky: 7: needs two arguments"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (threading.Lock, "cannot pickle"),
        (lambda: fail(message="\udc80" + "x" * 10_000_000), "characters left out"),
    ],
)
def test_an_awkward_error_arrives_typed_with_its_message(cpu_ex, function, text):
    workers = cpu_ex.workers
    with pytest.raises(tr.OpError, match=text):
        cpu_ex.call(function).result(60)
    assert cpu_ex.workers == workers


def test_an_error_of_a_module_that_the_driver_lacks_arrives_with_its_message(cpu_ex):
    def run_out():
        module = sys.modules["worker_only"] = type(sys)("worker_only")
        module.OutOfMemoryError = type("OutOfMemoryError", (MemoryError,), {"__module__": "worker_only"})
        raise module.OutOfMemoryError("allocating 5 bytes")

    with pytest.raises(tr.OutOfMemoryError, match=r"worker_only\.OutOfMemoryError: allocating 5 bytes"):
        cpu_ex.call(run_out).result(60)


def test_the_cause_survives_from_a_local_class_and_from_a_ray_task(cpu_ex, cluster):
    class Local(Exception):
        pass

    def throw():
        raise Local("mine")

    for token in cpu_ex.call(throw), cpu_ex.call(int, after=[None, cluster.remote(throw).remote()]):
        with pytest.raises(tr.OpError, match="mine") as caught:
            token.result(60)
        assert type(caught.value.__cause__) is Local
        assert "\x1b" not in str(caught.value)
        assert "tensorrelay_workers" not in str(caught.value)


def test_a_dropped_executor_finishes_its_work_and_ends(cluster, gate):
    ref, resolve = gate()
    token = tr.Executor(1, device="cpu").call(os.getpid, after=ref)
    resolve()
    worker = token.result(60)
    eventually(lambda: not psutil.pid_exists(worker))
