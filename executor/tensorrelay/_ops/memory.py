"""Making, copying, filling, recovering and ending tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrelay._client.token import Token
from tensorrelay._ir import layouts, views
from tensorrelay._ir.basics import Fill, Map, bits_of
from tensorrelay._ir.placement import Kind, Placement
from tensorrelay._ir.primitive import Kernel
from tensorrelay._ir.program import A_SCALAR, Ref, loop
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, transfer
from tensorrelay._ops.bind import bind, issue
from tensorrelay._ops.handle import COLLECTED, Handle, Tensor, blank
from tensorrelay._ops.progress import Bare
from tensorrelay._passes import replicas
from tensorrelay._passes.reshard.builder import Builder, Local
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.dtypes import DType
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import WRITE

_SCANNED_BYTES = 1 << 20
"""Up to this size, the driver notes the range of the integers that it uploads, in case they are indices."""


class Whole(Local):
    """An op that counts as a write of each worker's whole buffer: `zeros`, `recover`, or a bare `wait`."""

    kind: str
    agreed: Spec | None = None
    """Views of the copies that afterwards take the values of the first."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *outputs)
        if self.agreed is not None:
            plan.broadcast(outputs[0].viewed(self.agreed), self.agreed.placement.workers[0])

    def lower(self, worker: int, *operands: Region) -> Kernel:
        (dst,) = operands
        return Kernel(self.kind, [("dst", WRITE, dst.viewed(dst.layout.whole))])


def fresh(stream: Stream, op: str, dtype: str, shape: Shape, placement: Placement) -> Tensor:
    """A tensor for the caller to fill."""
    layouts.require_sane(op, shape, dtype)
    return blank(stream, Spec.fresh(dtype, shape, placement))


def zeros(stream: Stream, site: str, dtype: str, shape: Shape, placement: Placement, after: Any) -> Tensor:
    tensor = fresh(stream, op_of(site), dtype, shape, placement)
    bind(site, Whole("zeros"), out=(tensor,), after=after)
    return tensor


def copied(site: str, x: Tensor, placement: Placement | None = None, after: Any = ()) -> Tensor:
    """A C-ordered copy, by default placed as `x` is."""
    out = blank(x._stream, Spec.fresh(x._spec.dtype, x.shape, placement or x._spec.placement))
    transfer.copy(site, out, x, after)
    return out


def create(
    stream: Stream, site: str, data: Any, shape: Any, dtype: Any, on: Any, copy: bool, after: Any
) -> Tensor:
    """`Executor.create_dn_tensor`."""
    op = op_of(site)
    name = None if dtype is None else checks.dtype(op, dtype)
    worker = None if on is None else checks.worker(stream, op, on)
    if isinstance(data, Tensor):
        return _from_tensor(stream, site, data, shape, name, worker, copy, after)
    if isinstance(data, Token):
        raise UsageError(f"{op}: got a Token. Pass its result, or its .ref with shape= and dtype=")

    placement = Placement.on(worker or 0)
    if data is not None and not stream.client.transport.is_ref(data):
        host = checks.host_array(op, data, name)
        tensor = fresh(stream, op, checks.dtype(op, host.dtype), host.shape, placement)
        tensor = tensor if shape is None else _reshaped(op, tensor, shape)
        (transfer.upload if copy else transfer.lend)(site, tensor, host, after)
        if copy and host.dtype.kind in "iu" and 0 < host.nbytes <= _SCANNED_BYTES:
            tensor._buffer.interval = int(host.min()), int(host.max())
        return tensor

    if shape is None or (data is not None and name is None):
        needs = "data, or a shape for zeros" if data is None else "shape= and dtype= with an ObjectRef"
        hint = "" if data is None else ". If they are not known, use ex.from_ref(ref)"
        raise UsageError(f"{op}: needs {needs}{hint}")
    if data is None:
        return zeros(stream, site, name or "float32", layouts.extents(op, shape), placement, after)
    tensor = fresh(stream, op, name or "float32", layouts.extents(op, shape), placement)
    transfer.adopt(site, tensor, data, after)
    return tensor


def _reshaped(op: str, dense: Tensor, shape: Any) -> Tensor:
    spec = views.reshaped(op, dense._spec, layouts.solved(op, dense._spec.view, shape))
    assert spec is not None
    return dense._view(op, spec)


def _from_tensor(
    stream: Stream,
    site: str,
    src: Tensor,
    shape: Any,
    dtype: DType | None,
    on: int | None,
    copy: bool,
    after: Any,
) -> Tensor:
    op, spec = op_of(site), src._spec
    checks.require_usable(stream, site, (src,))
    if dtype not in (None, spec.dtype):
        raise UsageError(f"{op}: the tensor is {spec.dtype}, and a tensor is never cast, here to {dtype}")
    if copy:
        wanted = spec.shape if shape is None else layouts.solved(op, spec.view, shape)
        dst = copied(site, src, Placement.on(src._worker if on is None else on), after)
        return dst if wanted == spec.shape else _reshaped(op, dst, wanted)
    checks.dense(op, "with copy=False, the tensor", src)
    if on not in (None, src._worker):
        raise UsageError(f"{op}: with copy=False the tensor stays on worker {src._worker}. Use .to({on})")
    if checks.dependencies(stream, site, after):
        raise UsageError(f"{op}: with copy=False there is no op to delay. Give after= to the op that uses it")
    return src._view(op, spec) if shape is None else _reshaped(op, src, shape)


def memcpy(stream: Stream, site: str, dst: Any, src: Any, after: Any) -> Token[None]:
    if isinstance(dst, np.ndarray):
        raise UsageError("memcpy: dst must be a tensor, got ndarray. Download with ex.read(tensor)")
    dst = checks.tensor("memcpy", "dst", dst)
    if dst._stream is not stream:
        checks.require_usable(stream, site, (dst,))
    if not isinstance(src, Tensor):
        if isinstance(src, Token) or stream.client.transport.is_ref(src):
            raise UsageError(
                f"memcpy: src must be a tensor or a host array, got {type(src).__name__}. "
                "Make a tensor of an ObjectRef with ex.create_dn_tensor(ref, shape=..., dtype=...)"
            )
        src = checks.host_array("memcpy", src)
        _require_alike(dst, src)
        return transfer.upload(site, dst, src, after)
    if src._spec.shape != dst._spec.shape or src._spec.dtype != dst._spec.dtype:
        _require_alike(dst, src)
    with stream.lock:
        token = transfer.copy(site, dst, src, after)
        if dst._buffer.replicas or dst._buffer.parts:
            replicas.copied(stream, site, src._value, dst._value)
    return token


def _require_alike(dst: Tensor, src: Any) -> None:
    if src.shape != dst.shape or src.dtype != dst.dtype:
        raise UsageError(
            f"memcpy: dst is {dst.dtype} {dst.shape} and src is {src.dtype} {src.shape}; "
            "they must agree, as memcpy neither casts nor broadcasts"
        )


def memset(stream: Stream, site: str, dst: Any, value: Any, after: Any = ()) -> Token[None]:
    dtype = checks.tensor("memset", "dst", dst)._spec.dtype
    if dtype.is_complex:
        return _fill_complex(stream, site, dst, value, after)
    number = checks.scalar("memset", "value", value, dtype)
    if dtype.is_integer:
        number, limits = int(checks.number("memset", "value", value)), np.iinfo(dtype.numpy)
        if not limits.min <= number <= limits.max:
            raise UsageError(
                f"memset: {number} does not fit {dtype}, which holds {limits.min} to {limits.max}"
            )
    return issue(stream, site, _FILL, (dst,), 1, (bits_of(number, dtype),), after)


def _fill_complex(stream: Stream, site: str, dst: Tensor, value: Any, after: Any) -> Token[None]:
    """By a fused kernel, as the bits of a complex128 do not fit one scalar."""
    dtype = dst._spec.dtype
    is_complex = (
        isinstance(value, complex | np.generic | np.ndarray) and not np.ndim(value) and np.iscomplexobj(value)
    )
    number = complex(value if is_complex else checks.scalar("memset", "value", value, dtype))
    program = ((loop("complex", dtype, (dtype.real,) * 2), A_SCALAR, A_SCALAR),)
    return issue(stream, site, Map(program), (dst,), 1, (number.real, number.imag), after)


def fill(site: str, dst: Tensor, bits: int) -> None:
    bind(site, _FILL, out=(dst,), scalars=(bits,))


_FILL = Fill(True)


def _handle(op: str, value: Any) -> Handle:
    return value if isinstance(value, Handle) else checks.tensor(op, "its argument", value)


def recover(stream: Stream, site: str, given: Any, after: Any) -> Token[None]:
    """An op may have failed on only some copies of a replicated tensor, so all take the first's values."""
    handle, agreed = _handle("recover", given), None
    stream.refuse_in_capture(site, "a replay fails as a whole. Recover its tensors afterwards")
    with stream.lock:
        checks.require_usable(stream, site, (handle,))
        buffer, spec = handle._value
        if spec.placement.kind is Kind.REPLICATED and len(spec.layouts) > 1 and not buffer.losses(spec.mask):
            copies = replicas.views(handle._value)
            tracked = next((group.parts for group in replicas.groups_of(copies)), {})
            agreed = Spec.of(spec.placement, (tracked.get(part) or layout.whole for part, layout in copies))
        primitive = Whole("recover" if isinstance(handle, Tensor) else "wait", agreed)
        token = bind(site, primitive, out=(handle,), after=after).token
        if agreed is not None:
            replicas.overwritten(stream, replicas.views((buffer, agreed)))
    return token


