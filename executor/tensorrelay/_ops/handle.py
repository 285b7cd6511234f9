"""What tensors and objects have in common: a counted reference to a buffer, and a spec of it."""

import weakref
from typing import Any, NoReturn

import numpy as np

from tensorrelay._client.token import Token
from tensorrelay._ir.site import here
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import joins
from tensorrelay._passes.buffers import Buffer, Value
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError

COLLECTED = "the garbage collector"

_new = object.__new__


class Handle:
    __slots__ = ("__weakref__", "_base", "_buffer", "_ended", "_spec", "_stream")

    def __init__(self, stream: Stream, buffer: Buffer, spec: Spec) -> None:
        """Internal. The caller holds the lock, unless the buffer is new."""
        self._stream = stream
        self._buffer = buffer
        self._spec = spec
        self._ended = ""
        self._base: weakref.ref[Handle] | None = None
        """For a view, the handle that it came from. A strong reference would hold back that one's end."""
        buffer.handles += 1

    @property
    def token(self) -> Token[Any]:
        """The latest write submitted to its buffer, through any view. Asking launches a pending result."""
        stream, workers = self._stream, self._spec.placement.workers
        with stream.lock:
            buffer = self._buffer
            if stream.fusion.staged or buffer.node is not None:
                stream.fusion.before((buffer,))
            if (capture := stream.capture()) is not None:
                for worker in workers:
                    if captured := capture.written.get(buffer.on(worker)) or capture.written.get(buffer):
                        return captured
            is_one_write = buffer.mask == self._spec.mask and buffer.parts is None and buffer.later is None
            # A copy's own token ends only once the worker of its source has reported too.
            if is_one_write and buffer.token and (len(workers) > 1 or buffer.token._landing is not None):
                return buffer.token
            return joins.together(stream, here("token"), [*filter(None, map(buffer.writer, workers))])

    @property
    def _value(self) -> Value:
        return self._buffer, self._spec

    @property
    def _worker(self) -> int:
        """The first, if it has several."""
        return self._spec.placement.workers[0]

    def _require_alive(self, op: str) -> None:
        if self._ended:
            raise UsageError(f"{op}: {self!r} was ended by {self._ended}. Destroy it after its last use")

    def _refuse_if_read_only(self, op: str) -> None:
        if (reason := self._buffer.read_only) and self._spec.size:
            raise UsageError(f"{op}: {reason.value}")

    def _end(self, by: str = COLLECTED) -> None:
        """Only enqueues, so it may run anywhere, in the middle of the driver's own work too."""
        try:
            if self._ended:
                return
        except AttributeError:  # Ctrl-C came before it was counted.
            return
        self._ended, buffer = by, self._buffer
        buffer.handles -= 1
        if not buffer.handles or buffer.mirrors:
            stream = self._stream
            if buffer.parts:
                stream.replayer.most = 0
            stream.garbage.append(buffer)
            # The end of a pending op's operand frees nothing, and can start only what is staged.
            if not (stream.loop.is_awake or (buffer.readers and not stream.replayer.fusion.staged)):
                stream.loop.wake()

    # In a reference cycle, another object's finaliser may still use the handle after this.
    __del__ = _end

    def __reduce__(self) -> NoReturn:
        what = "tensor.to(0), or one of its .shards," if self._spec.is_sharded else "it"
        raise UsageError(
            f"{self!r} does not pickle: it is a handle that only its executor can use. "
            f"Pass {what} to ex.call as an argument, or give a Ray task ex.read(tensor).ref"
        )


class WorkerObject(Handle):
    """A handle to a Python object that stays on a worker. `ex.call` passes the object in its place."""

    __slots__ = ()

    @property
    def worker(self) -> int:
        """The index of the worker that holds it."""
        return self._worker

    def __repr__(self) -> str:
        return f"<WorkerObject on worker {self.worker}>"


class Tensor(Handle):
    """A tensor in any placement, as the ops know it. Users get one of its two public subclasses."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def _is_scalar(self) -> bool:
        """Whether NumPy would have a scalar here, rather than an array."""
        return not self._spec.shape and (self._buffer.is_number or self._buffer.is_element)

    def _view(self, op: str, spec: Spec) -> "Tensor":
        view: Tensor = _new(self._stream.tensor_types[spec.is_sharded])
        base = self._base
        view._base = weakref.ref(self) if base is None or base() is None else base
        if self._ended:
            self._require_alive(op)
        # With no call in between, no other thread can end this handle.
        view._stream, view._buffer, view._spec, view._ended = self._stream, self._buffer, spec, ""
        self._buffer.handles += 1
        return view


def tensor_of(stream: Stream, buffer: Buffer, spec: Spec) -> Tensor:
    tensor: Tensor = stream.tensor_types[spec.is_sharded](stream, buffer, spec)
    return tensor


def blank(stream: Stream, spec: Spec) -> Tensor:
    """A new tensor, for the caller to fill."""
    return tensor_of(stream, stream.new_buffer(spec), spec)
