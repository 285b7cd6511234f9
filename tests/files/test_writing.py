import os
import pathlib

import numpy as np
import pytest
import zarr

import tensorrelay as tr
from tensorrelay._ops import writing
from tensorrelay_workers.files import drafts

DATA = np.arange(23 * 5, dtype=np.float32).reshape(23, 5)
NAMES = ["a.npy", "a.zarr"]


def stored(name):
    return np.load(name) if name.endswith(".npy") else zarr.open_array(name, mode="r")[...]


@pytest.mark.parametrize("name", NAMES)
def test_any_placement_is_written_as_numpy_or_zarr_reads_it(each, name, monkeypatch):
    rows, cube = each.shard(DATA), np.arange(70).reshape(2, 7, 5) * 1j
    for x, array in [
        (rows, DATA),
        (rows[9:], DATA[9:]),
        (rows.T, DATA.T),
        (rows[:0], DATA[:0]),
        (each.shard(cube, 1), cube),
        (each.shard(DATA > 9, 1), DATA > 9),
        (each.replicate(np.int8(3)), np.int8(3)),
        (each.create_dn_tensor(DATA), DATA),
    ]:
        each.write(name, x).result()
        np.testing.assert_array_equal(stored(name), array, strict=True)
    monkeypatch.setattr(writing, "_SHORTEST_RUN", 22)
    each.write(name, each.shard(DATA, 1)).result()
    np.testing.assert_array_equal(stored(name), DATA)
    assert os.listdir() == [name]


@pytest.mark.parametrize("name", NAMES)
def test_writes_and_loads_of_one_path_keep_program_order(two, name):
    x = two.shard(DATA)
    two.write(name, x[:3])
    two.write(name, x)
    x += 1
    first = two.shard(name)
    tr.numpy.save(name.removesuffix(".npy"), x)
    np.testing.assert_array_equal(stored(name), DATA + 1)
    np.testing.assert_array_equal(two.read(first).result(), DATA)


@pytest.mark.parametrize("name", NAMES)
def test_a_write_that_is_stopped_or_killed_leaves_the_old_values(two, name, monkeypatch):
    x = two.shard(DATA)
    two.write(name, x).result()
    assert two.write(name, x + 1).cancel()
    with monkeypatch.context() as patch:
        # A kill at the last moment: all is written, and nothing is renamed or removed.
        patch.setattr(drafts.Draft, "commit", lambda *_: None)
        two.write(name, x + 2).result()
    np.testing.assert_array_equal(stored(name), DATA)
    assert len(os.listdir()) == 2
    two.write(name, x).result()
    assert os.listdir() == [name]


def test_order_holds_however_the_path_is_reached(two):
    x, name = two.shard(DATA), "parts/in/a::b.zarr"
    os.makedirs("parts/in")
    two.write(name, x)
    first, opened = two.shard("parts"), zarr.open_array(pathlib.Path(name), mode="r")
    two.write(name, x + 1)
    second = two.shard(opened)
    two.write("a.npy", x + 2)
    third = two.shard("a.npy")
    two.write("a.npy", x)
    tr.numpy.save("a", DATA + 3)
    for at, each in enumerate([first, second, third, two.shard("a.npy")]):
        np.testing.assert_array_equal(two.read(each).result(), DATA + at)


def test_a_draft_that_another_executor_has_removed_replaces_nothing(two):
    slow = drafts.ZarrDraft(os.path.abspath("a.zarr"), "0" * 32, "float32", DATA.shape, (5, 5))
    slow.create()
    opened = zarr.open_array(slow.path, mode="r+")
    two.write("a.zarr", two.shard(DATA)).result()
    opened[:5] = 1
    with pytest.raises(FileNotFoundError):
        slow.commit(set)
    np.testing.assert_array_equal(stored("a.zarr"), DATA)
    assert os.listdir() == ["a.zarr"]


def test_what_cannot_be_written_is_refused_at_the_call_and_nothing_else_is_replaced(two):
    x = two.shard(DATA)
    zarr.open_group("group.zarr")
    for path, tensor, cause in [
        ("a.csv", x, r"must end in \.npy or \.zarr"),
        ("a.npy", x.astype("bfloat16"), "has no bfloat16"),
        ("a.npy", DATA, "must be a DenseTensor or a ShardedTensor"),
        ("none/a.npy", x, "No such file"),
        ("group.zarr", x, "is not a Zarr array"),
        ("s3://bucket/a.npy", x, "a file that every node sees"),
    ]:
        with pytest.raises(tr.UsageError, match=cause):
            two.write(path, tensor)
    assert os.listdir() == ["group.zarr"]


def test_real_workers_on_any_device_write_and_read_both_formats(ex):
    for name in NAMES:
        ex.write(name, ex.shard(DATA))
        np.testing.assert_array_equal(ex.read(ex.shard(name, 1)).result(), DATA)
