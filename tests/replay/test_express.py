"""Long replays on real workers, whose iterations run in the native loop. A stale integer shows."""

import numpy as np
import pytest

import tensorrelay as tr

WORKERS, ITERATIONS = 5, 1500


@pytest.fixture(scope="module")
def five(cluster):
    with tr.Executor(WORKERS, device="cpu") as ex:
        yield ex


def start(ex, *shape):
    host = np.random.default_rng(0).integers(1 << 62, size=(WORKERS, *shape), dtype="uint64")
    return host, [ex.create_dn_tensor(part, on=worker) for worker, part in enumerate(host)]


def ring(ex, parts):
    arrived = [parts[worker - 1].to(worker) for worker in range(WORKERS)]
    for part, left in zip(parts, arrived, strict=True):
        part[...] = 3 * part + 2 * left + 1


def one_way(ex, parts):
    parts[0][...] = 5 * parts[0] + 1
    for worker in range(1, WORKERS):
        parts[worker][...] = 3 * parts[worker] + parts[worker - 1].to(worker)


def one_way_in_numpy(host):
    host[0] = 5 * host[0] + 1
    for worker in range(1, WORKERS):
        host[worker] = 3 * host[worker] + host[worker - 1]
    return host


def reduced(ex, parts):
    totals = [part.copy() for part in parts]
    ex.all_reduce(totals)
    for part, total in zip(parts, totals, strict=True):
        part[...] = 3 * part + 2 * total + 1


def gathered(ex, parts):
    wholes = [ex.zeros((WORKERS, *part.shape), dtype="uint64", on=part.worker) for part in parts]
    ex.all_gather(wholes, [part[None] for part in parts])
    for part, whole in zip(parts, wholes, strict=True):
        part[...] = 3 * part + 2 * whole[(part.worker + 2) % WORKERS] + 1


def broadcast(ex, parts):
    copies = [part.copy() for part in parts]
    ex.broadcast(copies, root=4)
    for part, copy in zip(parts, copies, strict=True):
        part[...] = 3 * part + 2 * copy + 1


PROGRAMS = {
    ring: lambda host: 3 * host + 2 * np.roll(host, 1, axis=0) + 1,
    one_way: one_way_in_numpy,
    reduced: lambda host: 3 * host + 2 * host.sum(axis=0) + 1,
    gathered: lambda host: 3 * host + 2 * np.roll(host, -2, axis=0) + 1,
    broadcast: lambda host: 3 * host + 2 * host[4] + 1,
}


def require_numpys_answer(graph, programs, host, parts, iterations):
    assert graph.replay(times=iterations).result() == iterations
    for _ in range(iterations):
        for program in programs:
            host = PROGRAMS[program](host)
    np.testing.assert_array_equal([np.asarray(part) for part in parts], host)


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_kind_of_traffic_gives_numpys_answer(five, program):
    host, parts = start(five, 33)
    with five.capture() as graph:
        program(five, parts)
    require_numpys_answer(graph, [program], host, parts, ITERATIONS)


@pytest.mark.parametrize(
    ("size", "step"), [(33, 1), (66, 2), (1500, 1)], ids=["plain", "strided", "some large"]
)
def test_they_give_it_together_with_messages_that_only_python_takes(five, size, step):
    host, parts = start(five, size)
    views = [part[::step] for part in parts]
    with five.capture() as graph:
        for program in PROGRAMS:
            program(five, views)
    require_numpys_answer(graph, PROGRAMS, host[:, ::step], views, ITERATIONS // 5)


def test_small_messages_between_neighbours_do_not_pass_through_python(cpu_ex):
    def count_message():
        from tensorrelay_workers.comm.writer import Writer

        send, sent = Writer.send, []
        Writer.send = lambda *args: (sent.append(None), send(*args))[1]
        return Writer, send, sent

    def stop_counting(counting):
        writer, writer.send, sent = counting
        return len(sent)

    here, there = (cpu_ex.ones(4, dtype="uint64", on=worker) for worker in range(2))
    with cpu_ex.capture() as graph:
        there += here.to(1)
        here += there.to(0)
    counting = cpu_ex.create_object(count_message)
    counting.token.result()
    graph.replay(times=20_000).result()
    assert 0 < cpu_ex.call(stop_counting, counting).result() < 2_000
