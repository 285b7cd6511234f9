import io
import os
import socket
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorrelay as tr
from tensorrelay_workers.files import arrays, tensors
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.support.interpreter import interpreted
from tests.support.values import awkward

DATA = np.arange(7 * 4 * 5, dtype=np.float32).reshape(7, 4, 5)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def two():
    with interpreted(0, 2) as (ex, _):
        yield ex
        ex.synchronize().result()


def assert_holds(ex, x, array):
    array = array.astype(array.dtype.newbyteorder("="))
    count = len(ex.workers)
    parts = [array] * count if x.axis is None else np.array_split(array, count, x.axis)
    for shard, part in zip(x.shards, parts, strict=True):
        found = ex.read(shard).result()
        assert (found.dtype, found.shape, found.tobytes()) == (part.dtype, part.shape, part.tobytes())


@pytest.mark.parametrize(("chunk", "page"), [(1 << 20, 4096), (200, 4096), (200, 0), (12, 4096)])
def test_each_worker_gets_its_part_of_any_axis_in_any_order(many, monkeypatch, chunk, page):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", chunk)
    monkeypatch.setattr(arrays, "_PAGE", page)
    for name, array in {"c": DATA, "f": DATA.astype(">f8", order="F")}.items():
        np.save(name, array)
        np.savez_compressed(name, x=array)
        for path in (f"{name}.npy", f"{name}.npz"):
            for axis in (0, 1, -1):
                assert_holds(many, many.shard(path, axis), array)
            assert_holds(many, many.replicate(path), array)


def test_a_file_reaches_a_real_worker_on_any_device_in_several_chunks(ex):
    array = np.arange(3_000_000, dtype=np.int32).reshape(1000, 3000)
    for name, stored in {"c.npy": array, "f.npy": array.astype(">i4", order="F")}.items():
        np.save(name, stored)
        for axis in (0, 1):
            assert_holds(ex, ex.shard(name, axis), array)
    assert_holds(ex, ex.shard("c.npy", 1, halo=2), array)


def test_safetensors_hold_every_dtype_and_are_picked_by_name(two):
    stored = {dtype: awkward(dtype, (5, 3)) for dtype in DTYPES if dtype != "complex128"}
    save_file(stored, "all.safetensors")
    save_file({"only": DATA}, "one.safetensors")
    for dtype, array in stored.items():
        assert_holds(two, two.shard(f"all.safetensors:{dtype}", 1), array)
    assert_holds(two, two.shard("one.safetensors"), DATA)


def test_any_header_version_shape_and_spelling_of_a_path_loads(two, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for version, array in {1: DATA[:0], 2: DATA[:1, :, :0], 3: DATA[0, 0]}.items():
        with open(f"{version}.npy", "wb") as stream:
            np.lib.format.write_array(stream, array, version=(version, 0))
        assert_holds(two, two.shard(f"~/{version}.npy"), array)
    np.save("scalar.npy", np.array(2.5, ">f4"))
    np.save("flags.npy", np.uint8([0, 2, 255]).view(bool))
    scalar, flags = two.replicate("scalar.npy"), two.shard(tmp_path / "flags.npy")
    monkeypatch.chdir("/")
    assert_holds(two, scalar, np.array(2.5, np.float32))
    assert_holds(two, flags, np.array([False, True, True]))


@pytest.mark.parametrize(("order", "axis"), [("C", 0), ("C", 1), ("F", 0)])
def test_loading_holds_no_more_than_a_few_chunks(two, monkeypatch, order, axis):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 1 << 16)
    np.save("big.npy", np.ones((1 << 16, 64), np.float32, order=order))
    x = two.shard("big.npy", axis)  # It imports what the next one needs.
    x.token.result()
    tracemalloc.start()
    try:
        two.shard("big.npy", axis).token.result()
        # A large tensor's own memory is mapped, which tracemalloc does not see.
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_only_the_part_is_read_where_rows_are_long():
    class Counting(io.BytesIO):
        count = 0

        def readinto(self, buffer):
            self.count += len(buffer)
            return super().readinto(buffer)

    array = np.arange(40_000.0).reshape(4, -1)
    stream, out = Counting(array.tobytes()), np.empty((4, 100))
    arrays.Header(array.shape, array.dtype, 0).read(stream, (0, 700), out)
    np.testing.assert_array_equal(out, array[:, 700:800])
    assert stream.count == out.nbytes


def test_a_file_that_is_no_tensor_is_refused_at_the_call_by_its_name_and_cause(two, tmp_path):
    np.save("pickled.npy", np.array([{}], object))
    np.save("dates.npy", np.zeros(3, "datetime64[s]"))
    np.save("cut.npy", DATA)
    os.truncate("cut.npy", 300)
    (tmp_path / "text.csv").write_text("1.0,2.0,3.0\n")
    save_file({"a": DATA, "b": DATA}, "two.safetensors")
    for name, cause in {
        "missing.npy": "No such file",
        "pickled.npy": "pickled Python objects",
        "dates.npy": "holds datetime64",
        "cut.npy": "truncated",
        "text.csv": "not a .npy",
        "two.safetensors": "pick one",
    }.items():
        with pytest.raises(tr.UsageError, match=f"shard: {name}: .*{cause}"):
            two.shard(name)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(os.remove, "No such file"), (lambda path: os.utime(path, ns=(0, 0)), "has changed")],
)
def test_a_worker_that_lacks_the_file_fails_the_tensor_once_and_names_its_node(two, change, cause):
    np.save("data.npy", DATA)
    x = two.shard("data.npy")
    change("data.npy")
    with pytest.raises(tr.OpError, match=rf"data\.npy: .*{cause}.*\n.*on node node, on worker 0"):
        two.read(x).result()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("place", [0.1, 0.9])
def test_a_flipped_bit_anywhere_in_an_archived_array_fails_every_shard(two, tmp_path, axis, place):
    np.savez("data.npz", x=np.ones((200, 100)))
    data = bytearray((tmp_path / "data.npz").read_bytes())
    data[int(place * len(data))] ^= 1
    (tmp_path / "data.npz").write_bytes(data)
    for shard in two.shard("data.npz", axis).shards:
        with pytest.raises(tr.OpError, match=r"data\.npz: .*damaged.*CRC"):
            two.read(shard).result()


@pytest.mark.parametrize("is_large", [False, True])
def test_another_machine_may_hold_a_copy_of_the_file_but_not_another_version(two, monkeypatch, is_large):
    def load_after(rewritten, modified):
        array = np.arange(100_000.0)
        np.save("data.npy", array)
        os.utime("data.npy", (0, 1000.5))
        monkeypatch.setattr(socket, "gethostname", lambda: "head")
        x = two.shard("data.npy")
        monkeypatch.setattr(socket, "gethostname", lambda: "other")
        np.save("data.npy", rewritten(array))
        os.utime("data.npy", (0, modified))
        np.testing.assert_array_equal(two.read(x).result(), array)

    if is_large:
        monkeypatch.setattr("tensorrelay_workers.files.locations.COMPARED_BYTES", 1000)
    load_after(np.copy, 1000 if is_large else 2000)
    with pytest.raises(tr.OpError, match="another version"):
        load_after(lambda array: np.where(array == 1000, 0, array), 2000)
    with pytest.raises(tr.OpError, match="another version"):
        load_after(lambda array: array.clip(max=90_000), 1000)
