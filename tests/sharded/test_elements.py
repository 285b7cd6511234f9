"""An integer on every axis gives the element's value, as in NumPy. With `...` it gives a view."""

import numpy as np
import pytest

import tensorrelay as tr

HOST = np.array([2.0, 4, 6, 8])


@pytest.fixture(params=["dense", "split", "replicated"])
def place(request, many):
    return {"dense": many.create_dn_tensor, "split": many.shard, "replicated": many.replicate}[request.param]


def swap(x):
    x[0], x[3] = x[3], x[0]


def swap_in_a_matrix(x):
    m = x.reshape(2, 2) if isinstance(x, np.ndarray) or getattr(x, "axis", None) is None else x[:, None]
    m[0, 0], m[-1, -1] = m[-1, -1], m[0, 0]


def keep_while_overwritten(x):
    first, *_, last = x
    x[...] = 0
    x[1], x[2] = last, first


def change_a_copy(x):
    t = x[0]
    t += 10
    x[1] = t


def accumulate(x):
    total = x[0]
    history = [total]
    for step in range(3):
        total += step + 1
        history.append(total)
    for at, value in enumerate(history):
        x[at] = value


def accumulate_from_zero(x):
    total, history = 0.0, []
    for step in range(4):
        total += -x[0] * step
        history.append(total)
    for at, value in enumerate(history):
        x[at] = value


def update_in_place(x):
    x[1] += 1
    x[np.int64(2)] *= 3
    x[np.array(3)] -= 0.5


def write_through_a_view(x):
    view = x[0, ...]
    view += 10
    x[1] = view
    x[0] = 1
    x[2] = view


def write_through_a_squeeze(x):
    np.squeeze(x[1:2])[...] = 7


@pytest.mark.parametrize(
    "program",
    [
        swap,
        swap_in_a_matrix,
        keep_while_overwritten,
        change_a_copy,
        accumulate,
        accumulate_from_zero,
        update_in_place,
        write_through_a_view,
        write_through_a_squeeze,
    ],
)
def test_a_program_of_elements_gives_numpys_result(place, program):
    x, expected = place(HOST), HOST.copy()
    program(x)
    program(expected)
    np.testing.assert_array_equal(np.asarray(x), expected)


def test_a_pivot_keeps_its_value_while_its_row_is_divided(ex):
    for x in ex.create_dn_tensor(HOST), ex.replicate(HOST):
        pivot = x[0]
        x[:2] /= pivot
        x[2:] /= pivot
        assert np.asarray(x).tolist() == [1, 2, 3, 4]


def test_an_element_that_is_read_after_a_write_to_its_tensor_has_the_old_value(place):
    x, kept = place(HOST), place(HOST) * 2
    first = x[0]
    assert float(first) == 2
    x[...] = kept
    assert (float(first), float(x[0]), float(place(HOST)[1])) == (2, 4, 4)


def test_an_element_serves_as_an_index_and_as_an_operand_in_place(many, place):
    x, total = place(HOST), many.replicate(1.0)
    total += many.replicate(HOST)[1]
    total[...] = total * 2
    assert [float(many.shard(HOST)[many.replicate([0, 2])[1]]), float(total), int(x[1].astype("int8"))] == [
        6,
        10,
        4,
    ]


def test_an_integer_element_takes_a_fraction_as_numpys_does(place):
    x = place([1, 2])
    x[1] += 1.75
    assert np.asarray(x).tolist() == [1, 3]


WRITES = {
    "memset": lambda ex, x: ex.memset(x[3], 0),
    "memcpy": lambda ex, x: ex.memcpy(x[3], np.array(0.0)),
    "assignment": lambda ex, x: x[3].__setitem__(..., 0),
    "assignment of a tensor": lambda ex, x: x[3].__setitem__(..., x[3] * 2),
    "a view of it": lambda ex, x: x[3][None].__iadd__(1),
    "out": lambda ex, x: np.negative(x[3], out=x[3]),
    "by a tensor index": lambda ex, x: ex.memset(x[x.argmax()], 0),
    "matmul": lambda ex, x: ex.matmul(x, x, x[3]),
    "recover": lambda ex, x: ex.recover(x[3]),
}
DENSE_WRITES = {
    "tensor_op": lambda ex, x: ex.tensor_op("add", x[0], x[1], x[3]),
    "call": lambda ex, x: ex.call(print, x[3], writes=[x[3]]),
    "collective": lambda ex, x: ex.all_reduce([x[3]]),
}


@pytest.mark.parametrize("name", WRITES)
def test_an_element_is_no_destination(many, place, name):
    x = place(HOST)
    with pytest.raises(tr.UsageError, match=r"x\[3, \.\.\.\]"):
        WRITES[name](many, x)
    np.testing.assert_array_equal(np.asarray(x), HOST)


@pytest.mark.parametrize("name", DENSE_WRITES)
def test_nor_is_it_one_for_the_ops_of_one_worker(many, name):
    with pytest.raises(tr.UsageError, match=r"x\[3, \.\.\.\]"):
        DENSE_WRITES[name](many, many.create_dn_tensor(HOST))


def test_elements_are_taken_afresh_in_each_iteration_of_a_replay(many, place):
    x = place(HOST)
    before = x[0]
    with many.capture() as graph:
        x[0], x[1], x[3] = x[1], x[3], x[0]
    graph.replay(times=2)
    assert (np.asarray(x).tolist(), float(before)) == ([8, 2, 6, 4], 2)
