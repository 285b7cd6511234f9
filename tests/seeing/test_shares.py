"""What a trace makes of timelines that no real run would give twice."""

import time

import pytest

from tensorrelay._client.records import WorkerInfo
from tensorrelay._trace import chrome, summary, trace
from tensorrelay._trace.track import Track
from tensorrelay_workers.protocol.questions import Span, Timeline


def track(*spans, index=0, addressed=(), site="add at a.py:1", **fields):
    """Ten seconds on the driver's own clock. A span is an op, its kind, and when it began and ended."""
    spans = [Span(*span, 0, 0) for span in spans]
    timeline = Timeline(spans, [], [], {}, {}, {}, {}, 0, 10, False, 10, time.time() - time.monotonic())
    submitted = {span.op: (site, 0) for span in spans}
    worker = WorkerInfo(index, "cpu", "node", 1)
    return Track(worker, timeline._replace(**fields), submitted, addressed, 0, 10, 10)


def uses(*spans, **options):
    return {use: seconds for use, seconds in track(*spans, **options).uses.items() if seconds}


def test_a_part_waits_for_peers_only_once_it_has_started_and_if_it_has_any():
    stretches = (1, "collective", 3, 4), (1, "collective", 9, 10)
    assert uses(*stretches, sent={(0, 0, 1, 0): 3}) == {"driver": 3, "transfer": 2, "peers": 5}
    assert uses(*stretches) == {"driver": 3, "transfer": 2, "compute": 5}


def test_a_wait_for_another_workers_op_is_not_the_drivers_fault():
    assert uses((1, "memset", 9, 10), addressed={1}) == {"peers": 9, "compute": 1}


def test_a_worker_whose_gpu_is_busy_waits_for_nobody():
    spans = (1, "matmul", 1, 2), (2, "matmul", 2, 3), (3, "export", 8, 9)
    assert uses(*spans, on_device=[(1, 1.5, 5), (2, 5, 7)]) == {"driver": 3, "compute": 6, "transfer": 1}


def test_a_replacement_is_named_and_counts_from_its_own_start():
    late = track((1, "add", 9, 10), began=8)
    text = summary.of([late], 1, 10, {0}, 0)
    assert (late.uses["driver"], "was lost" in text, "begins at 8.00 s" in text) == (1, True, True)


def test_a_files_name_reaches_the_terminal_as_text():
    text = summary.of([track((1, "add", 0, 10), site="add at \x1b[2J\n.py:1")], 1, 10, (), 0)
    assert r"add at \x1b[2J\n.py:1" in text


def test_an_arrow_points_forwards_though_the_nodes_clocks_differ():
    sender = track((1, "send", 5, 6), sent={(2, 0, 1, 0): 5.5})
    events = chrome.events([sender, track((2, "receive", 5.4, 6), index=1)])
    tail, head = (event["ts"] for event in events if event["ph"] in "sf")
    assert tail < head


def test_a_worker_that_was_starting_when_the_trace_ended_is_not_left_tracing(sim, tmp_path):
    ex, network = sim

    def lose_one():
        network.crash(network.workers[1], "killed")
        while ex._stream.client.pool.queues[1].peer is not None:
            assert network.step()
        raise KeyError

    with pytest.raises(KeyError), ex.trace(tmp_path / "run.json") as traced:
        lose_one()
    ex.zeros(3, on=1).token.result()
    assert "Worker 1 gave no timeline" in traced.summary
    assert network.workers[-1].worker.mailbox.tracer is None


def test_the_drivers_record_of_a_long_trace_stops_growing(sim, tmp_path, monkeypatch):
    ex, _ = sim
    monkeypatch.setattr(trace, "MAX_SLICES", 2)
    with ex.trace(tmp_path / "run.json"):
        for _ in range(20):
            ex.zeros(3).token.result()
        assert len(ex._stream.commands.traced) == 8
