import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tensorrelay as tr
from tensorrelay_workers.protocol.dtypes import DTYPES, INTEGERS, REALS
from tests.support.twins import FULL, check, dtypes, examples, shapes, twins


def within(size):
    def values(dtype, shape, seed):
        low = 0 if dtype[0] == "u" else -size
        return np.array(np.random.default_rng(seed).integers(low, max(size, 1), shape), dtype)

    return values


def small(dtype, shape, seed):
    return np.array(np.random.default_rng(seed).integers(0, 4, shape)).astype(DTYPES[dtype])


def index_pair(data, ex, size, shape):
    """An index as the tensor gets it, and as NumPy does."""
    assume(size or 0 in shape)
    tensor, host = twins(data, ex, data.draw(st.sampled_from(INTEGERS)), shape, values=within(size))
    listed = [host.tolist()] if host.ndim == 1 else []
    return data.draw(st.sampled_from([tensor, tensor, *([host] if shape else []), *listed])), host.astype(int)


def key_pair(data, ex, shape):
    common, pairs = data.draw(shapes(0, 2)), []
    chosen = data.draw(st.integers(0, len(shape) - 1))
    for axis, size in enumerate(shape):
        kind = "array" if axis == chosen else data.draw(st.sampled_from(["array", "slice", "int"]))
        if kind == "array":
            part = common if axis == chosen else common[data.draw(st.integers(0, len(common))) :]
            pairs.append(index_pair(data, ex, size, part))
        else:
            item = data.draw(st.integers(-size, size - 1) if kind == "int" and size else st.slices(size))
            pairs.append((item, item))
    for extra in data.draw(st.sets(st.sampled_from([None, ...]))):
        pairs.insert(data.draw(st.integers(0, len(pairs))), (extra, extra))
    return tuple(zip(*pairs, strict=True))


@examples(60)
@given(data=st.data(), dtype=dtypes, shape=shapes(1, 4))
def test_a_key_with_arrays_reads_what_numpy_reads(ex, data, dtype, shape):
    x, host = twins(data, ex, dtype, shape)
    key, host_key = key_pair(data, ex, shape)
    check(ex, x[key], host[host_key])


@examples(60)
@given(data=st.data(), dtype=dtypes, shape=shapes(1, 4))
def test_assignment_through_arrays_broadcasts_and_the_last_duplicate_wins(ex, data, dtype, shape):
    x, host = twins(data, ex, dtype, shape, writable=True)
    key, host_key = key_pair(data, ex, shape)
    places = np.asarray(np.arange(host.size).reshape(shape)[host_key])
    value, host_value = twins(data, ex, dtype, places.shape[data.draw(st.integers(0, places.ndim)) :])
    x[key] = data.draw(st.sampled_from([value, host_value]))
    for place, element in zip(places.flat, np.broadcast_to(host_value, places.shape).flat, strict=True):
        host[np.unravel_index(place, shape)] = element
    check(ex, x, host)


@examples(30)
@given(data=st.data(), dtype=dtypes, shape=shapes())
def test_take_and_take_along_axis_agree_with_numpy(ex, data, dtype, shape):
    x, host = twins(data, ex, dtype, shape)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    index, host_index = index_pair(data, ex, shape[axis], data.draw(shapes(0, 2)))
    check(ex, tr.take(x, index, axis=axis), np.take(host, host_index, axis))
    lines = [data.draw(st.sampled_from([1, 2 if extent == 1 else extent])) for extent in shape]
    lines[axis] = data.draw(st.integers(0, 6))
    index, host_index = index_pair(data, ex, shape[axis], tuple(lines))
    check(ex, tr.take_along_axis(x, index, axis), np.take_along_axis(host, host_index, axis))


def test_with_no_axis_take_counts_through_the_flattened_tensor(ex):
    host = np.arange(12.0).reshape(3, 4)
    x = ex.create_dn_tensor(host)
    check(ex, tr.take(x.T, [[1, -1]]), np.take(host.T, [[1, -1]]))
    check(ex, tr.take(x[1, 2], 0), host[1, 2])
    check(ex, tr.take_along_axis(x, [11, 0], None), [11.0, 0.0])


