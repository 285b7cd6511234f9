"""What each kind of op does on a worker, apart from the kernels that a back end prepares."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorrelay_workers.backends.base import Launch
from tensorrelay_workers.engine.op import Run
from tensorrelay_workers.files import batches
from tensorrelay_workers.files.tensors import Tensor
from tensorrelay_workers.memory.store import Shifted, Store
from tensorrelay_workers.protocol.copies import unshared
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.parts import IN_A_CALL
from tensorrelay_workers.protocol.payload import ArrayPayload, Plain, Serialized, Stored
from tensorrelay_workers.protocol.pickling import pickled
from tensorrelay_workers.protocol.signature import WRITE, Operand, Signature

SMALL_BYTES = 32 << 10


@dataclass(frozen=True, slots=True)
class Unfinished:
    """A result that can be shipped only once the device has caught up."""

    finish: Callable[[], Serialized | Stored]


class Ops:
    """A method takes the signature, then the three arguments of a `Run`."""

    def __init__(
        self,
        store: Store,
        ship: Callable[[Serialized], Serialized | Stored],
        counters: Callable[[], dict[str, int]],
    ) -> None:
        self._store = store
        self._backend = store.backend
        self._ship = ship
        self._counters = counters
        self.builtin: dict[str, Callable[..., Any]] = {
            "wait": self._wait,
            "zeros": self._zeros,
            "recover": self._recover,
            "import": self._import,
            "arrive": self._arrive,
            "file": self._file,
            "call": self._call,
            "object": self._object,
            "stats": self._stats,
        }

    def launcher(self, signature: Signature, launch: Launch) -> Callable[[Sequence[int], Any, Any], None]:
        store, lookup = self._store, self._store.blocks.__getitem__

        def run(buffers: Sequence[int], scalars: Any, _: Any) -> None:
            try:
                blocks = [*map(lookup, buffers)]
            except KeyError:
                blocks = None
            if blocks is None or type(buffers) is Shifted:
                with self._store.holding(signature.operands, buffers) as blocks:
                    launch(blocks, scalars)
            else:
                store.using = buffers
                launch(blocks, scalars)
            store.launches += 1

        return run

    def exporter(self, signature: Signature) -> Run:
        """A caller waits for a read, so a small one is copied straight out of its block."""
        layout, blocks, export = signature.operands[0].layout, self._store.blocks, self._export
        dtype, shape, start, nbytes = layout.dtype, layout.shape, layout.byte_offset, layout.nbytes
        is_direct = 0 < nbytes <= SMALL_BYTES and layout.is_contiguous

        def run(buffers: Sequence[int], *_: Any) -> Any:
            block = blocks.get(buffers[0])
            if not is_direct or block is None or type(buffers) is Shifted or self._backend.asynchronous:
                return export(signature, buffers)
            return dtype, shape, ctypes.string_at(block.address + start, nbytes)

        return run

    def _wait(self, *_: Any) -> None:
        """Its place in the order is all that it does."""

    def _zeros(self, signature: Signature, buffers: Sequence[int], *_: Any) -> None:
        with self._store.holding(signature.operands, buffers) as (block,):
            self._backend.clear(block)

    def _recover(self, signature: Signature, buffers: Sequence[int], *rest: Any) -> None:
        if buffers[0] not in self._store:
            self._zeros(signature, buffers, *rest)

    def _import(self, signature: Signature, buffers: Sequence[int], payload: Any, externals: Any) -> None:
        layout = signature.operands[0].layout
        payload = payload or externals[0]
        host = batches.declared(payload.value, layout) if isinstance(payload, Plain) else payload.view()
        with self._store.holding(signature.operands, buffers) as (block,):
            self._backend.upload(block, layout, host.reshape(layout.shape))

    def _arrive(self, _: Signature, buffers: Sequence[int], __: Any, externals: Any) -> Plain:
        """An import whose layout is its result."""
        host = batches.discovered(externals[0].value)
        layout = Layout.dense(host.dtype.name, host.shape)
        with self._store.holding((Operand("tensor", WRITE, 0, layout),), buffers) as (block,):
            self._backend.upload(block, layout, host)
        return Plain((layout.dtype, layout.shape))

    def _export(self, signature: Signature, buffers: Sequence[int]) -> Any:
        with self._store.holding(signature.operands, buffers) as (block,):
            host = self._backend.download(block, signature.operands[0].layout)
        result = Unfinished(lambda: self._ship(ArrayPayload.of(host)))
        return result if self._backend.asynchronous else result.finish()

    def _file(self, signature: Signature, buffers: Sequence[int], task: Any, externals: Any) -> Plain | None:
        with self._store.holding(signature.operands, buffers) as (block,):
            try:
                result = (task or externals[0]).value(
                    Tensor(self._backend, block, signature.operands[0].layout)
                )
            except (UsageError, FileNotFoundError) as error:
                if not isinstance(missing := error.__cause__ or error, FileNotFoundError):
                    raise
                remedy = f"Every node must see {missing.filename}: put it on a volume that they share"
                raise UsageError(f"{error}. {remedy}") from missing
        return None if result is None else Plain(result)

    def _call(self, signature: Signature, buffers: Sequence[int], args: Any, externals: Any) -> Any:
        with self._backend.user_code():
            result = self._invoke(signature, buffers, args, externals)
            return None if result is None else self._ship(pickled(result))

    def _object(self, signature: Signature, buffers: Sequence[int], args: Any, externals: Any) -> None:
        with self._backend.user_code():
            self._store.objects[buffers[-1]] = self._invoke(signature, buffers, args, externals)

    def _invoke(self, signature: Signature, buffers: Sequence[int], payloads: Any, externals: Any) -> Any:
        """`payloads` are the function and its arguments, each inline or the number of its external."""
        function, arguments = (
            externals[payload] if isinstance(payload, int) else payload for payload in payloads
        )
        resolved: dict[int, Any] = {}
        operands = signature.operands
        tensors = [at for at, operand in enumerate(operands) if operand.role == "tensor"]
        blocks = iter(self._store.lend([operands[at] for at in tensors], [buffers[at] for at in tensors]))
        for position, (operand, buffer) in enumerate(zip(operands, buffers, strict=True)):
            if operand.role == "tensor":
                writable = bool(operand.access & WRITE)
                resolved[position] = self._backend.array(next(blocks), operand.layout, writable=writable)
            elif operand.role == "object":
                if buffer not in self._store.objects:
                    raise LookupError("the object was never made: its factory failed or was cancelled")
                resolved[position] = self._store.objects[buffer]

        def resolve(name: int) -> Any:
            # Operands count up from 0 and externals down from -1.
            if name not in resolved:
                external = externals[~name]
                resolved[name] = (
                    unshared(external.value) if type(external) is Plain else external and external.open()
                )
            return resolved[name]

        args, kwargs = arguments.open(resolve)
        mark = IN_A_CALL.set(True)
        try:
            return function.open()(*args, **kwargs)
        finally:
            IN_A_CALL.reset(mark)

    def _stats(self, *_: Any) -> Plain:
        return Plain(self.counts())

    def counts(self) -> dict[str, int]:
        store = self._store
        live = {"live_tensors": len(store.blocks) + len(store.copies), "live_bytes": self._backend.used}
        totals = {"launches": store.launches, "spilled_bytes": store.spiller.spilled_bytes}
        return totals | live | self._counters()
