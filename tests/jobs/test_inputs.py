import bz2
import gzip
import os
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr

import tensorrelay as tr
from tensorrelay import jobs
from tensorrelay.jobs import kmeans, solve
from tensorrelay.jobs._inputs import Input, sparse_matrix
from tensorrelay_workers.files import sources, tensors

SMALL = [[2, -1], [-1, 2]]
MTX = b"%%MatrixMarket matrix coordinate real symmetric\n% caf\xe9\n\n2 2 3\n1 1 2\n2 1 -1\n2 2 2\n"


@pytest.fixture
def saved(tmp_path):
    def save(data, name="a.mtx"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def test_a_matrix_market_file_loads_however_it_is_spelled(saved):
    for data in (
        MTX[:-1] + b" ",
        MTX.replace(b"\n", b"\r\n")[:-1],
        b"\xef\xbb\xbf" + MTX,
        MTX.replace(b"1 1 2", b" 1\t1 +.2E1"),
        MTX.replace(b"2 1 -1", b"1 2 -1"),
        gzip.compress(MTX),
        bz2.compress(MTX),
    ):
        assert sparse_matrix(saved(data, os.fsdecode(b"caf\xe9"))).toarray().tolist() == SMALL
    assert sparse_matrix(saved(MTX.replace(b"real", b"integer")[:-1] + b".7")).toarray()[1, 1] == 2.7
    assert sparse_matrix(saved(b"%%MatrixMarket matrix array real general\n0 0\n")).shape == (0, 0)
    mixed = b"%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n2 3\n"
    assert sparse_matrix(saved(mixed)).toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("layout", [np.array, scipy.sparse.coo_array])
def test_what_scipy_writes_is_read_back(tmp_path, layout):
    g = np.random.default_rng(0).integers(-3, 4, (5, 5))
    for matrix, symmetry in (
        (g[:3] * 0.37, "general"),
        (abs(g[:, :1]).astype("uint64"), "general"),
        (g + g.T, "symmetric"),
        (g - g.T, "skew-symmetric"),
    ):
        scipy.io.mmwrite(tmp_path / "a.mtx", layout(matrix), symmetry=symmetry)
        found = sparse_matrix(tmp_path / "a.mtx")
        assert (found.toarray().tolist(), found.nnz) == (matrix.tolist(), np.count_nonzero(matrix))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"2 2 2\n", b"2 2 2.0e", "'2.0e'"),
        (b"-1", b"-1\0", "could not convert"),
        (b"-1", b"2.0D+01", "2.0D"),
        (b"-1", b"2,5", "'2,5'"),
        (b"-1", b"-1 4", "columns"),
        (b"2 1 -1", b"1.5 1 -1", "'1.5'"),
        (b"2 1 -1", b"1 0 -1", r"\(1, 0\) is out of bounds"),
        (b"3\n1 1 2\n2 1 -1", b"3\n1 2 1e-200\n2 1 1e-200", "both triangles"),
        (b"2 2 3", b"2 2 2", "has 3 entries"),
        (b"2 2 3", b"2 3 3", "2 rows and 3 columns"),
        (b"2 2 3", b"2 -2 3", "rows, columns and entries"),
        (b"real", b"complex", "must be real"),
        (b"coordinate real", b"array pattern", "first line"),
    ],
)
def test_a_malformed_matrix_market_file_is_refused(saved, old, new, words):
    with pytest.raises(tr.UsageError, match=f"a.mtx: cannot be read.*{words}"):
        sparse_matrix(saved(MTX.replace(old, new)))


def test_a_matrix_of_any_real_dtype_keeps_its_values(tmp_path):
    for dtype in ">f8", ">f4", "f2", ">i2":
        np.save(tmp_path / "a.npy", np.array(SMALL, dtype))
        for source in tmp_path / "a.npy", np.array(SMALL, dtype):
            assert sparse_matrix(source).toarray().tolist() == SMALL
    values = np.array([200, 200], "uint8")
    for repeated in (
        scipy.sparse.coo_array((values, ([0, 0], [0, 0]))),
        scipy.sparse.csr_matrix((values, [0, 0], [0, 2])),
    ):
        scipy.sparse.save_npz(tmp_path / "a.npz", repeated)
        assert sparse_matrix(repeated).sum() == sparse_matrix(tmp_path / "a.npz").sum() == 400


