"""An executor's registry: it takes only what can run, and says which kernel an op gets."""

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorrelay_workers.kernels import builtins, declaration, expression
from tensorrelay_workers.kernels.builtins import BUILTINS, Builtin
from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.registry import (
    KernelDescriptor,
    KernelPrecision,
    KernelTarget,
    Record,
    TensorKernelRegistry,
)
from tensorrelay_workers.protocol.dtypes import INTEGERS
from tensorrelay_workers.protocol.errors import UsageError

MAX_SOURCE_BYTES = 256 << 10
"""A source travels in an op's signature, which has a limit of its own."""

TARGETS = {
    "cpu": (KernelTarget.SIMD, KernelTarget.CPU, KernelTarget.GENERIC),
    "cuda": (KernelTarget.GPU, KernelTarget.GENERIC),
}
"""What each kind of worker runs, best first."""

_C_TYPES: dict[str, str] = {
    **{str(dtype): f"{dtype}_t" for dtype in INTEGERS},
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float8_e4m3fn": "uint8_t",
}
_LAMBDA = re.compile(r"(?:[\s(]|#.*)*+lambda\b")
_editions = itertools.count(1)


class Code(NamedTuple):
    source: str
    language: str
    """`expression`, `c` or `cuda`."""
    declaration: Declaration | None
    edition: int = 0
    """Tells registrations of one text apart, since a file that it includes may have changed between them."""

    def params(self) -> dict[str, Any]:
        """What a signature carries."""
        if self.declaration is None:
            return {"source": self.source}
        entry = self.declaration.name
        return {"source": self.source, "language": self.language, "entry": entry, "edition": self.edition}


class LiveRegistry(TensorKernelRegistry):
    """A record's `code` is a `Code`, or None for a built-in kernel or one with no source."""

    def __init__(self, lock: Any, forget: Callable[[], None]) -> None:
        """`lock` is the driver's, so a change has one place in program order. `forget` runs under it."""
        super().__init__()
        self._lock = lock
        self._chosen: dict[tuple[str, str, str], Record] = {}
        self._forget: Callable[[], None] | None = None
        builtins.install(self)
        self._forget = forget

    def _choose(self, op: str, name: str, dtype: str, device: str) -> Record:
        """`best_for` with the targets of that kind of worker."""
        with self._lock:
            self._lookups += 1
            record = self._chosen.get((name, dtype, device))
            if record is None:
                record = self._best(name, KernelPrecision(dtype), TARGETS[device])
                if record is None:
                    raise UsageError(f"{op}: {self._absence(name, dtype, device)}")
                self._chosen[name, dtype, device] = record
            return record

    def _is_replaced(self, name: str) -> bool:
        """Whether a user has a kernel of any kind under a built-in's name."""
        with self._lock:
            return any(record.code is not None for record in self._named.get(name, {}).values())

    def _choose_among(self, name: str, dtypes: list[str], device: str) -> Record:
        """For the first of `dtypes` that has a kernel, or else for the only precision that has one."""
        with self._lock:
            kernels = [record.descriptor for record in self._named.get(name.casefold(), {}).values()]
            usable = {kernel.precision.value for kernel in kernels if kernel.target in TARGETS[device]}
            otherwise = next(iter(usable)) if len(usable) == 1 else dtypes[0]
            return self._choose("launch", name, next((d for d in dtypes if d in usable), otherwise), device)

    def _exactly(self, kernel: int | KernelDescriptor) -> Record:
        described = isinstance(kernel, KernelDescriptor)
        with self._lock:
            record = self._records.get(kernel.kernel_id if isinstance(kernel, KernelDescriptor) else kernel)
        if record is None or (described and record.descriptor != kernel):
            raise UsageError(
                f"launch: the kernel {kernel!r:.200} is not in ex.kernels: it was removed, or it belongs to "
                "another registry. Add it with ex.kernels.register"
            )
        return record

    def _absence(self, name: str, dtype: str, device: str) -> str:
        kernels = [record.descriptor for record in self._named.get(name.casefold(), {}).values()]
        others = dict.fromkeys(f"{kernel.precision.name} on {kernel.target.name}" for kernel in kernels)
        return (
            f"ex.kernels has no kernel {name!r:.80} for {KernelPrecision(dtype).name} that a {device} worker "
            f"runs ({', '.join(target.name for target in TARGETS[device])}). "
            + (f"It has it for {', '.join(others)}. " if others else "")
            + "Add one with ex.kernels.register"
        )

    def _changed(self) -> None:
        self._chosen.clear()
        if self._forget is not None:
            self._forget()

    def _accept(
        self, name: str, precision: KernelPrecision, target: KernelTarget, source: str | None
    ) -> Code | None:
        if self._forget is None:
            return None  # The built-in kernels themselves.
        builtin = BUILTINS.get(name.casefold())
        try:
            code = None if source is None else _read(name, precision.value, target, source)
            if builtin is not None:
                _check_replacement(builtin, precision.value, code)
        except UsageError as error:
            raise UsageError(f"register: {name!r:.80}: {error}") from None
        return code


