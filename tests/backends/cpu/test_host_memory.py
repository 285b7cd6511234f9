import threading
import weakref

import numpy as np
import psutil
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cpu import memory, spares
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.layout import Layout

MIB = 1 << 20


@pytest.fixture
def cpu():
    return open_backend("cpu", threads=2, memory_limit=None)


def test_freed_memory_goes_back_though_the_block_is_still_held(cpu):
    blocks = [cpu.allocate(8 * MIB) for _ in range(16)]
    for block in blocks:
        cpu.clear(block)
    before = psutil.Process().memory_info().rss
    for block in blocks:
        cpu.free(block)
    assert before - psutil.Process().memory_info().rss > 120 * MIB


@pytest.mark.parametrize("size", [100, 8 * MIB])
def test_an_array_kept_past_its_block_does_not_dangle(cpu, size):
    with cpu.scratch(size) as block:
        kept = cpu.array(block, Layout.dense("uint8", (size,)), writable=True)
        kept[...] = 7
    with cpu.scratch(size) as successor:
        cpu.clear(successor)
        assert np.all(kept == 7)


def test_an_array_is_read_only_unless_asked_for_writing(cpu):
    with cpu.scratch(8) as block, pytest.raises(ValueError, match="read-only"):
        cpu.array(block, Layout.dense("uint8", (8,)), writable=False)[0] = 1


def test_what_the_system_would_grant_but_cannot_back_is_refused(cpu, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 100 * MIB - cpu.used)
    with pytest.raises(OutOfMemoryError):
        cpu.allocate(101 * MIB)
    with pytest.raises(OutOfMemoryError):
        [cpu.allocate(MIB) for _ in range(101)]


CGROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/job\n",
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/hidden/by/the/container\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_cgroup_above_the_process_bounds_what_is_available(tmp_path, version):
    assert memory.available(tmp_path) > MIB
    for name, text in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 400


def looped(cpu, size=8 * MIB):
    """Frees a size for the second time, with sevens in it, and gives a weak reference to its memory."""
    for _ in range(2):
        with cpu.scratch(size) as block:
            cpu.array(block, Layout.dense("uint8", (size,)), writable=True)[...] = 7
            mapping = weakref.ref(block.mapping)
    return mapping


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(spares, "KEPT_SECONDS", 60)


def test_a_loop_reuses_its_memory_unless_an_array_is_left_on_it(cpu, patient):
    mapping = looped(cpu)
    with cpu.scratch(8 * MIB) as block:
        assert block.mapping is mapping()
        kept = cpu.array(block, Layout.dense("uint8", (8 * MIB,)), writable=False)[5:].view("int8")
    with cpu.scratch(8 * MIB) as successor:
        cpu.clear(successor)
        assert np.all(kept == 7)
    assert cpu.used == 0


def test_spare_memory_is_bounded(cpu, patient):
    mappings = [looped(cpu, MIB + at) for at in range(2 * spares.MAX_BLOCKS)]
    assert sum(mapping() is not None for mapping in mappings) == spares.MAX_BLOCKS


def test_spare_memory_goes_back_when_the_worker_is_idle(cpu, monkeypatch):
    monkeypatch.setattr(spares, "KEPT_SECONDS", 0.05)
    gone = threading.Event()
    if (mapping := looped(cpu)()) is not None:
        weakref.finalize(mapping, gone.set)
        del mapping
        assert gone.wait(30)


def test_spare_memory_gives_way_to_the_limit(patient):
    cpu = open_backend("cpu", threads=1, memory_limit=12 * MIB)
    mapping = looped(cpu)
    with cpu.scratch(MIB):
        assert mapping() is not None
    with cpu.scratch(12 * MIB):
        assert mapping() is None


def test_spare_memory_gives_way_when_the_machine_runs_short(cpu, patient, monkeypatch):
    mapping = looped(cpu)
    monkeypatch.setattr(memory, "available", lambda: 70 * MIB)
    with cpu.scratch(44 * MIB):
        assert mapping() is None


@pytest.mark.parametrize(("size", "is_reused"), [(35, True), (47, True), (30, False), (52, False)])
def test_memory_is_reused_for_a_similar_size(cpu, patient, size, is_reused):
    mapping = looped(cpu, 40 * MIB)
    with cpu.scratch(size * MIB + 8) as block:
        assert (block.mapping is mapping()) == is_reused
        cpu.clear(block)
        assert not cpu.array(block, Layout.dense("uint8", (size * MIB + 8,)), writable=False).any()


def test_a_smaller_block_gives_back_the_rest_of_the_memory_that_it_reuses(cpu, patient):
    looped(cpu, 80 * MIB)
    before = psutil.Process().memory_info().rss
    with cpu.scratch(64 * MIB):
        assert 14 * MIB < before - psutil.Process().memory_info().rss < 18 * MIB


def test_a_block_that_grows_again_and_again_stays_within_its_memory(cpu, patient):
    for size in range(8, 24):
        with cpu.scratch(size * MIB) as block:
            assert block.start + block.nbytes <= len(block.mapping)
