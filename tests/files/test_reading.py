import ctypes
import os
import shutil
import sys

import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from safetensors.numpy import save_file

import tensorrelay as tr
from tensorrelay.jobs._inputs import Input
from tensorrelay.jobs._sources import open_corpus, open_queries
from tests.support import s3

DATA = np.arange(23 * 6, dtype=np.float32).reshape(23, 6)
LISTS = pa.FixedSizeListArray.from_arrays(DATA.reshape(-1), 6)


def assert_holds(ex, x, array):
    np.testing.assert_array_equal(ex.read(x).result(), array, strict=True)


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=5)


def write_all():
    """Gives the sources, each of which is DATA."""
    zarr.create_array("a.zarr", data=DATA, chunks=(5, 4), shards=(10, 8))
    zarr.open_group("g.zarr", zarr_format=2).create_array("in/x", data=DATA.astype(">f4"), chunks=(9, 4))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("in/x", data=DATA, chunks=(5, 4), compression="gzip")
        file["big"] = DATA.astype(">f4")
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(DATA)
    parquet("a.parquet", id=np.arange(23), fixed=LISTS, plain=[*DATA], tensor=tensor)
    parquet("wide.parquet", **dict(zip("abcdef", DATA.T, strict=True)))
    os.mkdir("parts")
    open("parts/_SUCCESS", "x").close()
    np.save("parts/part-2.npy", DATA[:3])
    parquet("parts/part-9.parquet", x=LISTS[3:14])
    np.save("parts/part-10.npy", DATA[14:14])
    save_file({"x": DATA[14:]}, "parts/part-11.safetensors")
    np.savez_compressed("a.npz", x=DATA, y=DATA[0])
    np.c_[np.full(23, 6, np.int32).view(np.float32), DATA].tofile("a.fvecs")
    np.r_[np.int32(DATA.shape).view(np.float32), DATA.reshape(-1)].tofile("a.fbin")
    return [
        *("a.zarr", "g.zarr:in/x", "a.h5:in/x", "a.h5:big", "a.npz:x", "a.fvecs", "a.fbin"),
        *("a.parquet:fixed", "a.parquet:plain", "a.parquet:tensor", "wide.parquet", "parts", "parts/part-*"),
    ]


def test_every_source_gives_numpys_values_where_chunks_and_shards_do_not_line_up(each):
    for source in write_all():
        for x in each.shard(source), each.shard(source, 1), tr.numpy.load(source):
            assert_holds(each, x, DATA)
    assert_holds(each, each.shard("a.parquet:id"), np.arange(23))
    assert_holds(each, each.shard("a.parquet:fixed,id"), np.c_[DATA, np.arange(23)])
    assert_holds(each, each.shard(["parts/part-11.safetensors", "a.zarr"]), np.r_[DATA[14:], DATA])


def test_an_s3_address_reads_as_a_path_does(two, tmp_path, monkeypatch):
    os.mkdir("bucket")
    monkeypatch.chdir("bucket")
    with s3.serving(tmp_path, monkeypatch):
        for source in write_all():
            assert_holds(two, two.shard(f"s3://bucket/{source}"), DATA)
        with pytest.raises(tr.UsageError, match=r"s3://bucket/none\.npy: .*No such file"):
            two.shard("s3://bucket/none.npy")


def test_an_open_array_gives_the_values_that_it_has_at_the_call(two):
    with h5py.File("a.h5", "w") as file, h5py.File("memory", "w", "core", backing_store=False) as memory:
        arrays = [root.create_dataset("x", data=DATA) for root in (file, memory)]
        arrays += [zarr.create_array(store, data=DATA, chunks=(5, 4)) for store in ("a.zarr", {})]
        loaded = [load(array) for array in arrays for load in (two.shard, tr.numpy.asarray)]
        for array in arrays:
            array[...] = 0
    for x in loaded:
        assert_holds(two, x, DATA)


def test_an_archive_loads_as_a_mapping_by_name(two):
    np.savez("a.npz", x=DATA, y=DATA[0])
    with tr.numpy.load("a.npz") as archive:
        assert (archive.files, "z" in archive, archive.get("z")) == (["x", "y"], False, None)
        assert_holds(two, archive["y"], DATA[0])


