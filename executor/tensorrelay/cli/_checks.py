"""The checks of `tensorrelay doctor`. Each has a process to itself, and imports only what it checks."""

import ctypes
import glob
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay._text import count, size
from tensorrelay.cli._doctor import Finding
from tensorrelay.cli._status import detours, gpu_paths
from tensorrelay_workers.backends import open_backend
from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.cache import settings
from tensorrelay_workers.cache.disk import DiskError
from tensorrelay_workers.comm import sockets, tls
from tensorrelay_workers.comm.ring import Inbox, Ring
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tensorrelay_workers.runtime.paths import OPENING

_DEVICE_FILES = "/dev/nvidia[0-9]*"
_LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_SIDE = 96


def main(name: str, answer: str) -> None:
    try:
        finding = CHECKS[name]()
    except tr.Error as error:
        finding = _failure(str(error))
    except ImportError as error:
        finding = Finding("FAIL", str(error), "Run `pip install --force-reinstall .` in a clone.")
    except Exception as error:
        finding = Finding("FAIL", f"{type(error).__name__}: {error}")
    Path(answer).write_text(json.dumps(finding))


def _failure(message: str) -> Finding:
    """One of our one-line errors ends with its remedy. Anything else may hold a compiler's log."""
    message = re.sub(r'^(cuda|Executor): | To run without the GPU, pass device="cpu"\.$', "", message)
    # The first full stop or semicolon outside brackets, and outside a path that the user has named.
    masked = message
    for name in ("TENSORRELAY_CC", settings.FOLDER, "XDG_CACHE_HOME", "HOME"):
        for piece in re.findall(r"[^/'\"]*[.;] [^/'\"]*", os.environ.get(name, "")):
            masked = masked.replace(piece, "_" * len(piece))
    parts = None if "\n" in message else re.fullmatch(r"((?:[^(]|\(.*\))*?)[.;] (.+?)\.?", masked)
    if parts is None:
        return Finding("FAIL", message)
    text, remedy = (message[slice(*parts.span(part))] for part in (1, 2))
    return Finding("FAIL", text, f"{remedy[0].upper()}{remedy[1:]}.")


def _ray() -> Finding:
    """On a Ray of its own, and with no kernel, so that it fails for none of the other checks' reasons."""
    import ray

    for name in (
        "TENSORRELAY_CC",
        settings.FOLDER,
        settings.LIMIT,
        settings.ALLOW_COMPILE,
        sockets.PORTS_VARIABLE,
    ):
        os.environ.pop(name, None)
    values = np.arange(1 << 17)  # Enough to go through the object store.
    with tr.Executor(1, device="cpu", address="local") as ex:
        _require_equal("a worker", ex.read(ex.create_dn_tensor(values)).result(), values)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        link = ex._stream.client.pool.queues[0].link
        while link is not None and link.describe() == ("ray", ""):  # It is still connecting.
            time.sleep(0.01)
        refusal = link and link.describe()[1]
    text = f"Ray {ray.__version__} started a worker, which took a tensor and gave it back"
    if not gpus and _has_device_files():
        remedy = "Check that `nvidia-smi` runs; in a container, give it the driver's `utility` capability."
        return Finding("FAIL", f"{text}, but Ray does not see this machine's GPU", remedy)
    if refusal:
        remedy = "Allow this user's processes Unix sockets and epoll. Until then each wait is slower."
        return Finding("warn", f"{text}, but with no direct channel: {refusal}", remedy)
    return Finding("ok", text)


def _cluster() -> Finding:
    from tensorrelay._cluster import connection
    from tensorrelay._cluster.survey import Survey

    if (address := connection.named(None)) is None:
        return Finding("skip", "no RAY_ADDRESS and no `ray start`, so an executor starts a Ray of its own")
    survey = Survey(address)
    text = f"executors join the Ray at {address}, of {count(survey.nodes(), 'node')}"
    if slow := [f"Executor {each['id']}: {line}" for each in survey.executors() for line in detours(each)]:
        remedy = f"Let the nodes reach each other at the ports of {sockets.PORTS_VARIABLE}, and share memory."
        return Finding("warn", "\n".join([f"{text}, but some lack a direct channel", *slow]), remedy)
    return Finding("ok", text)


def _channels() -> Finding:
    """Only the settings: it opens no port."""
    try:
        ports = sockets.parse_ports(os.environ.get(sockets.PORTS_VARIABLE))
    except tr.UsageError as error:
        return Finding("FAIL", str(error))
    if sys.platform != "linux":
        return Finding("skip", "off Linux, all traffic goes through Ray")
    if not ports:
        text = f"{sockets.PORTS_VARIABLE} is none, so what comes from other nodes goes through Ray"
        return Finding("warn", text, "For speed, set it to a range that the nodes may use, or unset it.")
    try:
        secured = "with Ray's TLS" if tls.is_required() and tls.Tls() else "without TLS, as Ray does"
    except OSError as error:
        remedy = "Give this node the certificate, the key and the authority that Ray uses."
        return Finding("warn", f"{error}, so traffic between nodes goes through Ray", remedy)
    where = "any free port" if ports == sockets.ANY_PORT else f"a port from {ports[0]} to {ports[-1]}"
    return Finding("ok", f"a worker that another node needs listens on {where}, {secured}")


