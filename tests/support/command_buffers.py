"""Ops that stay on a back end, to be launched one by one or recorded."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from tensorrelay_workers.backends.base import Bound
from tensorrelay_workers.protocol.layout import Layout
from tests.support import device


class Studio:
    """Gives each array that its ops use a block, which is larger than the array."""

    def __init__(self, backend):
        self.backend = backend
        self.recorder = backend.recorder()
        self._buffers = {}
        self._sites = 0

    def ops(self, work, *args, **kwargs):
        """Those that a function of the back end passes to `device.run`."""
        with mock.patch.object(device, "run") as run:
            work(self.backend, *args, **kwargs)
        return [self.op(*call.args[1:], **call.kwargs) for call in run.call_args_list]

    def op(self, kind, tensors, scalars=(), **params):
        plan = self.backend.prepare(device.describe(kind, tensors, **params))
        blocks = [self._block(device.buffer_of(view)) for view, _ in tensors.values()]
        self._sites += 1
        site = f"job.py:{self._sites}"
        return Bound(plan, device.programs(self.backend, plan.kernels), blocks, scalars, site)

    def _block(self, array):
        if id(array) not in self._buffers:
            flat = array.ravel("K").view(np.uint8)
            block, layout = self.backend.allocate(flat.nbytes + 64), Layout.dense("uint8", flat.shape)
            self.backend.upload(block, layout, flat)
            self._buffers[id(array)] = block, layout, flat, array
        return self._buffers[id(array)][0]

    def record(self, ops):
        return self.recorder.record(device.programs(self.backend, self.recorder.kernels), ops)

    def rewind(self):
        for block, layout, flat, _ in self._buffers.values():
            self.backend.upload(block, layout, flat)

    def contents(self):
        arrays = [self.backend.download(block, layout) for block, layout, *_ in self._buffers.values()]
        self.backend.fence()()
        return [array.tobytes() for array in arrays]

    def read(self, array):
        values = self.backend.download(self._block(array), device.layout_of(array))
        self.backend.fence()()
        return values.copy()

    def one_by_one(self, ops, times):
        """The contents after launching them so. The blocks are then as they were at first."""
        self.rewind()
        for op in ops * times:
            op.plan.bind(op.programs)(op.blocks, op.scalars)
        contents = self.contents()
        self.rewind()
        return contents

    def close(self):
        self.recorder.release()
        for block, *_ in self._buffers.values():
            self.backend.free(block)


@contextmanager
def opened_studio(backend):
    used, studio = backend.used, Studio(backend)
    try:
        yield studio
    finally:
        studio.close()
    assert backend.used == used, "the recorder kept a temporary"
