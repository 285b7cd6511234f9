"""Making, filling, mending and ending tensors."""

import functools
from typing import Any

import numpy as np

from tensorrelay._core import replicas, views
from tensorrelay._core.driver import Driver
from tensorrelay._core.handle import COLLECTED, Handle
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, dispatch, transfer
from tensorrelay_workers.protocol.dtypes import DTYPES, FLOATS, INTEGERS
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.signature import WRITE


@functools.lru_cache(checks.CHECKED)
def _writing(kind: str, layout: Layout) -> bytes:
    return checks.signature(kind, [("dst", WRITE, layout)])


def create(
    driver: Driver,
    site: str,
    data: Any,
    shape: Any = None,
    dtype: Any = None,
    on: Any = None,
    copy: bool = True,
    after: Any = (),
) -> DenseTensor:
    op = op_of(site)
    name = None if dtype is None else checks.dtype(op, dtype)
    worker = None if on is None else checks.worker(driver, op, on)
    if isinstance(data, DenseTensor):
        return _from_tensor(driver, site, data, shape, name, worker, copy, after)
    if isinstance(data, Token):
        raise UsageError(f"{op}: got a Token. Pass its result, or its .ref with shape= and dtype=")

    if data is not None and not driver.transport.is_ref(data):
        host = checks.host_array(op, data, name)
        views.require_sane(op, host.shape, host.dtype.name)
        layout = Layout.dense(host.dtype.name, host.shape)
        layout = layout if shape is None else views.reshaped(op, layout, shape)
        tensor = DenseTensor(driver.new_buffer(worker or 0), layout)
        (transfer.upload if copy else transfer.lend)(driver, site, tensor, host, after)
        return tensor

    if shape is None or (data is not None and name is None):
        needs = "data, or a shape for zeros" if data is None else "shape= and dtype= with an ObjectRef"
        hint = "" if data is None else ". If they are not known, use ex.from_ref(ref)"
        raise UsageError(f"{op}: needs {needs}{hint}")
    layout = _dense(op, views.extents(op, shape), name or "float32")
    tensor = DenseTensor(driver.new_buffer(worker or 0), layout)
    if data is None:
        driver.submit(site, None, _writing("zeros", layout), (tensor,), (tensor,), None, after)
    else:
        transfer.adopt(driver, site, tensor, data, after)
    return tensor


@functools.lru_cache(checks.CHECKED)
def _dense(op: str, shape: tuple[int, ...], dtype: str) -> Layout:
    views.require_sane(op, shape, dtype)
    return Layout.dense(dtype, shape)


def _from_tensor(
    driver: Driver,
    site: str,
    src: DenseTensor,
    shape: Any,
    dtype: str | None,
    on: int | None,
    copy: bool,
    after: Any,
) -> DenseTensor:
    op, layout = op_of(site), src._layout
    driver.check(site, src.worker, (src,))
    if dtype not in (None, layout.dtype):
        raise UsageError(f"{op}: the tensor is {layout.dtype}, and a tensor is never cast, here to {dtype}")
    if not copy:
        if on not in (None, src.worker):
            raise UsageError(f"{op}: with copy=False the tensor stays on worker {src.worker}. Use .to({on})")
        if driver.dependencies(site, after):
            raise UsageError(
                f"{op}: with copy=False there is no op to delay. Give after= to the op that uses it"
            )
        return src._view(op, layout if shape is None else views.reshaped(op, layout, shape))

    dense = Layout.dense(layout.dtype, layout.shape)
    wanted = dense if shape is None else views.reshaped(op, dense, shape)
    dst = DenseTensor(driver.new_buffer(src.worker if on is None else on), dense)
    transfer.copy(driver, site, dst, src, after)
    return dst if wanted == dense else dst._view(op, wanted)