def _compiler() -> Finding:
    backend = open_backend("cpu", threads=1, memory_limit=None)
    _add(backend)
    compiler = backend.compiler
    return Finding("ok", f"{compiler.version} built a kernel for {compiler.target}, which ran")


def _cache() -> Finding:
    try:
        chosen = settings.CacheSettings.here()
        disk = chosen.disk()
        kernels = [file.size for file in disk.files() if file.key]
    except tr.UsageError as error:
        return Finding("FAIL", str(error), "Correct or unset that variable.")
    except DiskError as error:
        return _failure(str(error))
    fill = f"{size(sum(kernels))} of {size(disk.limit)}"
    text = f"{disk.folder.parent} has {count(len(kernels), 'kernel')}, in {fill}"
    if not (kernels or chosen.may_compile()):
        remedy = "Run `tensorrelay cache warm`, or unset that variable."
        return Finding("warn", f"{text}, and {settings.ALLOW_COMPILE}=0 forbids compiling any", remedy)
    nearest = next(folder for folder in (disk.folder, *disk.folder.parents) if os.path.lexists(folder))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"room")
    except OSError as error:
        if kernels:  # As in an image that was warmed when it was built.
            remedy = "Warm it with every kernel that you use, or make it writable."
            return Finding("warn", f"{text}, and can take no more: {error.strerror}", remedy)
        return Finding("FAIL", f"{nearest} cannot be written: {error.strerror}")
    return Finding("ok", text)


def _shared_memory() -> Finding:
    from tensorrelay_workers.actors.ray_internals import least_object_store_bytes

    if sys.platform != "linux":
        return Finding("skip", "off Linux, workers' messages go through Ray")
    free, wanted = shutil.disk_usage("/dev/shm").free, least_object_store_bytes()
    if free < wanted:
        return Finding(
            "warn",
            f"/dev/shm has {size(free)} free, so Ray's object store of {size(wanted)} goes on the disk",
            f"Enlarge it, as by `docker run --shm-size={(wanted >> 30) + 1}g`.",
        )
    try:
        inbox = Inbox(0)
        Ring.reserve(inbox.door.open(inbox.door.memory, os.O_RDWR), 1)
    except (OSError, AttributeError) as error:
        text = f"workers of one node cannot share memory ({error}), so their copies go through Ray"
        return Finding("warn", text, "Mount /proc, and allow memfd_create.")
    return Finding("ok", f"/dev/shm has {size(free)} free, and workers of one node can share memory")


