"""A graph of captured ops, and its replay: one collective, whose parts loop among themselves."""

import sys
from types import TracebackType
from typing import Any, NoReturn, Self

from tensorrelay._core.capture import Capture
from tensorrelay._core.driver import Driver
from tensorrelay._core.site import here
from tensorrelay._core.tensor import DenseTensor
from tensorrelay._core.token import Token
from tensorrelay._ops import checks, joins, lowering, parts, replicas
from tensorrelay._ops.lowering import Lowered
from tensorrelay._ops.rebinding import Bindings
from tensorrelay._sharded.tensor import ShardedTensor
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.payload import Plain
from tensorrelay_workers.protocol.replay import Until

MAX_TURNS = 1 << 62


class Graph:
    """Ops that were recorded within `with ex.capture() as graph:`. Dropping it frees its temporaries."""

    def __init__(self, driver: Driver, site: str) -> None:
        """Internal."""
        self._driver = driver
        self._site = site
        self._capture: Capture | None = None
        self._lowered: Lowered | None = None
        self._bindings: Bindings | None = None

    def __enter__(self) -> Self:
        bindings = Bindings(sys._getframe(1))
        with self._driver.lock:
            self._driver.check(self._site, 0, ())
            if self._capture is not None:
                raise UsageError("capture: a graph is captured once. Call ex.capture() again")
            self._capture, self._bindings = Capture(self._driver, self._site), bindings
            self._capture.open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        assert self._capture is not None
        assert self._bindings is not None
        bindings, self._bindings = self._bindings, None
        try:
            if kind is None:
                with self._driver.lock:
                    replicas.require_inputs_equal(self._capture)
        except BaseException as error:
            kind = type(error)
            raise
        finally:
            self._capture.close()
            self._finish(self._capture, bindings if kind is None else None)

    def _finish(self, capture: Capture, bindings: Bindings | None) -> None:
        """With no `bindings`, the block has failed."""
        with self._driver.lock:
            try:
                self._driver.fusion.flush()
                if bindings is not None:
                    capture.require_work_ended(bindings.names())
                    bindings.require_unchanged(capture)
                    lowered = lowering.lower(capture)
                    _require_inputs("capture", lowered)
                    self._lowered = lowered
            finally:
                capture.forget()

    def replay(
        self, times: int = 1, until: DenseTensor | ShardedTensor | None = None, after: Any = ()
    ) -> Token[int]:
        """Runs the ops `times` times over, as one op. The token's result is the number of turns run.

        It stops early after a turn that leaves the 0-d tensor `until` non-zero.
        """
        driver, site, capture, lowered = self._driver, here("replay"), self._capture, self._lowered
        driver.refuse_in_capture(site, "captures do not nest. Capture the ops themselves")
        if capture is None or lowered is None:
            raise UsageError("replay: the graph is empty until its `with` block has ended without an error")
        if not 0 <= (times := checks.integer("replay", "times", times)) <= MAX_TURNS:
            raise UsageError(f"replay: times must be from 0 to 2**62, got {times}")
        after = [*driver.dependencies(site, after), *capture.after]
        members = [share.buffers[0].lane.index for share in lowered.shares]
        with driver.lock:
            driver.wait_for_room(*members)
            driver.collect_garbage()
            _require_inputs("replay", lowered)
            watched = _watched(lowered, until)
            if not (times and members):
                return joins.wait(driver, site, after, lambda: Plain(times))
            made = [each for share in lowered.shares for each in share.buffers if each.capture is capture]
            rows = []
            for worker, share in zip(members, lowered.shares, strict=True):
                handles = [lowering.whole(buffer) for buffer in share.buffers]
                writes = [handles[at] for at in share.written]
                rows.append(parts.Part(share.signature, handles, writes, (times, watched.get(worker))))
            replicas.require_inputs_equal(capture)
            replicas.replayed(capture, [handle._buffer for row in rows for handle in row.writes])
            try:
                for buffer in made:
                    buffer.capture = None
                return parts.submit(driver, site, rows, after)
            except BaseException:
                for buffer in made:
                    buffer.capture = capture
                raise

    def __repr__(self) -> str:
        return f"<Graph {self._site}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Graph does not pickle: only the executor that captured it can replay it")


def _require_inputs(op: str, lowered: Lowered) -> None:
    for buffer, layout, site in lowered.inputs:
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
        worker = buffer.lane.index
        raise UsageError(
            f"{op}: the {layout.dtype}{shape} tensor on worker {worker} that {site} reads {problem}"
        )


def _watched(lowered: Lowered, until: Any) -> dict[int, Until]:
    """For the one worker that is to look at it."""
    if until is None:
        return {}
    if not isinstance(until, DenseTensor | ShardedTensor) or until.shape:
        raise UsageError(f"replay: until must be a 0-d tensor, got {until!r:.120}")
    for tensor in until._shards if isinstance(until, ShardedTensor) else (until,):
        tensor._require_alive("replay")
        for share in lowered.shares:
            for at in share.written:
                if share.buffers[at] is tensor._buffer:
                    return {tensor.worker: Until(at, tensor._layout)}
    raise UsageError(
        f"replay: no captured op writes until, {until!r}, so it could never stop the replay. "
        "Compute it, or assign to it, within the capture. An element of such a tensor is flags[0, ...]"
    )
