"""Kernels by name, version, precision and target, and the choice of the best one."""

import enum
import math
import numbers
import re
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.tally import Tally


class KernelPrecision(enum.Enum):
    """The dtype that a kernel works on. A member's value is the dtype's name."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F8_E4M3FN = "float8_e4m3fn"
    BF16 = "bfloat16"
    F16 = "float16"
    F32 = "float32"
    F64 = "float64"
    C64 = "complex64"
    C128 = "complex128"


class KernelTarget(enum.Enum):
    """Where a kernel runs. CPU workers run SIMD, CPU and GENERIC; GPU workers run GPU and GENERIC."""

    CPU = "cpu"
    SIMD = "simd"
    GPU = "gpu"
    GENERIC = "generic"


@dataclass(frozen=True)
class KernelDescriptor:
    """A registered kernel."""

    kernel_id: int
    name: str
    version: int | str
    precision: KernelPrecision
    target: KernelTarget
    flops_per_element: float
    tags: tuple[str, ...]


@dataclass(frozen=True)
class KernelQuery:
    """None is a wildcard. `name` is a substring in any letter case, and `tag` is one whole tag."""

    name: str | None = None
    precision: KernelPrecision | None = None
    target: KernelTarget | None = None
    tag: str | None = None

    def __post_init__(self) -> None:
        for role, kind in (
            ("name", str),
            ("precision", KernelPrecision),
            ("target", KernelTarget),
            ("tag", str),
        ):
            if getattr(self, role) is not None:
                _require("KernelQuery", role, getattr(self, role), kind)


@dataclass(frozen=True)
class RegistryStats(Tally):
    """A snapshot, by attribute or by key."""

    total_kernels: int
    by_target: dict[KernelTarget, int]
    by_precision: dict[KernelPrecision, int]
    total_lookups: int


class Record(NamedTuple):
    descriptor: KernelDescriptor
    age: tuple[int, ...]
    """Sorts the newest version first."""
    code: Any
    """What `_accept` made of the source."""


_PREFERENCE = (KernelTarget.SIMD, KernelTarget.CPU, KernelTarget.GPU, KernelTarget.GENERIC)
_DOTTED = re.compile(r"[0-9]{1,18}(\.[0-9]{1,18})*")


class TensorKernelRegistry:
    """Starts empty. Any thread may use it. `Executor.kernels` is the one that dispatch goes through."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._records: dict[int, Record] = {}
        self._named: dict[str, dict[int, Record]] = {}
        self._last_id = 0
        self._lookups = 0

    def register(
        self,
        name: str,
        version: int | str,
        precision: KernelPrecision,
        target: KernelTarget,
        flops_per_element: float,
        tags: Iterable[str],
        source: str | None = None,
    ) -> int:
        """Gives a new id, even to a duplicate. `version` is an integer, or dotted numbers such as "1.10"."""
        _require("register", "name", name, str)
        if not name or not name.isprintable():
            raise UsageError(f"register: name must be printable and not empty, got {name!r:.80}")
        age = _age(version)
        _require("register", "precision", precision, KernelPrecision)
        _require("register", "target", target, KernelTarget)
        flops: Any = flops_per_element
        if isinstance(flops, bool) or not isinstance(flops, numbers.Real) or not 0 <= flops < math.inf:  # type: ignore[operator]
            raise UsageError(f"register: flops_per_element must be a number from 0 up, got {flops!r:.80}")
        tags = _items("register", "tags", tags, str)
        if source is not None:
            _require("register", "source", source, str)
        code = self._accept(name, precision, target, source)
        version = version if isinstance(version, str) else int(version)
        with self._lock:
            self._last_id += 1
            kernel = KernelDescriptor(
                self._last_id, name, version, precision, target, flops_per_element, tags
            )
            record = self._records[kernel.kernel_id] = Record(kernel, age, code)
            self._named.setdefault(name.casefold(), {})[kernel.kernel_id] = record
            self._changed()
            return kernel.kernel_id

    def get(self, kernel_id: int) -> KernelDescriptor | None:
        with self._lock:
            record = self._records.get(_id("get", kernel_id))
        return None if record is None else record.descriptor

    def remove(self, kernel_id: int) -> bool:
        """Says whether it was there. Its id is not used again."""
        with self._lock:
            record = self._records.pop(_id("remove", kernel_id), None)
            if record is None:
                return False
            name = record.descriptor.name.casefold()
            del self._named[name][kernel_id]
            if not self._named[name]:
                del self._named[name]
            self._changed()
            return True

    def lookup(self, query: KernelQuery) -> list[KernelDescriptor]:
        """Every match: by name, then newest version, then id."""
        _require("lookup", "query", query, KernelQuery)
        with self._lock:
            self._lookups += 1
            records = list(self._records.values())
        part = (query.name or "").casefold()
        records.sort(key=lambda record: (record.descriptor.name, record.age, record.descriptor.kernel_id))
        return [
            kernel
            for kernel, _, _ in records
            if part in kernel.name.casefold()
            and query.precision in (None, kernel.precision)
            and query.target in (None, kernel.target)
            and (query.tag is None or query.tag in kernel.tags)
        ]

    def best_for(
        self, name: str, precision: KernelPrecision, targets: Iterable[KernelTarget] = _PREFERENCE
    ) -> KernelDescriptor | None:
        """By the whole name in any case: the earliest of `targets`, then newest version, then lowest id."""
        _require("best_for", "name", name, str)
        _require("best_for", "precision", precision, KernelPrecision)
        targets = _items("best_for", "targets", targets, KernelTarget)
        with self._lock:
            self._lookups += 1
            record = self._best(name, precision, targets)
        return None if record is None else record.descriptor

    def stats(self) -> RegistryStats:
        with self._lock:
            kernels, lookups = [record.descriptor for record in self._records.values()], self._lookups
        by_target = dict(Counter(kernel.target for kernel in kernels))
        by_precision = dict(Counter(kernel.precision for kernel in kernels))
        return RegistryStats(len(kernels), by_target, by_precision, lookups)

    def __repr__(self) -> str:
        return f"<TensorKernelRegistry of {len(self._records)} kernels>"

    def _best(
        self, name: str, precision: KernelPrecision, targets: tuple[KernelTarget, ...]
    ) -> Record | None:
        return min(
            (
                record
                for record in self._named.get(name.casefold(), {}).values()
                if record.descriptor.precision is precision and record.descriptor.target in targets
            ),
            key=lambda each: (targets.index(each.descriptor.target), each.age, each.descriptor.kernel_id),
            default=None,
        )

    def _accept(self, name: str, precision: KernelPrecision, target: KernelTarget, source: str | None) -> Any:
        """A registry that runs nothing has no reason to read a source."""
        return source

    def _changed(self) -> None:
        """Called under the lock."""


