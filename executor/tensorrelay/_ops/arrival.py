"""A tensor from an ObjectRef whose shape and dtype only the worker finds out."""

from typing import Any, NoReturn

from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks
from tensorrelay._ops.bind import bind
from tensorrelay._ops.files import Access
from tensorrelay._ops.handle import Handle, tensor_of
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import OBJECT
from tensorrelay_workers.protocol.payload import Holds, Plain, Stored
from tensorrelay_workers.protocol.signature import WRITE


class Arrival(Token[Any]):
    """Its result is a handle, which cannot leave this process."""

    @property
    def ref(self) -> NoReturn:
        raise UsageError(
            f"{self!r} has no ref, as its result is a handle. Take the tensor first, and use "
            "tensor.token.ref or ex.read(tensor).ref"
        )


def from_ref(stream: Stream, site: str, ref: Any, on: Any, after: Any) -> Token[Any]:
    if not stream.client.transport.is_ref(ref):
        hint = "Pass its .ref" if isinstance(ref, Token) else "For data that is here, use ex.create_dn_tensor"
        raise UsageError(f"from_ref: expected a ray.ObjectRef, got {type(ref).__name__}. {hint}")
    placement = Placement.on(checks.worker(stream, "from_ref", on))
    after, unknown = checks.dependencies(stream, site, after), Spec.of(placement, (OBJECT,))
    stream.refuse_in_capture(site, "a graph's shapes are fixed. Make the tensor outside")
    stream.wait_for_capacity(placement.workers)

    def arrived(op: Token[Any]) -> None:
        token._parts = ()
        if op._failure is not None:
            stream.table.settle(token, op._failure)
        else:
            assert isinstance(op._payload, Plain)
            spec, op._payload = Spec.fresh(*op._payload.value, placement), None
            holder._buffer.nbytes = spec.shard_bytes
            stream.table.settle(token, Plain(tensor_of(stream, holder._buffer, spec)))
        holder._end(site)

    with stream.lock, stream.client.withdrawing():
        holder, externals = Handle(stream, stream.new_buffer(unknown), unknown), (Stored(ref, Holds.VALUE),)
        op = bind(
            site, Access("arrive", WRITE), out=(holder,), after=after, externals=externals, may_wait=False
        ).token
        token = stream.client.token(site, Arrival)
        token._parts = (op,)
        stream.table.listen(op, arrived)
    return token