def test_a_matrix_comes_from_any_stored_array_and_from_an_address(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 8)
    monkeypatch.chdir(tmp_path)
    zarr.save("a.zarr", np.array(SMALL, "int8"))
    with h5py.File("a.h5", "w") as file:
        file["a"], file["b"] = SMALL, [1, 2]
    for at, row in enumerate(SMALL):
        np.save(f"part-{at}.npy", [row])
    saved(gzip.compress(MTX), "a.mtx.gz")
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(SMALL))
    addresses = (f"file://{tmp_path}/{name}" for name in ("a.mtx.gz", "a.npz", "part-*.npy"))
    for source in "a.zarr", zarr.open("a.zarr"), "a.h5:a", ["part-0.npy", "part-1.npy"], *addresses:
        assert sparse_matrix(source).toarray().tolist() == SMALL
    with pytest.raises(tr.UsageError, match=r"is not square.*\(2,\)"):
        sparse_matrix("a.h5:b")


def test_a_sparse_matrix_is_refused_where_an_array_is_wanted():
    with pytest.raises(tr.UsageError, match=r"data: is a sparse matrix.*toarray"):
        Input(scipy.sparse.csr_array(SMALL), "data")


@pytest.mark.parametrize("read", [sources.find, sparse_matrix])
def test_a_damaged_archive_or_an_impossible_path_is_a_usage_error(saved, read):
    for method in zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2, zipfile.ZIP_DEFLATED:
        path = saved(b"", "a.npz")
        with zipfile.ZipFile(path, "w", method) as archive, archive.open("format.npy", "w") as member:
            np.save(member, np.arange(300))
        data = path.read_bytes()
        with pytest.raises(tr.UsageError, match=r"a\.npz"):
            read(saved(data[:45] + b"\xff" * 20 + data[65:], "a.npz"))
    for path in "\ud800.npy", "~\ud800/a.npy", "~\0/a.npy":
        with pytest.raises(tr.UsageError, match=r"\.npy"):
            read(path)


def test_a_tiny_file_that_claims_a_huge_size_is_refused_without_taking_the_memory(saved, monkeypatch):
    monkeypatch.delattr(tr, "Executor")
    start = b"%%MatrixMarket matrix coordinate real symmetric\n200000000 200000000 "
    one, both = saved(start + b"1\n1 1 1\n"), saved(start + b"2\n2 1 1\n2 3 1\n", "b.mtx")
    archive = saved(b"", "a.npz")
    scipy.sparse.save_npz(archive, scipy.sparse.coo_array(([1], ([0], [0])), shape=(200_000_000,) * 2))
    tracemalloc.start()
    try:
        for matrix in one, both, archive:
            with pytest.raises(tr.UsageError, match="200,000,000 rows and only"):
                solve(matrix)
        with pytest.raises(tr.UsageError, match="needs a vector of 2"):
            solve(SMALL, one)
        with pytest.raises(tr.UsageError, match="the centres are"):
            kmeans(SMALL, 2, init=one)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_every_job_refuses_masked_elements_and_takes_a_mask_that_hides_nothing(monkeypatch):
    plain, masked = np.eye(3), np.ma.masked_equal(np.eye(3), 0)
    assert Input(np.ma.array(plain, mask=False), "data").digest() == Input(plain, "data").digest()
    monkeypatch.delattr(tr, "Executor")
    for job in (
        lambda: jobs.kmeans(masked, 2),
        lambda: jobs.kmeans(list(masked), 2),
        lambda: jobs.kmeans(plain, 3, init=masked),
        lambda: jobs.solve(masked),
        lambda: jobs.solve(plain, masked[0]),
        lambda: jobs.heat(masked),
        lambda: jobs.search(masked, plain),
        lambda: jobs.search(plain, masked),
    ):
        with pytest.raises(tr.UsageError, match=r"has masked elements.*filled"):
            job()
