"""What a worker needs from a device.

One op at a time reaches a back end, though not always from the same thread. Only `Compiler.compile`,
`Backend.load` and the functions that `Backend.fence` and `Backend.give_back` return run beside it, on
other threads.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tensorrelay_workers.backends.communicator import Communicator
from tensorrelay_workers.backends.trace import open_trace
from tensorrelay_workers.cache.tiers import Tiers
from tensorrelay_workers.kernels.source import Compiler, KernelSource
from tensorrelay_workers.protocol.errors import OutOfMemoryError
from tensorrelay_workers.protocol.layout import Layout
from tensorrelay_workers.protocol.replay import Express, Hop
from tensorrelay_workers.protocol.signature import Signature


class DeviceLostError(Exception):
    """The device cannot be used again by this process, as after a sticky CUDA error."""


class Block:
    """Device memory, aligned to 64 bytes or more. A back end may subclass it to keep more."""

    __slots__ = ("address", "nbytes", "owner")

    def __init__(self, address: int, nbytes: int, owner: Any) -> None:
        self.address = address
        self.nbytes = nbytes
        self.owner = owner

    def shifted(self, nbytes: int) -> "Block":
        """The same memory from another address, for one op. It is not freed."""
        return Block(self.address + nbytes, self.nbytes, self.owner + nbytes)


class Copy(ABC):
    """A block's bytes, off the device."""

    is_asynchronous = False
    """Whether it moves while kernels run."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    @abstractmethod
    def restore(self, block: Block) -> None:
        """Fills a block. The copy stays."""

    def settle(self) -> None:  # noqa: B027
        """Puts all later work behind its latest move. It comes before the block is used or freed."""

    def expect(self) -> None:  # noqa: B027
        """It is going to be restored soon."""

    @abstractmethod
    def release(self) -> None:
        """Settles it too."""


class HostMemory(ABC):
    """Where a device with memory of its own spills first."""

    @abstractmethod
    def save(self, block: Block, share: Callable[[int], float]) -> Copy | None:
        """None if it is full. `share` takes the bytes that it holds, and gives the most that it may."""


Launch = Callable[[Sequence[Block], Sequence[Any]], None]
"""Runs an op, given a block for each operand of its signature and its scalars."""


class Plan(NamedTuple):
    """How to run every op of one signature."""

    kernels: tuple[KernelSource, ...]
    bind: Callable[[Sequence[Any]], Launch]
    """Takes what `Backend.load` gave for each of `kernels`."""
    recordable: bool = False
    """Whether its launch does nothing but take `Backend.scratch` and start its kernels.

    It is then given scratch that has only an address, and must leave it in the reverse order of taking it.
    """


Step = tuple[Callable[[], None], str]
"""Something that a command buffer calls from Python, and its site."""


class Bound(NamedTuple):
    """One op of a graph, with everything resolved."""

    plan: Plan
    programs: Sequence[Any]
    blocks: Sequence[Block]
    scalars: Sequence[Any]
    site: str
    """The line that captured it."""

    def step(self) -> Step:
        return partial(self.plan.bind(self.programs), self.blocks, self.scalars), self.site


class Placed(NamedTuple):
    """One launch of a template."""

    recorded: Any
    """See relocation.py."""
    places: Sequence[int]
    """The positions among the template's blocks of its operands, and then of its scratch memory."""


CommandBuffer = Callable[[int], None]
"""Runs some ops in order, that many times over. What an op raises gains a note that names its site."""


class Gated(Protocol):
    """A command buffer whose iterations the device skips after one that has set a flag."""

    def __call__(self, times: int, /) -> None: ...

    def outcome(self) -> tuple[int, bool]:
        """Blocks, and gives the number of iterations that the last call ran and whether the flag was set."""


@contextmanager
def noting(site: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"captured as {site}")
        raise


