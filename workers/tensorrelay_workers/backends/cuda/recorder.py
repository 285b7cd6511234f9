"""Runs of kernels and of calls of libraries become CUDA graphs."""

import contextlib
from collections.abc import Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend, CommandBuffer, Placed, noting
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.express import CudaExpress
from tensorrelay_workers.backends.recording import NativeRecorder, Traced
from tensorrelay_workers.protocol.replay import Express, Hop

UNROLLED_KERNELS = 128
"""Launching a graph costs as much as several small kernels, so a short run is repeated up to this length."""


class CudaRecorder(NativeRecorder):
    def __init__(self, backend: Backend, device: Device) -> None:
        super().__init__(backend)
        self._device = device

    def _native(self, programs: Sequence[Any], kernels: Sequence[Traced]) -> CommandBuffer:
        device, most = self._device, max(UNROLLED_KERNELS // len(kernels), 1)
        graphs = {1: _capture(device, kernels)}

        def command_buffer(times: int) -> None:
            device.activate()
            while times > 0:
                # Powers of two, so that a few graphs serve every count.
                iterations = 1 << min(times, most).bit_length() - 1
                if iterations not in graphs:
                    graphs[iterations] = _capture(device, [*kernels] * iterations)
                graphs[iterations].launch(device.stream)
                times -= iterations

        return command_buffer

    def relocatable(
        self, programs: Sequence[Any], stages: Sequence[Placed | Hop | None], worker: int
    ) -> Express:
        return CudaExpress(self._device, stages)


def _capture(device: Device, kernels: Sequence[Traced]) -> Any:
    device.activate()
    stream = device.capturing
    stream.begin_capture(device.runtime.streamCaptureModeRelaxed)
    try:
        for kernel, site in kernels:
            with noting(site):
                device.repeat(stream.ptr, kernel)
    except BaseException:
        # Ending a capture that has been invalidated raises, but does end it.
        with contextlib.suppress(*device.errors):
            stream.end_capture()
        raise
    graph = stream.end_capture()
    graph.upload(device.stream)
    return graph
