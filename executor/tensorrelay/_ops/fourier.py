"""Fourier transforms along one axis. If it is split, an all-to-all gives each worker whole lines."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tensorrelay._ir import layouts
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.primitive import Kernel, Outline, Primitive, Rounding
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ir.strategy import Rule
from tensorrelay._ops import assignment, elementwise, library, manipulation, memory, placing, routines
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.manipulation import permute_dims, view
from tensorrelay._ops.sequences import Target, position
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.layout import Shape, axis_last, resized
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class Transform(Primitive):
    name: str
    """`fft`, `ifft`, `rfft` or `irfft`."""
    n: int
    """The length of the signal, to which the input is cut or padded."""
    axis: int
    norm: str

    def infer(self, *inputs: Spec) -> Sequence[Outline]:
        real = inputs[0].dtype.real
        dtype = real if self.name == "irfft" else _complex(real)
        shape = resized(inputs[0].shape, self.axis, self.n // 2 + 1 if self.name == "rfft" else self.n)
        layouts.require_sane(self.name, shape, dtype)
        return [(dtype, shape)]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        x, out = operands
        return library.kernel("transform", ("x", READ, x), ("out", WRITE, out), **vars(self))

    def rule(self, inputs: Sequence[Spec], shape: Shape) -> Rule:
        return Rule.broadcasting(inputs, shape, whole=(self.axis,))

    def place(self, inputs: Sequence[Spec], shape: Shape) -> Placement:
        placement, lines = inputs[0].placement, resized(shape, self.axis, 0)
        if placement.axis != self.axis:
            return placement
        if max(lines) < 2:
            return placement.along(None)
        return Placement.even(placement.workers, lines.index(max(lines)), max(lines))

    def rounding(self, output: Spec) -> Rounding:
        return Rounding.BY_DEVICE


def _complex(dtype: DType) -> DType:
    return DType.named(f"complex{16 * dtype.real.itemsize}")


def transform(site: str, name: str, x: Tensor, n: int, axis: int, norm: str) -> Any:
    """`x` has 32 or 64 bits a part. It is real for `rfft`, and complex for `irfft`."""
    spec, workers = x._spec, len(x._spec.layouts)
    if spec.placement.axis != axis or max(resized(x.shape, axis, 1)) >= workers or not x.size:
        return bind(site, Transform(name, n, axis, norm), x).result
    order = axis_last(x.ndim, axis)
    lines, rows = permute_dims(x, order), next(each for each in range(math.isqrt(n), 0, -1) if n % each == 0)
    if rows >= workers:
        result = _long(site, name, lines, n, rows, norm)
    else:
        whole = Transform(name, n, x.ndim - 1, norm)
        (result,) = routines.run(site, "transform", vars(whole), [lines], whole.infer(lines._spec), rank=1)
    return permute_dims(result, [order.index(at) for at in range(x.ndim)])


def _long(site: str, name: str, x: Tensor, n: int, rows: int, norm: str) -> Tensor:
    """Along the last axis, where there are fewer lines than workers. Real transforms go as complex ones."""
    op, half = op_of(site), n // 2 + 1
    if name == "irfft":
        x = _fitted(site, x, half)
        mirrored = elementwise.apply(site, "conj", view(op, x, (..., slice(n - half, 0, -1))))
        signal = _four_step(site, "ifft", manipulation.concatenated(site, [x, mirrored], -1), rows, norm)
        return placing.copy(site, manipulation.part(site, signal, False))
    spectrum = _four_step(site, "fft" if name == "rfft" else name, _fitted(site, x, n), rows, norm)
    if name != "rfft":
        return spectrum
    evenly = Placement.even(x._spec.placement.workers, x.ndim - 1, half)
    return memory.copied(site, view(op, spectrum, (..., slice(half))), evenly)


def _fitted(site: str, x: Tensor, n: int) -> Tensor:
    op, last = op_of(site), x.ndim - 1
    if n <= x.shape[last]:
        return view(op, x, (..., slice(n)))
    placement = Placement.even(x._spec.placement.workers, last, n)
    padded = memory.zeros(x._stream, site, x._spec.dtype, resized(x.shape, last, n), placement, ())
    assignment.assign(site, view(op, padded, (..., slice(x.shape[last]))), x)
    return padded


def _four_step(site: str, name: str, x: Tensor, rows: int, norm: str) -> Tensor:
    """Sees a line as a matrix: transforms its columns, turns each element's phase, and transforms its rows.

    The spectrum is then the transpose. Each step's norm goes by its own length, and they multiply.
    """
    last, n = x.ndim - 1, x.shape[-1]
    y = manipulation.reshaped(site, x, (*x.shape[:last], rows, n // rows))
    y = bind(site, Transform(name, rows, last, norm), y).result
    y = _turned(site, y, (2j if name == "ifft" else -2j) * math.pi / n)
    y = bind(site, Transform(name, n // rows, last + 1, norm), y).result
    return manipulation.reshaped(site, permute_dims(y, (*range(last), last + 1, last)), x.shape, True)


def _turned(site: str, y: Tensor, turn: complex) -> Tensor:
    """`y[j, k] * exp(turn * j * k)`, in one fused kernel."""
    apply, target = partial(elementwise.apply, site), Target(y._stream, site, y.shape, y._spec.placement)
    steps = apply("multiply", position(target, y.ndim - 2), position(target, y.ndim - 1))
    phases = apply("exp", apply("multiply", steps, turn))
    return apply("multiply", y, elementwise.in_dtype(site, phases, y._spec.dtype))
