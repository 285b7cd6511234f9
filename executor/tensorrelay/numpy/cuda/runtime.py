"""The part of `cupy.cuda.runtime` that has a meaning here."""

from typing import NoReturn

from tensorrelay._api.devices import Device
from tensorrelay.numpy._base import stream_of
from tensorrelay.numpy._missing import missing
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["deviceSynchronize", "getDevice", "getDeviceCount", "setDevice"]


def deviceSynchronize() -> None:
    Device(stream_of()).synchronize()


def getDeviceCount() -> int:
    """An executor is one device, however many workers it has."""
    return 1


def getDevice() -> int:
    return 0


def setDevice(device: int) -> None:
    if device != 0:
        raise UsageError(
            f"there is no device {device!r}: device 0 is the whole executor, which splits large arrays over "
            "all its workers. To place one yourself, use x.to(worker) or ex.shard"
        )


def __getattr__(name: str) -> NoReturn:
    raise missing("cuda.runtime", name)
