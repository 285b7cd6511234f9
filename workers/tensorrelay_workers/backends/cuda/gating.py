"""An iteration that the device skips once a flag is set, by the conditional nodes of CUDA 12.4.

A conditional node may hold only kernels and copies. So transfers to peers lie between such nodes, and take
place in every launch.
"""

import itertools
from collections.abc import Callable, Sequence

from tensorrelay_workers.backends.base import Backend, Block
from tensorrelay_workers.backends.cuda import kernels
from tensorrelay_workers.backends.cuda.device import Device
from tensorrelay_workers.backends.cuda.graphs import Aside, Graph
from tensorrelay_workers.backends.trace import Call, Trace
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Layout

OLDEST_CUDA = 12040
SOURCE = kernels.source("gate", {})

_STATE = Layout.dense("int64", (2,))
"""Whether the flag has been set, and the number of iterations up to then."""


class GatedGraph:
    def __init__(
        self,
        backend: Backend,
        device: Device,
        gate: int,
        calls: Sequence[Call],
        flag: tuple[Block, Layout] | None,
        spread: Callable[[int, int], None],
    ) -> None:
        self._backend = backend
        with device.stream:
            pointer = device.cupy.cuda.alloc(_STATE.nbytes)
        self._state = state = Block(pointer.ptr, _STATE.nbytes, pointer)
        self._graph = graph = Graph(device)
        watched = (0, 0, 0)
        if flag is not None:
            block, layout = flag
            dtype = DType.named(layout.dtype)
            part = dtype.real.itemsize * dtype.is_inexact
            watched = block.address + layout.byte_offset, layout.itemsize, part

        def kernel(condition: int) -> Call:
            arguments = kernels.words(state.address, condition, *watched)
            return Call(gate, arguments, ((1, 1, 1, 1, 1, 1, 0), [len(arguments)]))

        def add_transfers(run: Sequence[Call]) -> None:
            for call in run:
                if call.function.work is not None:
                    graph.add(call._replace(function=call.function.joined))

        for is_aside, run in itertools.groupby(calls, lambda call: isinstance(call.function, Aside)):
            if is_aside:
                add_transfers([*run])
            else:
                graph.add_conditional(kernel, [*run])
        graph.add(kernel(0))
        (last := Trace(0)).call(spread, state.address, _STATE.itemsize)
        add_transfers(last.calls)
        graph.instantiate()

    def __call__(self, times: int) -> None:
        self._backend.clear(self._state)
        for _ in range(times):
            self._graph.launch()

    def outcome(self) -> tuple[int, bool]:
        state = self._backend.download(self._state, _STATE)
        self._backend.fence()()
        return int(state[1]), bool(state[0])
