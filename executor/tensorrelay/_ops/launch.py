"""Users' kernels: C, CUDA C and portable expressions."""

import functools
import itertools
import math
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorrelay._client.registry import TARGETS, Code
from tensorrelay._client.token import Token
from tensorrelay._ir import layouts
from tensorrelay._ir.primitive import Kernel, Primitive, Use
from tensorrelay._ir.program import Ref
from tensorrelay._ir.spec import CACHED
from tensorrelay._ops import checks, promotion
from tensorrelay._ops.bind import issue
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.kernels import expression
from tensorrelay_workers.kernels.builtins import BUILTINS
from tensorrelay_workers.kernels.declaration import Parameter
from tensorrelay_workers.kernels.registry import KernelDescriptor, KernelPrecision
from tensorrelay_workers.protocol.dtypes import FLOATS, INTEGERS, DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

# CUDA's limits. That on shared memory is the highest of any card; a worker's own may refuse less.
_MAX_GRID = ((1 << 31) - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED = 227 << 10

_RANGES = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in INTEGERS} | {
    "bool": (0, 1)
}


class Expression(Primitive):
    op: str
    code: Code
    dtype: str
    numbers: tuple[bool, ...]
    """For each parameter, whether it is given a number."""

    def lower(self, worker: int, *operands: Region) -> Kernel:
        parameters, output = expression.parse(self.code.source).parameters, operands[-1].layout
        names = [name for name, is_number in zip(parameters, self.numbers, strict=True) if not is_number]
        for name, (_, layout) in zip((*names, "the output"), operands, strict=True):
            if layout.dtype != self.dtype:
                raise UsageError(
                    f"{self.op}: {name} is {layout.dtype}, but the kernel takes {self.dtype}. "
                    "Register the same expression for that precision"
                )
            if not layouts.broadcasts(layout.shape, output.shape):
                raise UsageError(
                    f"{self.op}: {name} is {layout.shape}, which does not broadcast to the "
                    f"output's {output.shape}"
                )
        uses: list[Use] = [
            ("input", READ, x.viewed(x.layout.broadcast_to(output.shape))) for x in operands[:-1]
        ]
        params = {"numbers": list(self.numbers), **self.code.params()}
        return Kernel("expression", [*uses, ("output", WRITE, operands[-1])], params)


class Native(Composite):
    """C or CUDA C, with an operand for each pointer."""

    has_kernel = False
    op: str
    code: Code

    @property
    def _pointers(self) -> list[Parameter]:
        assert self.code.declaration is not None
        return [each for each in self.code.declaration.parameters if each.pointer]

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *inputs, scalars=None)
        (worker,) = inputs[0].spec.layouts
        for (first, one), (second, other) in itertools.combinations(
            zip(self._pointers, inputs, strict=True), 2
        ):
            starts, stops = zip(one.spec.view.span, other.spec.view.span, strict=True)
            if (
                plan.alias(one.slot, worker) == plan.alias(other.slot, worker)
                and (first.restrict or second.restrict)
                and (first.written or second.written)
                and max(starts) < min(stops)
            ):
                raise UsageError(
                    f"{self.op}: `{first}` and `{second}` overlap, which `restrict` forbids. "
                    "Pass a .copy() as one"
                )

    def lower(self, worker: int, *operands: Region) -> Kernel:
        pairs = list(zip(self._pointers, operands, strict=True))
        for parameter, (_, layout) in pairs:
            if not parameter.points_to(layout.dtype):
                raise UsageError(
                    f"{self.op}: `{parameter}` takes a {parameter.dtype} tensor, got {layout.dtype}"
                )
            if not layout.is_contiguous:
                raise UsageError(
                    f"{self.op}: `{parameter}` takes a contiguous tensor, got shape {layout.shape} with "
                    f"strides {layout.strides}. Pass its .copy()"
                )
        # Nothing says that a kernel writes every element, so a write also counts as a read.
        uses = [("tensor", READ | WRITE * parameter.written, region) for parameter, region in pairs]
        return Kernel("launch", uses, self.code.params())


