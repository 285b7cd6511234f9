"""Moving values: host to worker, worker to host, and worker to worker.

A small copy between workers is a send whose mail opens the gate of a receive. A large one is an exchange of
two. A large transfer is metered: each half asks for credit once it lacks nothing else.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

from tensorrelay._core.capture import outside
from tensorrelay._core.credits import Transfer
from tensorrelay._core.driver import Driver
from tensorrelay._core.gates import Gate
from tensorrelay._core.lane import BYTES_A_UNIT, LIMIT
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, collectives, dispatch
from tensorrelay_workers.protocol.failure import Failure
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.payload import INLINE_BYTES, ArrayParcel, Holds, Parcel, Stored, ship
from tensorrelay_workers.protocol.signature import READ, WRITE


@functools.lru_cache(checks.CHECKED)
def _half(kind: str, layout: Layout, metered: bool) -> bytes:
    access = WRITE if kind in ("import", "receive") else READ
    return checks.signature(kind, [("tensor", access, layout)], metered=metered)


@functools.lru_cache(checks.CHECKED)
def _local_copy(src: Layout, dst: Layout, aliased: bool) -> bytes:
    return checks.signature("copy", [("src", READ, src), ("dst", WRITE, dst)], (0, 0 if aliased else 1))


def _weight(nbytes: int) -> int:
    return 1 + nbytes // BYTES_A_UNIT if nbytes <= INLINE_BYTES else 1


def pack(driver: Driver, site: str, parcel: Parcel) -> Parcel | Stored:
    """Copies host data out of the caller's hands."""
    try:
        return ship(parcel, driver.transport.host.put)
    except Exception as error:
        raise Failure.of(error, 0, site).exception() from error


def upload(driver: Driver, site: str, dst: DenseTensor, host: NDArray[Any], after: Any) -> Token[None]:
    """Takes the values as they are now."""
    driver.check(site, dst.worker, (dst,))
    if (capture := driver.capture()) is not None:
        layout = Layout.dense(dst._layout.dtype, dst.shape)
        frozen = DenseTensor(outside(lambda: driver.new_buffer(dst.worker)), layout)
        outside(lambda: upload(driver, site, frozen, host, ()))
        capture.constants.append(frozen)
        return copy(driver, site, dst, frozen, after)
    driver.wait_for_room(dst.worker)
    parcel = pack(driver, site, ArrayParcel.of(host))
    args, gates = (None, (parcel,)) if isinstance(parcel, Stored) else (parcel, ())
    signature, weight = _half("import", dst._layout, False), 1 + host.nbytes // BYTES_A_UNIT
    return driver.submit(site, None, signature, (dst,), (dst,), args, after, gates, weight, may_wait=False)


def lend(driver: Driver, site: str, dst: DenseTensor, host: NDArray[Any], after: Any) -> Token[None]:
    """Takes the values on another thread, when the worker is ready for them."""
    if host.nbytes <= INLINE_BYTES or driver.capture():
        return upload(driver, site, dst, host, after)

    def stored(ref: Any, error: BaseException | None) -> None:
        driver.open(token, 0, Stored(ref) if error is None else Failure.of(error, token._id, site))

    def start() -> None:
        threads = driver.transport.host
        threads.background("transfer", lambda: threads.put(ArrayParcel.of(host)), driver.locked(stored))

    with driver.lock, driver.turn(site, dst):
        token = _import(driver, site, dst, after, None, metered=True)
        _meter(driver, token, ("host", dst.worker), host.nbytes, start)
    return token


def adopt(driver: Driver, site: str, dst: DenseTensor, ref: Any, after: Any) -> Token[None]:
    """Takes the values from a user's ObjectRef, which only the worker fetches."""
    with driver.lock, driver.turn(site, dst):
        return _import(driver, site, dst, after, Stored(ref, Holds.VALUE), metered=False)


def read(driver: Driver, site: str, src: DenseTensor, after: Any) -> Token[NDArray[Any]]:
    with driver.lock, driver.turn(site, src):
        src, nbytes = _in_place(driver, src), src._layout.nbytes
        gates = (None,) if nbytes > INLINE_BYTES else ()
        signature, weight = _half("export", src._layout, bool(gates)), _weight(nbytes)
        token = driver.submit(site, None, signature, (src,), (), None, after, gates, weight, may_wait=False)
        if gates:
            _meter(driver, token, (src.worker, "host"), nbytes, lambda: driver.open(token, 0, None))
    return token


