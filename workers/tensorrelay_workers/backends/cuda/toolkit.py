"""Finds CuPy, the driver and the CUDA libraries, or says which is missing and how to get it."""

import importlib
import os
import re
from typing import Any, NamedTuple

from tensorrelay_workers.protocol.errors import UsageError

OLDEST_CUPY = (14, 2)
OLDEST_ARCH = 70


class Toolkit(NamedTuple):
    cupy: Any
    arch: int
    """The GPU's compute capability: 90 for `sm_90`."""
    ordinal: int
    """CUDA's number for the GPU in this process."""


def find_toolkit(card: str | None = None) -> Toolkit:
    """`card` is a GPU as CUDA_VISIBLE_DEVICES names it. The default is the first that is visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if card is not None:
        # Ray can be told not to. It makes the card the default of every thread, a user's own too.
        os.environ["CUDA_VISIBLE_DEVICES"] = card
    cupy = _import_cupy()
    runtime = cupy.cuda.runtime
    built_for = cupy.cuda.driver.get_build_version() // 1000
    driver = runtime.driverGetVersion() // 1000
    if driver == 0:
        raise _unusable("no NVIDIA driver is loaded", "Install one, or give the container its GPUs.")
    if driver < 12:
        raise _unusable(f"the NVIDIA driver supports only CUDA {driver}", "Update it to CUDA 12 or later.")
    if driver < built_for:
        raise _unusable(
            f"CuPy is built for CUDA {built_for} and the driver supports only CUDA {driver}",
            _switch(built_for, driver),
        )
    try:
        ordinal = 0 if card is None else _ordinal(card, visible, runtime.getDeviceCount())
        runtime.setDevice(ordinal)
        arch = int(cupy.cuda.Device(ordinal).compute_capability)
    except runtime.CUDARuntimeError as error:
        raise _unusable(
            f"CUDA cannot use the GPU ({error})", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        ) from None
    if arch < OLDEST_ARCH:
        raise _unusable(f"the GPU is sm_{arch}", f"Tensorrelay needs sm_{OLDEST_ARCH} or later.")
    _check_libraries(cupy, arch, built_for, driver)
    return Toolkit(cupy, arch, ordinal)


def _ordinal(card: str, visible: str | None, count: int) -> int:
    """CUDA reads CUDA_VISIBLE_DEVICES once, so if it started earlier it counts the cards of that time."""
    if count == 1:
        return 0
    cards = visible.split(",") if visible else [str(index) for index in range(count)]
    if len(cards) != count or card not in cards:
        raise _unusable(
            f"CUDA was started in the worker's process before Ray gave it GPU {card}",
            "Keep CUDA calls out of setup hooks, or set RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1.",
        )
    return cards.index(card)


def _import_cupy() -> Any:
    either = f"Run {_install(12)} or {_install(13)} in a clone, for the CUDA version that `nvidia-smi` shows."
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise _unusable("CuPy is not installed", either) from None
        raise _unusable(f"CuPy does not import ({_one_line(error)})", either) from None
    if tuple(map(int, re.findall(r"\d+", cupy.__version__)[:2])) < OLDEST_CUPY:
        raise _unusable(f"CuPy {cupy.__version__} is older than {OLDEST_CUPY[0]}.{OLDEST_CUPY[1]}", either)
    return cupy


def _check_libraries(cupy: Any, arch: int, built_for: int, driver: int) -> None:
    remedy = f"Run {_install(built_for)} in a clone."
    if built_for == 12 and driver > 12:
        remedy += f" Or move to the driver's CUDA 13. {_switch(12, 13)}"
    # Both libraries load on first use, and what a failure raises differs between CuPy's releases.
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
        supported = cupy.cuda.nvrtc.getSupportedArchs()
    except Exception as error:
        raise _unusable(f"NVRTC for CUDA {built_for} is missing ({_one_line(error)})", remedy) from None
    try:
        _ = cupy.cuda.cublas
    except Exception as error:
        raise _unusable(f"cuBLAS for CUDA {built_for} is missing ({_one_line(error)})", remedy) from None
    if major > driver:
        raise _unusable(f"NVRTC {major}.{minor} builds code that a CUDA {driver} driver cannot load", remedy)
    if arch not in supported:
        if arch < min(supported):
            remedy = _switch(built_for, 12)
        raise _unusable(f"NVRTC {major}.{minor} cannot compile for this GPU, sm_{arch}", remedy)


def _install(major: int) -> str:
    return f'`pip install ".[cuda{major}]"`'


def _switch(old: int, new: int) -> str:
    return f"Run `pip uninstall cupy-cuda{old}x`, then {_install(new)} in a clone."


def _one_line(error: Exception) -> str:
    return " ".join(str(error).replace("==", "").split()) or type(error).__name__


def _unusable(cause: str, remedy: str) -> UsageError:
    return UsageError(f'cuda: {cause}. {remedy} To run without the GPU, pass device="cpu".')
