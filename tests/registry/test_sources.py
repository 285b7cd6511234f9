"""Reading users' sources, and what the real NVRTC makes of them."""

import math

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay_workers.backends.cuda.custom import CudaC
from tensorrelay_workers.backends.cuda.planner import Planner
from tensorrelay_workers.kernels import declaration, expression, includes, ir
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support.cuda.rig import real_cupy
from tests.support.device import describe
from tests.support.kernels import compiled

CALLS = " + ".join(f"{name}({', '.join('xy'[:arity])})" for name, arity in ir.MATH.items())
ON_FLOATS = f"lambda x, y: {CALLS} + abs(-x) / y ** 2 + x ** y - min(x, inf) * pi + sqrt(x) * (0 < x <= y)"
ON_INTEGERS = "lambda x, y: (x // y ^ x % y * 3) + (~x & 7 | abs(y)) - x ** 3 + (x > y and not y == -128)"


def test_float_expressions_agree_with_numpy(ex, register):
    x, y = np.random.default_rng(0).uniform(0.1, 1.4, (2, 67))
    names = {name: getattr(np, name, None) for name in ir.MATH} | {"erf": np.vectorize(math.erf)}
    names |= {"min": np.minimum, "sqrt": np.sqrt, "inf": np.inf, "pi": np.pi}
    register("f", ON_FLOATS, "float64")
    a, b = ex.create_dn_tensor(x), ex.create_dn_tensor(y)
    ex.launch("f", a, b, a)
    expected = eval(ON_FLOATS.replace("0 < x <= y", "x <= y"), names)(x, y)
    np.testing.assert_allclose(ex.read(a).result(60), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_integer_expressions_wrap_and_divide_as_numpy_does(ex, register, dtype):
    edges = np.array([np.iinfo(dtype).min, -128, -7, -2, -1, 0, 1, 2, 7, np.iinfo(dtype).max], dtype)
    x, y = edges[:, None], edges
    register("f", ON_INTEGERS, dtype)
    out = ex.create_dn_tensor(shape=(10, 10), dtype=dtype)
    ex.launch("f", ex.create_dn_tensor(x), ex.create_dn_tensor(y), out)
    with np.errstate(all="ignore"):
        expected = (x // y ^ x % y * 3) + (~x & 7 | abs(y)) - x**3 + ((x > y) & (y != -128))
    np.testing.assert_array_equal(ex.read(out).result(60), expected)


@pytest.mark.parametrize(
    ("source", "dtype", "message"),
    [
        ("x + y", "float32", "names its parameters"),
        ("lambda x: x +", "float32", "does not parse"),
        ("lambda x=1: x", "float32", "no defaults"),
        ("lambda x: y", "float32", "'y' is not among"),
        ("lambda x: open('f')", "float32", "is not a call of"),
        ("lambda x: '*/ text /*'", "float32", "is not arithmetic"),
        ("lambda x: x.real", "float32", "is not arithmetic"),
        ("lambda x: min(x)", "float32", "min takes 2"),
        ("lambda x: x or 1", "float32", "joins numbers"),
        ("lambda x: x & 1", "float16", "not defined on float16"),
        ("lambda x: x / 2", "int32", "not defined on int32"),
        ("lambda x: x + 0.5", "int32", "not a value of int32"),
        ("lambda x: x + 256", "uint8", "not a value of uint8"),
        *(pytest.param("lambda x: x" + "+x" * n, "int8", "nested", id=f"{n} deep") for n in (200, 50_000)),
    ],
)
def test_an_expression_outside_the_language_is_refused(source, dtype, message):
    with pytest.raises(tr.UsageError, match=message):
        expression.parse(source).check(dtype)


def test_the_signature_is_read_past_comments_strings_helpers_and_attributes():
    source = r"""
    #define T unsigned long
    // void decoy(int *x) {
    static const char *text = "void other(int *y) {";
    struct pair { int a, b; };
    static void helper(int *x) { if (*x == '}') { *x = 0; } }
    __attribute__((target("avx2"))) void
    real(float const *restrict x, /* out, */ T y[], void *const z, const short, unsigned n) {}
    """
    assert str(declaration.parse(source, "k", cuda=False)) == (
        "real(const float *x, unsigned long *y, void *z, short arg4, unsigned n)"
    )


@pytest.mark.parametrize(
    "source",
    [
        "#ifndef WIDE\ntypedef float T;\n#else\ntypedef double T;\n#endif\nvoid f(T *x) {}",
        "#define A\n#if !defined(A)\n#define T int\n#elif 1\n#define T float\n#else\n#define T long\n#endif\n"
        "void f(T *x) {}",
        "#if 0\ndon't {\n#if 1\nvoid f(int *x) {}\n#endif\n#endif\nvoid f(float *x) {}",
        "#include <math.h>\n#ifdef M_PI\nvoid f(float *x) {}\n#endif",
        "#ifdef __CUDACC__\n__global__\n#endif\nvoid f(float *x) {}",
        "#define OUT\n#define KERNEL void\nKERNEL f(OUT register float *x) {}",
        "#define N 3 * 4\nvoid f(float x[N]) {}",
        "typedef float *vector;\nvoid f(vector x) {}",
        'HELPERS(float)\n_Pragma("once")\nvoid f(float *x) {}',
        "void other(int *x);\nvoid f(float *);\nvoid f(float *x) {}",
    ],
)
def test_the_signature_is_read_through_plain_macros_and_conditionals(source):
    assert str(declaration.parse(source, "k", cuda=False)) == "f(float *x)"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void a(int *x) {} void b(int *x) {}", "found a, b"),
        ("int k(int *x) {}", "must return void"),
        *(
            (f"void k({each}) {{}}", "the parameter")
            for each in ("int **x", "struct s x", "long double x", "...")
        ),
    ],
)
def test_a_signature_that_cannot_be_called_is_refused(source, message):
    with pytest.raises(tr.UsageError, match=message):
        declaration.parse(source, "k", cuda=False)


