"""A graph of captured ops, and its replay: one collective, whose ranks loop among themselves."""

import sys
from types import TracebackType
from typing import Any, NoReturn, Self

from tensorrelay._api.capture.rebinding import Bindings
from tensorrelay._api.tensor import Tensor
from tensorrelay._client.token import Token
from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.site import here
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks, joins
from tensorrelay._ops.handle import Handle
from tensorrelay._passes import lowering, mirrors, replicas
from tensorrelay._passes.buffers import Buffer
from tensorrelay._passes.capture import Capture
from tensorrelay._passes.lowering import Lowered
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import OBJECT, Layout
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.replay import Until
from tensorrelay_workers.protocol.signature import WRITE

MAX_ITERATIONS = 1 << 62
_NESTED = "captures do not nest. Capture the ops themselves"


class _Pin(Handle):
    """Is counted apart, so that one graph's hold on a tensor does not hide its rebinding in another."""

    __slots__ = ()

    def __init__(self, stream: Stream, buffer: Buffer) -> None:
        super().__init__(stream, buffer, Spec.of(Placement.on(0), (OBJECT,)))
        buffer.pins += 1

    def __del__(self) -> None:  # type: ignore[override]
        self._buffer.pins -= 1
        self._end()


class Graph:
    """Ops that were recorded within `with ex.capture() as graph:`. Dropping it frees its temporaries."""

    def __init__(self, stream: Stream, site: str) -> None:
        """Internal."""
        self._stream = stream
        self._site = site
        self._capture: Capture | None = None
        self._lowered: Lowered | None = None
        self._bindings: Bindings | None = None
        self._kept: list[object] = []
        """Handles on every buffer that is no input."""

    def __enter__(self) -> Self:
        bindings = Bindings(sys._getframe(1))
        with self._stream.lock:
            self._stream.client.require_open(self._site)
            if self._capture is not None:
                raise UsageError("capture: a graph is captured once. Call ex.capture() again")
            self._stream.refuse_in_capture(self._site, _NESTED)
            self._stream.fusion.flush()
            self._capture, self._bindings = Capture(self._stream.client, self._site), bindings
            self._capture.open(self._stream.captures)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        assert self._capture is not None
        assert self._bindings is not None
        bindings, self._bindings = self._bindings, None
        try:
            if kind is None:
                with self._stream.lock:
                    replicas.require_inputs_equal(self._stream, self._capture)
        except BaseException as error:
            kind = type(error)
            raise
        finally:
            self._capture.close(self._stream.captures)
            self._finish(self._capture, bindings if kind is None else None)

    def _finish(self, capture: Capture, bindings: Bindings | None) -> None:
        """With no `bindings`, the block has failed."""
        with (stream := self._stream).lock:
            try:
                stream.fusion.flush()
                if bindings is not None:
                    capture.require_work_ended(bindings.names())
                    bindings.require_unchanged(capture)
                    gpus = {info.index for info in stream.client.pool.infos if info.device == "cuda"}
                    lowered = lowering.lower(
                        capture, lambda mask: stream.dispatcher.new_buffer(mask, 0, None), gpus
                    )
                    inputs = {each.buffer for each in lowered.inputs}
                    pins = [_Pin(stream, buffer) for buffer in lowered.buffers if buffer not in inputs]
                    _require_inputs("capture", lowered)
                    self._lowered, self._kept = lowered, [*capture.constants, *pins]
            finally:
                capture.forget()

    def replay(self, times: int = 1, until: Tensor | None = None, after: Any = ()) -> Token[int]:
        """Runs the ops `times` times over, as one op. The token's result is the number of iterations run.

        It stops early after one that leaves the 0-d tensor `until` non-zero.
        """
        stream, site, capture, lowered = self._stream, here("replay"), self._capture, self._lowered
        stream.refuse_in_capture(site, _NESTED)
        if capture is None or lowered is None:
            raise UsageError("replay: the graph is empty until its `with` block has ended without an error")
        if not 0 <= (times := checks.integer("replay", "times", times)) <= MAX_ITERATIONS:
            raise UsageError(f"replay: times must be from 0 to 2**62, got {times}")
        after, plan = [*checks.dependencies(stream, site, after), *capture.after], lowered.plan
        members = plan.instructions[0].form.workers if plan else ()
        with stream.lock:
            stream.wait_for_capacity(members)
            stream.client.require_open(site)
            stream.fusion.collect_garbage()
            _require_inputs("replay", lowered)
            watched = _watched(lowered, until)
            if not (times and plan):
                return joins.wait(stream, site, after, lambda: Plain(times))
            made = [leaf for buffer in lowered.buffers for leaf in buffer.leaves if leaf.capture is capture]
            written = [lowered.buffers[at] for at in plan.writes]
            args: Any = (times, None)
            if watched is not None:
                untils = dict.fromkeys(members, Until(watched.worker)) | {watched.worker: watched}
                args = PerWorker({worker: (times, own) for worker, own in untils.items()})
            replicas.require_inputs_equal(stream, capture)
            replicas.replayed(capture, written)
            mark = stream.table.last_id
            try:
                for buffer in made:
                    buffer.capture = None
                (token,) = stream.run(site, plan, lowered.buffers, args, after)
            except BaseException:
                stream.client.withdraw(mark)
                for buffer in made:
                    buffer.capture = capture
                raise
            mirrors.write_through(stream, site, written)
            return token

    def __repr__(self) -> str:
        return f"<Graph {self._site}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Graph does not pickle: only the executor that captured it can replay it")


def _require_inputs(op: str, lowered: Lowered) -> None:
    for whole, worker, layout, site in lowered.inputs:
        buffer = whole.on(worker)
        # Once captured, a result of another graph needs no name to be fed by it.
        if buffer.handles <= (buffer.pins if op == "capture" else 0):
            problem = (
                "has been dropped or destroyed, as it is when its name is rebound. A graph uses the tensors "
                "that it captured, so keep them and write into them: p[...] = r + p, not p = r + p"
            )
        elif op == "replay" and buffer.capture is not None:
            problem = f"has no values until the {buffer.capture.site} is replayed"
        else:
            continue
        # The shape of a part, or of a broadcast, is none that the user would know.
        shape = f" {layout.shape}" if layout == Layout.dense(layout.dtype, layout.shape) else ""
        raise UsageError(
            f"{op}: the {layout.dtype}{shape} tensor on worker {worker} that {site} reads {problem}"
        )


def _watched(lowered: Lowered, until: Any) -> Until | None:
    if until is None:
        return None
    if not isinstance(until, Tensor) or until.shape:
        raise UsageError(f"replay: until must be a 0-d tensor, got {until!r:.120}")
    until._require_alive("replay")
    for form, *_ in lowered.plan.instructions if lowered.plan else ():
        for worker in sorted(until._spec.layouts.keys() & form.workers):
            for slot, at in enumerate(form.positions(worker)):
                is_written = form.signatures[worker].operands[slot].access & WRITE
                if is_written and lowered.buffers[at].on(worker) is until._buffer.on(worker):
                    return Until(worker, slot, until._spec.layouts[worker])
    raise UsageError(
        f"replay: no captured op writes until, {until!r}, so it could never stop the replay. "
        "Compute it, or assign to it, within the capture. An element of such a tensor is flags[0, ...]"
    )
