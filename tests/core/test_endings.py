"""A program that ends well finishes its work. One that fails does not wait, and says which saves it lost."""

import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

import click
import numpy as np
import pytest

import tensorrelay as tr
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


def test_closing_a_generator_neither_cancels_its_work_nor_hangs_on_it(cluster, gate, tmp_path):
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


def end_without_closing():
    """One executor is still held at the end, and the other is dropped."""
    sys.held, dropped = tr.Executor(1), tr.Executor(1)
    save_slowly(sys.held, "held", 1)
    save_slowly(dropped, "dropped", 1)


def give_up_without_closing():
    try:
        save_slowly(tr.Executor(1), "lost", 1000).result(0)
    except TimeoutError:
        sys.exit(1)


def end_with_endless_work():
    save_slowly(tr.Executor(1), "lost", 1000)


def test_a_script_that_ends_without_closing_finishes_its_saves():
    with Sandbox() as sandbox:
        child = sandbox.child()
        child.end_with(end_without_closing)
        assert child.process.wait(120) == 0, child.output
        assert is_saved(sandbox.folder / "held"), child.output
        assert is_saved(sandbox.folder / "dropped"), child.output
        sandbox.require_only()


@pytest.mark.parametrize("script", [give_up_without_closing, end_with_endless_work])
def test_a_script_that_gives_up_or_is_interrupted_reports_its_save_and_ends(script):
    with Sandbox() as sandbox:
        child = sandbox.child()
        child.end_with(script)
        if script is end_with_endless_work:
            eventually(lambda: "Ctrl-C cancels it" in child.output, 120)
            child.press_ctrl_c()
        child.process.wait(120)
        assert "was abandoned" in child.output
        sandbox.require_only()
