"""GPU to GPU: NCCL between cards, and CUDA IPC where workers share one."""

import os

from tensorrelay_workers.backends.base import Backend
from tensorrelay_workers.backends.communicator import IPC, Communicator
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.peers.base import as_path_error
from tensorrelay_workers.backends.cuda.peers.ipc import Ipc
from tensorrelay_workers.backends.cuda.peers.nccl import Nccl


def card(device: Device) -> str:
    """NCCL takes one card for two if their ranks differ in NCCL_HOSTID, and so it can be tested on one."""
    device.activate()
    # CuPy reads it as a C string, which runs on into a field that is undefined on Linux.
    uuid = device.runtime.getDeviceProperties(device.ordinal)["uuid"][:16]
    return f"{os.environ.get('NCCL_HOSTID', '')}/{bytes(uuid).hex()}"


def open_communicator(backend: Backend, device: Device, path: str, rank: int, size: int) -> Communicator:
    with as_path_error(device):
        return (Ipc if path == IPC else Nccl)(backend, device, rank, size)
