"""`ex.trace` writes a timeline that Perfetto can open, and says where the time went."""

import functools
import json
import operator
import random
import re
import shutil
import time
from collections import defaultdict

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay.cli import _trace


def load(path):
    """The events by phase, after the checks that Perfetto's importer makes."""
    events = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        events[event["ph"]].append(event)
    threads = defaultdict(list)
    for each in sorted(events["X"], key=lambda each: (each["ts"], -each["dur"])):
        assert min(each["ts"], each["dur"]) >= 0
        threads[each["pid"], each["tid"]].append((each["ts"], round(each["ts"] + each["dur"], 3)))
    for slices in threads.values():
        ends = []
        for began, ended in slices:
            ends = [end for end in ends if end > began]
            assert all(ended <= end for end in ends), "slices on a thread may only nest"
            ends.append(ended)
    assert sorted(each["id"] for each in events["s"]) == sorted(each["id"] for each in events["f"])
    # An arrow's end goes to the slice that began last, whether or not that one is over.
    for each in events["s"] + events["f"]:
        assert any(began == each["ts"] for began, _ in threads[each["pid"], each["tid"]])
    return events


def test_a_trace_has_ops_compiles_transfers_waits_arrows_and_lines(ex, tmp_path):
    device = ex.workers[0].device
    with ex.trace(tmp_path / "run.json") as trace:
        x = ex.create_dn_tensor(np.ones(5, "uint16"))
        # A kernel that no test has compiled, in this run or an earlier one.
        steps = random.SystemRandom().choices([operator.xor, operator.add, operator.mul], k=30)
        y = (functools.reduce(lambda y, step: step(y, x), steps, x) | x).to(1)
        ex.all_reduce([x, y])
    events = load(tmp_path / "run.json")
    names = [each["args"]["name"] for each in events["M"] if each["name"] == "process_name"]
    assert [name.partition(",")[0] for name in names] == [f"worker {at} ({device}" for at in range(2)]
    categories = {each["cat"] for each in events["X"]}
    assert categories == {"compute", "transfer", "compile", "wait", "edge", *["device"] * (device == "cuda")}
    ops = [each for each in events["X"] if "line" in each["args"]]
    assert {each["name"] for each in ops} == {"create_dn_tensor", "bitwise_or", "to", "all_reduce"}
    assert all(each["args"]["line"].startswith(f"{__file__}:") for each in ops)
    starts = {each["id"]: each for each in events["s"]}
    arrows = [(starts[each["id"]], each) for each in events["f"]]
    assert sorted((start["pid"], end["pid"]) for start, end in arrows) == [(1, 2), (1, 2), (2, 1), (2, 1)]
    assert all(start["ts"] < end["ts"] for start, end in arrows)
    assert "for compile" in trace.summary
    assert ("GPU busy" in trace.summary) == (device == "cuda")


def test_the_summary_names_the_line_that_took_the_time_and_who_waited(cpu_ex, tmp_path):
    x, y = cpu_ex.zeros(3), cpu_ex.zeros(3, on=1)
    with cpu_ex.trace(tmp_path / "run.json") as trace:
        slow = cpu_ex.call(lambda _: time.sleep(0.5), x, writes=[x])
        cpu_ex.memcpy(y, x)
    assert re.search(r"workers:\n.*  (.*)", trace.summary)[1] == slow._site
    rows = [[int(cell) for cell in re.findall(r"(\d+)%", row)] for row in trace.summary.splitlines()[3:5]]
    # A busy machine may add any wait for the driver, which is the last column.
    assert [np.argmax(row[:-1]) for row in rows] == [0, 3]
    assert all(abs(sum(row) - 100) <= 3 for row in rows)


def test_a_long_replay_draws_its_first_iterations_and_counts_them_all(cpu_ex, tmp_path):
    x, y = cpu_ex.ones(3), cpu_ex.ones(3, on=1)
    with cpu_ex.capture() as graph:
        cpu_ex.all_reduce([x, y], "max")
    with cpu_ex.trace(tmp_path / "run.json") as trace:
        graph.replay(times=2000)
    events = load(tmp_path / "run.json")
    assert 20 < len(events["s"]) < 600
    assert {"replay", "all_reduce"} <= {each["name"] for each in events["X"]}
    assert f"all_reduce at {__file__}" in trace.summary


