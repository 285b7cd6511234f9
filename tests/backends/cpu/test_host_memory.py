import numpy as np
import psutil
import pytest

from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.cpu import memory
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
