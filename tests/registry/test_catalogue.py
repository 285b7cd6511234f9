"""A registry that stands alone, and the command that lists the built-in kernels."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay import KernelPrecision as P
from tensorrelay import KernelTarget as T
from tensorrelay.cli import main
from tensorrelay_workers.protocol.dtypes import DTYPES


@pytest.fixture
def registry():
    return tr.TensorKernelRegistry()


def add(registry, name="k", version=1, precision=P.F32, target=T.CPU, flops=1, tags=(), source=None):
    return registry.register(name, version, precision, target, flops, tags, source)


def ids(registry, **query):
    return [kernel.kernel_id for kernel in registry.lookup(tr.KernelQuery(**query))]


def test_every_dtype_has_a_precision():
    assert {precision.value for precision in P} == set(DTYPES)


def test_ids_start_at_one_and_are_never_reused(registry):
    assert [add(registry), add(registry, tags=["a"])] == [1, 2]
    assert registry.get(2) == tr.KernelDescriptor(2, "k", 1, P.F32, T.CPU, 1, ("a",))
    assert [registry.remove(2), registry.remove(2), registry.get(2), add(registry)] == [True, False, None, 3]


def test_a_query_matches_on_all_that_it_gives(registry):
    add(registry, "MatMul", tags=["blas", "fast"])
    add(registry, "matmul_t", precision=P.F16, target=T.GPU, tags=["Blas"])
    add(registry, "relu")
    assert ids(registry) == ids(registry, name="") == [1, 2, 3]
    assert ids(registry, name="TMU") == [1, 2]
    assert ids(registry, name="mat", precision=P.F32) == ids(registry, tag="blas") == [1]
    assert ids(registry, target=T.GPU) == [2]
    assert ids(registry, tag="bla") == ids(registry, tag="") == ids(registry, name="relu", target=T.GPU) == []


def test_matches_come_by_name_then_newest_version_then_id(registry):
    for name, version in (
        ("b", 1),
        ("a", "1.9"),
        ("a", "1.10"),
        ("a", "1.0"),
        ("a", 1),
        ("a", 10),
        ("a", "1.0.1"),
    ):
        add(registry, name, version)
    assert ids(registry) == [6, 3, 2, 7, 4, 5, 1]


def test_the_best_is_by_target_then_newest_version_then_lowest_id(registry):
    for target, version in (T.GENERIC, 9), (T.GPU, 8), (T.CPU, 7), (T.SIMD, 1), (T.SIMD, 2), (T.SIMD, 2):
        add(registry, "Add", version, target=target)
    assert registry.best_for("ad", P.F32) is registry.best_for("add", P.F64) is None
    assert registry.best_for("add", P.F32, targets=[]) is None
    assert registry.best_for("add", P.F32, targets=[T.GENERIC, T.SIMD]).kernel_id == 1
    for expected in 5, 6, 4, 3, 2, 1:
        assert registry.best_for("aDD", P.F32).kernel_id == expected
        registry.remove(expected)
    assert registry.best_for("add", P.F32) is None


def test_stats_have_no_zero_counts_and_count_only_searches(registry):
    add(registry)
    registry.remove(add(registry, precision=P.I8, target=T.GPU))
    registry.get(1), ids(registry), registry.best_for("none", P.F32)
    stats = registry.stats()
    assert (stats.total_kernels, stats.by_target, stats.by_precision) == (1, {T.CPU: 1}, {P.F32: 1})
    assert stats.total_lookups == stats["total_lookups"] == 2


def test_threads_get_distinct_ids_and_lose_no_count(registry):
    def work(_):
        return [add(registry), registry.best_for("k", P.F32), ids(registry)][0]

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(work, range(300))) == list(range(1, 301))
    assert registry.stats().total_lookups == 600


@pytest.mark.parametrize(
    "bad",
    [
        *({"name": name} for name in ("", None, "a\nb")),
        *({"version": version} for version in (1.1, -1, True, "v1", "1.", "")),
        *({"flops": flops} for flops in (-1, float("nan"), "1")),
        *({"tags": tags} for tags in ("fast", [1], None)),
        *({"precision": "float32"}, {"target": P.F32}, {"source": b""}),
    ],
)
def test_a_bad_registration_is_refused_and_takes_no_id(registry, bad):
    with pytest.raises(tr.UsageError, match=next(iter(bad))):
        add(registry, **bad)
    assert add(registry) == 1


def test_a_bad_search_is_refused(registry):
    for search in (
        lambda: registry.lookup("add"),
        lambda: tr.KernelQuery(target="GPU"),
        lambda: registry.best_for("add", P.F32, T.CPU),
        lambda: registry.remove(True),
    ):
        with pytest.raises(tr.UsageError):
            search()


def test_the_command_takes_the_four_filters():
    def run(*options):
        return CliRunner().invoke(main, ["kernels", *options])

    filters = ("--name", "MAT", "--precision", "f32", "--target", "GENERIC", "--tag", "linalg")
    found = json.loads(run(*filters, "--json").output)
    assert [(k["name"], k["precision"]) for k in found] == [("matmul", "F32"), ("matmul_mixed", "F32")]
    assert len(run(*filters).output.splitlines()) == 3
    assert json.loads(run("--tag", "lin", "--json").output) == []
    assert run("--precision", "f31").exit_code == 2


def test_the_command_does_not_import_ray():
    program = "from tensorrelay.cli import main; import sys; main(['kernels'], standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'ray' not in sys.modules"], check=True)
