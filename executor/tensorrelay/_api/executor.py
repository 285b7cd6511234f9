"""The executor: the workers, and the ops that are its methods."""

import os
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self, cast, overload

import anyio
import anyio.to_thread
from numpy.typing import NDArray

from tensorrelay._api import devices, exits
from tensorrelay._api.capture.graph import Graph
from tensorrelay._api.lifetime import Lifetime
from tensorrelay._api.methods.creating import Creating
from tensorrelay._api.methods.distributing import Distributing
from tensorrelay._api.methods.sparse import Sparse
from tensorrelay._api.sparse import SparseMatrix
from tensorrelay._api.tensor import DenseTensor, Tensor
from tensorrelay._client.records import Stats, WorkerInfo
from tensorrelay._client.request import Request, Wanted
from tensorrelay._client.token import Token, on_event_loop
from tensorrelay._ir.site import here
from tensorrelay._ops import (
    arrival,
    call,
    checks,
    joins,
    launch,
    memory,
    products,
    progress,
    sparse_memory,
    tensor_op,
    topk,
    transfer,
)
from tensorrelay._ops.handle import WorkerObject
from tensorrelay._ops.tensor_op import Scalar
from tensorrelay._trace.trace import Trace
from tensorrelay_workers.cache.settings import CacheSettings
from tensorrelay_workers.kernels.registry import KernelDescriptor, TensorKernelRegistry
from tensorrelay_workers.protocol.errors import UsageError


