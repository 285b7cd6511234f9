import json
import os
import re
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file

import tensorrelay as tr
from tensorrelay_workers.files import manifest, shards
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.checkpoints.rig import record, state, step_of
from tests.support.interpreter import interpreted
from tests.support.values import LAYOUTS, awkward

GRID = np.arange(7 * 4 * 5, dtype=np.float32).reshape(7, 4, 5)


def assert_same(ex, tensor, array):
    replicated = isinstance(tensor, tr.ShardedTensor) and tensor.axis is None
    for each in tensor.shards if replicated else [tensor]:
        found = ex.read(each).result()
        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(("savers", "restorers"), [(1, 5), (2, 3), (3, 3), (5, 2), (3, 1)])
def test_a_checkpoint_restores_on_any_number_of_workers(tmp_path, monkeypatch, savers, restorers):
    monkeypatch.setattr("tensorrelay_workers.files.tensors.CHUNK_BYTES", 48)
    monkeypatch.setattr(shards, "BLOCK_BYTES", 37)
    split = {"rows": (GRID, 0), "middle": (GRID, 1), "last": (GRID, 2), "few": (GRID[:2], 0)}
    split |= {"none": (GRID[:0], 0), "flat": (GRID[:, :0], 0)}
    with interpreted(savers, savers) as (ex, _):
        tensors = {name: ex.shard(*pair) for name, pair in split.items()}
        tensors |= {"halo": ex.shard(GRID, 1, halo=1), "view": ex.shard(GRID)[3:].T}
        tensors |= {"copies": ex.replicate(GRID), "dense": ex.create_dn_tensor(GRID, on=savers - 1)}
        ex.save(tmp_path, tensors).result()
    split |= {"halo": (GRID, 1), "view": (GRID[3:].T, 2)}
    with interpreted(restorers, restorers) as (ex, _):
        found = ex.restore(tmp_path)
        assert list(found) == list(tensors)
        for name, (array, axis) in split.items():
            even = [part.shape for part in np.array_split(array, restorers, axis)]
            assert (found[name].axis, [shard.shape for shard in found[name].shards]) == (axis, even)
            assert_same(ex, found[name], array)
        assert (found["copies"].axis, len(found["copies"].shards)) == (None, restorers)
        assert found["dense"].worker == (savers - 1) % restorers
        assert_same(ex, found["copies"], GRID)
        assert_same(ex, found["dense"], GRID)
        assert_same(ex, found["halo"][:, 2:] + found["halo"][:, :-2], GRID[:, 2:] + GRID[:, :-2])


def test_every_dtype_and_view_survives_on_any_device(ex, tmp_path):
    hosts = {dtype: awkward(dtype, (6, 6)) for dtype in DTYPES}
    hosts["large"] = np.arange(3_000_000, dtype=np.int32).reshape(3, -1)
    tensors = {name: ex.shard(host, 1) for name, host in hosts.items()}
    dense = ex.create_dn_tensor(hosts["bfloat16"], on=1)
    for name, cut in LAYOUTS.items():
        tensors[name], hosts[name] = cut(dense), cut(hosts["bfloat16"])
    ex.save(tmp_path, tensors)
    for name, tensor in ex.restore(tmp_path).items():
        assert_same(ex, tensor, hosts[name])


def test_shards_are_safetensors_and_a_replicated_tensor_is_written_once(two, tmp_path):
    tensors = {dtype: two.replicate(awkward(dtype, (3, 2))) for dtype in DTYPES}
    two.save(tmp_path, {**tensors, "grid": two.shard(GRID, 1)}).result()
    *replicated, grid = record(tmp_path)["tensors"]
    for tensor in replicated:
        (shard,) = tensor["shards"]
        data = (tmp_path / shard["file"]).read_bytes()
        ((name, stored),) = safetensors.deserialize(data)
        assert (name, stored["data"]) == (tensor["dtype"], awkward(name, (3, 2)).tobytes())
        assert (shard["size"], shard["crc32"]) == (len(data), [zlib.crc32(data)])
    parts = [load_file(tmp_path / shard["file"])["grid"] for shard in grid["shards"]]
    np.testing.assert_array_equal(np.concatenate(parts, 1), GRID)


def test_names_are_any_text_and_never_paths(two, tmp_path):
    names = ["", "../up", "/root", "a\0b", "é\n", "\udc80", "__metadata__", "x" * 5000, "A", "a"]
    folder = tmp_path / "new" / "folder"
    two.save(folder, {name: two.create_dn_tensor(np.int64(at)) for at, name in enumerate(names)}).result()
    found = two.restore(folder)
    assert [(name, two.read(x).result()) for name, x in found.items()] == [
        (x, i) for i, x in enumerate(names)
    ]
    assert [len(load_file(path)) for path in folder.glob("*.safetensors")] == [1] * len(names)
    assert os.listdir(folder.parent) == ["folder"]


