"""Users' kernels on every back end."""

import uuid

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay import KernelTarget as T
from tensorrelay_workers.protocol.dtypes import DTYPES

SAXPY = "KERNEL saxpy(float a, const float *x, float *y, int n) { EACH(i, n) y[i] += a * x[i]; }"
GEOMETRY = {"grid": 2, "block": 32}
X = np.arange(-50, 50, dtype=np.float32)


def read(ex, tensor):
    return ex.read(tensor).result(60)


def test_an_expression_broadcasts_and_gives_numpys_answer_under_overlap(ex, register):
    register("leaky", "lambda x, slope, bias: (x if x > 0 else slope * x) + bias")
    host = X.reshape(10, 10)
    t = ex.create_dn_tensor(host, on=1)
    ex.launch("LEAKY", t.T, 0.25, t[0, ::-1], t)
    np.testing.assert_array_equal(read(ex, t), np.where(host.T > 0, host.T, 0.25 * host.T) + host[0, ::-1])
    ex.launch("leaky", t[:0], 1, 2, t[:0]).result(60)


def test_a_name_picks_the_precision_of_its_tensors(ex, register):
    register("twice", "lambda x: x * 2 + 1", "uint64")
    register("twice", "lambda x: x * 2 + 0.5", "bfloat16")
    for dtype, expected in ("uint64", 7), ("bfloat16", 6.5):
        t = ex.create_dn_tensor(np.full(3, 3, DTYPES[dtype]))
        ex.launch("twice", t, t)
        assert read(ex, t).tolist() == [expected] * 3


def test_a_kernel_keeps_program_order_and_compiles_once_for_all_workers(ex, native, gate):
    kernel = ex.kernels.get(native("saxpy", f"{SAXPY}// in no cache yet: {uuid.uuid4()}"))
    geometry = GEOMETRY if kernel.target is T.GPU else {}
    before, (ref, resolve), results = ex.stats().result(60).compiles, gate(), []
    for worker in 0, 1:
        x, y = (ex.create_dn_tensor(X, on=worker) for _ in range(2))
        ex.launch(kernel, 2, x[10:], y[5:], 90, writes=[y], after=[ref], **geometry)
        ex.launch(kernel.kernel_id, 1, y, x, 100, **geometry)
        results.append(ex.read(x))
    resolve(None)
    expected = 2 * X
    expected[5:95] += 2 * X[10:]
    for result in results:
        np.testing.assert_array_equal(result.result(60), expected)
    assert ex.stats().result(60).compiles == before + 1


def test_every_scalar_type_arrives_whole(ex, native):
    source = """#include <stdint.h>
    #include <stdbool.h>
    #include <stddef.h>
    typedef double real;
    KERNEL step(real *out, bool a, int8_t b, unsigned short c, long long d, size_t e, float f, real g) {
        EACH(i, 1) { out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f; out[6] = g; }
    }"""
    native("scalars", source)
    values = [True, -128, 65535, -(2**63), 2**63, 0.5, 1e300]
    out = ex.create_dn_tensor(shape=7, dtype="float64")
    ex.launch("scalars", out, *values, **GEOMETRY)
    assert read(ex, out).tolist() == values


def test_a_compile_error_reaches_every_waiter_with_the_users_line(ex, native):
    native("broken", "KERNEL broken(float *x) {\n    x[0] = missing;\n}")
    tensors = [ex.create_dn_tensor(X, on=worker) for worker in (0, 0, 1)]
    tokens = [ex.launch("broken", t, **GEOMETRY) for t in tensors]
    for token in (*tokens, ex.read(tensors[0])):
        with pytest.raises(tr.CompileError, match=r"broken\.cu?[:(]3\b.*missing"):
            token.result(60)
    ex.recover(tensors[0])
    np.testing.assert_array_equal(read(ex, tensors[0]), X)


def test_a_signature_that_the_preprocessor_changes_is_never_called(ex, native):
    native("either", "#if 1 > 2\nKERNEL either(float *x) {}\n#else\nKERNEL either(double *x) {}\n#endif")
    with pytest.raises(tr.CompileError, match="not those that were read"):
        ex.launch("either", ex.create_dn_tensor(X), **GEOMETRY).result(60)


