"""The table on each back end. Pieces are cut tiny here, so that small tensors cross many of their edges."""

import math
import tracemalloc
from functools import partial

import numpy as np
import pytest

from tensorrelay_workers.backends.cuda import indexing
from tensorrelay_workers.backends.library import on_cupy, ordering
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tests.support import device
from tests.support.cuda.rig import DEVICES
from tests.support.device import assert_same_bits, sample


@pytest.fixture(params=[5, 16])
def cut(backend, request, monkeypatch):
    monkeypatch.setattr(backend._library, "piece_size", request.param)
    return backend


def run(backend, function, uses, scalars=(), **params):
    """`uses` are (role, view, access). A role may come twice."""
    tensors = {Role(role): (view, access) for role, view, access in uses}
    device.run(backend, "library", tensors, scalars, function=function, **params)


class Role(str):
    """Distinct as a dict's key, and equal to its name anywhere else."""

    def __hash__(self):
        return id(self)


def picks(size, shape, seed=0):
    return np.random.default_rng(seed).integers(-size, size, shape)


@pytest.mark.parametrize("shape", [(7,), (3, 4, 5), (2, 40), (1, 1), (4, 0, 3)])
def test_pieces_cover_a_shape_once_in_c_order_within_their_size(cut, shape):
    whole, library = np.arange(math.prod(shape)).reshape(shape), cut._library
    parts = [whole[piece].ravel().tolist() for piece in library.pieces(shape)]
    assert [each for part in parts for each in part] == list(range(whole.size))
    assert all(0 < len(part) <= library.piece_size for part in parts)


@pytest.mark.parametrize("count", [1, 2])
def test_gather_and_scatter_agree_with_numpy_across_pieces_and_the_last_duplicate_wins(cut, count):
    x = sample("float8_e4m3fn", (2, 3, 4, 3))[:, ::-1]
    indices = [picks(3, (3, 5)).astype("int8")[::-1], np.broadcast_to(picks(4, 5, 1), (3, 5))][:count]
    key, uses = (slice(None), *indices), [("index", index, READ) for index in indices]
    out = np.zeros(x[key].shape, x.dtype)
    run(cut, "gather", [("x", x, READ), ("out", out, WRITE), *uses], axis=1, labels=(1, 2)[:count])
    assert_same_bits(out, x[key])

    values, expected = sample("float8_e4m3fn", out.shape, 2), x.copy()
    for at in np.ndindex(3, 5):
        expected[:, *(index[at] for index in indices)] = values[:, *at]
    uses = [("x", x, READ | WRITE), ("values", values, READ), *uses]
    run(cut, "scatter", uses, axis=1, labels=(1, 2)[:count])
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[::-1, :, ::2], np.s_[:, :, 0, 0]], ids=str)
def test_scatter_add_adds_every_duplicate_whatever_the_strides(cut, dtype, view):
    x, index = picks(99, (2, 4, 3, 2)).astype(dtype)[view], picks(4, 9)
    values, expected = picks(99, x[:, index].shape, 1).astype(dtype), x.copy()
    np.add.at(expected, (slice(None), index), values)
    uses = [("x", x, READ | WRITE), ("values", values, READ), ("index", index, READ)]
    run(cut, "scatter_add", uses, axis=1, labels=(1,))
    assert_same_bits(x, expected)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_running_sums_and_lines_carry_across_pieces(cut, axis):
    x = picks(100, (7, 3, 6)).astype("int8").T
    expected = np.cumulative_sum(x, axis=axis, include_initial=True)
    out = np.ones_like(expected, order="C")
    run(cut, "scan", [("x", x, READ), ("out", out, WRITE)], op="add", axis=axis)
    assert_same_bits(out, expected)

    index, out = picks(3, x.shape), np.zeros(x.shape, "int8")
    uses = [("x", x, READ), ("out", out, WRITE), ("index", index, READ)]
    run(cut, "take_along", uses, axis=axis, labels=(axis,))
    assert_same_bits(out, np.take_along_axis(x, index, axis))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_running_sums_of_contiguous_tensors_have_numpys_bits_with_and_without_a_carry(backend, dtype, axis):
    x = sample(dtype, (7, 3, 18))
    x.flat[0] = -0.0
    expected, out = np.cumsum(x, axis, dtype), np.ones_like(x)
    run(backend, "scan", [("x", x, READ), ("out", out, WRITE)], op="add", axis=axis)
    assert_same_bits(out, expected)
    carry, rest = (part.copy() for part in np.split(x, [1], axis))
    out = np.ones_like(rest)
    run(
        backend, "scan", [("x", rest, READ), ("out", out, WRITE), ("carry", carry, READ)], op="add", axis=axis
    )
    assert_same_bits(out, np.split(expected, [1], axis)[1])