def _driver() -> Finding:
    """Asks the driver itself, as CuPy may be missing."""
    if _is_hidden():
        return Finding("skip", "CUDA_VISIBLE_DEVICES hides every GPU, so workers use the CPU")
    nothing = Finding("skip", "this machine has no NVIDIA GPU, so workers use the CPU")
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        cause = f"there is a GPU, but the driver's library does not load ({error})"
        remedy = "Install the NVIDIA driver; in a container, give it the driver's `compute` capability."
        return Finding("FAIL", cause, remedy) if _has_device_files() else nothing
    version, found = _driver_version(), ctypes.c_int()
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(found)):
        # An image may carry the library, or a stub of it, to a machine with no GPU.
        if not _has_device_files():
            return nothing
        remedy = "Correct or unset CUDA_VISIBLE_DEVICES." if status == _NO_DEVICE else ""
        return Finding("FAIL", f"there is a GPU, but the driver cannot use it (CUDA error {status})", remedy)
    if not found.value:
        return nothing
    cuda = f"CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 12000:
        return Finding("FAIL", f"it supports only {cuda}", "Update it to CUDA 12 or later.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = (visible.split(",") if visible else [*map(str, range(found.value))])[: found.value]
    return Finding("ok", f"it supports {cuda}, and has {count(len(cards), 'GPU')}", "", (*cards,))


def _cupy() -> Finding:
    from tensorrelay_workers.backends.cuda.compiler import Nvrtc
    from tensorrelay_workers.backends.cuda.toolkit import find_toolkit

    major = min(_driver_version() // 1000, 13)
    install = f'`pip install ".[cuda{major}]"` in a clone.'
    names = {(each.name or "").lower().replace("_", "-") for each in importlib.metadata.distributions()}
    if len(builds := sorted(name for name in names if re.fullmatch(r"cupy(-cuda\w+)?", name))) > 1:
        remedy = f"Run `pip uninstall {' '.join(builds)}`, then {install}"
        return Finding("FAIL", f"{' and '.join(builds)} are installed over each other", remedy)
    try:
        cupy, arch, _ = find_toolkit()
    except tr.UsageError as error:
        failure = _failure(str(error))
        # Without CuPy a worker cannot tell which extra suits the driver.
        return failure._replace(remedy=f"Run {install}") if "` or `" in failure.remedy else failure
    return Finding("ok", f"CuPy {cupy.__version__}, with {Nvrtc(cupy, f'sm_{arch}').version} and cuBLAS")


def _gpu() -> Finding:
    backend = open_backend("cuda", threads=1, memory_limit=None)
    _add(backend)
    x, y = _samples()
    product = _run(backend, "matmul", {"lhs": x, "rhs": y}, "out", (1.0, 0.0), accumulator="float32")
    _require_equal("a matmul", product, x @ y)
    cupy = sys.modules["cupy"]
    try:
        # Unlike ours, CuPy's own kernels need CUDA's headers.
        with backend.user_code():
            total = (cupy.asarray(x) + cupy.asarray(y)).get()
    except Exception as error:
        major = cupy.cuda.driver.get_build_version() // 1000
        remedy = f'Run `pip install ".[cuda{major}]"` in a clone, which brings CUDA\'s headers.'
        return Finding("FAIL", f"CuPy cannot run a kernel of its own: {error}", remedy)
    _require_equal("CuPy's own kernel", total, x + y)
    return Finding("ok", f"{backend.compiler.target} ran a compiled kernel, a matmul and a kernel of CuPy's")


def _peers() -> Finding:
    """A copy between each two cards, or between two workers on the only one."""
    import ray

    from tensorrelay._cluster.survey import Survey

    values = np.arange(1 << 17)
    with tr.Executor(max(len(_driver().cards), 2), device="cuda", address="local") as ex:
        pairs = [*itertools.combinations(range(len(ex.workers)), 2)]
        survey, lacking = Survey(ray.get_runtime_context().gcs_address), pairs
        # A copy for which a worker was late opens no path, and the workers' figures come a second later.
        while lacking:
            for source, target in lacking:
                copy = ex.create_dn_tensor(shape=values.shape, dtype=values.dtype, on=target)
                ex.memcpy(copy, ex.create_dn_tensor(values, on=source))
                _require_equal(f"a copy from worker {source} to {target}", ex.read(copy).result(), values)
            time.sleep(0.2)
            (seen,) = survey.executors() or [{"workers": []}]
            paths = [path for worker in seen["workers"] for path in worker["gpu_paths"] or ()]
            opened = [tuple(path["workers"]) for path in paths if path["why"] != OPENING]
            lacking = [pair for pair in pairs if opened.count(pair) < 2]
    if any(path["path"] == "host" for path in paths):
        remedy = "Until that is mended, their copies and collectives are several times slower."
        return Finding("warn", "\n".join(gpu_paths(seen)), remedy)
    return Finding("ok", "\n".join(gpu_paths(seen)))


CHECKS: dict[str, Callable[[], Finding]] = {
    check.__name__[1:]: check
    for check in (_ray, _cluster, _channels, _compiler, _cache, _shared_memory, _driver, _cupy, _gpu, _peers)
}


def _is_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _has_device_files() -> bool:
    return bool(glob.glob(_DEVICE_FILES)) and not _is_hidden()


def _driver_version() -> int:
    """12080 for CUDA 12.8."""
    version = ctypes.c_int()
    ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _samples() -> Sequence[NDArray[Any]]:
    """Small whole numbers, so that every sum of their products is exact."""
    return [*np.random.default_rng(0).integers(-8, 9, (2, _SIDE, _SIDE)).astype(np.float32)]


def _add(backend: Backend) -> None:
    x, y = _samples()
    total = _run(backend, "tensor_op", {"input_1": x, "input_2": y}, "output", (2.0, 1.0, 0.0), op="add")
    _require_equal("a compiled kernel", total, 2 * x + y)


def _run(
    backend: Backend,
    kind: str,
    inputs: dict[str, NDArray[Any]],
    output: str,
    scalars: Sequence[float],
    **params: str,
) -> NDArray[Any]:
    """One op on samples, compiled afresh whatever the cache holds."""
    layout = Layout.dense("float32", (_SIDE, _SIDE))
    roles = enumerate([*inputs, output])
    operands = tuple(Operand(role, WRITE if role == output else READ, at, layout) for at, role in roles)
    plan = backend.prepare(Signature(kind, operands, params))
    launch = plan.bind([backend.load(source, backend.compiler.compile(source)) for source in plan.kernels])
    blocks = [backend.allocate(layout.nbytes) for _ in operands]
    for block, values in zip(blocks, inputs.values(), strict=False):
        backend.upload(block, layout, values)
    launch(blocks, scalars)
    result = backend.download(blocks[-1], layout)
    backend.fence()()
    return result


def _require_equal(what: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
    if not np.array_equal(actual, expected):
        raise ArithmeticError(f"{what} gave wrong numbers")
