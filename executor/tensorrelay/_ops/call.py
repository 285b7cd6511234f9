"""Users' Python on a worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorrelay._client.externals import External
from tensorrelay._client.queue import BYTES_A_UNIT
from tensorrelay._client.token import Token
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.primitive import Kernel
from tensorrelay._ir.program import Ref
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, transfer
from tensorrelay._ops.arrival import Arrival
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Handle, Tensor, WorkerObject
from tensorrelay._passes import replicas
from tensorrelay._passes.reshard.builder import Builder, Composite
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import OBJECT
from tensorrelay_workers.protocol.payload import Holds, Pickled, Stored
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE


class Call(Composite):
    copies = True
    has_kernel = False
    kind: str
    """`call`, or `object` to keep the result."""
    worker: int
    operands: tuple[tuple[str, int], ...]
    """The role and the access of each."""

    def distribute(self, plan: Builder, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        plan.local(self, *inputs, scalars=None, workers=[self.worker])

    def lower(self, worker: int, *operands: Region) -> Kernel:
        return Kernel(self.kind, [(*use, each) for use, each in zip(self.operands, operands, strict=True)])


class _Invocation:
    """A function and its arguments as they are now, less the handles, tokens and refs among them."""

    def __init__(self, stream: Stream, site: str, function: Any, args: Any, kwargs: Any) -> None:
        op = op_of(site)
        if not callable(function):
            raise UsageError(f"{op}: expected a function first, got {type(function).__name__}")
        if not isinstance(kwargs, Mapping):
            raise UsageError(f"{op}: kwargs must be a dict, got {type(kwargs).__name__}")
        self.handles: list[Handle] = []
        self._stream = stream
        self._site = site
        self._externals: list[External] = []
        self._names: dict[int, tuple[int, Any]] = {}
        self._payloads = (
            self._pickled("the function", function, None),
            self._pickled("an argument", (args, dict(kwargs)), self._refer),
        )

    def submit(self, worker: int, writes: list[Handle], after: Any, made: Handle | None = None) -> Token[Any]:
        stream, site, handles = self._stream, self._site, self.handles
        checks.require_on(stream, site, worker, handles)
        stream.wait_for_capacity([worker])
        weight = sum(payload.nbytes for payload in self._payloads) // BYTES_A_UNIT
        args, written = [self._shipped(payload) for payload in self._payloads], {*map(id, writes)}
        operands = [
            ("tensor" if isinstance(handle, Tensor) else "object", READ | WRITE * (id(handle) in written))
            for handle in handles
        ]
        primitive = Call("call", worker, tuple(operands))
        if made is not None:
            primitive, handles = Call("object", worker, (*operands, ("made", WRITE))), [*handles, made]
        with stream.lock:
            # Nothing can stop a function from writing any of its arguments.
            buffers = [handle._buffer for handle in handles]
            stream.fusion.before(buffers, buffers)
            for handle in handles:
                handle._buffer.interval = None
                replicas.lent(stream, site, handle._value)
            token = bind(
                site,
                primitive,
                *handles,
                scalars=args,
                after=after,
                externals=self._externals,
                weight=weight,
                stream=stream,
                may_wait=False,
            ).token
            stream.table.waits_outside(token, on_ref=False)
        return token

    def _pickled(self, what: str, value: Any, refer: Callable[[Any], Any] | None) -> Pickled:
        # It imports Ray, which `import tensorrelay` does not.
        from tensorrelay_workers.protocol.pickling import pickled

        try:
            return pickled(value, refer)
        except Exception as error:
            raise UsageError(f"{op_of(self._site)}: {what} cannot be sent to a worker: {error}") from error

    def _shipped(self, payload: Pickled) -> Any:
        shipped = transfer.pack(self._stream, self._site, payload)
        return self._external(shipped) if isinstance(shipped, Stored) else shipped

    def _external(self, external: External) -> int:
        self._externals.append(external)
        return len(self._externals) - 1

    def _refer(self, value: Any) -> int | None:
        """Operands count up from 0 and externals down from -1."""
        if not isinstance(value, Handle | Token) and not self._stream.client.transport.is_ref(value):
            return None
        if isinstance(value, Handle) and value._spec.is_sharded:
            return None  # Pickling it gives the error.
        if id(value) not in self._names:
            if isinstance(value, Handle):
                name = len(self.handles)
                self.handles.append(value)
            else:
                name = ~self._external(self._source(value))
            self._names[id(value)] = name, value
        return self._names[id(value)][0]

    def _source(self, value: Any) -> External:
        if not isinstance(value, Token):
            return Stored(value, Holds.VALUE)
        checks.dependencies(self._stream, self._site, value)
        if isinstance(value, Arrival):
            raise UsageError(f"{value!r} stands for a tensor. Await it, and pass the tensor")
        if value._done and value._payload is None and value._fetched is not None:
            return transfer.pack(self._stream, self._site, value._fetched)
        return value

    def place(self, on: Any) -> int:
        if on is not None:
            return checks.worker(self._stream, op_of(self._site), on)
        return self.handles[0]._worker if self.handles else 0


def call(
    stream: Stream, site: str, function: Any, args: Any, kwargs: Any, writes: Any, on: Any, after: Any
) -> Token[Any]:
    invocation = _Invocation(stream, site, function, args, {} if kwargs is None else kwargs)
    writes = () if writes is None else writes
    written = [writes] if isinstance(writes, Handle) or not hasattr(writes, "__iter__") else list(writes)
    listed = []
    for handle in written:
        if not isinstance(handle, Handle):
            raise UsageError(f"call: writes lists tensors and objects, got {type(handle).__name__}")
        handle._refuse_if_read_only("call")
        if not (passed := [other for other in invocation.handles if checks.is_within(other, handle)]):
            raise UsageError(f"call: writes lists {handle!r}, which is not among the arguments")
        listed += passed
    return invocation.submit(invocation.place(on), listed, after)


def create_object(
    stream: Stream, site: str, factory: Any, args: Any, kwargs: Any, on: Any, after: Any
) -> WorkerObject:
    invocation = _Invocation(stream, site, factory, args, {} if kwargs is None else kwargs)
    worker = invocation.place(on)
    checks.require_on(stream, site, worker, invocation.handles)
    spec = Spec.of(Placement.on(worker), (OBJECT,))
    made = WorkerObject(stream, stream.new_buffer(spec), spec)
    invocation.submit(worker, [], after, made)
    return made