@pytest.mark.parametrize(("axis", "rank"), [(0, 1), (0, 3), (1, 1), (1, 2)])
def test_a_mask_reads_and_writes_across_pieces(cut, axis, rank):
    x = sample("float8_e4m3fn", (7, 4, 3))[::-1].T
    mask = picks(9, x.shape[axis : axis + rank]) >= -3
    key = (*[slice(None)] * axis, mask)
    out, flat = np.zeros(x[key].shape, x.dtype), np.zeros(mask.sum(), "int64")
    run(cut, "mask_read", [("x", x, READ), ("mask", mask, READ), ("out", out, WRITE)], axis=axis)
    run(cut, "positions", [("mask", mask, READ), ("out", flat, WRITE)], (10,))
    assert_same_bits(out, x[key])
    assert_same_bits(flat, np.flatnonzero(mask) + 10)

    values, expected = sample("float8_e4m3fn", out.shape, 1), x.copy()
    expected[key] = values
    run(
        cut, "mask_write", [("values", values, READ), ("mask", mask, READ), ("x", x, READ | WRITE)], axis=axis
    )
    assert_same_bits(x, expected)


@pytest.mark.parametrize("op", ["multiply", "maximum"])
def test_other_scans_carry_across_pieces(cut, op):
    x, out = picks(9, (2, 19)) | 1, np.zeros((2, 19), "int64")
    run(cut, "scan", [("x", x, READ), ("out", out, WRITE)], op=op, axis=1)
    assert_same_bits(out, getattr(np, op).accumulate(x, 1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_keeps_the_order_of_zeros_and_of_nans_to_the_bit(backend, dtype, descending):
    pool = np.array([0.0, -0.0, np.nan, -np.nan, 1, -1, np.inf, -np.inf, 448, -448]).astype(DTYPES[dtype])
    x = pool[picks(10, (3, 300))]
    wide = x.astype("float64")
    ranks = np.searchsorted(np.unique(wide), wide)
    expected = np.argsort(-ranks if descending else ranks, stable=True)
    out, order, bits = np.zeros_like(x), np.zeros_like(expected), f"u{x.itemsize}"
    run(backend, "sort", [("x", x, READ), ("out", out, WRITE)], dtype=dtype, descending=descending)
    uses = [("x", x, READ), ("out", order, WRITE)]
    run(backend, "argsort", uses, dtype=dtype, descending=descending, stable=True)
    assert_same_bits(order, expected)
    assert_same_bits(out.view(bits), np.take_along_axis(x.view(bits), expected, -1))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int8"])
def test_a_long_sort_on_the_cpu_needs_about_two_copies_and_no_more_than_it_reserves(
    backend, dtype, monkeypatch
):
    x, reserved = np.zeros(1 << 20, dtype), []
    monkeypatch.setattr(backend._library, "require_room", reserved.append)
    bits, out = x.view(f"u{x.itemsize}"), np.ones(len(x), f"u{x.itemsize}")
    tracemalloc.start()
    ordering.sort(backend._library, bits, out, dtype=dtype, descending=True)
    taken = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not out.any()
    assert taken - 20_000 < reserved[0] <= 2.5 * x.nbytes


def test_the_temporaries_of_a_long_sort_count_against_the_limit(cut, monkeypatch):
    x, out = sample("float32", 1000), np.zeros(1000, "int64")
    monkeypatch.setattr(cut, "memory_limit", cut.used + x.nbytes + 2 * out.nbytes)
    with pytest.raises(OutOfMemoryError, match="memory_limit"):
        run(
            cut,
            "argsort",
            [("x", x, READ), ("out", out, WRITE)],
            dtype="float32",
            descending=False,
            stable=True,
        )


def test_gathering_from_a_tensor_of_over_32_bits_of_elements_takes_no_copy_of_it(backend):
    values, index = np.arange(3, dtype="uint8"), np.array([2**33 - 1, -5])
    x, out = np.broadcast_to(values[:, None], (3, 2**33)), np.zeros((3, 2), "uint8")
    run(backend, "gather", [("x", x, READ), ("out", out, WRITE), ("index", index, READ)], axis=1, labels=(1,))
    assert out.tolist() == [[0, 0], [1, 1], [2, 2]]


def test_a_gpu_refuses_a_sort_that_cupy_counts_in_32_bits(backend, monkeypatch):
    monkeypatch.setattr(on_cupy, "LONGEST", 3)
    x, out = np.arange(4, dtype="int32"), np.zeros(4, "int32")
    sort = partial(
        run, backend, "sort", [("x", x, READ), ("out", out, WRITE)], dtype="int32", descending=True
    )
    if backend.name == "cuda":
        with pytest.raises(ValueError, match="at most 3 positions at once, got 4"):
            sort()
    else:
        sort()
    assert out.tolist() == ([0] * 4 if backend.name == "cuda" else [3, 2, 1, 0])


def test_a_scatter_reaches_positions_past_32_bits(backend):
    hosts = np.zeros(1, "int32"), np.array([4, 5], "int32"), np.array([2**33 - 1, -1])
    blocks, (cell, values, index) = [backend.allocate(16) for _ in hosts], [*map(device.layout_of, hosts)]
    for block, layout, host in zip(blocks, (cell, values, index), hosts, strict=True):
        backend.upload(block, layout, host)
    x = Operand("x", READ | WRITE, 0, cell.broadcast_to((2**33,)))
    operands = x, Operand("values", READ, 1, values), Operand("index", READ, 2, index)
    for function, expected in ("scatter", 5), ("scatter_add", 14):
        params = {"function": function, "axis": 0, "labels": (0,)}
        device.bind(backend, Signature("library", operands, params))(blocks, ())
        found = backend.download(blocks[0], cell)
        backend.fence()()
        assert found[0] == expected
    for block in blocks:
        backend.free(block)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "width"), [("uint8", 48), ("float32", 6), ("int16", 3)])
