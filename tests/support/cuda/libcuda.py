"""The calls on graphs that the back end makes of the driver's library itself."""

import ctypes
import itertools

from tests.support.cuda.api import INVALID_VALUE, CUDADriverError


class LibCuda:
    """It takes what ctypes would pass on whole: a bare Python integer would be cut to 32 bits."""

    def __init__(self, gpu, driver, captured):
        self._gpu, self._driver, self._captured = gpu, driver, captured
        self._handles = itertools.count(1 << 40)
        self.graphs, self.executables = {}, {}
        self.updates = 0
        self._conditions, self._bodies = {}, {}

    def _give(self, out, table, value):
        out._obj.value = next(self._handles)
        table[out._obj.value] = value
        return 0

    def _node(self, params):
        words = (ctypes.c_uint32 * 18).from_buffer(params._obj)
        function, *_, parameters, extra, kernel, context = (ctypes.c_uint64 * 9).from_buffer(params._obj)
        assert kernel == context == 0
        return [self._driver._prepare(function, *words[2:9], parameters, extra)]

    def cuGraphCreate(self, out, flags):
        assert flags.value == 0
        return self._give(out, self.graphs, {})

    def cuGraphAddKernelNode_v2(self, out, graph, dependencies, count, params):
        nodes = self.graphs[graph.value]
        assert dependencies[: count.value] == [*nodes][-1:], "nodes without an edge may run in any order"
        try:
            return self._give(out, nodes, self._node(params))
        except CUDADriverError as error:
            return error.status

    def cuGraphAddChildGraphNode(self, out, graph, dependencies, count, child):
        nodes = self.graphs[graph.value]
        assert dependencies[: count.value] == [*nodes][-1:], "nodes without an edge may run in any order"
        return self._give(out, nodes, [*self._captured[child.value]])

    def cuCtxGetCurrent(self, out):
        out._obj.value = id(self)
        return 0

    def cuGraphConditionalHandleCreate(self, out, graph, context, default, flags):
        """The handle is the address that the shim's cudaGraphSetConditional writes to."""
        assert (context.value, flags.value) == (id(self), 0)
        condition = ctypes.c_uint(1)
        out._obj.value = ctypes.addressof(condition)
        self._conditions[out._obj.value] = graph.value, condition
        return 0

    def cuGraphAddNode(self, out, graph, dependencies, count, params):
        nodes, words = self.graphs[graph.value], (ctypes.c_uint64 * 32).from_buffer(params._obj)
        assert dependencies[: count.value] == [*nodes][-1:], "nodes without an edge may run in any order"
        owner, condition = self._conditions.pop(words[2])
        assert (*words[:2], *words[3:], owner) == (13, 0, 1 << 32, 0, id(self), *[0] * 26, graph.value)
        body = ctypes.c_void_p()
        self._give(ctypes.byref(body), self.graphs, inner := {})
        self._bodies.setdefault(graph.value, []).append(body)
        words[4] = ctypes.addressof(body)

        def run():
            works = [work for work, _ in itertools.chain(*inner.values())] if condition.value else ()
            return next(filter(None, (work() for work in works)), None)

        return self._give(out, nodes, [(run, "conditional")])

    def cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        nodes, new = self.executables[executable.value][1], self._captured[child.value]
        if [name for _, name in new] != [name for _, name in nodes[node.value]]:
            return INVALID_VALUE
        nodes[node.value] = [*new]
        self.updates += 1
        return 0

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        assert flags.value == 0
        for body in self._bodies.get(graph.value, ()):
            if any(
                name in ("nccl", "flag") for _, name in itertools.chain(*self.graphs[body.value].values())
            ):
                return INVALID_VALUE
        return self._give(out, self.executables, (graph.value, dict(self.graphs[graph.value])))

    def cuGraphExecKernelNodeSetParams_v2(self, executable, node, params):
        graph, nodes = self.executables[executable.value]
        if node.value not in self.graphs.get(graph, ()):
            return INVALID_VALUE
        nodes[node.value] = self._node(params)
        self.updates += 1
        return 0

    def cuGraphLaunch(self, executable, stream):
        with self._gpu.lock:
            if status := self._gpu.error or self._gpu.refusal(stream.value, capturable=False):
                return status
            self._gpu.graph_launches += 1
            for work, name in itertools.chain(*self.executables[executable.value][1].values()):
                self._gpu.submit(stream.value, work, name)
        return 0

    def cuGraphExecDestroy(self, executable):
        del self.executables[executable.value]
        return 0

    def cuGraphDestroy(self, graph):
        for each in graph, *self._bodies.pop(graph.value, ()):
            del self.graphs[each.value]
        return 0