def test_a_small_index_dtype_reaches_the_end_of_a_long_axis(ex):
    x, index = ex.arange(1000), ex.create_dn_tensor(np.array([-1, 127, -128], "int8"))
    x[index] = [1, 2, 3]
    check(ex, x[[999, 127, 872]], [1, 2, 3])
    check(ex, x[index], [1, 2, 3])


def test_values_and_indices_that_overlap_the_target_are_taken_as_they_were(ex):
    host = np.array([3, 0, 4, 1, 5, 2])
    x = ex.create_dn_tensor(host)
    x[x] = x[::-1]
    host[host.copy()] = host[::-1].copy()
    assert tr.scatter_add(x, x[:4], x[2:]) is x
    np.add.at(host, host[:4].copy(), host[2:].copy())
    check(ex, x, host)


def test_an_assignment_casts_and_a_pending_reader_sees_the_old_values(ex):
    x = ex.arange(4)
    before = x + 1
    x[[0, 2]] = ex.create_dn_tensor([[7.9, -7.9]])
    x[[1]] = 2.5
    check(ex, x, [7, 2, -7, 3])
    check(ex, before, [1, 2, 3, 4])


def test_masks_assign_and_a_host_mask_also_reads(ex):
    host = np.arange(24.0).reshape(2, 3, 4)
    x, mask = ex.create_dn_tensor(host), np.array([[True, False, True], [False, False, True]])
    for key in mask, (..., [True, False, False, True]), (mask, [0, 1, 3]), (1, slice(None), host[0, 0] > 1):
        check(ex, x[key], host[key])
    large = host > 15
    for each, wrap in (x, ex.create_dn_tensor), (host, np.asarray):
        each[wrap(mask)] = [1, 2, 3, 4]
        each[wrap(large)] = -1
        each[0, :, wrap([False, True, True, False])] = [7, 8, 9]
        each[mask, 0] = [5, 6, 7]
    check(ex, x, host)


@examples(25)
@given(
    data=st.data(), dtype=st.sampled_from(["int32", "int64", "uint64", "float32", "float64"]), shape=shapes()
)
def test_scatter_add_is_numpys_add_at(ex, data, dtype, shape):
    x, host = twins(data, ex, dtype, shape, values=small, writable=True)
    axis = data.draw(st.integers(0, len(shape) - 1))
    index, host_index = index_pair(data, ex, shape[axis], data.draw(shapes(0, 2)))
    key = (*[slice(None)] * axis, host_index)
    values, host_values = twins(data, ex, dtype, host[key].shape, values=small)
    np.add.at(host, key, host_values.copy())
    check(ex, tr.scatter_add(x, index, values, axis), host)


def test_scatter_add_sums_float32_values_in_a_float64_target(ex):
    host = np.float32([[2**30, 3], [1, 5], [7, 2**-30]])
    values, expected = ex.create_dn_tensor(host), np.zeros((2, 2))
    np.add.at(expected, [0, 0, -1], host)
    check(ex, tr.scatter_add(ex.zeros((2, 2)), [0, 0, -1], values), expected)
    check(ex, tr.scatter_add(ex.zeros((2, 2)), [0, 0, -1], values.T, axis=1), expected.T)


@pytest.mark.parametrize("dtype", REALS if FULL else ["bool", "int8", "bfloat16"])
def test_scatter_add_wraps_narrow_integers_and_rounds_narrow_floats_once(ex, dtype):
    x = tr.scatter_add(ex.zeros(3, dtype=dtype), [0] * 384 + [-1] * 256, True)
    check(ex, x, np.array([384, 0, 256]).astype(DTYPES[dtype]))


@examples(15)
@given(data=st.data(), dtype=st.sampled_from(INTEGERS), size=st.integers(0, 30))
def test_bincount_agrees_with_numpy(ex, data, dtype, size):
    x, host = twins(data, ex, dtype, (size,), values=small)
    weights, host_weights = twins(
        data, ex, data.draw(st.sampled_from(["int8", "float16"])), (size,), values=small
    )
    check(ex, tr.bincount(x, minlength=6), np.bincount(host.astype(int), minlength=6))
    check(ex, tr.bincount(x, weights, 4), np.bincount(host.astype(int), host_weights, 4).astype(float))