def test_a_type_that_was_redefined_to_another_size_is_never_called(ex, native):
    native("wide", "#define float double\nKERNEL wide(float *x) { x[0] = 1; }")
    with pytest.raises(tr.CompileError, match="do not redefine their types"):
        ex.launch("wide", ex.create_dn_tensor(X), **GEOMETRY).result(60)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_source_may_have_a_byte_order_mark_and_any_line_ending(ex, register, ending):
    cuda = ex.workers[0].device == "cuda"
    text = f"// Seven.\n{'__global__ ' * cuda}void seven(float *x) {{ *x = 7; }}\n"
    register("seven", "\ufeff" + text.replace("\n", ending), target=T.GPU if cuda else T.CPU)
    register("next", f"\ufeff# Not C, for all its {{braces}}.{ending}lambda x: x + 1{ending}")
    x = ex.create_dn_tensor(X[:1])
    ex.launch("seven", x, **GEOMETRY)
    ex.launch("next", x, x)
    assert read(ex, x) == 8


def test_a_cancelled_launch_writes_nothing(ex, native, gate):
    native("saxpy", SAXPY)
    x, (ref, resolve) = ex.create_dn_tensor(X), gate()
    token = ex.launch("saxpy", 1, x, x, 100, after=ref, **GEOMETRY)
    token.cancel()
    with pytest.raises(tr.OpCancelledError):
        token.result(60)
    resolve(None)
    ex.recover(x)
    np.testing.assert_array_equal(read(ex, x), X)


def test_arguments_are_checked_against_the_declared_signature_at_the_call(ex, native, register):
    native("saxpy", SAXPY.replace("*y", "*__restrict__ y"))
    twice = register("twice", "lambda x: 2 * x")
    register("bare", None)
    foreign = register("foreign", "lambda x: x", target=T.GPU if ex.workers[0].device == "cpu" else T.CPU)
    x, y, far = (ex.create_dn_tensor(X, on=worker) for worker in (0, 0, 1))
    ints = ex.create_dn_tensor(shape=100, dtype="int32")
    for args, keywords, message in [
        (("saxpy", 1, x, y), {}, r"takes 4 arguments \(float a, const float \*x, float \*y, int n\), got 3"),
        (("saxpy", 1, ints, y, 1), {}, "takes a float32 tensor, got int32"),
        (("saxpy", 1, x[::2], y, 1), {}, "contiguous"),
        (("saxpy", 1, X, y, 1), {}, "Upload it"),
        (("saxpy", x, x, y, 1), {}, "real number"),
        (("saxpy", 1e39, x, y, 1), {}, "too large for float32"),
        (("saxpy", 1, x, y, 2**31), {}, "whole numbers from -2147483648 to 2147483647"),
        (("saxpy", 1, x, y, 1.5), {}, "whole numbers"),
        (("saxpy", 1, y[1:], y, 1), {}, "restrict"),
        (("saxpy", 1, x, far, 1), {}, "runs on worker 0"),
        (("saxpy", 1, x, y, 1), {"writes": []}, "writes does not list"),
        (("saxpy", 1, x, y, 1), {"writes": [x, y]}, "writes only"),
        (("saxpy", 1, x, y, 1), {"writes": np.array(1)}, "each of writes"),
        (("twice", x, y[:5]), {}, "does not broadcast"),
        (("twice", x, ints), {}, "the kernel takes float32"),
        (("twice", x, 1), {}, "comes last"),
        (("twice", 1, 1), {}, "no argument is a DenseTensor"),
        ((twice, x, y), {}, "are for CUDA C"),
        ((foreign, x, y), {}, "has the target"),
        (("foreign", x, y), {}, "It has it for F32"),
        (("bare", x), {}, "has no source"),
        (("add", x, x, y), {}, "ex.tensor_op"),
        ((10**9, x), {}, "not in ex.kernels"),
        ((None, x), {}, "id, descriptor or name"),
    ]:
        with pytest.raises(tr.UsageError, match=message):
            ex.launch(*args, **GEOMETRY, **keywords)


