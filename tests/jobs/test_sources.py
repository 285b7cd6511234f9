import os
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import tensorrelay as tr
from tensorrelay.jobs import _vectors
from tensorrelay.jobs._sources import open_corpus, open_queries
from tests.jobs.reference import normal

DATA = normal(37, 5)

WRITERS = {
    "npy": lambda stream, array: np.save(stream, array),
    "npy version 3": lambda stream, array: np.lib.format.write_array(stream, array, version=(3, 0)),
    "npz": lambda stream, array: np.savez(stream, x=array),
    "compressed npz": lambda stream, array: np.savez_compressed(stream, x=array),
}


@pytest.fixture(autouse=True)
def small_pieces_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(_vectors, "PIECE_ELEMENTS", 20)
    monkeypatch.chdir(tmp_path)


def write(kind, array, name="data"):
    with open(name, "wb") as stream:
        WRITERS[kind](stream, array)
    return name


def read(source, start=0, stop=None):
    vectors = open_corpus(source)
    return np.concatenate(list(vectors.pieces(start, vectors.rows if stop is None else stop)))


def refusal(source):
    with pytest.raises(tr.UsageError) as caught:
        read(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "longdouble"])
@pytest.mark.parametrize("order", "CF")
def test_any_span_of_rows_reads_the_same_in_any_dtype_byte_order_and_memory_order(kind, dtype, order):
    array = DATA.astype(dtype, order=order)
    for start, stop in [(0, 37), (0, 1), (9, 30), (36, 37)]:
        rows = read(write(kind, array), start, stop)
        assert rows.dtype == (np.float32 if array.itemsize <= 4 else np.float64)
        np.testing.assert_array_equal(rows, array[start:stop])


@pytest.mark.parametrize(
    "dtype",
    [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
)
def test_safetensors_and_arrays_hold_any_float(dtype):
    array = DATA.astype(dtype)
    save_file({"a": np.arange(7), "b": array, "c": DATA}, "model.safetensors", metadata={"format": "np"})
    for source in ("model.safetensors:b", array):
        np.testing.assert_array_equal(read(source, 3, 20), array[3:20].astype(np.float64))


@pytest.mark.parametrize("kind", ["npy", "compressed npz"])
@pytest.mark.parametrize("order", "CF")
def test_reading_a_file_holds_one_piece_at_a_time(kind, order, monkeypatch):
    monkeypatch.setattr(_vectors, "PIECE_ELEMENTS", 1 << 14)
    monkeypatch.setattr("tensorrelay_workers.files.tensors.CHUNK_BYTES", 1 << 16)
    array = np.ones((1 << 16, 32), np.float32, order=order)
    write(kind, array)
    tracemalloc.start()
    try:
        assert sum(len(piece) for piece in open_corpus("data").pieces(0, len(array))) == len(array)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("file", ["a:b.npz", "[bold]x[!*].npz", "two words é.NPZ", "trailing:"])
@pytest.mark.parametrize("name", ["x", "dense/kernel:0", "[red]"])
def test_files_and_names_may_hold_colons_and_markup(file, name):
    with open(file, "wb") as stream:
        np.savez(stream, other=DATA + 1, **{name: DATA})
    np.testing.assert_array_equal(read(f"{file}:{name}"), DATA)


def test_a_file_whose_whole_name_exists_wins_over_a_split():
    np.savez("a.npz", x=DATA + 1)
    np.testing.assert_array_equal(read(write("npy", DATA, "a.npz:x")), DATA)


def test_a_relative_path_still_reads_from_another_folder(monkeypatch):
    travelled = pickle.loads(pickle.dumps(open_corpus(write("npy", DATA))))
    monkeypatch.chdir("/")
    np.testing.assert_array_equal(next(travelled.pieces(0, 2)), DATA[:2])


def test_a_choice_among_arrays_is_never_guessed():
    np.savez("two.npz", corpus=DATA, queries=DATA)
    assert "pick one as two.npz:NAME from corpus, queries" in refusal("two.npz")
    assert "Did you mean 'corpus'?" in refusal("two.npz:corpsu")
    assert "It holds corpus, queries" in refusal("two.npz:zzz")
    assert "leave out ':x'" in refusal(write("npy", DATA) + ":x")


@pytest.mark.parametrize("kind", ["npy", "npz"])
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[{}, 1]], object), "pickled"),
        (DATA.astype(bool), "holds bool"),
        (DATA.astype(np.complex64), "holds complex64"),
        (DATA.astype(ml_dtypes.bfloat16), "use .safetensors"),
        (np.zeros((2, 3, 4)), "has shape (2, 3, 4)"),
        (np.zeros(4), "has shape (4,)"),
        (np.zeros(()), "has shape ()"),
        (np.zeros((4, 0)), "has shape (4, 0)"),
        (np.zeros((0, 4)), "no rows"),
    ],
)
def test_an_array_that_is_no_corpus_is_refused_by_its_cause(kind, array, cause):
    assert cause in refusal(write(kind, array))