def launch(
    stream: Stream,
    site: str,
    kernel: Any,
    args: tuple[Any, ...],
    writes: Any,
    geometry: tuple[Any, Any, Any],
    after: Any,
) -> Token[None]:
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors:
        hint = ". Upload arrays with ex.create_dn_tensor" if np.ndarray in map(type, args) else ""
        raise UsageError(
            f"launch: a kernel runs where its tensors are, but no argument is a DenseTensor{hint}"
        )
    worker = tensors[0]._worker
    # The lock is kept from the choice of the kernel on, as another thread may register one.
    with stream.lock:
        if stream.commands.is_congested:
            stream.wait_for_capacity([worker])
        for each in tensors:
            if each._spec.is_sharded or each._spec.mask != 1 << worker or each._stream is not stream:
                checks.require_on(
                    stream, site, worker, [checks.dense("launch", "each tensor", x) for x in tensors]
                )
        descriptor, code = _find(stream, kernel, tensors, stream.client.pool.infos[worker].device)
        op, primitive, given, outputs, refused = _call(
            descriptor.name, code, descriptor.precision, *map(type, args)
        )
        # A name may stand for CUDA C on one worker and for C on another, so that one call suits both.
        if code.language != "cuda" and not isinstance(kernel, str) and _has_geometry(*geometry):
            raise UsageError(f"{op}: grid, block and shared_memory are for CUDA C. Leave them out")
        for role, at in refused:
            checks.dense(op, role, args[at])
        scalars: list[Any] = [
            None if dtype is None else _scalar(op, role, args[at], dtype) for at, role, dtype in given
        ]
        if code.declaration is not None:
            scalars.insert(0, _geometry(op, *geometry) if code.language == "cuda" else ())
        if writes is not None:
            _check_writes(op, writes, {role: args[at] for role, at in outputs})
        return issue(stream, site, primitive, tensors, 0, tuple(scalars), after)


class _Call(NamedTuple):
    op: str
    primitive: Primitive
    scalars: Sequence[tuple[int, str | Parameter, str | None]]
    """The position, the role and the dtype of each. The worker fills in a pointer, which has no dtype."""
    outputs: Sequence[tuple[str, int]]
    """The name and the position of what it writes."""
    refused: Sequence[tuple[str, int]]
    """The same for the arguments that should be tensors and are not."""


@functools.lru_cache(CACHED)
def _call(name: str, code: Code, precision: KernelPrecision, *kinds: type) -> _Call:
    """Takes the type of each argument."""
    op, dtype, are_tensors = (
        f"launch of {name!r:.80}",
        precision.value,
        [issubclass(kind, Tensor) for kind in kinds],
    )
    scalars: list[tuple[int, str | Parameter, str | None]]
    if code.declaration is None:
        promotion.require_real(op, DType.named(dtype))
        names = expression.parse(code.source).parameters
        _count(op, (*names, "output"), kinds)
        carried = "float64" if dtype in FLOATS else dtype
        scalars = [(at, each, carried) for at, each in enumerate(names) if not are_tensors[at]]
        primitive = Expression(op, code, dtype, tuple(not each for each in are_tensors[:-1]))
        return _Call(
            op,
            primitive,
            scalars,
            [("the output", -1)],
            [("the output, which comes last,", -1)] * (not are_tensors[-1]),
        )
    parameters = [*enumerate(code.declaration.parameters)]
    _count(op, code.declaration.parameters, kinds)
    scalars = [(at, each, None if each.pointer else each.dtype) for at, each in parameters]
    pointers = [(f"`{each}`", at) for at, each in parameters if each.pointer]
    outputs = [(f"`{each}`", at) for at, each in parameters if each.written]
    return _Call(
        op, Native(op, code), scalars, outputs, [pair for pair in pointers if not are_tensors[pair[1]]]
    )