def destroy(stream: Stream, site: str, given: Any, after: Any) -> Token[None]:
    handle = _handle("destroy_dn_tensor", given)
    # Users call this from finalisers, which may run after the handle's own, late, or inside the driver.
    if handle._ended == COLLECTED or stream.loop.closed or stream.lock._is_owned():  # type: ignore[attr-defined]
        if not handle._ended:
            handle._end(COLLECTED)
        return Token.finished(stream.client, site)

    after = checks.dependencies(stream, site, after)
    with stream.lock:
        buffer, spec = handle._value
        is_captured = any(leaf.capture for leaf in buffer.leaves)
        if not is_captured or handle._stream is not stream:
            checks.require_usable(stream, site, (handle,))
        handle._require_alive(op_of(site))
        stream.fusion.before(())
        stream.fusion.collect_garbage()
        is_last = all(each.handles == 1 for each in (buffer, *buffer.leaves))
        if is_last and not (buffer.node or is_captured or buffer.losses(spec.mask)):
            # As the buffer's last writer it ends only after every op on it, when the memory goes.
            plan = stream.planner.plan(site, Whole("wait"), [spec], [buffer], 1)
            token = stream.run(site, plan, [buffer], (), after)[0]
        else:
            token = bind(
                site, Bare("wait", (handle._worker,)), after=after, stream=stream, may_wait=False
            ).token
        handle._end(site)
    return token
