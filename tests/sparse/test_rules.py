"""Bad input, failures and lifetime. None of it depends on the back end."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import tensorrelay as tr
from tests.faults.simulation import run_schedule
from tests.sparse.matrices import FORMATS, arrays, assert_identical, numbers, sampled, tidy, untidy
from tests.support.interpreter import interpreted


@pytest.fixture
def sim():
    with interpreted(0, 2) as (ex, _):
        yield ex


def changed(format, name, change):
    matrix = untidy(format)
    if name in ("row", "col"):  # Their setters would cast.
        matrix.coords = tuple(
            change(a) if name == b else a for a, b in zip(matrix.coords, ("row", "col"), strict=True)
        )
    else:
        setattr(matrix, name, change(getattr(matrix, name)))
    return matrix


def put(at, value):
    def change(array):
        array[at] = value
        return array

    return change


MALFORMED = [
    (changed("coo", "row", put(3, 12)), r"row\[3\] is 12, but must be from 0 to 11"),
    (changed("coo", "col", put(4, -1)), r"col\[4\] is -1"),
    (changed("coo", "col", lambda a: a[1:]), "col must be 40 integers"),
    (changed("coo", "row", lambda a: a.astype("int64") + (1 << 32)), r"row\[0\] is 42949673"),
    (changed("csr", "indices", put(0, 15)), r"indices\[0\] is 15"),
    (changed("csr", "indices", lambda a: a * 1.0), "indices must be 40 integers, got float64"),
    (changed("csr", "indptr", put(5, 0)), r"must not decrease, but indptr\[5\] is 0"),
    (changed("csr", "indptr", put(0, -1)), "from 0 to 40, got -1 to 40"),
    (changed("csr", "indptr", put(-1, 41)), "from 0 to 40, got 0 to 41"),
    (changed("csr", "indptr", lambda a: a[1:]), "indptr must be 13 integers"),
    (changed("csr", "data", lambda a: a[:, None]), "data must be a vector"),
    (changed("csc", "indices", put(7, 12)), r"indices\[7\] is 12"),
    (changed("bsr", "indices", put(7, 5)), "from 0 to 4"),
    (changed("bsr", "data", lambda a: a[:, :, :2]), r"blocks of \(2, 2\) do not tile"),
    (changed("bsr", "data", np.ravel), r"data must be \(blocks, rows, columns\)"),
    (sp.lil_array((2, 2)), r"matrix\.tocsr\(\)"),
    (np.eye(2), r"scipy\.sparse\.csr_array"),
    (sp.coo_array(np.ones(3)), "two dimensions"),
    (tidy(dtype="bool"), "got bool"),
    (tidy(dtype="complex64"), "complex64"),
    (sp.coo_array((1 << 60, 2)), "over the limit"),
]


def test_a_malformed_matrix_is_refused_at_the_call(sim):
    for matrix, message in MALFORMED:
        with pytest.raises(tr.UsageError, match=f"create_sp_mat: .*{message}"):
            sim.create_sp_mat(matrix)
    assert sim.stats().result().live_tensors == 0


def test_a_bad_call_says_what_to_do(sim):
    ex, host = sim, tidy()
    a, integers, ended = (ex.create_sp_mat(each) for each in (host, tidy(dtype="int32"), host))
    ex.destroy_sp_mat(ended)

    def t(*shape, dtype="float64", on=0):
        return ex.create_dn_tensor(shape=shape, dtype=dtype, on=on)

    cases = [
        (lambda: ex.spmv(host, t(15), t(12)), "Upload it with ex.create_sp_mat"),
        (lambda: ex.spmv(a, np.ones(15), t(12)), "Upload it with ex.create_dn_tensor"),
        (lambda: ex.spmv(a, t(12), t(15)), "Did you mean transpose_a=True"),
        (lambda: ex.spmv(a, t(15), t(15)), r"y must be \(12,\), got \(15,\)"),
        (lambda: ex.spmv(a, t(15, 1), t(12, 1)), "use spmm"),
        (lambda: ex.spmv(a, t(15, on=1), t(12)), r"\.to\(0\)"),
        (lambda: ex.spmv(a, t(15), t(12, dtype="int32")), "y is int32, which cannot hold float64"),
        (lambda: ex.spmv(a, t(15), tr.broadcast_to(t(1), (12,))), "spmv: y is a broadcast view"),
        (lambda: ex.spmv(a, t(15), t(12), alpha="2"), "alpha must be a real number"),
        (lambda: ex.spmv(a, t(15), t(12), after=3), "tokens and ObjectRefs"),
        (lambda: ex.spmv(integers, t(15, dtype="int8"), t(12, dtype="int8"), beta=0.5), "whole numbers"),
        (lambda: ex.spmm(a, t(15), t(12)), "use spmv"),
        (lambda: ex.spmm(a, t(3, 15), t(12, 3)), "Did you mean transpose_b=True"),
        (lambda: ex.sddmm(t(12, 2), t(2, 14), a), r"c must be \(12, 14\), got \(12, 15\)"),
        (lambda: ex.sddmm(t(12), t(15), a), "both must be matrices"),
        (lambda: ex.sddmm(t(12, 2), t(2, 15), t(12, 15)), "c must be a SparseMatrix"),
        (lambda: ex.create_sp_mat(host, on=2), "no worker 2"),
        (lambda: ex.destroy_sp_mat(t(1)), "must be a SparseMatrix"),
        (lambda: a @ a, "both operands are sparse"),
        (lambda: a @ t(2, 15, 2), "a vector or a matrix"),
        (lambda: t(12) @ a, "not a dense array. It goes on the left of @"),
        (lambda: ex.shard(a), "not a dense array"),
        (lambda: np.asarray(a), r"ex\.read\(matrix\) gives it back"),
        (lambda: pickle.dumps(a), "does not pickle"),
        (lambda: ended @ t(15), "SparseMatrix.* was ended by destroy_sp_mat"),
        (lambda: ex.read(ended), "was ended by destroy_sp_mat"),
        (lambda: ex.destroy_sp_mat(ended), "was ended by destroy_sp_mat"),
    ]
    for call, message in cases:
        with pytest.raises(tr.UsageError, match=message):
            call()


@pytest.mark.parametrize("format", FORMATS)
def test_host_data_is_taken_as_it_was_at_the_call_and_left_alone(sim, format):
    host = untidy(format)
    a = sim.create_sp_mat(host)
    assert_identical(host, untidy(format))
    for each in arrays(host):
        each[...] = 0
    assert_identical(sim.read(a).result(), untidy(format))


def test_a_poisoned_matrix_is_cleared_by_recover_or_by_a_write_that_does_not_read(sim):
    ex, host, left, right = sim, untidy("coo"), numbers((12, 2)), numbers((2, 15))
    a, u, v = ex.create_sp_mat(host), ex.create_dn_tensor(left), ex.create_dn_tensor(right)
    y = ex.create_dn_tensor(np.zeros(15))

    def poison():
        ex.sddmm(u, v, a, after=ex.call(lambda: 1 / 0))
        for token in (
            a.token,
            ex.read(a),
            ex.spmv(a, u[:, 0], y, transpose_a=True),
            ex.sddmm(u, v, a, beta=1),
        ):
            with pytest.raises(tr.OpError, match="ZeroDivisionError"):
                token.result()

    poison()
    ex.recover(a)
    ex.spmv(a, u[:, 0], y, transpose_a=True)
    np.testing.assert_array_equal(ex.read(y).result(), host.T @ left[:, 0])
    poison()
    ex.sddmm(u, v, a)
    assert_identical(ex.read(a).result(), sampled(host, left @ right))


def test_destroying_or_dropping_a_matrix_frees_it_after_its_last_op(sim):
    ex, host = sim, untidy("csc")
    x, y = ex.create_dn_tensor(numbers(12)), ex.create_dn_tensor(np.zeros(15))
    for end in (ex.destroy_sp_mat, id):
        a = ex.create_sp_mat(host)
        ex.spmv(a, x, y, transpose_a=True)
        end(a)
        if end is id:
            del a
        np.testing.assert_array_equal(ex.read(y).result(), host.T @ numbers(12))
        assert ex.stats().result().live_tensors == 2


def test_a_schedule_of_products_ends_with_scipys_values_or_a_documented_error_and_leaks_nothing():
    outcomes = [each for seed in range(12, 21) for each in run_schedule(seed, 3, "spmv")[1]]
    for ending in ("done", "OpError", "OpCancelledError", "WorkerLostError", "OutOfMemoryError"):
        assert any(" spmv " in each and each.endswith(f"{ending}>") for each in outcomes), ending


def test_an_op_waits_for_its_after_and_a_read_can_be_passed_on(cpu_ex, cluster, gate):
    ex, host, (ref, resolve) = cpu_ex, untidy("bsr"), gate()
    a = ex.create_sp_mat(host, after=ref)
    read, cancelled = ex.read(a), ex.read(a)
    assert cancelled.cancel()
    ex.read(ex.create_dn_tensor(np.ones(2))).result()
    assert not a.token.done()
    resolve()
    assert_identical(cluster.get(read.ref), host)


def test_scipy_is_not_imported_until_it_is_needed_and_its_absence_names_the_extra(sim, monkeypatch):
    program = "import sys, tensorrelay; assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(tr.UsageError, match=r'pip install "\.\[sparse\]"'):
        sim.create_sp_mat(np.eye(2))