def _age(version: Any) -> tuple[int, ...]:
    if isinstance(version, str) and _DOTTED.fullmatch(version):
        parts = [int(part) for part in version.split(".")]
    elif isinstance(version, numbers.Integral) and not isinstance(version, bool) and int(version) >= 0:
        parts = [int(version)]
    else:
        raise UsageError(
            f'register: version must be an integer from 0 up or dotted numbers such as "1.10", '
            f"got {version!r:.80}"
        )
    while parts and parts[-1] == 0:
        parts.pop()
    # The last item is above every negated part, so "1" comes after "1.2" and "1.0.1".
    return (*(-part for part in parts), 1)


def _id(op: str, value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    hint = ". Pass its kernel_id" if isinstance(value, KernelDescriptor) else ""
    raise UsageError(f"{op}: expected the integer that register gave, got {value!r:.80}{hint}")


def _require(op: str, role: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        wanted = "a string" if kind is str else f"a tr.{kind.__name__}"
        members = f" ({', '.join(kind.__members__)})" if issubclass(kind, enum.Enum) else ""
        raise UsageError(f"{op}: {role} must be {wanted}{members}, got {value!r:.80}")


def _items(op: str, role: str, values: Any, kind: type) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        hint = ". Put it in a list" if isinstance(values, kind) else ""
        raise UsageError(f"{op}: {role} must be a list, got {values!r:.80}{hint}")
    items = tuple(values)
    for item in items:
        _require(op, f"each of {role}", item, kind)
    return items
