"""`tensorrelay doctor`. Its checks are real processes, which a `sitecustomize` gives a GPU."""

import json
import os
import re
import sys
import time
from collections import namedtuple

import pytest
from click.testing import CliRunner

from tensorrelay.cli import _checks, _doctor, main
from tensorrelay_workers.backends.cpu.compiler import CCompiler
from tensorrelay_workers.cache.disk import Disk
from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.kernels.source import KernelSource
from tests.support.cuda import importing
from tests.support.cuda.double import make_cupy
from tests.support.cuda.gpu import Gpu
from tests.support.sandbox import ROOT, Sandbox, is_alive

DRIVER = """
char *getenv(const char *);
int atoi(const char *);
int cuInit(int flags) { return atoi(getenv("DRIVER_STATUS")); }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER_VERSION")); return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
"""


def doctor():
    """The exit status, and each label's verdict and lines."""
    result = CliRunner().invoke(main, ["doctor"], catch_exceptions=False)
    rows = re.findall(r"^(ok|warn|FAIL|skip) +(.{14}) (.*(?:\n +.*)*)", result.output, re.MULTILINE)
    return result.exit_code, {label.strip(): (verdict, text) for verdict, label, text in rows}


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "libcuda.so.1").write_bytes(CCompiler().compile(KernelSource("driver", b"", DRIVER)))
    return folder


@pytest.fixture
def two_gpus(monkeypatch, driver_folder):
    """A driver's library, for this process and for those that it starts."""
    monkeypatch.setattr(_checks, "_LIBRARY", str(driver_folder / "libcuda.so.1"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder))
    monkeypatch.setenv("DRIVER_STATUS", "0")
    monkeypatch.setenv("DRIVER_VERSION", "12090")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def customise(monkeypatch, tmp_path):
    """Runs some code at the start of every check, and only the named ones of the machine's checks."""

    def apply(code, *names, **changes):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [tmp_path, ROOT])))
        chosen = [check._replace(**changes) for check in _doctor.MACHINE if check.name in names]
        monkeypatch.setattr(_doctor, "MACHINE", chosen)

    return apply


@pytest.fixture
def check(tmp_path):
    """Runs one check in this process."""

    def run(name):
        _checks.main(name, tmp_path / "answer")
        return _doctor.Finding(*json.loads((tmp_path / "answer").read_text()))

    return run


@pytest.mark.slow
def test_a_sound_machine_with_no_gpu_passes_and_is_left_as_it_was():
    with Sandbox() as sandbox:
        child = sandbox.child()
        status, rows = child.run(doctor)
        sandbox.require_only(child, seconds=10)
    assert rows.pop("Shared memory")[0] in ("ok", "warn")
    assert {label: verdict for label, (verdict, _) in rows.items()} == {
        **dict.fromkeys(["C compiler", "Kernel cache", "Channels", "Ray"], "ok"),
        **dict.fromkeys(["Cluster", "NVIDIA driver", "CuPy", "GPU", "GPU to GPU"], "skip"),
    }
    assert status == 0


def test_a_broken_compiler_fails_the_run_and_every_gpu_still_runs_its_kernels(
    monkeypatch, two_gpus, customise
):
    monkeypatch.setenv("TENSORRELAY_CC", "/no/such/cc")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    code = (
        "import os, sys\nif 'gpu' in sys.orig_argv: os.environ.pop('TENSORRELAY_CC')\n"  # The double needs C.
    )
    customise(code + "from tests.support import cuda; cuda.install()", "compiler")
    status, rows = doctor()
    assert re.fullmatch(
        r".*/no/such/cc: No such.*\n +Remedy: Correct or unset TENSORRELAY_CC.", rows["C compiler"][1]
    )
    assert [(label, verdict) for label, (verdict, _) in rows.items()] == [
        ("C compiler", "FAIL"),
        *((label, "ok") for label in ("NVIDIA driver", "CuPy", "GPU 3", "GPU 5")),
        ("GPU to GPU", "skip"),
    ]
    assert status == 1


def test_a_gpu_without_cupy_fails_and_names_the_one_extra_for_its_driver(monkeypatch, two_gpus, customise):
    monkeypatch.setenv("DRIVER_VERSION", "13010")
    customise("import sys; sys.modules['cupy'] = None")
    status, rows = doctor()
    assert re.fullmatch(
        r'CuPy is not installed\n +Remedy: Run `pip install ".\[cuda13\]"` in a clone.', rows["CuPy"][1]
    )
    assert (status, rows["CuPy"][0], rows["GPU"]) == (1, "FAIL", ("skip", "needs CuPy"))