def test_the_kernels_of_iterations_that_are_not_drawn_are_counted_under_their_line(cpu_ex, tmp_path):
    source = "int usleep(unsigned); void nap(double *x) { usleep(1000); }"
    nap = cpu_ex.kernels.register("nap", 1, tr.KernelPrecision.F64, tr.KernelTarget.CPU, 0, [], source)
    x, y = cpu_ex.ones(3), cpu_ex.ones(3, on=1)
    with cpu_ex.capture() as graph:
        cpu_ex.launch(nap, x)
        cpu_ex.memcpy(y, x)
    with cpu_ex.trace(tmp_path / "run.json") as trace:
        graph.replay(times=400)
    cpu_ex.kernels.remove(nap)
    amount, unit = re.search(r"([\d.]+) (m?s) +launch at", trace.summary).groups()
    assert float(amount) * (1000 if unit == "s" else 1) >= 400  # A sleep never ends early.


async def test_a_trace_is_written_whatever_the_block_leaves_behind(cpu_ex, gate, tmp_path):
    path, (ref, resolve) = tmp_path / "run.json", gate()
    async with cpu_ex.trace(path):
        await cpu_ex.zeros(3).token
        held = cpu_ex.zeros(3, after=ref)
    assert [each["name"] for each in load(path)["X"] if each["cat"] != "wait"] == ["zeros"]
    resolve(None)
    await held.token

    with cpu_ex.trace(path):
        failed = cpu_ex.call(lambda: 1 / 0)
    with pytest.raises(tr.OpError):
        await failed
    assert "call" in [each["name"] for each in load(path)["X"]]
    with pytest.raises(KeyError), cpu_ex.trace(path):
        raise KeyError
    assert len(load(path)["M"]) == 4


def test_an_op_that_runs_past_either_end_of_the_block_is_drawn_and_counted(cpu_ex, tmp_path):
    def block():
        (tmp_path / "started").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def give_up():
        stuck = cpu_ex.call(block, on=0)
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        stuck.result(0)

    try:
        with pytest.raises(TimeoutError), cpu_ex.trace(tmp_path / "run.json") as trace:
            give_up()
        with cpu_ex.trace(tmp_path / "next.json"):
            cpu_ex.read(cpu_ex.zeros(3)).explain()  # Its answer shows that the worker's trace is on.
            (tmp_path / "go").touch()
    finally:
        (tmp_path / "go").touch()
    for name in "run.json", "next.json":
        assert "call" in [each["name"] for each in load(tmp_path / name)["X"]]
    assert ("on 1 of 2 workers" in trace.summary, "1 op unfinished" in trace.summary) == (True, True)


def test_a_path_that_fails_at_the_end_hides_no_error_and_costs_no_job_its_answer(cpu_ex, tmp_path, capsys):
    folder = tmp_path / "a\x1b[2Jb"

    def fail():
        shutil.rmtree(folder)
        raise KeyError

    folder.mkdir()
    with pytest.raises(KeyError, match="cannot write"), cpu_ex.trace(folder / "run.json"):
        fail()
    folder.mkdir()
    with pytest.raises(tr.UsageError, match="cannot write"), cpu_ex.trace(folder / "run.json"):
        shutil.rmtree(folder)
    folder.mkdir()
    with _trace.tracing(cpu_ex, str(folder / "run.json")):
        shutil.rmtree(folder)
    assert re.search(r"2 workers(?s:.*)Warning: trace: cannot write .*a\\x1b", capsys.readouterr().err)
    with pytest.raises(tr.UsageError, match="zeros"), _trace.tracing(cpu_ex, str(tmp_path / "run.json")):
        cpu_ex.zeros(3, on=9)


def test_a_bad_path_or_a_second_trace_is_refused_before_the_block(cpu_ex, tmp_path):
    for path in tmp_path, tmp_path / "absent" / "run.json", "a\0b":
        with pytest.raises(tr.UsageError, match="trace: cannot write"), cpu_ex.trace(path):
            pytest.fail("the block ran")
    with cpu_ex.trace(tmp_path / "a"), pytest.raises(tr.UsageError, match="already"):
        cpu_ex.trace(tmp_path / "b").__enter__()


def test_a_disk_that_fills_under_a_trace_is_named(cpu_ex):
    with pytest.raises(tr.UsageError, match="the disk is full"), cpu_ex.trace("/dev/full"):
        cpu_ex.ones(3)
