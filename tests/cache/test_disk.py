import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorrelay_workers.cache.disk import Disk, DiskError
from tensorrelay_workers.cache.entry import MAX_BYTES
from tensorrelay_workers.cache.settings import ALLOW_COMPILE, FOLDER, LIMIT, CacheSettings
from tensorrelay_workers.protocol.errors import UsageError
from tests.cache.rig import entry, path


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "cache" / "kernels")


def test_an_entry_is_one_private_file_whatever_the_umask(disk):
    assert disk.get(entry().key) is None
    assert not disk.folder.parent.exists()
    before = os.umask(0)
    try:
        assert disk.put(entry())
    finally:
        os.umask(before)
    assert not disk.put(entry())
    assert disk.get(entry().key) == entry()
    made = disk.folder.parent, disk.folder, *disk.folder.iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in made] == [0o700, 0o700, 0o600]


def replaced(make):
    return lambda file: (file.unlink(), make(file))


FAULTS = {
    "truncated": lambda file: os.truncate(file, 50),
    "empty": lambda file: os.truncate(file, 0),
    "oversized": lambda file: os.truncate(file, 1 << 36),
    "misplaced": lambda file: file.write_bytes(entry(1).encode()),
    "writable by others": lambda file: file.chmod(0o666),
    "fifo": replaced(os.mkfifo),
    "link": replaced(lambda file: file.symlink_to("/dev/zero")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_reported_and_replaced_by_the_next_write(disk, fault):
    disk.put(entry())
    FAULTS[fault](path(disk, entry()))
    with pytest.raises(DiskError, match=entry().key):
        disk.get(entry().key)
    assert disk.put(entry())
    assert disk.get(entry().key) == entry()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, None])
def test_a_folder_that_another_user_can_write_is_neither_read_nor_written(disk, mode, monkeypatch):
    disk.put(entry())
    if mode is not None:
        disk.folder.chmod(mode)
    elif os.geteuid() == 0:
        os.chown(disk.folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    for use in lambda: disk.get(entry().key), lambda: disk.put(entry(1)), disk.clear:
        with pytest.raises(DiskError, match="not trusted"):
            use()
    assert list(disk.folder.iterdir()) == [path(disk, entry())]


def test_a_write_that_runs_out_of_room_leaves_the_old_entry_and_no_part(disk):
    disk.put(entry())
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(DiskError):
            disk.put(entry(size=5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(disk.folder.iterdir()) == [path(disk, entry())]
    assert disk.get(entry().key) == entry()


def test_a_reader_never_sees_half_of_a_write(disk):
    versions = [entry(size=size) for size in (100_000, 200_000)]
    disk.put(versions[0])

    def churn(number):
        own = Disk(disk.folder)
        for turn in range(50):
            own.put(versions[(number + turn) % 2])
            assert own.get(entry().key) in versions

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


def test_the_least_recently_used_go_first_and_the_limit_holds(disk):
    disk.limit = 10 * len(entry().encode()) + 50
    for number in range(10):
        disk.put(entry(number))
        os.utime(path(disk, entry(number)), (number, number))
    disk.get(entry(0).key)
    disk.get(entry(1).key, touch=False)
    disk.put(entry(10))
    assert [number for number in range(11) if not path(disk, entry(number)).exists()] == [1, 2]
    for number in range(11, 50):
        disk.put(entry(number))
        assert sum(file.size for file in disk.files()) <= disk.limit
    with pytest.raises(DiskError, match="may take"):
        disk.put(entry(size=disk.limit))


def test_eviction_takes_our_debris_and_nothing_of_anyone_elses(disk):
    disk.put(entry())
    fresh, abandoned = (disk.folder / f"{entry(n).key}.{'0' * 16}.part" for n in (1, 2))
    stray, oversized = disk.folder / "notes.kernel", path(disk, entry(3))
    for file in fresh, abandoned, stray, oversized:
        file.touch()
    for file in stray, oversized:
        os.truncate(file, MAX_BYTES + 1)
    for file in stray, abandoned:
        os.utime(file, (0, 0))
    Disk(disk.folder, 10_000).put(entry(4))
    assert set(disk.folder.iterdir()) == {fresh, stray, path(disk, entry()), path(disk, entry(4))}


def test_a_nodes_variable_outranks_the_drivers_except_on_the_drivers_node(monkeypatch):
    monkeypatch.setenv(FOLDER, "/drivers")
    plain, explicit = (CacheSettings.here(each)._replace(driver_node="a") for each in (None, "/argument"))

    def folders():
        return [str(each.disk(node).folder.parent) for each in (plain, explicit) for node in "ab"]

    monkeypatch.setenv(FOLDER, "/nodes")
    assert folders() == ["/drivers", "/nodes", "/argument", "/argument"]
    monkeypatch.delenv(FOLDER)
    assert folders() == ["/drivers", "/drivers", "/argument", "/argument"]


def test_the_argument_outranks_the_variable_that_forbids_compiles(monkeypatch):
    monkeypatch.setenv(ALLOW_COMPILE, "0")
    assert [CacheSettings.here(None, each).may_compile() for each in (None, True, False)] == [
        False,
        True,
        False,
    ]
    with pytest.raises(UsageError, match="allow_compile must be"):
        CacheSettings.here(None, "no")


@pytest.mark.parametrize(
    ("name", "value"), [(LIMIT, "1GB"), (LIMIT, "0"), (LIMIT, "-1"), (ALLOW_COMPILE, "no")]
)
def test_a_malformed_variable_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name):
        CacheSettings.here()