def test_what_makes_no_one_array_is_refused_by_name(two, monkeypatch):
    write_all()
    np.save("double.npy", DATA.astype(float))
    np.save("narrow.npy", DATA[:, :2])
    parquet("swapped.parquet", **dict(zip("bacdef", DATA.T, strict=True)))
    parquet("text.parquet", text=["a"])
    os.truncate("a.fvecs", 100)
    for source, cause in [
        (["a.zarr", "double.npy"], r"a\.zarr is float32 \(23, 6\) and double\.npy is float64"),
        (["a.zarr", "narrow.npy"], r"narrow\.npy is float32 \(23, 2\)"),
        (["wide.parquet", "swapped.parquet"], r"swapped\.parquet has b, a"),
        ("a.parquet", r"pick one as a\.parquet:NAME"),
        ("a.parquet:fixd", "Did you mean 'fixed'"),
        ("text.parquet", "column 'text' holds string"),
        ("a.h5", "from big, in/x"),
        ("a.fvecs", "truncated"),
        ("none-*.npy", "none matches"),
    ]:
        with pytest.raises(tr.UsageError, match=cause):
            two.shard(source)
    for module, source, extra in [
        ("zarr", "a.zarr", "zarr"),
        ("h5py", "a.h5", "hdf5"),
        ("pyarrow.parquet", "a.parquet", "parquet"),
        ("fsspec", "memory://a.npy", "remote"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(tr.UsageError, match=rf"pip install '\.\[{extra}\]'"):
            two.shard(source)


def test_a_bad_row_or_a_missing_store_fails_the_tensor_and_is_never_filled_in(two):
    parquet("a.parquet", ragged=[[1], [2], [3, 4], []], ints=[1, 2, 3, None], floats=[1, 2, 3.0, None])
    assert_holds(two, two.shard("a.parquet:floats"), np.array([1, 2, 3, np.nan]))
    for name, cause in {"ragged": r"row 2 .* shape \(1,\)", "ints": "row 3 of column 'ints' is null"}.items():
        with pytest.raises(tr.OpError, match=cause):
            two.read(two.shard(f"a.parquet:{name}")).result()
    zarr.create_array("a.zarr", data=DATA)
    x = two.shard("a.zarr")
    shutil.rmtree("a.zarr")
    with pytest.raises(tr.OpError, match="Every node must see"):
        two.read(x).result()


def test_dlpack_gives_any_dtype_and_bfloat16_too(two):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    class Foreign:
        def __init__(self, array):
            self.array, self.__dlpack_device__ = array, array.__dlpack_device__

        def __dlpack__(self, **_):
            if self.array.dtype != ml_dtypes.bfloat16:
                return self.array.__dlpack__()
            capsule = self.array.view(np.uint16).__dlpack__()
            ctypes.c_uint8.from_address(pointer(capsule, b"dltensor") + 20).value = 4  # kDLBfloat
            return capsule

    for array in DATA.T, DATA.astype(ml_dtypes.bfloat16):
        for load in two.shard, tr.numpy.from_dlpack, tr.numpy.load:
            assert_holds(two, load(Foreign(array)), array)


def test_refs_and_a_datasets_blocks_reach_real_workers_and_not_the_driver(cluster, cpu_ex, monkeypatch):
    tables = [cluster.put(pa.table({"x": rows})) for rows in (LISTS[:4], LISTS[4:4], LISTS[4:])]
    # Starting Ray Data would take longer than all of these tests, and a Dataset is asked only for its blocks.
    dataset = type("Dataset", (), {"__module__": "ray.data.dataset", "to_arrow_refs": lambda _: tables})()
    refs, get = [cluster.put(rows) for rows in np.split(DATA, [3, 17])], cluster.get

    def watched(ref, **options):
        assert ref not in (*refs, *tables)
        return get(ref, **options)

    monkeypatch.setattr(cluster, "get", watched)
    for source in refs, dataset:
        assert_holds(cpu_ex, cpu_ex.shard(source), DATA)
    assert_holds(cpu_ex, cpu_ex.shard(refs, 1), DATA)
    with pytest.raises(tr.UsageError, match=r"block 1 of the list is float32 \(6, 23\)"):
        cpu_ex.shard([refs[0], cluster.put(DATA.T)])


def test_the_jobs_take_every_source_and_search_its_own_fields_too(two):
    def rows(vectors, start=0):
        return np.concatenate([*vectors.pieces(start, vectors.rows)])

    stored = write_all()
    for source in stored:
        assert_holds(two, Input(source, "data").shard(two), DATA)
    assert (
        Input("parts", "data").digest()
        == Input("a.zarr", "data").digest()
        != Input("a.parquet:id", "data").digest()
    )
    small = DATA.astype(np.uint8)
    np.c_[np.full((23, 1), 6, np.int32).view(np.uint8), small].tofile("a.bvecs")
    np.r_[np.int32(DATA.shape).view(np.uint8), small.reshape(-1)].tofile("a.u8bin")
    np.savetxt("a.csv", DATA, delimiter=",")
    with h5py.File("ann.hdf5", "w") as file:
        file["train"], file["test"], file["neighbors"] = DATA, DATA[:2], [[0], [1]]
    for source in *stored, "a.bvecs", "a.u8bin", "a.csv", "ann.hdf5", small:
        np.testing.assert_array_equal(rows(open_corpus(source), 7), DATA[7:])
    np.testing.assert_array_equal(rows(open_queries("ann.hdf5", open_corpus(DATA))), DATA[:2])
    assert rows(open_corpus(np.int32([[2**24 + 1]]))).item() == 2**24 + 1


def test_a_glob_takes_each_part_once_and_skips_markers_and_empty_parts(two):
    os.makedirs("parts/rest")
    parquet("parts/_metadata", x=LISTS)
    parquet("parts/0.parquet", x=LISTS[:3])
    parquet("parts/1.parquet", x=pa.nulls(0))
    parquet("parts/rest/2.parquet", x=LISTS[3:])
    for pattern in "parts/*", "parts/**", "parts/**/*", "parts/_m*":
        assert_holds(two, two.shard(pattern), DATA)
