"""Sends the kernels that CuPy compiles, for a user's function above all, through our cache."""

import re
import threading
from typing import Any

from tensorrelay_workers.cache.entry import Entry
from tensorrelay_workers.cache.key import digest
from tensorrelay_workers.cache.tiers import Lease, Tiers
from tensorrelay_workers.kernels import includes

# The headers of CuPy, the CUDA toolkit and the language, which change only with a version in the key.
_STOCK = re.compile(
    r"(cupy|cub|thrust|cuda|nv|cooperative_groups)/[\w/.-]+|[a-z_]+"
    r"|(cuda_(fp\d+|bf16|runtime|runtime_api|pipeline)|curand\w*|cuComplex|cooperative_groups|mma"
    r"|math_constants|std\w+|math|float|limits|assert|string)\.h"
)


class CupyCache:
    """A `KernelCacheBackend`. CuPy calls `load`, and after a miss compiles on that thread and calls `save`.

    Its `name` is a digest of the source, the options, the architecture, NVRTC's build and its own headers.
    """

    def __init__(self, cupy: Any, tiers: Tiers, target: str) -> None:
        self._compiler = f"cupy {cupy.__version__}"
        self._tiers = tiers
        self._target = target
        self._leases: dict[int, Lease] = {}
        """By thread."""
        # The hook is private, so a CuPy without it just keeps its own cache.
        if hook := getattr(getattr(cupy.cuda, "compiler", None), "_set_kernel_cache_backend", None):
            hook(self)

    def load(self, name: str) -> bytes | None:
        self.settle()
        answer = self._tiers.fetch(self._key(name))
        if isinstance(answer, Entry):
            self._tiers.counters.add("cache_hits")
            return answer.binary
        self._leases[threading.get_ident()] = answer
        try:
            self._tiers.permit(f"a kernel of CuPy's for {self._target}")
        except BaseException:
            self.settle()
            raise
        return None

    def save(self, name: str, cubin: bytes, source: str) -> None:
        self._tiers.counters.add("compiles")
        entry = None
        # CuPy's name does not cover a user's header, so the entry would outlive a change to it.
        if all(header and _STOCK.fullmatch(header) for header in includes.names(source)):
            kernel = re.search(r"__global__\s+void\s+(\w+)", source)
            entry = Entry(
                self._key(name), kernel[1] if kernel else "cupy", self._target, self._compiler, cubin
            )
            self._tiers.keep(entry)
        self.settle(entry)

    def settle(self, entry: Entry | None = None) -> None:
        """Ends this thread's lease. CuPy does not say when a compile fails, so the end of a call does."""
        if (lease := self._leases.pop(threading.get_ident(), None)) is not None:
            lease.end(entry)

    def _key(self, name: str) -> str:
        return digest(compiler=self._compiler, name=name)
