import pytest

from tensorrelay_workers.kernels import ir, render

X = ir.Load(0, "float32")


@pytest.mark.parametrize(
    "build",
    [
        lambda: ir.apply("add", X),
        lambda: ir.apply("add", X, ir.Load(1, "float64")),
        lambda: ir.apply("sqrt", ir.Load(0, "int32")),
        lambda: ir.apply("not", ir.Load(0, "float16")),
        lambda: ir.select(X, X, X),
        lambda: ir.select(ir.apply("is_zero", X), X, ir.cast(X, "int8")),
    ],
)
def test_an_ill_typed_expression_cannot_be_built(build):
    with pytest.raises(TypeError):
        build()


def test_a_value_that_is_used_twice_is_computed_once():
    value = X
    for _ in range(100):
        value = ir.apply("mul", value, value)
    assert render.function("power", value, render.C).count("*") == 100


@pytest.mark.parametrize("dialect", [render.C, render.CUDA])
def test_the_prelude_needs_no_header(dialect):
    assert "#include" not in render.prelude(dialect)
