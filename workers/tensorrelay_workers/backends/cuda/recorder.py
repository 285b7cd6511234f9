"""Runs of kernels and of calls of libraries become CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrelay_workers.backends.base import Backend, Block, Bound, CommandBuffer, Gated, Placed, noting
from tensorrelay_workers.backends.cuda import gating
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.express import CudaExpress
from tensorrelay_workers.backends.cuda.graphs import Aside
from tensorrelay_workers.backends.recording import NativeRecorder, Traced
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.errors import Error
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.replay import Express, Hop

UNROLLED_KERNELS = 128
"""Launching a graph costs as much as several small kernels, so a short run is repeated up to this length."""


class CudaRecorder(NativeRecorder):
    def __init__(self, backend: Backend, device: Device, load: Callable[[KernelSource], int]) -> None:
        super().__init__(backend)
        self._load = load
        self._device = device

    def _native(self, programs: Sequence[Any], kernels: Sequence[Traced]) -> CommandBuffer:
        device, most = self._device, max(UNROLLED_KERNELS // len(kernels), 1)
        # NCCL wants a graph to meet the one that its peer captured from the same calls.
        most = 1 if any(isinstance(kernel.function, Aside) for kernel, _ in kernels) else most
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

    def gated(
        self, ops: Sequence[Bound], flag: tuple[Block, Layout] | None, spread: Callable[[int, int], None]
    ) -> Gated | None:
        device = self._device
        if device.runtime.driverGetVersion() < gating.OLDEST_CUDA or not all(
            op.plan.recordable for op in ops
        ):
            return None
        calls = [call for call, _ in self._trace(ops)[0]]
        try:
            return gating.GatedGraph(self.backend, device, self._load(gating.SOURCE), calls, flag, spread)
        except (*device.errors, Error, MemoryError):  # As when a library adds a node that it may not hold.
            return None

    def relocatable(
        self, programs: Sequence[Any], stages: Sequence[Placed | Hop | None], worker: int
    ) -> Express:
        return CudaExpress(self._device, stages)


def _capture(device: Device, kernels: Sequence[Traced]) -> Any:
    def work(stream: Any) -> None:
        for kernel, site in kernels:
            with noting(site):
                device.repeat(stream.ptr, kernel)

    return device.capture(work)
