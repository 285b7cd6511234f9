"""Dispatch goes through `ex.kernels`."""

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay import KernelPrecision as P
from tensorrelay import KernelTarget as T
from tests.faults.simulation import simulated

X = np.arange(24, dtype=np.float32).reshape(4, 6)
# Each differs from the op that it replaces, so that the result shows which ran.
ADD = "KERNEL mine(const float *x, const float *y, float *out, int n) { EACH(i, n) out[i] = x[i] - y[i]; }"
MATMUL = """KERNEL product(const float *a, const float *b, float *c, long batch, long m, long n, long k) {
    EACH(i, batch * m * n) {
        c[i] = 1;
        for (long j = 0; j < k; j++) c[i] += a[i / n * k + j] * b[(i / (m * n) * k + j) * n + i % n];
    }
}"""
TOPK = """KERNEL ends(const float *x, float *values, long *indices, int rows, int n, int k, int largest) {
    EACH(i, rows * k) { indices[i] = largest ? i % k : n - 1 - i % k; values[i] = x[i / k * n + indices[i]]; }
}"""


def test_a_newer_version_holds_on_every_worker_from_its_place_in_program_order(ex, register):
    def repeat_and_read(x, out, record):
        for _ in range(3):
            ex.tensor_op("add", x, x, out, alpha_1=3)
        first = ex.read(out)
        record.run(ex)
        return first, ex.read(out)

    for worker in 0, 1:
        x, out = (ex.create_dn_tensor(X, on=worker) for _ in range(2))
        args = x, out, tr.TensorOpArgs("add", x, x, out, alpha_1=3)
        before = repeat_and_read(*args)
        kernel = register("ADD", "lambda x, y: x - y")
        during = repeat_and_read(*args)
        ex.kernels.remove(kernel)
        for tokens, factor in (before, 4), (during, 2), (repeat_and_read(*args), 4):
            for token in tokens:
                np.testing.assert_array_equal(token.result(60), factor * X)


def test_a_kernel_for_another_device_precision_or_an_older_version_replaces_nothing(ex, register):
    register("add", "lambda x, y: 0", target=T.GPU if ex.workers[0].device == "cpu" else T.SIMD)
    register("add", "lambda x, y: 0", "float64")
    register("add", "lambda x, y: 0", version=1)
    x, lookups = ex.create_dn_tensor(X), ex.kernels.stats().total_lookups
    ex.tensor_op("add", x, x, x)
    np.testing.assert_array_equal(ex.read(x).result(60), 2 * X)
    assert ex.kernels.stats().total_lookups > lookups


def test_a_replacement_in_c_keeps_the_ops_scaling_broadcasting_and_overlap(ex, native):
    native("add", ADD)
    x, y, out = (ex.create_dn_tensor(host) for host in (X, X[::-1], X * np.nan))
    ex.tensor_op("add", x, y, out)
    expected = X - X[::-1]
    np.testing.assert_array_equal(ex.read(out).result(60), expected)
    ex.tensor_op("add", out[::-1], y[0], out, alpha_1=2, alpha_2=x[0, 3], beta=out[3, 0])
    expected = 2 * expected[::-1] - 3 * X[3] + expected[3, 0] * expected
    np.testing.assert_array_equal(ex.read(out).result(60), expected)


def test_a_replacement_of_matmul_runs_products_of_one_dtype_with_no_scale(ex, native):
    native("matmul", MATMUL)
    x, out = ex.create_dn_tensor(X), ex.create_dn_tensor(np.ones((2, 2, 4), np.float32))
    ex.matmul(x.reshape(2, 2, 6), x.T, out, alpha=2, beta=3)
    product = X.reshape(2, 2, 6) @ X.T
    np.testing.assert_array_equal(ex.read(out).result(60), 2 * (product + 1) + 3)
    ex.matmul(x.reshape(2, 2, 6), x.T, out, rhs_scale=x[0, 1])
    np.testing.assert_array_equal(ex.read(out).result(60), product)