def _in_place(driver: Driver, tensor: DenseTensor) -> DenseTensor:
    """An element that has not had to be copied yet is read where it lies, with no kernel and no memory."""
    buffer = tensor._buffer
    if buffer.is_element and not tensor.shape:
        driver.fusion.unstage(tensor.worker)  # That may be a write to its source.
        if buffer.node is not None and buffer.node.rule.op == "astype":
            ((source, layout),) = buffer.node.sources
            if source is not None and layout.dtype == tensor._layout.dtype:
                return DenseTensor(source, layout)
    return tensor


def copy(driver: Driver, site: str, dst: DenseTensor, src: DenseTensor, after: Any) -> Token[None]:
    if dst.worker == src.worker:
        signature = _local_copy(src._layout, dst._layout, src._buffer is dst._buffer)
        signature = dispatch.routed("memcpy", "memcpy", dst, signature)
        return driver.submit(site, None, signature, (src, dst), (dst,), (), after)

    if driver.capture():
        return collectives.exchange(driver, site, [(dst, src)], after)
    with driver.lock:
        if src._buffer.driver is dst._buffer.driver is driver:
            driver.wait_for_room(src.worker, dst.worker)
        mark = driver._last_id
        try:
            return _across(driver, site, dst, src, after)
        except BaseException:
            driver.withdraw(mark)
            raise


def _across(driver: Driver, site: str, dst: DenseTensor, src: DenseTensor, after: Any) -> Token[None]:
    """A send has no effect of its own, so a small copy happens or not as its receive does."""
    driver.check(site, src.worker, (src,))
    driver.check(site, dst.worker, (dst,))
    source, target, nbytes = src._buffer.lane, dst._buffer.lane, src._layout.nbytes
    # Only a part can wait for the address of a worker that is still starting.
    if nbytes > INLINE_BYTES or target.peer is None:
        return _stream(driver, site, dst, src, after)
    weight = _weight(nbytes)
    key = (site, dst._identity, src._identity) if weight == 1 and type(after) is tuple and not after else None
    half = _half("receive", dst._layout, False)
    receive = driver.submit(
        site, None, half, (dst,), (dst,), source.index, after, (None,), weight, False, key
    )
    if not receive._done:
        driver.crew.connect(source, target)
        half, args = _half("send", src._layout, False), (target.index, target.origin, receive._id, 0)
        driver.join(driver.submit(site, None, half, (src,), (), args, (), (), weight, False, key), receive)
    return receive


def copy_again(driver: Driver, site: str, dst: DenseTensor, src: DenseTensor) -> Token[None] | None:
    """`Driver.repeat` for a small copy between workers, whose send names a new receive each time."""
    with driver.lock:
        if dst._ended or src._ended or src._buffer.node is not None:
            return None
        source, target, key = src._buffer.lane, dst._buffer.lane, (site, dst._identity, src._identity)
        send = source.repeatable.get(key)
        if type(send) is not tuple or source.submitted - source.settled >= LIMIT:
            return None
        mark = driver._last_id
        try:
            if (receive := driver.repeat(dst._buffer, key, site)) is not None:
                driver.crew.connect(source, target)
                args = (target.index, target.origin, receive._id, 0)
                driver.join(
                    driver.append(source, source.pack((*send[:2], args, *send[3:])), site, 1), receive
                )
                driver.wake()
        except BaseException:
            driver.withdraw(mark)
            raise
        return receive


def _stream(driver: Driver, site: str, dst: DenseTensor, src: DenseTensor, after: Any) -> Token[None]:
    route, nbytes = (src.worker, dst.worker), src._layout.nbytes
    metered = not driver.credits.can_advance(route, nbytes)
    whole = collectives.copy(driver, site, dst, src, after, metered=metered)
    if (group := whole._group) is not None:
        parts, landing = list(group.parts.values()), dst._buffer.token
        if not landing._done:
            landing._behind = (*landing._behind, src._buffer.token)

        def start() -> None:
            for part in parts:
                driver.open(part, 0, None)

        transfer = Transfer([part._id for part in parts], route, nbytes, start if metered else None)
        driver.listen(whole, lambda _: driver.credits.end(transfer))
        driver.credits.add(transfer)
    return dst._buffer.token


def _import(
    driver: Driver, site: str, dst: DenseTensor, after: Any, gate: Gate, *, metered: bool
) -> Token[None]:
    signature, weight = _half("import", dst._layout, metered), _weight(dst._layout.nbytes)
    return driver.submit(site, None, signature, (dst,), (dst,), None, after, (gate,), weight, may_wait=False)


def _meter(
    driver: Driver, token: Token[Any], route: Hashable, nbytes: int, start: Callable[[], None]
) -> None:
    transfer = Transfer([token._id], route, nbytes, start)
    driver.listen(token, lambda _: driver.credits.end(transfer))
    if not token._done:
        driver.credits.add(transfer)