def memcpy(driver: Driver, site: str, dst: Any, src: Any, after: Any) -> Token[None]:
    plain = type(dst) is type(src) is DenseTensor and type(after) is tuple and not after
    if plain and (token := transfer.copy_again(driver, site, dst, src)) is not None:
        return token
    if isinstance(dst, np.ndarray):
        raise UsageError("memcpy: dst must be a DenseTensor, got ndarray. Download with ex.read(tensor)")
    dst = checks.tensor("memcpy", "dst", dst)
    if isinstance(src, Token) or driver.transport.is_ref(src):
        raise UsageError(
            f"memcpy: src must be a tensor or a host array, got {type(src).__name__}. "
            "Make a tensor of an ObjectRef with ex.create_dn_tensor(ref, shape=..., dtype=...)"
        )
    if not isinstance(src, DenseTensor):
        src = checks.host_array("memcpy", src)
    require_alike(dst, src)
    if not isinstance(src, DenseTensor):
        return transfer.upload(driver, site, dst, src, after)
    with driver.lock:
        token = transfer.copy(driver, site, dst, src, after)
        replicas.copied(site, src, dst)
    return token


def require_alike(dst: Any, src: Any) -> None:
    if src.shape != dst.shape or src.dtype != dst.dtype:
        raise UsageError(
            f"memcpy: dst is {dst.dtype} {dst.shape} and src is {src.dtype} {src.shape}; "
            "they must agree, as memcpy neither casts nor broadcasts"
        )


def memset(driver: Driver, site: str, dst: Any, value: Any, after: Any) -> Token[None]:
    dst = checks.tensor("memset", "dst", dst)
    dtype = dst._layout.dtype
    number = checks.scalar("memset", "value", value, dtype)
    if dtype in INTEGERS:
        number, limits = int(checks.number("memset", "value", value)), np.iinfo(dtype)
        if not limits.min <= number <= limits.max:
            raise UsageError(
                f"memset: {number} does not fit {dtype}, which holds {limits.min} to {limits.max}"
            )
    with np.errstate(over="ignore"):
        element = np.array(number).astype(DTYPES[dtype]) if dtype in FLOATS else np.array(number, dtype)
    bits = int.from_bytes(element.tobytes(), "little")
    signature = dispatch.routed("memset", "memset", dst, _writing("fill", dst._layout))
    return driver.submit(site, None, signature, (dst,), (dst,), (bits,), after)


def _whole(op: str, handle: Any) -> Layout:
    return (handle if isinstance(handle, Handle) else checks.tensor(op, "its argument", handle))._layout.whole


def recover(driver: Driver, site: str, handle: Any, after: Any) -> Token[None]:
    whole = _whole("recover", handle)
    driver.refuse_in_capture(site, "a replay fails as a whole. Recover its tensors afterwards")
    signature = _writing("recover" if isinstance(handle, DenseTensor) else "wait", whole)
    return driver.submit(site, None, signature, (handle,), (handle,), None, after)


def poison(driver: Driver, site: str, tensor: DenseTensor) -> None:
    """Leaves a tensor as a cancelled op would: Ctrl-C came in the middle of a call that writes it."""
    if not (driver.closed or driver.capture() or tensor._buffer.capture or tensor._is_element):
        signature = _writing("wait", tensor._layout.whole)
        token = driver.submit(site, None, signature, (tensor,), (tensor,), gates=(None,), may_wait=False)
        driver.abort(token, Failure.cancelled(token._id, site, "was interrupted"))


def destroy(driver: Driver, site: str, handle: Any, after: Any) -> Token[None]:
    whole = _whole("destroy_dn_tensor", handle)
    # Users call this from finalisers, which may run after the handle's own, late, or inside the driver.
    if handle._ended == COLLECTED or driver.closed or driver.lock._is_owned():  # type: ignore[attr-defined]
        if not handle._ended:
            handle._end(COLLECTED)
        return Token.finished(driver, site)

    after = driver.dependencies(site, after)
    with driver.lock:
        buffer = handle._buffer
        if buffer.capture is None or buffer.driver is not driver:
            driver.check(site, handle.worker, (handle,))
        handle._require_alive(op_of(site))
        driver.collect_garbage()
        if buffer.handles == 1 and not (buffer.lane.lost or buffer.node or buffer.capture):
            driver.fusion.before((handle,), (handle,))
            # As the buffer's last writer it ends only after every op on it, when the memory goes.
            signature, handles = _writing("wait", whole), [handle]
        else:
            signature, handles = _NOTHING, []
        token: Token[None] = driver.submit(
            site, handle.worker, signature, handles, after=after, may_wait=False
        )
        buffer.lane.repeatable.clear()
        handle._end(site)
    return token


_NOTHING = checks.signature("wait", [])