def test_a_check_that_hangs_or_crashes_fails_alone_and_leaves_no_process(tmp_path, monkeypatch, customise):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = f"""
import os, subprocess, sys
if "cache" in sys.orig_argv:
    print("last words", flush=True)
    os.kill(os.getpid(), 9)
if "compiler" in sys.orig_argv:
    stuck = subprocess.Popen(["sleep", "600"])
    open({str(tmp_path / "pid")!r}, "w").write(str(stuck.pid))
    stuck.wait()
"""
    customise(code, "compiler", "cache", seconds=2)
    status, rows = doctor()
    assert re.fullmatch(
        r"the check did not finish in 2 s\n +Remedy: .*TENSORRELAY_CC.*", rows["C compiler"][1]
    )
    assert rows["Kernel cache"][1].startswith("the check crashed (Killed): last words\n")
    assert (status, rows["NVIDIA driver"][0]) == (1, "skip")
    stuck = int((tmp_path / "pid").read_text())
    while is_alive(stuck):
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("command", "cause"),
    [("false", "failed with status 1"), ("true", "kernel.so"), ("'cc", "No closing quotation")],
)
def test_a_compiler_that_makes_no_kernel_is_named(monkeypatch, check, command, cause):
    monkeypatch.setenv("TENSORRELAY_CC", command)
    finding = check("compiler")
    assert (finding.verdict, cause in finding.text, finding.remedy) == ("FAIL", True, "")


def test_a_kernel_that_runs_and_gives_wrong_numbers_fails(monkeypatch, check):
    real = CCompiler.compile

    def miscompile(self, source):
        return real(self, source._replace(text=f"void {source.name}(void *arguments) {{}}"))

    monkeypatch.setattr(CCompiler, "compile", miscompile)
    assert "gave wrong numbers" in check("compiler").text


def test_the_wrong_cupy_for_the_driver_is_named_with_the_switch(two_gpus, check):
    cupy = make_cupy(Gpu())
    cupy.cuda.driver.get_build_version = lambda: 13000
    with importing(cupy):
        assert check("cupy")[:3] == (
            "FAIL",
            "CuPy is built for CUDA 13 and the driver supports only CUDA 12",
            'Run `pip uninstall cupy-cuda13x`, then `pip install ".[cuda12]"` in a clone.',
        )


