"""Tensorrelay and its peers on one device, under one spelling for the calls in which they differ."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs import SearchIndex

CUPY, TORCH, COMPILED, JAX = "CuPy", "PyTorch", "torch.compile", "JAX"


class System:
    """NumPy, which also gives the expected values. A call that a system lacks raises NotImplementedError."""

    name = "NumPy"
    xp: Any = np

    def put(self, host: NDArray[Any]) -> Any:
        return host.copy()

    def get(self, x: Any) -> NDArray[Any]:
        return np.asarray(x)

    def prepared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def start(self, result: Any) -> None:
        """For a system that would not compute a result that nobody uses."""

    def wait(self, result: Any) -> None:
        """Until the device has done all of its work."""

    def copy(self, x: Any) -> Any:
        return x.copy()

    def softmax(self, x: Any) -> Any:
        shares = self.xp.exp(x - x.max(axis=-1, keepdims=True))
        return shares / shares.sum(axis=-1, keepdims=True)

    def sort(self, x: Any) -> Any:
        return self.xp.sort(x)

    def scan(self, x: Any) -> Any:
        return self.xp.cumsum(x, 0)

    def top(self, x: Any, count: int) -> Any:
        return self.xp.sort(self.xp.partition(x, -count)[:, -count:])[:, ::-1]

    def add_rows(self, x: Any, index: Any, rows: Any) -> Any:
        self.xp.add.at(x, index, rows)
        return x

    def normal(self, like: Any) -> Any:
        return self.xp.random.default_rng().standard_normal(like.shape, dtype="float32")

    def product(self, lhs: Any, rhs: Any, *scales: Any) -> Any:
        """`lhs @ rhs.T`, of which one operand at least has eight bits."""
        product = lhs.astype("float32") @ rhs.astype("float32").T
        return product * scales[0] * scales[1] if scales else product

    def searcher(self, corpus: NDArray[Any], count: int) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """It takes queries on the host, and gives the scores of their best rows there."""
        rows = self.put(corpus)

        def search(queries: NDArray[Any]) -> NDArray[Any]:
            blocks = np.array_split(queries, -(-len(queries) // 256))  # To bound the scores' memory.
            return np.concatenate([self.get(self.top(self.put(block) @ rows.T, count)) for block in blocks])

        return search


class Ours(System):
    name = "Tensorrelay"
    xp = tr

    def __init__(self, ex: tr.Executor) -> None:
        self.ex = ex

    def put(self, host: NDArray[Any]) -> Any:
        return self.ex.create_dn_tensor(host, copy=False)

    def start(self, result: Any) -> None:
        getattr(result, "token", None)

    def wait(self, result: Any) -> None:
        self.ex.synchronize().result()

    def softmax(self, x: Any) -> Any:
        return tr.softmax(x, axis=-1)

    def scan(self, x: Any) -> Any:
        return tr.cumulative_sum(x)

    def top(self, x: Any, count: int) -> Any:
        return self.ex.topk(x, count)[0]

    def add_rows(self, x: Any, index: Any, rows: Any) -> Any:
        return tr.scatter_add(x, index, rows)

    def normal(self, like: Any) -> Any:
        return self.ex.random.normal(size=like.shape, dtype="float32")

    def product(self, lhs: Any, rhs: Any, *scales: Any) -> Any:
        if not scales:
            return lhs @ rhs.T
        out = self.ex.create_dn_tensor(shape=(len(lhs), len(rhs)), dtype="bfloat16")
        self.ex.matmul(lhs, rhs.T, out, lhs_scale=scales[0], rhs_scale=scales[1])
        return out

    def searcher(self, corpus: NDArray[Any], count: int) -> Callable[[NDArray[Any]], NDArray[Any]]:
        index = SearchIndex(self.ex, corpus)
        return lambda queries: index.search(queries, top=count).scores


class Cupy(System):
    name = CUPY

    def __init__(self) -> None:
        self.xp = importlib.import_module("cupy")
        self._random = self.xp.random.default_rng()

    def put(self, host: NDArray[Any]) -> Any:
        if host.dtype.kind == "V" or host.dtype.name.startswith("float8"):
            raise NotImplementedError
        return self.xp.asarray(host)

    def get(self, x: Any) -> NDArray[Any]:
        return np.asarray(self.xp.asnumpy(x))

    def wait(self, result: Any) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def normal(self, like: Any) -> Any:
        return self._random.standard_normal(like.shape, dtype="float32")

    def product(self, lhs: Any, rhs: Any, *scales: Any) -> Any:
        raise NotImplementedError


class Torch(System):
    name = TORCH

    def __init__(self, device: str) -> None:
        self.xp, self._device = importlib.import_module("torch"), device

    def put(self, host: NDArray[Any]) -> Any:
        bits = host.view(f"i{host.itemsize}")  # It does not know NumPy's names for the narrow floats.
        return self.xp.from_numpy(bits).view(getattr(self.xp, host.dtype.name)).to(self._device, copy=True)

    def get(self, x: Any) -> NDArray[Any]:
        return np.asarray((x.float() if x.dtype == self.xp.bfloat16 else x).cpu())

    def wait(self, result: Any) -> None:
        if self._device == "cuda":
            self.xp.cuda.synchronize()

    def copy(self, x: Any) -> Any:
        return x.clone()

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)

    def sort(self, x: Any) -> Any:
        return x.sort().values

    def top(self, x: Any, count: int) -> Any:
        return x.topk(count).values

    def add_rows(self, x: Any, index: Any, rows: Any) -> Any:
        return x.index_add_(0, index, rows)

    def normal(self, like: Any) -> Any:
        return self.xp.randn_like(like)

    def product(self, lhs: Any, rhs: Any, *scales: Any) -> Any:
        if scales:
            return self.xp._scaled_mm(lhs, rhs.T, *scales, out_dtype=self.xp.bfloat16)
        return self.xp._int_mm(lhs, rhs.T) if lhs.dtype == rhs.dtype else lhs @ rhs.to(lhs.dtype).T

    def graphed(self, step: Callable[[], object]) -> Callable[[], object]:
        """`step` must have run already."""
        if self._device != "cuda":
            return step
        graph = self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(graph):
            step()
        replay: Callable[[], object] = graph.replay
        return replay


class Compiled(Torch):
    name = COMPILED

    def prepared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.xp.compiler.reset()
        compiled: Callable[..., Any] = self.xp.compile(function, dynamic=False)
        return compiled


class Jax(System):
    name = JAX

    def __init__(self) -> None:
        self._jax = importlib.import_module("jax")
        self.xp = self._jax.numpy

    def put(self, host: NDArray[Any]) -> Any:
        return self._jax.device_put(host)

    def prepared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: Callable[..., Any] = self._jax.jit(function)
        return compiled

    def wait(self, result: Any) -> None:
        self._jax.block_until_ready(result)


def peers(device: str) -> list[System]:
    """Those that are installed for the device. On the CPU, NumPy stands in CuPy's place."""
    found = [Cupy() if device == "cuda" else System()]
    if importlib.util.find_spec("torch") and (device == "cpu" or Torch(device).xp.cuda.is_available()):
        found += Torch(device), Compiled(device)
    if importlib.util.find_spec("jax") and (device == "cpu") == (Jax()._jax.default_backend() == "cpu"):
        found.append(Jax())
    return found