def _read(name: str, dtype: str, target: KernelTarget, source: str) -> Code:
    try:
        size = len(source.encode())
    except UnicodeEncodeError:
        size = None
    if size is None or "\0" in source:
        raise UsageError("the source must be text, with no NUL or lone surrogate")
    if size > MAX_SOURCE_BYTES:
        raise UsageError(f"the source has {size:,} bytes; the limit is {MAX_SOURCE_BYTES:,}. Use #include")
    # A compiler does this to the start and the lines of a file, but here the text is only a part of one.
    source = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    if "{" not in source or _LAMBDA.match(source):
        expression.parse(source).check(dtype)
        return Code(source, "expression", None)
    if target is KernelTarget.GENERIC:
        raise UsageError(
            'a GENERIC kernel is an expression, such as "lambda x, y: x + y". '
            "Give C the target CPU or SIMD, and CUDA C the target GPU"
        )
    cuda = target is KernelTarget.GPU
    return Code(source, "cuda" if cuda else "c", declaration.parse(source, name, cuda=cuda), next(_editions))


def _check_replacement(builtin: Builtin, dtype: str, code: Code | None) -> None:
    if not builtin.outputs:
        raise UsageError("this built-in kernel cannot be replaced. Give yours another name, for ex.launch")
    if dtype not in builtin.dtypes:
        raise UsageError(f"ex.{builtin.method} does not take {dtype} here. Give your kernel another name")
    pointers = [(role, dtype, False) for role in builtin.inputs]
    pointers += [(role, "int64" if role == "indices" else dtype, True) for role in builtin.outputs]
    elementwise = builtin.method == "tensor_op"
    if code is None:
        got = "no source"
    elif code.declaration is None:
        names = expression.parse(code.source).parameters
        if elementwise and len(names) == len(builtin.inputs):
            return
        got = f"lambda {', '.join(names)}"
    else:
        given = code.declaration.parameters
        if (
            len(given) == len(pointers) + len(builtin.sizes)
            and all(
                each.points_to(kind) and each.written == written
                for each, (_, kind, written) in zip(given, pointers, strict=False)
            )
            and all(
                not each.pointer and (each.dtype in INTEGERS or (each.dtype, role) == ("bool", "largest"))
                for each, role in zip(given[len(pointers) :], builtin.sizes, strict=True)
            )
        ):
            return
        got = str(code.declaration)
    wanted = [f"{'' if written else 'const '}{_C_TYPES[kind]} *{role}" for role, kind, written in pointers]
    wanted += [f"int64_t {role}" for role in builtin.sizes]
    portable = f'"lambda {", ".join(builtin.inputs)}: ..." or ' if elementwise else ""
    raise UsageError(
        f"this replaces a built-in kernel, so its source must be {portable}a function of "
        f"({', '.join(wanted)}); got {got}. Any other kernel needs another name"
    )
