import pytest

from tensorrelay.bench import _metg
from tensorrelay.bench._measure import WrongResultError
from tensorrelay.bench._metg import ACTORS, COMPILED, DASK, REPLAYED, STREAMED, metg, sweep
from tensorrelay.bench._task_graph import PATTERNS, TaskGraph, task

PEAK = 1e-9


def by_kernel(graph, steps, iterations, others=None):
    row = graph.start()
    for _ in range(steps):
        row = [
            task(iterations, row[column], *(row[at] for at in (others or graph.others)(column)))
            for column in range(graph.width)
        ]
    return row


def with_overhead(graph, overhead):
    return lambda steps, count: (steps * (overhead + count * PEAK), graph.answer(steps, count))


def test_a_pattern_names_the_columns_that_a_task_needs():
    needs = {pattern: [TaskGraph(pattern, 4).others(column) for column in range(4)] for pattern in PATTERNS}
    assert needs == {
        "independent": [[], [], [], []],
        "stencil": [[1], [0, 2], [1, 3], [2]],
        "all-to-all": [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]],
    }


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_closed_form_gives_what_the_kernel_does(pattern):
    graph = TaskGraph(pattern, 4)
    for iterations in 0, 1, 7, 100_003:
        assert graph.answer(5, iterations) == by_kernel(graph, 5, iterations)


@pytest.mark.parametrize(
    "cheat",
    [
        lambda graph, steps, count: by_kernel(graph, steps - 1, count),
        lambda graph, steps, count: by_kernel(graph, steps, count // 2),
        lambda graph, steps, count: by_kernel(graph, steps, count, lambda at: graph.others(at)[:1]),
        lambda graph, steps, count: by_kernel(graph, steps, count, lambda at: graph.others(at)[::-1]),
    ],
    ids=["a step short", "a shorter kernel", "an edge left out", "edges exchanged"],
)
def test_a_system_that_does_other_work_is_caught(cheat):
    graph = TaskGraph("stencil", 3)
    with pytest.raises(WrongResultError, match="Cheat on the stencil pattern"):
        sweep("Cheat", lambda steps, count: (steps * 0.01, cheat(graph, steps, count)), graph, 1e-4, 1)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([(10, 0.2), (20, 0.4), (40, 0.8)], 25),
        ([(10, 0.2), (20, 0.5), (40, 0.8)], 20),
        ([(10, 0.6), (20, 0.8)], 10),
        ([(10, 0.4), (20, 0.6), (40, 0.4), (80, 0.9)], 15),
        ([(10, 0.2), (20, 0.49)], None),
        ([], None),
    ],
)
def test_metg_is_the_least_granularity_with_half_of_peak(curve, expected):
    assert metg(curve) == pytest.approx(expected)


@pytest.mark.parametrize("overhead", [3e-4, 1e-3, 2e-2])
def test_a_fixed_overhead_gives_a_metg_of_twice_itself(overhead):
    graph = TaskGraph("stencil", 2)
    curve = sweep("", with_overhead(graph, overhead), graph, PEAK, 1)
    assert curve[0][1] < 0.5 < curve[-1][1]
    assert metg(curve) == pytest.approx(2 * overhead, rel=0.01)


def test_a_sweep_that_starts_too_high_goes_back_down():
    graph, calls = TaskGraph("stencil", 2), []

    def slow_at_first(steps, count):
        calls.append(count)
        return with_overhead(graph, 0.1 if len(calls) <= 3 else 1e-3)(steps, count)

    assert metg(sweep("", slow_at_first, graph, PEAK, 1)) == pytest.approx(2e-3, rel=0.01)


def test_a_sweep_ends_though_a_system_never_gets_half_of_peak():
    graph = TaskGraph("independent", 2)
    serial = lambda steps, count: (steps * (1e-3 + 3 * count * PEAK), graph.answer(steps, count))  # noqa: E731
    assert metg(sweep("", serial, graph, PEAK, 1)) is None


def test_the_patterns_with_messages_have_targets_and_a_system_with_no_metg_is_named():
    found = {STREAMED: 1e-4, REPLAYED: 1e-5, ACTORS: 2e-3, COMPILED: 4e-5}
    by_system = {name: [(taken, 0.5)] for name, taken in found.items()} | {DASK: [(1, 0.3)]}
    rows, notes = _metg._rows(dict.fromkeys(PATTERNS, by_system), judged=True)
    assert [
        (row.work, row.peer, round(row.ratio), row.at_least, row.met) for row in rows if row.at_least
    ] == [
        ("METG(50%), stencil, streamed", ACTORS, 20, 10, True),
        ("METG(50%), stencil, streamed", COMPILED, 0, 3, False),
        ("METG(50%), stencil, replayed", COMPILED, 4, 5, False),
        ("METG(50%), all-to-all, streamed", COMPILED, 0, 3, False),
    ]
    assert [row.peer_value for row in rows if row.peer == DASK] == [1e6] * 3
    assert [note.partition(":")[0] for note in notes] == [
        f"Dask never got half of peak on {p}" for p in PATTERNS
    ]