def test_a_version_1_checkpoint_opens(two):
    found = two.restore(Path(__file__).parent / "version-1")
    assert_same(two, found["grid"], np.arange(12, dtype=np.float32).reshape(3, 4))
    assert_same(two, found["step"], np.array(7, np.int64))
    assert_same(two, found["layer/bias"], np.array([0.5, -2], ml_dtypes.bfloat16))
    assert (found["grid"].axis, found["grid"]._buffer.halo) == (1, 1)
    assert (found["step"].axis, found["layer/bias"].worker) == (None, 0)


def test_saving_and_restoring_hold_no_more_than_a_few_chunks(two, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorrelay_workers.files.tensors.CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(shards, "BLOCK_BYTES", 1 << 16)
    x = two.shard(np.ones((1 << 16, 64), np.float32)).T
    two.save(tmp_path, {"x": x}).result()
    tracemalloc.start()
    try:
        two.save(tmp_path, {"x": x})
        two.restore(tmp_path)["x"].token.result()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("harm", "cause"), [(os.remove, "No such"), (lambda p: os.truncate(p, 9), "truncated")]
)
def test_a_missing_or_truncated_shard_is_named_at_the_call(two, tmp_path, harm, cause):
    two.save(tmp_path, state(two, 1)).result()
    file = record(tmp_path)["tensors"][0]["shards"][1]["file"]
    harm(tmp_path / file)
    with pytest.raises(tr.UsageError, match=f"tensor 'split', shard .*{file}: .*{cause}") as caught:
        two.restore(tmp_path)
    assert not isinstance(caught.value, FileNotFoundError)


def test_any_altered_byte_fails_its_own_tensor_by_name(two, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_BYTES", 32)
    tensors = {"few": two.shard(np.ones((1, 9))), "copies": two.replicate(np.ones(9))}
    two.save(tmp_path, {**tensors, "sound": two.shard(GRID)}).result()
    for tensor in record(tmp_path)["tensors"][:2]:
        for path in (tmp_path / shard["file"] for shard in tensor["shards"]):
            whole = path.read_bytes()
            for at in (*range(0, len(whole), 23), len(whole) - 1):
                path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
                found = two.restore(tmp_path)
                with pytest.raises(tr.OpError, match=f"'{tensor['name']}', shard .*{path.name}: .*altered"):
                    found[tensor["name"]].token.result()
                assert_same(two, found["sound"], GRID)
            path.write_bytes(whole)


def test_no_checkpoint_is_a_file_not_found(two, tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=f"no checkpoint in {folder}") as caught:
            two.restore(folder)
        assert isinstance(caught.value, tr.UsageError)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"version": 1', '"version": "1"', "damaged"),
        ("]}\n", "", "damaged"),
        ('"file": "', '"file": "../', "file name"),
        ('"file": "', '"file": "/', "file name"),
        ('"axis": 0', '"axis": 2', "shapes"),
        ('"axis": 0', '"axis": -2', "damaged"),
        ("[7, 3]", "[8, 3]", "shapes"),
        ('"name": "dense"', '"name": "split"', "repeated"),
        ('"float64"', '"object"', "damaged"),
        ('"block_size": 4194304', '"block_size": 0', "damaged"),
        ('"block_size": 4194304', '"block_size": 8', "damaged"),
        ('"float64"', '"int64"', "does not hold the int64"),
    ],
)
def test_a_manifest_that_is_newer_or_damaged_is_refused(two, tmp_path, old, new, cause):
    two.save(tmp_path, state(two, 1)).result()
    path = tmp_path / manifest.NAME
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(tr.Error, match=cause) as caught:
        step_of(two, two.restore(tmp_path))
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_reader_ignores_fields_that_it_does_not_know(two, tmp_path):
    two.save(tmp_path, state(two, 1)).result()
    (tmp_path / manifest.NAME).write_text(json.dumps(record(tmp_path)).replace("{", '{"note": 1, '))
    assert step_of(two, two.restore(tmp_path)) == 1


def test_a_mistake_in_a_save_raises_at_the_call_and_writes_nothing(two, tmp_path):
    x, ended = two.zeros(2), two.zeros(2)
    two.destroy_dn_tensor(ended)
    (tmp_path / "file").touch()
    for path, tensors, cause in [
        (tmp_path / "a", x, "expected a dict"),
        (tmp_path / "a", {1: x}, "a name must be a str"),
        (tmp_path / "a", {"step": 3}, "'step' must be a DenseTensor"),
        (tmp_path / "a", {"x": x, "ended": ended}, "was ended"),
        (tmp_path / "file", {"x": x}, "is a folder"),
        ("s3://bucket/a", {"x": x}, "path of a folder"),
        ("a\ud800", {"x": x}, "is not a path"),
        (None, {"x": x}, "path of a folder"),
    ]:
        with pytest.raises(tr.UsageError, match=re.escape(cause)):
            two.save(path, tensors)
    assert os.listdir(tmp_path) == ["file"]