class Executor(Creating, Distributing, Sparse):
    """Owns a set of workers on a Ray cluster. Every op returns at once, and any thread may submit.

    It joins the Ray that is running or that `address` names, and otherwise starts an embedded one.
    `workers` defaults to one a GPU, or to one a core (at most 8 a node) where there is no GPU.
    `device` is "auto", "cpu" or "cuda". `memory_limit` is bytes a worker. Tensors that fit neither the device
    nor the host go to `spill_dir`. With `allow_compile=False`, an op whose kernel is not in the cache fails
    with CompileError.

    The workers start as one placement group. `workers={"cuda": 2, "cpu": 4}` mixes devices. Each reserves
    `gpus_per_worker` of a GPU of `accelerator_type`, and the custom `resources`. `placement` is "pack" or
    "spread". `start_timeout` is the seconds that the cluster may take to make room, as by growing.

    An array that `tensorrelay.numpy` makes is split if each worker's share has `min_shard_bytes`, and
    otherwise replicated.

    Each op's `after=` takes tokens of any worker, and any `ray.ObjectRef`.
    """

    def __init__(
        self,
        workers: int | Mapping[str, int] | None = None,
        *,
        device: str = "auto",
        address: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        memory_limit: int | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        allow_compile: bool | None = None,
        gpus_per_worker: float | None = None,
        accelerator_type: str | None = None,
        resources: Mapping[str, float] | None = None,
        placement: str | None = None,
        start_timeout: float | None = None,
        min_shard_bytes: int = 1 << 20,
    ) -> None:
        if (min_shard_bytes := checks.integer("Executor", "min_shard_bytes", min_shard_bytes)) < 0:
            raise UsageError(f"Executor: min_shard_bytes must not be negative, got {min_shard_bytes}")
        cache = CacheSettings.here(cache_dir, allow_compile)
        wanted = Wanted.checked(
            workers, device, gpus_per_worker, accelerator_type, resources, placement, start_timeout
        )
        self._lifetime = Lifetime(
            self, Request.checked(wanted, address, cache, memory_limit, spill_dir), min_shard_bytes
        )
        # On an event loop the wait is left to `async with`, or else to the first use.
        if not on_event_loop():
            self._lifetime.stream()

    @property
    def workers(self) -> tuple[WorkerInfo, ...]:
        """A dead worker's record stands until its replacement is up."""
        return tuple(self._stream.client.pool.infos)

    @property
    def kernels(self) -> TensorKernelRegistry:
        """The registry that dispatch goes through. A change holds for the ops submitted after it."""
        return self._stream.planner.kernels

    def create_dn_tensor(
        self,
        data: Any = None,
        *,
        shape: Any = None,
        dtype: Any = None,
        on: int | None = None,
        copy: bool = True,
        after: Any = (),
    ) -> DenseTensor:
        """A tensor from an array, a tensor or an ObjectRef (with `shape` and `dtype`), or zeros from a shape.

        It goes on worker 0, or on the source tensor's, unless `on` says otherwise. With `copy=False` an
        array is lent until the tensor's token is done, and a tensor gives a second handle on its buffer.
        """
        site = here("create_dn_tensor")
        return cast(DenseTensor, memory.create(self._stream, site, data, shape, dtype, on, copy, after))

    def from_ref(self, ref: Any, on: int = 0, *, after: Any = ()) -> Token[DenseTensor]:
        """A token for a tensor of the array in an ObjectRef, whatever its shape and dtype turn out to be.

        Only the worker fetches it. A dict of one array, such as a batch of Ray Data, stands for that array.
        """
        return arrival.from_ref(self._stream, here("from_ref"), ref, on, after)

    def destroy_dn_tensor(self, tensor: Tensor | WorkerObject, *, after: Any = ()) -> Token[None]:
        """Ends this handle. The buffer goes with its last handle and its last op, whatever fails."""
        site = here("destroy_dn_tensor")
        tokens = [memory.destroy(self._stream, site, tensor, after)]
        shards = [each for each in getattr(tensor, "_shards", ()) if not each._ended]
        tokens += (memory.destroy(self._stream, site, each, after) for each in shards)
        return joins.together(self._stream, site, tokens)

    @overload
    def read(self, tensor: Tensor, *, after: Any = ()) -> Token[NDArray[Any]]: ...

    @overload
    def read(self, tensor: SparseMatrix, *, after: Any = ()) -> Token[Any]: ...

    def read(self, tensor: Tensor | SparseMatrix, *, after: Any = ()) -> Token[Any]:
        """A token whose result is a new, writable NumPy array, or a SciPy matrix in its stored order."""
        if isinstance(tensor, SparseMatrix):
            return sparse_memory.read(self._stream, here("read"), tensor, after)
        return transfer.read(self._stream, here("read"), checks.tensor("read", "its argument", tensor), after)

    def memcpy(self, dst: Tensor, src: Any, *, after: Any = ()) -> Token[None]:
        """Copies from a tensor on any worker, or from a host array. No cast, no broadcast."""
        return memory.memcpy(self._stream, here("memcpy"), dst, src, after)

    def memset(self, dst: Tensor, value: float, *, after: Any = ()) -> Token[None]:
        """Sets every element to `value`."""
        return memory.memset(self._stream, here("memset"), dst, value, after)

    def recover(self, tensor: Tensor | SparseMatrix | WorkerObject, *, after: Any = ()) -> Token[None]:
        """Accepts a poisoned buffer as it stands. An op that never started has left the old values."""
        if isinstance(tensor, SparseMatrix):
            return sparse_memory.recover(self._stream, here("recover"), tensor, after)
        return memory.recover(self._stream, here("recover"), tensor, after)

    def tensor_op(
        self,
        op: str,
        input_1: Tensor,
        input_2: Tensor | None,
        output: Tensor,
        *,
        alpha_1: Scalar = 1,
        alpha_2: Scalar = 1,
        beta: Scalar = 0,
        after: Any = (),
    ) -> Token[None]:
        """`output = op(alpha_1·input_1, alpha_2·input_2) + beta·output`.

        `op` is "add", "mul", "min" or "max"; or "sqrt" or "not" (1 − x), with None for `input_2`.
        """
        site = here("tensor_op")
        return tensor_op.tensor_op(
            self._stream, site, op, input_1, input_2, output, alpha_1, alpha_2, beta, after
        )

    def matmul(
        self,
        lhs: Tensor,
        rhs: Tensor,
        out: Tensor,
        *,
        lhs_scale: Tensor | None = None,
        rhs_scale: Tensor | None = None,
        alpha: float = 1,
        beta: float = 0,
        after: Any = (),
    ) -> Token[None]:
        """`out = alpha·(lhs·lhs_scale) @ (rhs·rhs_scale) + beta·out`, batched and broadcast as in NumPy.

        A scale is float32: one element, or one for each row of `lhs` or column of `rhs`.
        """
        tensors = {"lhs": lhs, "rhs": rhs, "out": out, "lhs_scale": lhs_scale, "rhs_scale": rhs_scale}
        return products.matmul_into(self._stream, here("matmul"), tensors, alpha, beta, after)

    def topk(
        self, x: Tensor, k: int, *, axis: int = -1, largest: bool = True, after: Any = ()
    ) -> tuple[Any, Any]:
        """The `k` best values along an axis, best first, and their int64 indices.

        Ties go to the lowest index, and NaN counts as larger than everything.
        """
        return topk.topk(self._stream, here("topk"), x, k, axis, largest, after)

    def launch(
        self,
        kernel: int | KernelDescriptor | str,
        *args: DenseTensor | float,
        writes: DenseTensor | Iterable[DenseTensor] | None = None,
        grid: int | tuple[int, ...] | None = None,
        block: int | tuple[int, ...] | None = None,
        shared_memory: int = 0,
        after: Any = (),
    ) -> Token[None]:
        """Runs a kernel of `kernels`, given by id, descriptor or name, on the worker that holds its tensors.

        An expression takes an argument for each parameter, then the output. C and CUDA C take a contiguous
        tensor for each pointer, and write those that are not const. `writes`, if given, must agree.
        `grid`, `block` and `shared_memory` (bytes) are for CUDA C.
        """
        geometry = (grid, block, shared_memory)
        return launch.launch(self._stream, here("launch"), kernel, args, writes, geometry, after)

    def call(
        self,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        writes: Iterable[DenseTensor | WorkerObject] = (),
        on: int | None = None,
        after: Any = (),
    ) -> Token[Any]:
        """Runs `fn` on the worker that holds its tensors. The token's result is what it returns.

        Tensors arrive as NumPy or CuPy arrays that are valid only during the call, and may be written
        only if `writes` lists them. Tokens and ObjectRefs arrive as copies of their values.
        """
        return call.call(self._stream, here("call"), fn, args, kwargs, writes, on, after)

    def create_object(
        self,
        factory: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        on: int | None = None,
        after: Any = (),
    ) -> WorkerObject:
        """A handle to what `factory` returns, which stays on its worker: 0, or that of its arguments."""
        return call.create_object(self._stream, here("create_object"), factory, args, kwargs, on, after)

    def capture(self) -> Graph:
        """`with ex.capture() as graph:` records the block's ops without running them."""
        return Graph(self._stream, here("capture"))

    def trace(self, path: str | os.PathLike[str]) -> Trace:
        """`with ex.trace("run.json") as trace:` writes a timeline for Perfetto, and gives `trace.summary`."""
        return Trace(self._stream, here("trace"), path)

    def wait(self, *tokens: Any, after: Any = ()) -> Token[None]:
        """Joins tokens and ObjectRefs."""
        site, stream = here("wait"), self._stream
        parts = [part for given in (*tokens, after) for part in checks.dependencies(stream, site, given)]
        return joins.wait(stream, site, parts)

    def synchronize(self) -> Token[None]:
        """A token for all work so far. It raises the earliest failure that nobody has seen."""
        return progress.synchronize(self._stream, here("synchronize"))

    def ready(self) -> Token[None]:
        """A token for queue capacity: backpressure for code on an event loop, where calls never wait."""
        return progress.ready(self._stream, here("ready"))

    def stats(self) -> Token[Stats]:
        """A token for a snapshot of the counters. It never waits for an op behind an ObjectRef."""
        return progress.stats(self._stream, here("stats"))

    def close(self) -> None:
        """Finishes all work, raises a failure that nobody saw, and ends the workers."""
        try:
            if self._lifetime.running:
                self.synchronize().result()
        finally:
            self._lifetime.end()

    def __enter__(self) -> Self:
        devices.enter(self._stream)
        return self

    def __exit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        devices.leave(self._stream)
        if exits.is_success(error):
            self.close()
        elif exits.is_undecided(error):
            self._lifetime.end_after_saves()
        else:
            self._lifetime.end()

    async def __aenter__(self) -> Self:
        await self._lifetime.started()
        devices.enter(self._stream)
        return self

    async def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        devices.leave(self._stream)
        end = self._lifetime.end_after_saves if exits.is_undecided(error) else self._lifetime.end
        try:
            if exits.is_success(error) and self._lifetime.running:
                await self.synchronize()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(end)

    def __reduce__(self) -> NoReturn:
        raise UsageError("an Executor does not pickle: only the process that made it can submit ops")
