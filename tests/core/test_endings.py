"""A program that ends well finishes its work. One that fails does not wait, and says which saves it lost."""

import asyncio
import contextlib
import json
import multiprocessing
import signal
import sys
import threading
import time
from pathlib import Path

import click
import numpy as np
import pytest
import ray

import tensorrelay as tr
from tensorrelay._cluster.embedded import quiet
from tests.support.gates import eventually
from tests.support.interpreter import interpreted
from tests.support.sandbox import Sandbox

SUCCESSES = [SystemExit(), SystemExit(0), SystemExit(False), click.exceptions.Exit()]
FAILURES = [SystemExit(1), SystemExit(""), click.exceptions.Exit(2), click.Abort(), KeyboardInterrupt()]


def is_saved(folder):
    manifest = Path(folder, "tensorrelay-manifest.json")
    return manifest.exists() and json.loads(manifest.read_text())["tensors"][0]["name"] == "x"


def save(ex, folder, after=()):
    return ex.save(folder, {"x": ex.shard(np.arange(4.0))}, after=after)


def save_slowly(ex, folder, seconds=0.5):
    return save(ex, folder, ex.call(time.sleep, seconds))


def leave(ex, ending, work):
    with ex:
        work()
        raise ending


@pytest.mark.parametrize("ending", SUCCESSES + FAILURES, ids=repr)
def test_only_a_successful_exit_from_the_block_finishes_a_save(tmp_path, caplog, ending):
    with interpreted(0, 2) as (ex, _), pytest.raises(type(ending)):
        leave(ex, ending, lambda: save(ex, tmp_path))
    assert is_saved(tmp_path) == (ending in SUCCESSES)
    assert ("was abandoned" in caplog.text) == (ending in FAILURES)


def test_a_failure_that_nobody_saw_turns_a_successful_exit_into_an_error():
    with interpreted(0, 2) as (ex, _), pytest.raises(tr.OpError, match="ZeroDivisionError"):
        leave(ex, SystemExit(0), lambda: ex.call(divmod, 1, 0))


def test_a_successful_exit_from_an_async_block_finishes_a_save(cluster, tmp_path):
    async def main():
        async with tr.Executor(1, device="cpu") as ex:
            save_slowly(ex, tmp_path)
            sys.exit(0)

    with pytest.raises(SystemExit):
        asyncio.run(main())
    assert is_saved(tmp_path)


def test_closing_a_generator_neither_cancels_its_save_nor_hangs_on_it(cluster, gate, tmp_path):
    def steps():
        with tr.Executor(1, device="cpu") as ex:
            yield save(ex, tmp_path, ref)

    ref, resolve = gate()
    with contextlib.closing(steps()) as generator:
        saved = next(generator)
    resolve()
    saved.result(60)
    assert is_saved(tmp_path)


async def test_closing_an_async_generator_finishes_a_save(cluster, tmp_path):
    async def steps():
        async with tr.Executor(1, device="cpu") as ex:
            yield save_slowly(ex, tmp_path)

    async with contextlib.aclosing(steps()) as generator:
        saved = await anext(generator)
    await saved
    assert is_saved(tmp_path)


def test_closing_a_generator_with_no_save_cancels_its_work():
    def steps(ex):
        with ex:
            yield ex.call(divmod, 1, 1)

    with interpreted(0, 2) as (ex, _):
        with contextlib.closing(steps(ex)) as generator:
            token = next(generator)
        assert token.done()
        with pytest.raises(tr.OpCancelledError):
            token.result()


def replay_for_ever(ex):
    x = ex.ones(10)
    with ex.capture() as graph:
        x += 1
    return graph.replay(10**13)


def exit_without_closing():
    """A suspended generator holds one executor, whose save has been polled. The other is dropped."""

    def steps():
        with tr.Executor(1) as ex:
            yield ex

    sys.steps, dropped = steps(), tr.Executor(1)
    held = next(sys.steps)
    sys.replay = replay_for_ever(held)
    save_slowly(dropped, "dropped", 1)
    with contextlib.suppress(TimeoutError):
        save_slowly(held, "held", 1).result(0)
    sys.exit(7)


@pytest.mark.slow
def test_a_script_that_ends_without_closing_finishes_its_saves_and_nothing_else():
    with Sandbox() as sandbox:
        child = sandbox.child()
        child.end_with(exit_without_closing)
        assert child.process.wait(120) == 7, child.output
        assert is_saved(sandbox.folder / "held"), child.output
        assert is_saved(sandbox.folder / "dropped"), child.output
        sandbox.require_only()


def save_in_a_forked_child():
    def target():
        ex = tr.Executor(1)
        threading.Timer(0.2, save_slowly, (ex, "forked")).start()

    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    process.join()
    sys.exit(process.exitcode)


@pytest.mark.slow
def test_a_multiprocessing_child_finishes_the_saves_of_all_its_threads():
    with Sandbox() as sandbox:
        child = sandbox.child()
        child.end_with(save_in_a_forked_child)
        assert child.process.wait(120) == 0, child.output
        assert is_saved(sandbox.folder / "forked"), child.output
        sandbox.require_only()


def end_with_an_endless_save():
    save_slowly(tr.Executor(1), "lost", 1000)


def be_terminated_on_the_users_ray():
    with quiet():
        ray.init(address="local", num_cpus=1, include_dashboard=False)
    end_with_an_endless_save()
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("script", [end_with_an_endless_save, be_terminated_on_the_users_ray])
@pytest.mark.slow
def test_a_script_that_is_interrupted_or_terminated_reports_its_save_and_ends(script):
    with Sandbox() as sandbox:
        child = sandbox.child()
        child.end_with(script)
        if script is end_with_an_endless_save:
            eventually(lambda: "Ctrl-C cancels it" in child.output, 120)
            child.press_ctrl_c()
        status = child.process.wait(120)
        assert script is end_with_an_endless_save or status == signal.SIGTERM, child.output
        assert "was abandoned" in child.output
        sandbox.require_only()
