"""CUDA graphs whose kernels can be given other arguments. CuPy has no call for that."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p
from dataclasses import dataclass
from typing import Any

from tensorrelay_workers.backends.cuda.device import Device, is_kernel, parameters_of
from tensorrelay_workers.backends.trace import Call


class NodeParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("geometry", c_uint * 7),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class ConditionalParams(ctypes.Structure):
    """CUgraphNodeParams, with a CUDA_CONDITIONAL_NODE_PARAMS in its union."""

    _fields_ = (
        ("type", c_uint * 4),
        ("handle", c_ulonglong),
        ("kind", c_uint),
        ("size", c_uint),
        ("bodies", ctypes.POINTER(c_void_p)),
        ("context", c_void_p),
        ("reserved", c_ulonglong * 26),
    )


CONDITIONAL, IF = 13, 0


@dataclass(frozen=True)
class Aside:
    """The function of a `Call` that starts work beside its stream; with None, that waits for such work."""

    device: Device
    work: Callable[[Any], None] | None

    def __call__(self, stream: int, _: bytes) -> None:
        (self.work or self.device.join)(self.device.stream_at(stream))

    def joined(self, stream: int, arguments: bytes) -> None:
        self(stream, arguments)
        self.device.join(self.device.stream_at(stream))


class Graph:
    """Calls that run one after another. A library's is captured, and becomes a child graph."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._driver = device.library
        self._nodes: list[c_void_p] = []
        self._graph, self._executable = c_void_p(), c_void_p()
        device.activate()
        self._check(self._driver.cuGraphCreate(byref(self._graph), c_uint(0)))
        # A node is named by the graph that it was added to, so that lives as long as the executable one.
        weakref.finalize(self, _destroy, device, self._graph, self._executable).atexit = False

    def add(self, call: Call) -> None:
        self._add(self._graph, self._nodes, call)

    def add_conditional(self, setter: Callable[[int], Call], calls: Sequence[Call]) -> None:
        """Calls that run only if a kernel before them, which is given the condition's handle, sets that."""
        driver, context, handle = self._driver, c_void_p(), c_ulonglong()
        self._check(driver.cuCtxGetCurrent(byref(context)))
        unset = c_uint(0), c_uint(0)
        self._check(driver.cuGraphConditionalHandleCreate(byref(handle), self._graph, context, *unset))
        self.add(setter(handle.value))
        params = ConditionalParams((CONDITIONAL,), handle, IF, 1, None, context)
        self._check(driver.cuGraphAddNode(*_place(self._graph, self._nodes), byref(params)))
        body: list[c_void_p] = []
        for call in calls:
            self._add(c_void_p(params.bodies[0]), body, call)

    def instantiate(self) -> None:
        flags = c_ulonglong(0)
        self._check(self._driver.cuGraphInstantiateWithFlags(byref(self._executable), self._graph, flags))

    def _add(self, graph: c_void_p, nodes: list[c_void_p], call: Call) -> None:
        if is_kernel(call):
            params, _kept = _params(call)
            self._check(self._driver.cuGraphAddKernelNode_v2(*_place(graph, nodes), byref(params)))
        else:
            with self._captured(call) as child:
                self._check(self._driver.cuGraphAddChildGraphNode(*_place(graph, nodes), child))

    def update(self, at: int, call: Call) -> bool:
        """Launches that are under way keep the arguments that they had.

        False if a library now starts other kernels, so that the graph has to be made anew.
        """
        node = self._executable, self._nodes[at]
        if not is_kernel(call):
            with self._captured(call) as child:
                return not self._driver.cuGraphExecChildGraphNodeSetParams(*node, child)
        params, _kept = _params(call)
        self._check(self._driver.cuGraphExecKernelNodeSetParams_v2(*node, byref(params)))
        return True

    @contextlib.contextmanager
    def _captured(self, call: Call) -> Iterator[c_void_p]:
        """The driver takes a copy of a child graph.

        `Device.capture` would also instantiate and upload it, which a child does not need.
        """
        runtime, stream = self._device.runtime, self._device.capturing.ptr
        runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
        try:
            self._device.repeat(stream, call)
        except BaseException:
            # Ending a capture that has been invalidated raises, but does end it.
            with contextlib.suppress(*self._device.errors):
                runtime.graphDestroy(runtime.streamEndCapture(stream))
            raise
        child = runtime.streamEndCapture(stream)
        try:
            yield c_void_p(child)
        finally:
            runtime.graphDestroy(child)

    def launch(self) -> None:
        self._check(self._driver.cuGraphLaunch(self._executable, c_void_p(self._device.stream.ptr)))

    def _check(self, status: int) -> None:
        if status:
            raise self._device.cupy.cuda.driver.CUDADriverError(status)


def _place(graph: c_void_p, nodes: list[c_void_p]) -> tuple[Any, ...]:
    """The first arguments of a call that adds a node behind the last, which `nodes` gains."""
    last, count = (c_void_p * 1)(*nodes[-1:]), c_size_t(bool(nodes))
    nodes.append(c_void_p())
    return byref(nodes[-1]), graph, last, count


def _params(call: Call) -> tuple[NodeParams, Any]:
    """Also gives what they point to."""
    parameters = parameters_of(call)
    return NodeParams(call.function, tuple(call.options[0]), ctypes.addressof(parameters)), parameters


def _destroy(device: Device, graph: c_void_p, executable: c_void_p) -> None:
    """The driver lets launches finish first."""
    if executable:
        device.library.cuGraphExecDestroy(executable)
    device.library.cuGraphDestroy(graph)