@pytest.mark.parametrize("ex", ["cpu"], indirect=True)
class TestC:
    def test_the_usual_headers_and_the_maths_library_work(self, ex, register):
        headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdio", "stdlib", "string", "float"))
        body = """void soft(const float x[], float y[], size_t n) {
            float *kept = malloc(n * sizeof *x);
            memcpy(kept, x, n * sizeof *x);
            for (size_t i = 0; i < n; i++) y[i] = log1pf(expf(kept[i])) + (float)cos(M_PI);
            free(kept);
        }"""
        register("soft", headers + body, target=T.SIMD)
        x = ex.create_dn_tensor(X)
        ex.launch("soft", x, x, 100)
        np.testing.assert_allclose(read(ex, x), np.log1p(np.exp(X)) - 1, atol=1e-5)

    def test_the_types_of_parameters_need_no_header_and_clash_with_none(self, ex, register):
        x = ex.create_dn_tensor(X)
        for n, top in enumerate(("", "#include <stdbool.h>\n#include <stdint.h>\n#include <stdlib.h>\n")):
            kernel = top + "void f(float *x, int64_t n, size_t m, bool b) { *x = n + m + b; }"
            ex.launch(register("f", kernel, target=T.CPU), x, n, 2, True)
            assert read(ex, x)[0] == n + 3

    def test_registering_again_reads_an_edited_header(self, ex, register, tmp_path):
        header, x = tmp_path / "v.h", ex.create_dn_tensor(X)
        body = "void f(const float *x, const float *y, float *out, long n) { while (n--) out[n] = V; }"
        for value in 1, 2:
            header.write_text(f"#define V {value}")
            kernel = register("add", f'#include "{header}"\n{body}', target=T.CPU, version=value)
            a, b = (ex.create_dn_tensor(X) for _ in range(2))
            ex.launch(kernel, x, x, a, 100)
            ex.tensor_op("add", x, x, b)
            assert set(read(ex, a)) == set(read(ex, b)) == {value}

    def test_an_undefined_symbol_is_a_compile_error_and_the_worker_lives(self, ex, register):
        register("f", "float nowhere(void); void f(float *x) { *x = nowhere(); }", target=T.CPU)
        workers = ex.workers
        with pytest.raises(tr.CompileError, match="nowhere"):
            ex.launch("f", ex.create_dn_tensor(X)).result(60)
        assert ex.workers == workers

    def test_a_kernel_may_have_the_name_of_a_function_of_the_c_library(self, ex, register):
        register("f", "__attribute__((noinline)) void step(float *x) { *x = 7; }", target=T.CPU)
        x = ex.create_dn_tensor(X)
        ex.launch("f", x)
        assert read(ex, x)[0] == 7


@pytest.mark.parametrize(
    "ex",
    [pytest.param("cuda", id="double"), pytest.param("cuda", id="gpu", marks=pytest.mark.gpu)],
    indirect=True,
)
class TestCuda:
    def test_a_kernel_gets_its_grid_its_block_and_its_shared_memory(self, ex, register):
        source = """__global__ void __launch_bounds__(64) mirror(const int *x, int *y) {
            extern __shared__ int tile[];
            const int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
            const int first = 64 * (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z));
            tile[t] = x[first + t];
            __syncthreads();
            y[first + t] = tile[63 - t];
        }"""
        register("mirror", source, "int32", T.GPU)
        host = np.arange(12 * 64, dtype=np.int32).reshape(12, 64)
        x = ex.create_dn_tensor(host)
        ex.launch("mirror", x, x, grid=(2, 3, 2), block=(8, 4, 2), shared_memory=60 << 10)
        ex.launch("mirror", x, x, grid=0, block=64)
        np.testing.assert_array_equal(read(ex, x), host[:, ::-1])

    def test_geometry_past_cudas_limits_is_refused_at_the_call(self, ex, native):
        native("saxpy", SAXPY)
        x = ex.create_dn_tensor(X)
        for bad in (
            *({"grid": grid} for grid in (None, -1, 2**31, (1, 65536), (1, 1, 1, 1), 1.0)),
            *({"block": block} for block in (0, 1025, (64, 32), (1, 1, 65))),
            *({"shared_memory": size} for size in (-1, 1 << 20)),
        ):
            with pytest.raises(tr.UsageError, match=next(iter(bad))):
                ex.launch("saxpy", 1, x, x, 100, **GEOMETRY | bad)