def _find(stream: Stream, kernel: Any, tensors: list[Tensor], device: str) -> tuple[KernelDescriptor, Code]:
    if type(kernel) is int:
        record = stream.planner.kernels._exactly(kernel)
    elif isinstance(kernel, str):
        record = stream.planner.kernels._choose_among(kernel, [each._spec.dtype for each in tensors], device)
    elif isinstance(kernel, KernelDescriptor):
        record = stream.planner.kernels._exactly(kernel)
    elif isinstance(kernel, numbers.Integral) and not isinstance(kernel, bool):
        record = stream.planner.kernels._exactly(int(kernel))
    else:
        raise UsageError(f"launch: expected a kernel's id, descriptor or name first, got {kernel!r:.80}")
    found = record.descriptor
    if found.target not in TARGETS[device]:
        raise UsageError(
            f"launch: {found.name!r:.80} has the target {found.target.name}, but its tensors are on a "
            f"{device} worker, which runs {', '.join(target.name for target in TARGETS[device])}"
        )
    if record.code is None:
        builtin = BUILTINS.get(found.name.casefold())
        why = (
            f"is built in. Run it with ex.{builtin.method}"
            if builtin
            else "has no source. Register it with one"
        )
        raise UsageError(f"launch: {found.name!r:.80} {why}")
    return found, record.code


def _count(op: str, parameters: Sequence[object], args: Sequence[Any]) -> None:
    if len(args) != len(parameters):
        raise UsageError(
            f"{op}: takes {len(parameters)} arguments ({', '.join(map(str, parameters))}), got {len(args)}"
        )


def _scalar(op: str, role: str | Parameter, value: Any, dtype: str) -> int | float:
    if type(value) is int and dtype in _RANGES and 0 <= value <= _RANGES[dtype][1]:
        return value
    plain = value if type(value) in (int, float) else checks.number(op, f"`{role}`", value)
    if dtype in FLOATS:
        try:
            struct.pack("<f" if dtype == "float32" else "<d", float(plain))
        except OverflowError:
            raise UsageError(f"{op}: `{role}` got a number that is too large for {dtype}") from None
        return float(plain)
    low, high = _RANGES[dtype]
    if not low <= plain <= high or plain != int(plain):
        shown = plain if isinstance(plain, float) or abs(plain) < 1 << 256 else "a far larger number"
        raise UsageError(f"{op}: `{role}` takes whole numbers from {low} to {high}, got {shown}")
    return int(plain)


def _check_writes(op: str, writes: Any, written: dict[str, Tensor]) -> None:
    lone = isinstance(writes, Tensor | np.ndarray) or not hasattr(writes, "__iter__")
    listed = [checks.dense(op, "each of writes", each) for each in ([writes] if lone else writes)]

    for role, tensor in written.items():
        if not any(checks.is_within(tensor, each) for each in listed):
            remedy = ", or declare the pointer const" if role.startswith("`") else ""
            raise UsageError(
                f"{op}: the kernel may write {role}, which writes does not list. List it{remedy}"
            )
    for each in listed:
        if not any(checks.is_within(tensor, each) for tensor in written.values()):
            raise UsageError(
                f"{op}: writes lists {each!r}, but the kernel writes only {', '.join(written) or 'nothing'}"
            )


def _geometry(op: str, grid: Any, block: Any, shared_memory: Any) -> tuple[int, ...]:
    if grid is None or block is None:
        raise UsageError(f"{op}: CUDA C needs grid= and block=, as in grid=(n + 255) // 256, block=256")
    grid, block = _sizes(op, "grid", grid, 0, _MAX_GRID), _sizes(op, "block", block, 1, _MAX_BLOCK)
    if math.prod(block) > _MAX_THREADS:
        raise UsageError(f"{op}: block {block} has {math.prod(block)} threads; the limit is {_MAX_THREADS}")
    shared = checks.integer(op, "shared_memory", shared_memory)
    if not 0 <= shared <= _MAX_SHARED:
        raise UsageError(f"{op}: shared_memory must be from 0 to {_MAX_SHARED:,} bytes, got {shared:,}")
    return (*grid, *block, shared)


def _sizes(op: str, role: str, given: Any, least: int, limits: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [
        checks.integer(op, role, each) for each in (given if isinstance(given, tuple | list) else [given])
    ]
    if not 1 <= len(sizes) <= 3 or not all(
        least <= s <= most for s, most in zip(sizes, limits, strict=False)
    ):
        raise UsageError(
            f"{op}: {role} takes one to three sizes, from {least} to {limits}, got {given!r:.80}"
        )
    return (*sizes, 1, 1)[:3]


def _has_geometry(grid: Any, block: Any, shared_memory: Any) -> bool:
    return (
        grid is not None or block is not None or checks.integer("launch", "shared_memory", shared_memory) != 0
    )
