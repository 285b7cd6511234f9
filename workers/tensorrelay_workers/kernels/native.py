"""A user's C or CUDA C as a translation unit. The compiler's log gives the user's own line numbers."""

import re

from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical

ENTRY_SUFFIX = "_tensorrelay"
SLOT_BYTES = 8

# Hidden, or the loader would bind a call of the user's `step` or `index` to the C library's.
_C_OPTIONS = ("-fvisibility=hidden", "-Werror=implicit-function-declaration", "-ffp-contract=off")
_MISREAD = '"the parameters that the compiler sees are not those that were read; keep them out of #if"'

_CUDA_TYPES = "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)
# NVRTC has no such files, but has their functions and types built in or from the lines above.
_BUILT_INTO_NVRTC = re.compile(
    r"^[ \t]*#[ \t]*include[ \t]*<(?:(?:stdint|stddef|stdbool|math|cuda_runtime)\.h|cstdint|cstddef|cmath)>",
    re.MULTILINE,
)


def c_source(text: str, kernel: Declaration) -> KernelSource:
    """Its entry point takes the arguments in slots of SLOT_BYTES."""
    arguments = ", ".join(
        f"*({each.spelling} const *)(tensorrelay_slots + {SLOT_BYTES * at})"
        for at, each in enumerate(kernel.parameters)
    )
    unit = (
        f'#line 1 "{kernel.name}.c"\n{text}\n\n#line 1 "<tensorrelay>"\n'
        f"_Static_assert(_Generic(&{kernel.name}, {_pointer(kernel)}: 1, default: 0), {_MISREAD});\n"
        f'__attribute__((visibility("default")))\n'
        f"void {kernel.name}{ENTRY_SUFFIX}(const char *tensorrelay_slots) {{ {kernel.name}({arguments}); }}\n"
    )
    return KernelSource(kernel.name, canonical.pack({}), unit, _C_OPTIONS)


def cuda_source(text: str, kernel: Declaration, options: tuple[str, ...] = ()) -> KernelSource:
    """Its entry point is the user's own, with a name that is not mangled."""
    if not kernel.has_linkage:
        text = f'{text[: kernel.start]}extern "C" {text[kernel.start :]}'
    unit = (
        f'{_CUDA_TYPES}#line 1 "{kernel.name}.cu"\n{_BUILT_INTO_NVRTC.sub("", text)}\n\n'
        '#line 1 "<tensorrelay>"\n'
        "template <typename> struct tensorrelay_read { enum { right = 0 }; };\n"
        f"template <> struct tensorrelay_read<{_pointer(kernel)}> {{ enum {{ right = 1 }}; }};\n"
        f"static_assert(tensorrelay_read<decltype(&{kernel.name})>::right, {_MISREAD});\n"
    )
    return KernelSource(kernel.name, canonical.pack({}), unit, options)


def _pointer(kernel: Declaration) -> str:
    return f"void (*)({', '.join(each.spelling for each in kernel.parameters) or 'void'})"