def test_rows_move_whole_in_wide_units_and_the_last_duplicate_wins_across_batches(
    backend, monkeypatch, dtype, width, axis
):
    monkeypatch.setattr(indexing, "BATCH_PICKS", 16)
    x = sample(dtype, (7, 7, width))
    for index in picks(7, 50).astype("int16"), picks(7, 50).astype("uint32") % 7:
        out, uses = np.zeros_like(x.take(index, axis), order="C"), [("index", index, READ)]
        run(backend, "gather", [("x", x, READ), ("out", out, WRITE), *uses], axis=axis, labels=(None,))
        assert_same_bits(out, x.take(index, axis))
        values, expected = sample(dtype, out.shape, 1), x.copy()
        expected[(slice(None),) * axis + (index,)] = values
        run(
            backend,
            "scatter",
            [("x", x, READ | WRITE), ("values", values, READ), *uses],
            axis=axis,
            labels=(None,),
        )
        assert_same_bits(x, expected)


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
@pytest.mark.parametrize("function", ["gather", "scatter", "scatter_add"])
def test_a_gpu_skips_a_trusted_index_that_an_aborted_transfer_has_garbled(backend, function):
    x, rows, index = np.array([0, 0, 7], "int32"), np.array([1, 7, 3], "int32"), np.array([1 << 40, 1, -4])
    uses = [("x", x, READ | WRITE), ("rows", rows, READ | WRITE), ("index", index, READ)]
    run(backend, function, uses, axis=0, labels=(None,))
    moved = 0 if function == "gather" else 7
    assert (x.tolist(), rows.tolist()) == ([0, moved, 7], [1, moved, 3])


@pytest.mark.parametrize("shape", [(8, 5), (2, 1, 2)])
def test_one_pick_gathers_all_that_lies_before_and_behind_it(backend, shape):
    x = np.asfortranarray(sample("float32", shape)) if len(shape) == 2 else sample("float32", shape)
    out, index = np.zeros_like(x[:, :1]), np.array([-1])
    run(
        backend,
        "gather",
        [("x", x, READ), ("out", out, WRITE), ("index", index, READ)],
        axis=1,
        labels=(None,),
    )
    assert_same_bits(out, x[:, index])
