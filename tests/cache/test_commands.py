import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import tensorrelay as tr
from tensorrelay.cli import main
from tensorrelay.jobs import SearchIndex
from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.loading import catalogue, warm
from tensorrelay_workers.protocol.signature import Signature
from tests.cache.rig import cli, entry, path

pytestmark = pytest.mark.slow

KINDS = {"tensor_op", "copy", "fill", "matmul", "topk"}


@pytest.fixture
def disk(tmp_path):
    """Three kernels, one of them damaged, and a file that is not ours."""
    disk = Disk(tmp_path / "kernels")
    for each in entry(0), entry(1)._replace(name="[red]\x1b[2J\n"), entry(2):
        disk.put(each)
    os.truncate(path(disk, entry(2)), 9)
    (disk.folder / "notes.txt").touch()
    return disk


def refusal(result):
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]


def test_listings_tell_sound_from_damaged_and_do_not_count_as_use(disk, tmp_path):
    os.utime(path(disk, entry(0)), (0, 0))
    text = cli(tmp_path, "list")
    assert r"[red]\x1b[2J\n" in text.stdout
    assert entry(2).key in text.stderr
    assert "2 for sm_90" in cli(tmp_path, "stats").stdout
    facts = json.loads(cli(tmp_path, "stats", "--json").stdout)
    assert [facts[name] for name in ("entries", "damaged", "stray_files", "by_target")] == [
        2,
        1,
        1,
        {"sm_90": 2},
    ]
    _, oldest = json.loads(cli(tmp_path, "list", "--json").stdout)
    assert (oldest["key"], oldest["last_used"]) == (entry(0).key, "1970-01-01T00:00:00+00:00")


def test_clear_removes_only_our_files(disk, tmp_path):
    (tmp_path / "data.npy").touch()
    path(disk, entry(3)).mkdir()
    assert "Removed 3 kernels" in cli(tmp_path, "clear").stdout
    left = {"kernels", "notes.txt", "data.npy", path(disk, entry(3)).name}
    assert {each.name for each in tmp_path.rglob("*")} == left


def test_a_bundle_carries_the_sound_entries_and_a_bad_one_adds_nothing(disk, tmp_path):
    file, other = tmp_path / "b", tmp_path / "other"
    assert "Exported 2 kernels" in cli(tmp_path, "export", file).stdout
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    assert "cut short" in refusal(cli(other, "import", tmp_path / "cut"))
    assert json.loads(cli(other, "list", "--json").stdout) == []
    assert "no kernels" in refusal(cli(other, "export", file))
    assert "Imported 2 kernels" in cli(other, "import", file).stdout
    assert "2 already there" in cli(other, "import", file).stdout
    assert Disk(other / "kernels").get(entry().key) == entry()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("command", ["import", "export"])
@pytest.mark.parametrize("name", ["kernels", "fifo", "no/such"])
def test_what_is_not_a_file_is_refused_in_one_line(disk, tmp_path, command, name):
    os.mkfifo(tmp_path / "fifo")
    assert name in refusal(cli(tmp_path, command, tmp_path / name))


def test_a_bundle_larger_than_the_cache_is_refused(disk, tmp_path, monkeypatch):
    cli(tmp_path, "export", tmp_path / "b")
    monkeypatch.setenv("TENSORRELAY_CACHE_MAX_BYTES", "300")
    assert "TENSORRELAY_CACHE_MAX_BYTES" in refusal(cli(tmp_path / "other", "import", tmp_path / "b"))


@pytest.mark.parametrize("target", ["native", "sm_11", "sm_"])
def test_warm_refuses_a_target_that_it_cannot_build_for(tmp_path, target):
    assert target in refusal(cli(tmp_path, "warm", "--target", target))


def test_warm_builds_for_a_gpu_and_another_cpu_without_ray(tmp_path):
    program = "import sys; sys.modules['ray'] = None; from tensorrelay.cli import main; main()"
    options = ["--target=sm_90", "--target=aarch64", "--op=fill", "--dtype=float64"]
    subprocess.run(
        [sys.executable, "-c", program, "cache", "warm", "--cache-dir", tmp_path, *options], check=True
    )
    rows = json.loads(cli(tmp_path, "list", "--json").stdout)
    built = {("fill", "sm_90"), ("transfer", "sm_90"), ("fill", "aarch64"), ("replay", "aarch64")}
    assert {(row["name"], row["target"]) for row in rows} == built
    assert cli(tmp_path, "warm", *options).stdout.count(": 0 compiled") == 2


def test_a_warmed_folder_runs_what_it_was_warmed_for_with_compiles_forbidden(cluster, tmp_path):
    cli(tmp_path, "warm", "--op=not", "--dtype=int32")
    with tr.Executor(1, device="cpu", cache_dir=tmp_path, allow_compile=False) as ex:
        x = ex.create_dn_tensor(np.arange(5, dtype=np.int32))
        ex.tensor_op("not", x, None, x)
        assert ex.read(x).result(60).tolist() == [1, 0, -1, -2, -3]
        with pytest.raises(tr.CompileError, match=r"tensor_op_add .* allow_compile=False"):
            ex.tensor_op("add", x, x, x).result(60)
        assert ex.stats().result(60).compiles == 0


def signatures_of(work, ex):
    """As the real driver emits them."""
    commands = ex._stream.commands
    with mock.patch.object(commands, "submit", wraps=commands.submit) as submit:
        work(ex)
    seen = {packed for call in submit.call_args_list for packed in call.args[1].packed.values()}
    return [*map(Signature.unpack, seen)]


def ordinary_work(ex):
    random = np.random.default_rng(0)
    for metric, int8, dim in ("l2", False, 384), ("cosine", True, 384), ("ip", True, 50):
        corpus = random.standard_normal((3001, dim), np.float32) + 3 * (metric == "ip")
        index = SearchIndex(ex, corpus, metric=metric, int8=int8)
        for queries in 1, 7, 100:
            index.search(random.standard_normal((queries, dim), np.float32))
    a, b, out = (ex.create_dn_tensor(shape=(6, 6), dtype="float32") for _ in range(3))
    ex.memset(a, 1)
    ex.memcpy(b, a.T)
    ex.tensor_op("mul", a, b[0], out, beta=1)
    ex.tensor_op("add", out, b, out)
    ex.tensor_op("sqrt", out, None, out)


def test_warm_covers_the_search_job_and_ordinary_ops_on_both_devices(cpu_ex):
    planned = [each for each in signatures_of(ordinary_work, cpu_ex) if each.kind in KINDS]
    assert {each.kind for each in planned} == KINDS
    for target in "x86_64_v3", "sm_90":
        backend = warm.planner(target)
        known = set(catalogue.sources(backend, catalogue.FAMILIES, ["float32"]))
        assert [each for each in planned if not known.issuperset(backend.prepare(each).kernels)] == []


def test_the_coldstart_benchmark_judges_both_targets(cluster):
    words = ["bench", "coldstart", "--workers=1", "--repeats=1", "--device=cpu", "--json"]
    report = json.loads(CliRunner().invoke(main, words, catch_exceptions=False).stdout)
    assert [row["at_least"] for row in report["rows"]] == [4, 20]
    assert [report["settings"][f"compiles_{name}"] for name in ("alone", "cold", "warm")] == [20, 20, 0]
