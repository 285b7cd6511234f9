"""Users' Python on a worker."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorrelay._core import replicas
from tensorrelay._core.driver import Driver
from tensorrelay._core.gates import Gate
from tensorrelay._core.handle import Handle, WorkerObject
from tensorrelay._core.lane import BYTES_A_UNIT
from tensorrelay._core.site import op_of
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, transfer
from tensorrelay._ops.arrival import Arrival
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import OBJECT
from tensorrelay_workers.protocol.payload import Holds, Pickled, Stored
from tensorrelay_workers.protocol.pickling import pickled
from tensorrelay_workers.protocol.signature import READ, WRITE


class _Invocation:
    """A function and its arguments as they are now, less the handles, tokens and refs among them."""

    def __init__(self, driver: Driver, site: str, function: Any, args: Any, kwargs: Any) -> None:
        op = op_of(site)
        if not callable(function):
            raise UsageError(f"{op}: expected a function first, got {type(function).__name__}")
        if not isinstance(kwargs, Mapping):
            raise UsageError(f"{op}: kwargs must be a dict, got {type(kwargs).__name__}")
        self.handles: list[Handle] = []
        self._driver = driver
        self._site = site
        self._gates: list[Gate] = []
        self._names: dict[int, tuple[int, Any]] = {}
        self._parcels = (
            self._pickled("the function", function, None),
            self._pickled("an argument", (args, dict(kwargs)), self._refer),
        )

    def submit(self, worker: int, writes: list[Handle], after: Any, made: Handle | None = None) -> Token[Any]:
        driver, site = self._driver, self._site
        driver.check(site, worker, self.handles + writes)
        driver.wait_for_room(worker)
        weight = 1 + sum(parcel.nbytes for parcel in self._parcels) // BYTES_A_UNIT
        args = [self._shipped(parcel) for parcel in self._parcels]

        written = {id(handle) for handle in writes}
        operands = [
            (
                "tensor" if isinstance(handle, DenseTensor) else "object",
                READ | WRITE * (id(handle) in written),
                handle._layout,
            )
            for handle in self.handles
        ]
        handles = self.handles
        if made is not None:
            operands, handles, writes = [*operands, ("made", WRITE, OBJECT)], [*handles, made], [made]
        signature = checks.signature("call" if made is None else "object", operands, checks.aliases(handles))
        with driver.lock:
            # Nothing can stop a function from writing any of its arguments.
            driver.fusion.before(self.handles, self.handles)
            for handle in self.handles:
                handle._buffer.calls += 1
                replicas.lent(site, handle)
            token = driver.submit(
                site, worker, signature, handles, writes, args, after, self._gates, weight, False
            )
            driver.waits_outside(token, on_ref=False)
        return token

    def _pickled(self, what: str, value: Any, refer: Callable[[Any], Any] | None) -> Pickled:
        try:
            return pickled(value, refer)
        except Exception as error:
            raise UsageError(f"{op_of(self._site)}: {what} cannot be sent to a worker: {error}") from error

    def _shipped(self, parcel: Pickled) -> Any:
        shipped = transfer.pack(self._driver, self._site, parcel)
        return self._gate(shipped) if isinstance(shipped, Stored) else shipped

    def _gate(self, gate: Gate) -> int:
        self._gates.append(gate)
        return len(self._gates) - 1

    def _refer(self, value: Any) -> int | None:
        """Operands count up from 0 and gates down from -1."""
        if not isinstance(value, Handle | Token) and not self._driver.transport.is_ref(value):
            return None
        if id(value) not in self._names:
            if isinstance(value, Handle):
                name = len(self.handles)
                self.handles.append(value)
            else:
                name = ~self._gate(self._source(value))
            self._names[id(value)] = name, value
        return self._names[id(value)][0]

    def _source(self, value: Any) -> Gate:
        if not isinstance(value, Token):
            return Stored(value, Holds.VALUE)
        self._driver.dependencies(self._site, value)
        if isinstance(value, Arrival):
            raise UsageError(f"{value!r} stands for a tensor. Await it, and pass the tensor")
        if value._done and value._payload is None and value._fetched is not None:
            return transfer.pack(self._driver, self._site, value._fetched)
        return value

    def place(self, on: Any) -> int:
        if on is not None:
            return checks.worker(self._driver, op_of(self._site), on)
        return self.handles[0].worker if self.handles else 0


def call(
    driver: Driver, site: str, function: Any, args: Any, kwargs: Any, writes: Any, on: Any, after: Any
) -> Token[Any]:
    invocation = _Invocation(driver, site, function, args, {} if kwargs is None else kwargs)
    writes = () if writes is None else writes
    written = [writes] if isinstance(writes, Handle) or not hasattr(writes, "__iter__") else list(writes)
    listed = []
    for handle in written:
        if not isinstance(handle, Handle):
            raise UsageError(f"call: writes lists tensors and objects, got {type(handle).__name__}")
        handle._refuse_if_element("call")
        if not (passed := [other for other in invocation.handles if checks.is_within(other, handle)]):
            raise UsageError(f"call: writes lists {handle!r}, which is not among the arguments")
        listed += passed
    return invocation.submit(invocation.place(on), listed, after)


def create_object(
    driver: Driver, site: str, factory: Any, args: Any, kwargs: Any, on: Any, after: Any
) -> WorkerObject:
    invocation = _Invocation(driver, site, factory, args, {} if kwargs is None else kwargs)
    worker = invocation.place(on)
    driver.check(site, worker, invocation.handles)
    made = WorkerObject(driver.new_buffer(worker), OBJECT)
    invocation.submit(worker, [], after, made)
    return made