@pytest.mark.parametrize(
    ("header", "again"), [("<math.h>", False), ('"math.h"', True), ("<mine.h>", True), ("MACRO", True)]
)
def test_only_a_users_own_header_is_read_again_for_each_registration(header, again):
    assert includes.may_change(KernelSource("k", b"", f"#include <stdint.h>\n#include {header}\n")) == again


@pytest.mark.parametrize("arch", [80, 90])
class TestNvrtc:
    def compile(self, arch, text):
        source = CudaC(None).source(text, declaration.parse(text, "k", cuda=True))
        return Planner(real_cupy(), arch).compiler.compile(source)

    @pytest.mark.parametrize(
        "form",
        [
            "{}",
            'extern "C" {}',
            'extern "C" {{\n{}\n}}',
            '#define EXPORT extern "C"\nEXPORT {}',
            "#define NOTHING(x)\nNOTHING(1)\n{}",
            "__global__ void shift(float *, int64_t, size_t);\n{}",
        ],
    )
    def test_cuda_c_compiles_under_its_own_name(self, arch, form):
        kernel = """__global__ void __launch_bounds__(64) shift(float *__restrict__ x, int64_t n, size_t m) {
            extern __shared__ float tile[];
            x[n + m] = expf(tile[0]);
        }"""
        cubin = self.compile(arch, "#include <stdint.h>\n#include <math.h>\n" + form.format(kernel))
        assert b"\0shift\0" in cubin

    def test_the_usual_headers_give_their_constants(self, arch):
        names = ("math.h", "cfloat", "climits", "stdint.h", "stdio.h", "stdlib.h", "assert.h", "cuda.h")
        kernel = """static __global__ void k(float *x, uintptr_t p) {
            static_assert(INT_MIN == -2147483648LL && UINT64_MAX + 1 == 0 && INT8_MAX == 127, "");
            static_assert(1 + FLT_EPSILON > 1 && 1 + FLT_EPSILON / 2 == 1 && DBL_MAX > FLT_MAX, "");
            assert(p);
            printf("%f", *x < M_PI ? -INFINITY : NAN);
        }"""
        assert b"\0k\0" in self.compile(arch, "".join(f"#include <{name}>\n" for name in names) + kernel)

    @pytest.mark.slow
    def test_cub_libcudacxx_cooperative_groups_and_mma_can_be_included(self, arch):
        text = """
        #include <cub/block/block_reduce.cuh>
        #include <cuda/std/cmath>
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <mma.h>
        using namespace nvcuda::wmma;
        namespace cg = cooperative_groups;
        __global__ void k(float *x, const uint16_t *a, int64_t n) {
            __shared__ cub::BlockReduce<float, 128>::TempStorage room;
            float sum = cub::BlockReduce<float, 128>(room).Sum(cuda::std::abs(x[n]));
            sum = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), sum, cg::plus<float>());
            fragment<matrix_a, 16, 16, 16, half, row_major> left;
            fragment<matrix_b, 16, 16, 16, half, col_major> right;
            fragment<accumulator, 16, 16, 16, float> sums;
            fill_fragment(sums, sum);
            load_matrix_sync(left, (const half *)a, 16);
            load_matrix_sync(right, (const half *)a, 16);
            mma_sync(sums, left, right, sums);
            store_matrix_sync(x, sums, 16, mem_row_major);
        }"""
        assert b"\0k\0" in self.compile(arch, text)

    def test_wgmma_compiles_for_the_card_that_has_it(self, arch):
        text = '__global__ void k(float *x) { asm volatile("wgmma.fence.sync.aligned;"); *x = 1; }'
        if arch == 90:
            assert b"\0k\0" in self.compile(arch, text)
        else:
            with pytest.raises(tr.CompileError, match="wgmma"):
                self.compile(arch, text)

    def test_the_log_has_the_users_line(self, arch):
        with pytest.raises(tr.CompileError, match=r"k\.cu\(3\).*missing"):
            self.compile(arch, "#include <cstdint>\n__global__ void k(float *x) {\n*x = missing; }")

    def test_a_signature_that_was_misread_does_not_compile(self, arch):
        with pytest.raises(tr.CompileError, match="not those that were read"):
            self.compile(
                arch, "#if 1 > 2\n__global__ void k(int *x) {}\n#endif\n__global__ void k(long *x) {}"
            )

    @pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64"])
    def test_every_op_of_an_expression_compiles(self, arch, dtype):
        x, y, out = (np.zeros(64, dtype) for _ in range(3))
        tensors = {"x": (x, READ), "y": (y, READ), "output": (out, WRITE)}
        source = ON_FLOATS if "float" in dtype else ON_INTEGERS
        planner = Planner(real_cupy(), arch)
        (kernel,) = planner.prepare(
            describe("expression", tensors, source=source, numbers=[False] * 2)
        ).kernels
        assert compiled(planner.compiler, kernel)
