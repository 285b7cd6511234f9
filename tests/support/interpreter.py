"""A simulated executor whose chains run in NumPy, so that the driver's tests can afford thousands."""

import contextlib
import math
from unittest import mock

import numpy as np
import scipy.special

import tensorrelay as tr
from tensorrelay_workers.backends.base import Plan
from tensorrelay_workers.backends.cpu.backend import CpuBackend
from tensorrelay_workers.protocol import fused
from tensorrelay_workers.protocol.dtypes import DTYPES
from tests.faults.simulation import simulated


def _complex(re, im):
    joined = np.empty(np.broadcast(re, im).shape, np.result_type(re, np.complex64))
    joined.real, joined.imag = re, im
    return joined


def _special(function):
    return lambda x: function(x.astype("float64")).astype(x.dtype)


_OTHERS = {
    "astype": lambda x: x,
    "complex": _complex,
    "mantissa": lambda x: np.frexp(x)[0],
    "exponent": lambda x: np.frexp(x)[1],
    **{name: _special(getattr(scipy.special, name)) for name in ("erf", "erfc", "expit")},
}
"""The ops that NumPy has under no such name."""


def _cast(value, dtype):
    """With no warning for an imaginary part."""
    return (value if dtype.kind in "cb" else value.real).astype(dtype)


def evaluate(nodes, inputs, scalars):
    values, inputs, scalars = [], iter(inputs), iter(scalars)
    for op, dtype, operands, takes in nodes:
        given = [_cast(values[at], DTYPES[name]) for at, name in zip(operands, takes, strict=True)]
        if op in (fused.INPUT, fused.SCALAR):
            value = next(inputs) if op == fused.INPUT else np.array(next(scalars), dtype)
        else:
            value = (
                given[0] if (op, dtype) == ("round", "bool") else (_OTHERS.get(op) or getattr(np, op))(*given)
            )
        assert value.dtype.name == dtype
        values.append(np.asarray(value))
    return values[-1]


def _totals(op, lines):
    """As kernels/reduction.h keeps them, for values of a modest size."""
    zeros = np.zeros(len(lines))
    if op == "prod":
        fields = lines.prod(-1), zeros
    elif op in ("sum", "mean"):
        fields = lines.sum(-1), zeros, lines.sum(-1) * 2.0**-64
    else:
        mean = lines.sum(-1) / max(lines.shape[1], 1)
        fields = zeros + lines.shape[1], mean, zeros, np.square(lines - mean[:, None]).sum(-1)
    return np.stack(fields, -1)


def _plan(backend, signature):
    nodes, layouts = signature.params["nodes"], [operand.layout for operand in signature.operands]
    assert len(layouts) <= fused.MAX_INPUTS + 1
    assert sum(node[0] == fused.SCALAR for node in nodes) <= fused.MAX_SCALARS
    assert sum(node[0] not in (fused.INPUT, fused.SCALAR, "complex") for node in nodes) <= fused.MAX_OPS

    def launch(blocks, scalars):
        *inputs, out = (backend.array(*pair, writable=True) for pair in zip(blocks, layouts, strict=True))
        with np.errstate(all="ignore"):
            values = evaluate(nodes, inputs, scalars)
            if signature.params.get("unfinished"):
                lines = values.reshape(len(out), -1 if values.size else 0).astype("float64")
                out[...] = _totals(signature.params["op"], lines).view("uint64")
                return
            if signature.kind == "reduce":
                op, lines = (
                    signature.params["op"],
                    values.reshape(*out.shape, math.prod(values.shape[out.ndim :])),
                )
                options = {"ddof": lines.shape[-1] - scalars[-1]} if op in ("var", "std") else {}
                values = getattr(np, op)(lines, -1, *[out.dtype] * (op in ("sum", "prod")), **options)
            out[...] = _cast(np.array(values), out.dtype)

    return Plan((), lambda _: launch)


@contextlib.contextmanager
def interpreted(seed=0, workers=1, **options):
    """Gives the executor and its network. Waiting for a token runs the network."""
    compiled, result = CpuBackend.prepare, tr.Token.result

    def prepare(backend, signature):
        in_numpy = signature.kind in ("fused", "reduce") and signature.params.get("op") != "checksum"
        return (_plan if in_numpy and "positions" not in signature.params else compiled)(backend, signature)

    def wait(token, timeout=None):
        token._owner.lock  # noqa: B018  As any wait does, this sends a run that holds the token.
        while not token._done:
            assert network.step(), f"{token!r} hangs"
        network.trace.clear()
        return result(token)

    with (
        mock.patch.object(CpuBackend, "prepare", prepare),
        mock.patch.object(tr.Token, "result", wait),
        simulated(seed, workers, **options) as (ex, network),
    ):
        yield ex, network
