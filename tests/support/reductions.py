"""Runs `reduce` and `softmax` on any back end, with axes given as NumPy takes them."""

import math

import numpy as np

from tensorrelay_workers.protocol.fused import INPUT, Node
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support import device


def arrange(inputs, axes, nodes=None):
    """The inputs as tensors with `axes` last, the params, and the order of the axes."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    axes = range(len(shape)) if axes is None else axes
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    views = [np.broadcast_to(x, shape).transpose(order) for x in inputs]
    params = {"nodes": nodes or (Node(INPUT, inputs[0].dtype.name),), "reduced": len(axes)}
    return views, params, order


def operands(views, out):
    return {f"input {at}": (view, READ) for at, view in enumerate(views)} | {"output": (out, WRITE)}


def reduce(backend, op, inputs, axes, dtype, *, nodes=None, scalars=(), ddof=0):
    views, params, _ = arrange(inputs, axes, nodes)
    split = views[0].ndim - params["reduced"]
    out = np.full(views[0].shape[:split], 77).astype(dtype)
    if op in ("var", "std"):
        scalars = (*scalars, float(max(math.prod(views[0].shape[split:]) - ddof, 0)))
    device.run(backend, "reduce", operands(views, out), scalars, op=op, **params)
    return out


def softmax(backend, inputs, axes, *, nodes=None, scalars=()):
    views, params, order = arrange(inputs, axes, nodes)
    out = np.zeros(np.broadcast_shapes(*(x.shape for x in inputs)), params["nodes"][-1].dtype)
    device.run(backend, "softmax", operands(views, out.transpose(order)), scalars, **params)
    return out


def cases(make):
    """Arrays from `make(shape)` with axes to reduce, which between them take every path of both back ends.

    Those of `cases(make)["unit"]` are read along a stride of 1, so on the CPU they share one kernel.
    """
    cube = make((5, 70, 6))
    unit = [
        (make(()), None),
        (make((1, 1)), (1,)),
        (make((5, 3)), ()),
        (make((37,)), None),
        (make((300_007,)), None),
        (make((3, 4099)), (1,)),
        (make((7, 131)), (1,)),
        (make((700, 16)), (1,)),
        (make((3, 40)), (1,)),
        (make((1100, 3)), (1,)),
        (make((77, 1030)), (0,)),
        (make((90_001, 3)), (0,)),
        (make((4200, 70)), (0,)),
        (make((1500, 5))[:, :3], None),
        (make((9, 200))[::-1, :150], None),
        (make((90, 20)).T, None),
        (make((4, 2, 9, 2)), (1, 3)),
        *((cube, axes) for axes in ((0,), (1,), (0, 2), (0, 1), (1, 2))),
        (cube.transpose(2, 0, 1), (0, 1)),
        (np.broadcast_to(make((90,)), (20, 90)), (0,)),
        (np.broadcast_to(make((90,)), (20, 90)), None),
    ]
    strided = [
        (make((5000,))[::-3], None),
        (make((40, 300))[::-1, ::2], (0,)),
        (make((300, 40))[:, ::-2], (1,)),
        (make((3,) * 8)[(slice(None, None, 2),) * 8].reshape((2, 1, 1, 1) * 8), tuple(range(0, 32, 3))),
    ]
    return {"unit": unit, "strided": strided}