def one_by_one(steps: Sequence[Step]) -> CommandBuffer:
    def command_buffer(times: int) -> None:
        for _ in range(times if steps else 0):
            for step, site in steps:
                try:
                    step()
                except Exception:
                    # Entering it for every step would cost more than a small op.
                    with noting(site):
                        raise

    return command_buffer


_REUSES = 64
"""How often one reading of the free memory serves, while far less than that is wanted."""


def _refuse(lacking: int, complaint: str) -> None:
    raise OutOfMemoryError(complaint)


class Backend(ABC):
    name: str
    """What `ex.workers` shows: `cpu` or `cuda`."""
    compiler: Compiler
    numerics: str
    """Equal for two back ends that round every op alike."""
    asynchronous = False
    """Whether work goes on after the call that started it returns, until a fence is passed."""

    def __init__(self, memory_limit: int | None) -> None:
        self.memory_limit = memory_limit
        self.used = 0
        self.make_room: Callable[[int, str], None] = _refuse
        """The store's. It takes the bytes that lack and the start of an error, and frees some or raises."""
        self._reading = 0, 0
        """What the device last said was free, and what was in use then."""
        self._reuses = 0

    def allocate(self, nbytes: int) -> Block:
        """Uninitialised memory, counted against the limit. `nbytes` may be 0."""
        while True:
            limit, whose = self.memory_limit, "memory_limit"
            if limit is None or self.used + nbytes <= limit:
                block = self._allocate(nbytes)
                if block is not None:
                    self.used += nbytes
                    return block
                limit, whose = self.used + self._available(), "what the device has room for"
            self.make_room(
                max(self.used + nbytes - limit, 1),
                f"requested {nbytes:,} bytes with {self.used:,} in use; the limit is {limit:,} ({whose})",
            )

    def available(self, wanted: int) -> float:
        """Bytes that could still be allocated. For a small `wanted`, asking the device is not worth it."""
        room = math.inf if self.memory_limit is None else self.memory_limit - self.used
        if wanted < 1 << 20:
            return room
        # Asking takes as long as several small ops, and a worker that has fallen behind comes here for each.
        free, used = self._reading
        self._reuses -= 1
        if self._reuses < 0 or wanted > free // 8 or self.used - used > free // 64:
            free, used = self._reading = self._available(), self.used
            self._reuses = _REUSES
        return min(room, free + used - self.used)

    def free(self, block: Block) -> None:
        """Work already started on the block stays safe."""
        self.used -= block.nbytes
        self._release(block)

    @contextmanager
    def scratch(self, nbytes: int) -> Iterator[Block]:
        """A temporary. An op takes its temporaries before it writes anything, so that it fails whole."""
        if (trace := open_trace()) is not None:
            with trace.borrow(nbytes) as address:
                yield Block(address, nbytes, None)
            return
        block = self.allocate(nbytes)
        try:
            yield block
        finally:
            self.free(block)

    @abstractmethod
    def _allocate(self, nbytes: int) -> Block | None:
        """None if the device has no room."""

    @abstractmethod
    def _release(self, block: Block) -> None:
        """Lets go of the memory now, even if something such as a traceback still holds `block`."""

    @abstractmethod
    def _available(self) -> int:
        """Bytes that the device could still give."""

    def host_memory(self) -> HostMemory | None:
        """None if the device's memory is the host's."""
        return None

    def is_shared(self, block: Block) -> bool:
        """Whether an array over the block is alive."""
        # One reference is the block's, and one is the argument.
        return sys.getrefcount(block.owner) > 2

    @property
    def may_hold_idle_memory(self) -> bool:
        """Whether `give_back` is worth calling, once the worker has nothing to do."""
        return False

    def give_back(self) -> Callable[[], None]:
        """Gives a function that returns freed memory to the device. It blocks, and runs as a fence's does."""
        return lambda: None

    @abstractmethod
    def clear(self, block: Block) -> None:
        """Zeroes a whole block, with no kernel to compile."""

    @abstractmethod
    def upload(self, block: Block, layout: Layout, host: NDArray[Any]) -> None:
        """Writes a host array of the layout's shape and dtype. `host` may be dropped on return."""

    @abstractmethod
    def download(self, block: Block, layout: Layout) -> NDArray[Any]:
        """The tensor's values on the host, in any memory order.

        On an asynchronous back end the array is the caller's, and is filled once the next fence is
        passed. Otherwise it may be a view of the block, to be copied before the next op.
        """

    def copy(self, dst: Block, dst_layout: Layout, src: Block, src_layout: Layout) -> None:
        """For layouts that no plan can foresee. They are alike in shape and dtype and do not overlap, and at
        least one is contiguous."""
        self.array(dst, dst_layout, writable=True)[...] = self.array(src, src_layout, writable=False)

    @abstractmethod
    def array(self, block: Block, layout: Layout, *, writable: bool) -> Any:
        """The tensor, without a copy, as the NumPy or CuPy array that a user's function gets."""

    def user_code(self) -> AbstractContextManager[None]:
        """Surrounds a user's function, so that the next fence covers the device work it starts."""
        return nullcontext()

    @abstractmethod
    def prepare(self, signature: Signature) -> Plan:
        """Chooses kernels and works out launch arguments. It compiles nothing and allocates nothing."""

    @abstractmethod
    def load(self, source: KernelSource, binary: bytes) -> Any:
        """Makes a compiled kernel callable."""

    def recorder(self) -> "Recorder":
        """One for each graph."""
        return Recorder(self)

    def use_cache(self, tiers: Tiers, load_now: Callable[[KernelSource], Any]) -> None:  # noqa: B027
        """Called once, before any op, for the sake of kernels that no plan names."""

    def fence(self) -> Callable[[], None]:
        """Marks all work started so far, and gives a function that blocks until it is done.

        Both raise DeviceLostError if the device is gone.
        """
        return lambda: None

    def is_idle(self) -> bool:
        """Whether a fence would be passed at once."""
        return True

    def card(self) -> str:
        """On a back end that has communicators: equal for two workers that share a device."""
        raise NotImplementedError

    def communicator(self, path: str, rank: int, size: int) -> Communicator:
        """It may block, and raises PathError."""
        raise NotImplementedError

    def stamp(self) -> Any:
        """On an asynchronous back end: a mark behind the work so far, whose time the device notes."""
        raise NotImplementedError

    def reach(self, stamp: Any) -> None:
        """Blocks until the device has passed it."""
        raise NotImplementedError

    def between(self, first: Any, second: Any) -> float:
        """The seconds between two stamps that have been passed."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027
        """Called after an op raised. Raises DeviceLostError if that left the device unusable."""


class Recorder:
    """Makes the command buffers of one graph, which run one at a time and so share their temporaries."""

    kernels: tuple[KernelSource, ...] = ()
    """What it needs for itself."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def record(self, programs: Sequence[Any], ops: Sequence[Bound]) -> CommandBuffer:
        """Runs nothing. `programs` are what `Backend.load` gave for `kernels`."""
        return one_by_one([op.step() for op in ops])

    def gated(
        self, ops: Sequence[Bound], flag: tuple[Block, Layout] | None, spread: Callable[[int, int], None]
    ) -> Gated | None:
        """Of ops that have been recorded. `spread` starts the transfers that bring some bytes at an address
        from the rank that has the flag to the others."""
        return None

    def express(
        self,
        programs: Sequence[Any],
        stages: Sequence[CommandBuffer | Hop | None],
        worker: int,
        collectives: int,
    ) -> Express | None:
        """Takes an iteration's stages, once its command buffers are recorded. None is other traffic."""
        return None

    def relocatable(
        self, programs: Sequence[Any], stages: Sequence[Placed | Hop | None], worker: int
    ) -> Express | None:
        """Takes the stages of a template, which runs once at a time and on blocks that change."""
        return None

    def release(self) -> None:
        """Frees what its command buffers hold. None runs again, but the device may not have caught up."""