def test_a_replacement_of_topk_gets_dense_rows_whatever_the_axis(ex, native):
    native("topk", TOPK)
    values, indices = ex.topk(ex.create_dn_tensor(X), 2, axis=0)
    np.testing.assert_array_equal(ex.read(values).result(60), X[:2])
    assert ex.read(indices).result(60).tolist() == [[0] * 6, [1] * 6]


def test_a_dead_workers_replacement_runs_the_newer_version():
    with simulated(0, 1) as (ex, network):
        ex.kernels.register("mul", 2, P.F32, T.CPU, 1, [], "lambda x, y: x * y + 1")
        for _ in range(2):
            x = ex.create_dn_tensor(X)
            ex.tensor_op("mul", x, x, x)
            result = ex.read(x)
            network.run()
            np.testing.assert_array_equal(result.result(0), X * X + 1)
            network.flakiness = 0
            network.crash(network.workers[-1], "killed")
            network.run()


def test_a_change_while_a_call_waits_for_capacity_is_not_missed_by_the_next(monkeypatch):
    with simulated(0, 1) as (ex, network):
        x, out = ex.create_dn_tensor(X), ex.create_dn_tensor(X)

        def meanwhile(_):
            ex._stream.commands.is_congested = False
            ex.kernels.register("add", 2, P.F32, T.CPU, 1, [], "lambda x, y: x - y")

        ex._stream.commands.is_congested = True
        monkeypatch.setattr(ex._stream.client, "wait_for_capacity", meanwhile)
        for _ in range(2):
            ex.tensor_op("add", x, x, out)
        result = ex.read(out)
        network.run()
        assert not result.result(0).any()


def test_an_op_whose_last_kernel_is_removed_is_an_error_at_the_call():
    with simulated(0, 1) as (ex, _):
        x = ex.create_dn_tensor(X[:, :4])
        for name, op in {
            "sqrt": lambda: ex.tensor_op("sqrt", x, None, x),
            "matmul": lambda: ex.matmul(x, x, x),
            "matmul_mixed": lambda: ex.matmul(x, x, x, lhs_scale=x[0]),
            "topk": lambda: ex.topk(x, 1),
            "memset": lambda: ex.memset(x, 1),
            "memcpy": lambda: ex.memcpy(x, x.T),
        }.items():
            op()
            assert ex.kernels.remove(ex.kernels.best_for(name, P.F32).kernel_id)
            with pytest.raises(tr.UsageError, match=f"no kernel '{name}' for F32"):
                op()


@pytest.mark.parametrize(
    ("name", "target", "source", "message"),
    [
        (
            "add",
            T.CPU,
            None,
            r"lambda x, y.*const float \*x, const float \*y, float \*out, int64_t n.*no source",
        ),
        ("add", T.CPU, "lambda x: x", "got lambda x"),
        ("add", T.CPU, "void f(const int *x, const int *y, int *out, int n) {}", "got f"),
        ("not", T.CPU, "void f(float *x, float *out, int n) {}", "got f"),
        ("matmul", T.CPU, "lambda x, y: x", "int64_t batch"),
        ("memset", T.CPU, "lambda: 0", "cannot be replaced"),
        ("k", T.GENERIC, "void f(float *x) {}", "Give C the target CPU"),
        ("k", T.CPU, "__global__ void f(float *x) {}", "needs the target GPU"),
        ("k", T.CPU, "void f(float *x) {}\0", "NUL"),
        pytest.param("k", T.CPU, "void f(float *x) {}" + " " * (1 << 18), "the limit is", id="long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_when_it_is_registered(name, target, source, message):
    with simulated(0, 1) as (ex, _):
        before = ex.kernels.stats()
        with pytest.raises(tr.UsageError, match=message):
            ex.kernels.register(name, 2, P.F32, target, 1, [], source)
        assert ex.kernels.stats() == before