def test_two_builds_of_cupy_are_named(monkeypatch, tmp_path, two_gpus, check):
    for name in "cupy_cuda12x", "cupy_cuda13x":
        (tmp_path / f"{name}-14.3.0.dist-info").mkdir()
        (tmp_path / f"{name}-14.3.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 14.3.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "`pip uninstall cupy-cuda12x cupy-cuda13x`" in check("cupy").remedy


def test_a_full_card_and_missing_headers_are_told_apart(check):
    with importing(make_cupy(Gpu(capacity=1024))):
        full = check("gpu")
    assert (full.verdict, "MemoryAllocation" in full.text, "nvidia-smi" in full.remedy) == (
        "FAIL",
        True,
        True,
    )

    def no_headers(_):
        raise RuntimeError("cannot open cuda_fp16.h")

    cupy = make_cupy(Gpu())
    cupy.asarray = no_headers
    with importing(cupy):
        bare = check("gpu")
    assert (bare.verdict, "cuda_fp16.h" in bare.text, ".[cuda12]" in bare.remedy) == ("FAIL", True, True)


@pytest.mark.parametrize(
    ("has_card", "library", "variables", "verdict", "words"),
    [
        (False, False, {}, "skip", "no NVIDIA GPU"),
        (False, True, {"DRIVER_STATUS": "34"}, "skip", "no NVIDIA GPU"),
        (True, False, {}, "FAIL", "Install the NVIDIA driver"),
        (True, False, {"CUDA_VISIBLE_DEVICES": "-1"}, "skip", "hides every GPU"),
        (True, True, {"DRIVER_STATUS": "100"}, "FAIL", "unset CUDA_VISIBLE_DEVICES"),
        (True, True, {"DRIVER_STATUS": "803"}, "FAIL", "CUDA error 803"),
        (True, True, {"DRIVER_VERSION": "11080"}, "FAIL", "only CUDA 11.8"),
        (False, True, {}, "ok", "CUDA 12.9, and has 2 GPUs"),
    ],
)
def test_only_a_gpu_that_is_there_can_fail(
    monkeypatch, tmp_path, two_gpus, check, has_card, library, variables, verdict, words
):
    monkeypatch.setattr(_checks, "_DEVICE_FILES", str(tmp_path if has_card else tmp_path / "none"))
    if not library:
        monkeypatch.setattr(_checks, "_LIBRARY", str(tmp_path / "libcuda.so.1"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = check("driver")
    assert (finding.verdict, words in finding.text + finding.remedy) == (verdict, True)


def test_the_caches_folder_must_be_private_and_writable_unless_it_was_warmed(monkeypatch, tmp_path, check):
    def finding(folder):
        monkeypatch.setenv("TENSORRELAY_CACHE_DIR", str(folder))
        return check("cache")

    assert finding(tmp_path / "not/yet").verdict == "ok"
    assert not (tmp_path / "not").exists()
    (tmp_path / "file").touch()
    assert finding(tmp_path / "file")[:2] == (
        "FAIL",
        f"{tmp_path}/file/kernels cannot be used: Not a directory",
    )
    Disk(tmp_path / "warm/kernels").put(Entry("0" * 64, "k", "x86_64", "cc", b"code"))
    assert "has 1 kernel," in finding(tmp_path / "warm").text

    def refuse(**_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(_checks.tempfile, "TemporaryFile", refuse)
    assert [finding(tmp_path / name).verdict for name in ("warm", "cold")] == ["warn", "FAIL"]
    (tmp_path / "warm/kernels").chmod(0o777)
    assert "mode 700" in finding(tmp_path / "warm").remedy
    monkeypatch.setenv("TENSORRELAY_CACHE_MAX_BYTES", "lots")
    assert "TENSORRELAY_CACHE_MAX_BYTES" in finding(tmp_path).text


def test_a_full_stop_in_a_path_does_not_begin_the_remedy(monkeypatch, tmp_path, check):
    folder = tmp_path / "v1. old; kept"
    (folder / "kernels").mkdir(parents=True)
    (folder / "kernels").chmod(0o777)
    monkeypatch.setenv("TENSORRELAY_CACHE_DIR", str(folder))
    monkeypatch.setenv("TENSORRELAY_CC", f"'{folder}/cc'")
    for name, remedy in ("cache", "Use a folder"), ("compiler", "Correct or unset"):
        finding = check(name)
        assert (f"{folder}/" in finding.text, finding.remedy.startswith(remedy)) == (True, True)


def test_an_empty_cache_warns_where_compiling_is_forbidden(monkeypatch, tmp_path, check):
    monkeypatch.setenv("TENSORRELAY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORRELAY_ALLOW_COMPILE", "0")
    finding = check("cache")
    assert (finding.verdict, "cache warm" in finding.remedy) == ("warn", True)


def test_short_or_refused_shared_memory_only_warns(monkeypatch, check):
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(_checks.shutil, "disk_usage", lambda _: usage(64 << 20))
    small = check("shared_memory")
    assert (small.verdict, "64.0 MiB free" in small.text, "--shm-size" in small.remedy) == (
        "warn",
        True,
        True,
    )
    monkeypatch.setattr(_checks.shutil, "disk_usage", lambda _: usage(1 << 50))
    monkeypatch.delattr(os, "memfd_create")
    refused = check("shared_memory")
    assert (refused.verdict, "through Ray" in refused.text) == ("warn", True)


def test_a_missing_ray_and_a_wrong_address_are_named(monkeypatch, check):
    monkeypatch.setenv("RAY_ADDRESS", "no-port")
    wrong = check("cluster")
    assert (wrong.verdict, "no-port" in wrong.text, "host:port" in wrong.remedy) == ("FAIL", True, True)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install" in check("ray").remedy


@pytest.mark.gpu
def test_every_real_gpu_passes(monkeypatch):
    monkeypatch.setattr(_doctor, "MACHINE", ())
    status, rows = doctor()
    assert (status, {verdict for verdict, _ in rows.values()}) == (0, {"ok"})


@pytest.mark.parametrize(
    ("variables", "verdict", "words"),
    [
        ({}, "ok", "any free port, without TLS"),
        ({"TENSORRELAY_PORTS": "20000-20099"}, "ok", "a port from 20000 to 20099"),
        ({"TENSORRELAY_PORTS": "none"}, "warn", "goes through Ray"),
        ({"TENSORRELAY_PORTS": "20000:20099"}, "FAIL", "must be a range of ports"),
        ({"RAY_USE_TLS": "1"}, "warn", "RAY_TLS_SERVER_CERT is not set"),
    ],
)
def test_the_channels_settings_are_checked(monkeypatch, check, variables, verdict, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = check("channels")
    assert (finding.verdict, words in finding.text) == (verdict, True)