def test_what_is_no_file_of_arrays_is_refused_by_its_cause(tmp_path):
    (tmp_path / "text.npy").write_text("1.0,2.0,3.0\n")
    (tmp_path / "empty.npy").touch()
    os.mkfifo("pipe")
    zipfile.ZipFile("none.npz", "w").close()
    save_file({"ids": np.ones(4, bool)}, "ids.safetensors")
    assert "missing.npy: cannot be read: No such file" in refusal("missing.npy")
    assert "not a .npy, .npz, .safetensors" in refusal("text.npy")
    assert "is empty" in refusal("empty.npy")
    assert "not a file" in refusal("pipe")
    os.mkdir("folder")
    assert "holds no parts" in refusal("folder")
    assert "holds no arrays" in refusal("none.npz")
    assert "holds bool" in refusal("ids.safetensors")


def contents(kind):
    save_file({"x": DATA}, "data") if kind == "safetensors" else write(kind, DATA)
    with open("data", "rb") as stream:
        return bytearray(stream.read())


@pytest.mark.parametrize("kind", [*WRITERS, "safetensors"])
def test_a_file_cut_anywhere_is_refused_when_it_is_opened(kind, tmp_path):
    whole = contents(kind)
    for length in range(9, len(whole), 7):
        (tmp_path / "data").write_bytes(whole[:length])
        with pytest.raises(tr.UsageError, match="truncated"):
            open_corpus("data")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*WRITERS, "safetensors"])
def test_a_damaged_file_reads_or_is_refused_in_one_line(kind, tmp_path):
    whole = contents(kind)

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(st.integers(-120, 190), st.integers(0, 255))
    def damage(position, byte):
        damaged = whole.copy()
        damaged[position] = byte
        (tmp_path / "data").write_bytes(damaged)
        try:
            read("data")
        except tr.UsageError:
            refusal("data")

    damage()


def test_one_query_may_be_a_1d_array():
    corpus = open_corpus(DATA)
    for source in (DATA[0], write("npy", DATA[0]), DATA[0].tolist()):
        np.testing.assert_array_equal(next(open_queries(source, corpus).pieces(0, 1)), DATA[:1])


def test_queries_of_another_width_are_refused_with_both_widths():
    with pytest.raises(tr.UsageError, match=r"37 dimensions and corpus of 5.*transposed"):
        open_queries(DATA.T, open_corpus(DATA))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_a_query_that_cannot_be_ranked_is_refused_by_its_row(value):
    queries = DATA.astype(np.float64)
    queries[29, 3] = value
    with pytest.raises(tr.UsageError, match="queries: row 29 holds"):
        open_queries(queries, open_corpus(DATA))


def test_arrays_saved_one_after_another_are_refused_rather_than_cut_to_the_first(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        np.save(file, np.ones((2, 3)))
        np.save(file, np.ones((2, 3)))
    with pytest.raises(tr.UsageError, match="several arrays"):
        open_corpus("data")


def test_another_kind_of_zip_archive_is_named_as_that(tmp_path):
    with zipfile.ZipFile(tmp_path / "data", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    with pytest.raises(tr.UsageError, match=r"not a \.npz file"):
        open_corpus("data")


def test_a_flipped_bit_in_an_archive_is_found_before_the_last_piece_of_any_span(tmp_path):
    np.savez("data.npz", x=np.ones((1000, 8)))
    data = bytearray((tmp_path / "data.npz").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "data.npz").write_bytes(data)
    with pytest.raises(tr.UsageError, match=r"damaged.*CRC"):
        next(open_corpus("data.npz").pieces(500, 501))
