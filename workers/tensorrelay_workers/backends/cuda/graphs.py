"""CUDA graphs whose kernels can be given other arguments. CuPy has no call for that."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_ulonglong, c_void_p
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


class Graph:
    """Calls that run one after another. A library's is captured, and becomes a child graph."""

    def __init__(self, device: Device, calls: Sequence[Call]) -> None:
        self._device = device
        self._driver = driver = device.library
        self._nodes: list[c_void_p] = []
        graph, self._executable = c_void_p(), c_void_p()
        device.activate()
        self._check(driver.cuGraphCreate(byref(graph), c_uint(0)))
        # A node is named by the graph that it was added to, so that lives as long as the executable one.
        weakref.finalize(self, _destroy, device, graph, self._executable).atexit = False
        for call in calls:
            node, last = c_void_p(), (c_void_p * 1)(*self._nodes[-1:])
            place = byref(node), graph, last, c_size_t(bool(self._nodes))
            if is_kernel(call):
                params, _kept = _params(call)
                self._check(driver.cuGraphAddKernelNode_v2(*place, byref(params)))
            else:
                with self._captured(call) as child:
                    self._check(driver.cuGraphAddChildGraphNode(*place, child))
            self._nodes.append(node)
        self._check(driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, c_ulonglong(0)))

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
        """The driver takes a copy of a child graph."""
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


def _params(call: Call) -> tuple[NodeParams, Any]:
    """Also gives what they point to."""
    parameters = parameters_of(call)
    return NodeParams(call.function, tuple(call.options[0]), ctypes.addressof(parameters)), parameters


def _destroy(device: Device, graph: c_void_p, executable: c_void_p) -> None:
    """The driver lets launches finish first."""
    if executable:
        device.library.cuGraphExecDestroy(executable)
    device.library.cuGraphDestroy(graph)
