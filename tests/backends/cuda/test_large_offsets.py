"""Elements past the 2³²-th. Only a few pages of the buffer are touched, so it costs the double nothing."""

import numpy as np

from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import READ, WRITE, Operand, Signature
from tests.support import device

STRIDE = (1 << 28) + 16
ROWS = 18
"""Enough to be tiled, and for the last to start past 2³²."""


def test_transfers_and_kernels_index_in_64_bits(cuda):
    host = device.sample("int8", (ROWS, 32))
    far = Layout("int8", host.shape, (STRIDE, 1), 0, (ROWS - 1) * STRIDE + 32)
    block = cuda.allocate(far.capacity)
    cuda.upload(block, far, host)

    def run(kind, inputs, outputs, scalars=(), **params):
        operands = [Operand(role, READ, 0, layout) for role, layout in inputs.items()]
        blocks = [block] * len(inputs)
        for role, layout in outputs.items():
            operands.append(Operand(role, WRITE, len(operands), layout))
            blocks.append(cuda.allocate(layout.nbytes))
        device.bind(cuda, Signature(kind, tuple(operands), params))(blocks, scalars)
        result = cuda.download(blocks[-1], operands[-1].layout)
        cuda.fence()()
        return result

    assert np.array_equal(run("copy", {"src": far}, {"dst": Layout.dense("int8", host.shape)}), host)

    best = {"values": Layout.dense("int8", (32, 1)), "indices": Layout.dense("int64", (32, 1))}
    assert np.array_equal(run("topk", {"x": far.permute((1, 0))}, best, largest=True)[:, 0], host.argmax(0))

    wide = host.astype("int32")
    for m, k in ((ROWS, 32), (ROWS, 31), (2, 32)):
        lhs, rhs = far._replace(shape=(m, k)), far._replace(shape=(ROWS, k)).permute((1, 0))
        out = {"out": Layout.dense("int32", (m, ROWS))}
        product = run("matmul", {"lhs": lhs, "rhs": rhs}, out, (1, 0), accumulator="int32")
        assert np.array_equal(product, wide[:m, :k] @ wide[:, :k].T)
    lhs, out = far.permute((1, 0))._replace(shape=(2, ROWS)), {"out": Layout.dense("int32", (2, 32))}
    product = run("matmul", {"lhs": lhs, "rhs": far}, out, (1, 0), accumulator="int32")
    assert np.array_equal(product, wide.T[:2] @ wide)
    cuda.free(block)
