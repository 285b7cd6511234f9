import ctypes
import struct
import threading
from concurrent.futures import Future
from functools import partial

import pytest

from tensorrelay_workers.actors.host import RayHost
from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.cache.counters import Counters
from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.key import cache_key
from tensorrelay_workers.cache.tiers import Tiers
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.loading import loader
from tensorrelay_workers.protocol.errors import CompileError
from tests.cache.rig import Cluster
from tests.support.gates import eventually


def storing(value, head=""):
    return KernelSource("store", b"", f"{head}\nvoid store(long **to) {{ **to = {value}; }}")


def stored_by(program):
    result = ctypes.c_long()
    program.entry()(struct.pack("Q", ctypes.addressof(result)))
    return result.value


class Worker:
    """A real loader, threads and compiler, with two compile threads."""

    def __init__(self, folder, **options):
        self.crashes = []
        self.host = RayHost({"load": 1, "compile": 2}, self.crashes.append)
        self.backend = open_backend("cpu", threads=1, memory_limit=None)
        self.disk, self.cluster = Disk(folder / "kernels"), Cluster()
        self.loader = loader.Loader(
            self.host, self.backend, Tiers(self.disk, self.cluster, Counters(), **options)
        )

    def load(self, *sources):
        values = Future()

        def then(programs, error):
            values.set_exception(error) if error else values.set_result([*map(stored_by, programs)])

        self.host.post(partial(self.loader.load, sources, then))
        return values

    def key(self, source):
        return cache_key(source, self.backend.compiler)

    def before_each_compile(self, step):
        compile_ = self.backend.compiler.compile
        self.backend.compiler.compile = lambda source: (step(), compile_(source))[1]

    def counts(self):
        """Compiles, hits and faults."""
        return tuple(self.loader.counters().values())


@pytest.fixture
def worker(tmp_path):
    made = []
    yield lambda **options: made.append(Worker(tmp_path, **options)) or made[-1]
    for each in made:
        each.host.stop(10)
        assert not each.crashes
        assert not each.cluster.held


def test_a_batchs_kernels_compile_side_by_side_while_any_number_wait_for_others(worker):
    own, theirs = worker(), [storing(number) for number in range(100, 150)]
    busy = {own.key(source) for source in theirs}
    own.cluster.answers = lambda key: Future() if key in busy else None
    own.before_each_compile(partial(threading.Barrier(2).wait, 60))
    waiting = own.load(*theirs)
    assert own.load(storing(1), storing(2), storing(1)).result(60) == [1, 2, 1]
    assert not waiting.done()
    assert own.counts() == (2, 0, 0)


def test_a_cached_kernel_does_not_queue_behind_compiles(worker):
    worker().load(storing(1)).result(60)
    own, go = worker(), threading.Event()
    own.before_each_compile(go.wait)
    compiling = own.load(storing(2), storing(3), storing(4))
    try:
        assert own.load(storing(1)).result(60) == [1]
    finally:
        go.set()
    assert compiling.result(60) == [2, 3, 4]
    assert own.counts() == (3, 1, 0)


def test_a_waiter_that_is_never_woken_asks_again(worker, monkeypatch):
    monkeypatch.setattr(loader, "ASK_AGAIN_SECONDS", 0.01)
    own, answers = worker(), [None, Future()]
    own.cluster.answers = lambda key: answers.pop()
    assert own.load(storing(1)).result(60) == [1]


def test_a_worker_whose_compile_stalls_does_not_wait_for_it(worker):
    own, go = worker(), threading.Event()
    steps = [int, go.wait]
    own.before_each_compile(lambda: steps.pop()())
    values = own.load(storing(1))
    eventually(lambda: len(steps) == 1)
    own.cluster.stalled[0]()
    try:
        assert values.result(60) == [1]
    finally:
        go.set()


def test_a_compile_error_reaches_every_waiter_and_is_not_cached(worker):
    own = worker()
    for values in [own.load(storing("no_such_name"), storing(number)) for number in range(3)]:
        with pytest.raises(CompileError, match="no_such_name"):
            values.result(60)
    assert len(own.disk.files()) == len(own.cluster.offered) == 3


def test_a_cached_binary_that_does_not_load_is_compiled_again_and_replaced_everywhere(worker):
    own = worker()
    bad = Entry(own.key(storing(1)), "store", "", "", b"not a library")
    own.disk.put(bad)
    own.cluster.answers = own.cluster.offered.get
    assert own.load(storing(1)).result(60) == [1]
    assert own.counts() == (1, 0, 1)
    assert own.disk.get(bad.key) == own.cluster.offered[bad.key] != bad


def test_an_edited_header_is_never_served_stale(worker, tmp_path):
    own, header = worker(), tmp_path / "x.h"
    for edition, value in enumerate((1, 2, 1)):
        header.write_text(f"#define X {value}")
        assert own.load(storing("X", f'#include "{header}"')._replace(edition=edition)).result(60) == [value]
    assert own.counts() == (2, 0, 0)


def test_a_header_edited_during_the_compile_poisons_no_key(worker, tmp_path):
    own, header = worker(), tmp_path / "x.h"
    header.write_text("#define X 1")
    own.before_each_compile(lambda: header.write_text("#define X 2"))
    own.load(storing("X", f'#include "{header}"')).result(60)
    assert not own.disk.files()
    assert not own.cluster.offered


def test_with_compiles_forbidden_only_cached_kernels_load(worker):
    worker().load(storing(1)).result(60)
    own = worker(may_compile=False)
    assert own.load(storing(1)).result(60) == [1]
    with pytest.raises(CompileError, match=r"store .* not in the cache .* `tensorrelay cache warm`"):
        own.load(storing(2)).result(60)
    assert own.counts() == (0, 1, 0)
