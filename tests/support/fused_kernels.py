"""Builds a program op by op, with NumPy's choice of loops, and runs it on a back end."""

import ml_dtypes
import numpy as np

from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS
from tensorrelay_workers.protocol.fused import INPUT, SCALAR, Node
from tensorrelay_workers.protocol.signature import READ, WRITE
from tests.support import device


class Value:
    def __init__(self, position, dtype):
        self.position, self.dtype = position, dtype


class Fused:
    def __init__(self):
        self.nodes, self.inputs, self.scalars = [], [], []

    def node(self, op, dtype, operands=(), takes=()):
        names = tuple(np.dtype(each).name for each in takes)
        self.nodes.append(Node(op, np.dtype(dtype).name, tuple(each.position for each in operands), names))
        return Value(len(self.nodes) - 1, np.dtype(dtype))

    def input(self, array):
        self.inputs.append(array)
        return self.node(INPUT, array.dtype)

    def scalar(self, number):
        self.scalars.append(number)
        return self.node(SCALAR, "float64" if isinstance(number, float) else "int64")

    def astype(self, value, dtype):
        return self.node("astype", DTYPES[dtype], [value], [DTYPES[dtype]])

    def op(self, name, *operands):
        """An operand is a `Value` or a Python number."""
        kinds = [each.dtype if isinstance(each, Value) else type(each) for each in operands]
        if name == "where":
            *takes, dtype = kinds[0], *[kinds[1]] * 3
        elif name in ("mantissa", "exponent"):
            takes, dtype = kinds, kinds[0] if name == "mantissa" else np.int32
        else:
            alike = {"round": "rint", **dict.fromkeys(("erf", "erfc", "expit"), "exp")}
            ufunc = getattr(np, alike.get(name, name))
            *takes, dtype = ufunc.resolve_dtypes((*kinds, None))
        values = [each if isinstance(each, Value) else self.scalar(each) for each in operands]
        return self.node(name, dtype, values, takes)

    def _tensors(self, out):
        inputs = {f"input {at}": (np.broadcast_to(x, out.shape), READ) for at, x in enumerate(self.inputs)}
        return inputs | {"output": (out, WRITE)}

    def output(self):
        return np.zeros(np.broadcast_shapes(*(x.shape for x in self.inputs)), DTYPES[self.nodes[-1].dtype])

    def signature(self, out):
        return device.describe("fused", self._tensors(out), nodes=tuple(map(tuple, self.nodes)))

    def run(self, backend, out=None):
        out = self.output() if out is None else out
        device.run(backend, "fused", self._tensors(out), self.scalars, nodes=tuple(map(tuple, self.nodes)))
        return out


def stacked(program, values, dtype):
    """Ends a program so that row `at` of its output is `values[at]`, as `dtype`."""
    shape = np.broadcast_shapes(*(x.shape for x in program.inputs))
    row = program.input(np.arange(len(values), dtype=np.int32).reshape(-1, *[1] * len(shape)))
    chosen = program.astype(values[0], dtype)
    for at, value in enumerate(values[1:], 1):
        chosen = program.op("where", program.op("equal", row, at), program.astype(value, dtype), chosen)
    return program


def each_of(backend, program, values, dtype):
    return stacked(program, values, dtype).run(backend)


def edges(dtype):
    """The values at which ops go wrong, and a few ordinary ones."""
    if dtype in FLOATS:
        info = ml_dtypes.finfo(DTYPES[dtype])
        limits = [info.max, info.tiny, info.smallest_subnormal, 1 + info.eps, 1 - info.epsneg]
        sizes = np.array([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, np.inf, np.nan, *map(float, limits)])
        special = np.concatenate([sizes, -sizes]).astype(DTYPES[dtype])
    elif dtype == "bool":
        special = np.array([False, True])
    else:
        limits = np.iinfo(dtype)
        numbers = [
            0,
            1,
            2,
            3,
            7,
            limits.bits - 1,
            limits.bits,
            limits.max // 2 + 1,
            limits.max - 1,
            limits.max,
        ]
        special = np.array([*numbers, *(~each for each in numbers if limits.min)], dtype)
    return np.concatenate([special, device.sample(dtype, 5)])