@pytest.mark.parametrize(("dtype", "bad"), [("int64", 5), ("int8", -6), ("uint64", 2**64 - 1)])
def test_a_tensor_index_out_of_range_fails_its_op_before_anything_is_written(ex, dtype, bad):
    host = np.arange(10.0).reshape(2, 5)
    x, index = ex.create_dn_tensor(host), ex.create_dn_tensor(np.array([1, bad], dtype))
    message = f"index {bad} is out of range for axis 1 of size 5"
    for result in x[0, index], x[:0, index], tr.take(x, index, 1), tr.take_along_axis(x, index[None]):
        with pytest.raises(tr.OpError, match=f"(?s){message}.*test_indexing.py"):
            result.token.result()
    with pytest.raises(tr.OpError, match=f"the value {bad} has no bin: minlength is 5"):
        tr.bincount(index, minlength=5).token.result()
    for write in lambda: x.__setitem__(([0, 1], index), 0), lambda: tr.scatter_add(x, index, 1, axis=1):
        write()
        with pytest.raises(tr.OpError, match=message):
            x.token.result()
        ex.recover(x)
        check(ex, x, host)


def test_a_negative_exponent_fails_its_op(ex):
    x = ex.create_dn_tensor(np.array([[0, 3], [-1, 2]], "int8"))
    check(ex, 2 ** x[0, ::-1], np.array([8, 1], "int8"))
    check(ex, 2 ** x[0, 1], np.int8(8))
    with pytest.raises(tr.OpError, match="integers to negative integer powers are not allowed"):
        (2**x).token.result()


MISTAKES = {
    "index 3 is out of range for axis 0 of size 3": lambda x, i: x[[0, 3]],
    "index -5 is out of range for axis 1 of size 4": lambda x, i: x.__setitem__((None, 0, [-5]), 1),
    "index 18446744073709551615 is out": lambda x, i: tr.take(x, np.array([2**64 - 1], "uint64")),
    "index 0 is out of range for axis 0 of size 0": lambda x, i: tr.scatter_add(x[:0], [0], 1),
    "3 indices for a tensor": lambda x, i: x[i, i, i],
    "indices must be integers, got float64": lambda x, i: x[x],
    "indices must be integers, got bool": lambda x, i: tr.take(x, [True]),
    r"\(2,\) and \(3,\) do not broadcast": lambda x, i: x[i, [0, 1, 2]],
    r"the mask is \(2,\), but from axis 1 on, x is \(4,\)": lambda x, i: x[:, [True, False]],
    r"the mask selects \(0,\), and the values \(2,\)": lambda x, i: x.__setitem__(x > 0, [1, 2]),
    r"select \(2, 4\), and the values \(3,\)": lambda x, i: x.__setitem__(i, [1, 2, 3]),
    "got None": lambda x, i: x.__setitem__(i, None),
    "assignment: the target is a broadcast view": lambda x, i: tr.broadcast_to(x, (2, 3, 4)).__setitem__(
        i, 1
    ),
    "scatter_add: x is a broadcast view": lambda x, i: tr.scatter_add(tr.broadcast_to(i, (2, 2)), i, 1),
    "x is int64 and cannot take float64": lambda x, i: tr.scatter_add(i, [0], 0.5),
    r"Copy a tensor with .to\(0\)": lambda x, i: x[i.to(1)],
    "must have as many axes": lambda x, i: tr.take_along_axis(x, i),
    "has no axis 2": lambda x, i: tr.take(x, i, 2),
    "x must be a DenseTensor": lambda x, i: tr.take([1], i),
    "the value -1 has no bin": lambda x, i: tr.bincount(i - 1),
    "vector of integers, got float64": lambda x, i: tr.bincount(x[0], minlength=2),
    r"weights is \(4,\)": lambda x, i: tr.bincount(i, x[0], 2),
    "negative size": lambda x, i: tr.bincount(i, minlength=-1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_at_the_call(cpu_ex, message):
    with pytest.raises(tr.UsageError, match=message):
        MISTAKES[message](cpu_ex.zeros((3, 4)), cpu_ex.arange(2))
