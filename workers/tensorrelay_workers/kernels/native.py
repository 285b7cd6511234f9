"""A user's C or CUDA C as a translation unit. The compiler's log gives the user's own line numbers."""

import re

from tensorrelay_workers.kernels.declaration import Declaration
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.dtypes import DTYPES, INTEGERS

ENTRY_SUFFIX = "_tensorrelay"
SLOT_BYTES = 8

# Hidden, or the loader would bind a call of the user's `step` or `index` to the C library's.
_C_OPTIONS = ("-fvisibility=hidden", "-Werror=implicit-function-declaration", "-ffp-contract=off")
_MISREAD = (
    '"the parameters that the compiler sees are not those that were read; '
    'keep them out of #if, and do not redefine their types"'
)

_C_TYPES = {
    **{
        f"{dtype}_t": f"__{dtype.upper()}_TYPE__"
        for dtype in (*INTEGERS, "intptr", "uintptr", "size", "ptrdiff")
    },
    "bool": "_Bool",
}
_CUDA_TYPES = "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)


def _macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


def _limits(signed: str, unsigned: str, bits: int) -> str:
    long = "LL" * (bits == 64)
    return _macros(
        **{
            f"{signed}_MAX": f"{2 ** (bits - 1) - 1}{long}",
            f"{signed}_MIN": f"(-{signed}_MAX - 1)",
            f"{unsigned}_MAX": f"{2**bits - 1}{'U' * (bits >= 32)}{long}",
        }
    )


# NVRTC has no such files. It has their functions built in, and this is what else kernels take from them.
_CUDA_HEADERS = {
    **dict.fromkeys(("stddef", "stdbool", "stdio", "stdlib", "assert", "cuda", "cuda_runtime"), ""),
    "stdint": "typedef int64_t intptr_t; typedef uint64_t uintptr_t;\n"
    + "".join(_limits(f"INT{bits}", f"UINT{bits}", bits) for bits in (8, 16, 32, 64)),
    "limits": _limits("INT", "UINT", 32) + _limits("LONG", "ULONG", 64) + _limits("LLONG", "ULLONG", 64),
    "float": _macros(
        FLT_MAX="0x1.fffffep127f",
        FLT_MIN="0x1p-126f",
        FLT_EPSILON="0x1p-23f",
        DBL_MAX="0x1.fffffffffffffp1023",
        DBL_MIN="0x1p-1022",
        DBL_EPSILON="0x1p-52",
    ),
    "math": _macros(
        INFINITY="__int_as_float(0x7f800000)",
        NAN="__int_as_float(0x7fc00000)",
        M_PI="3.14159265358979323846",
        M_E="2.7182818284590452354",
        M_LN2="0.69314718055994530942",
        M_SQRT2="1.41421356237309504880",
        M_SQRT1_2="0.70710678118654752440",
        M_2_SQRTPI="1.12837916709551257390",
    ),
}
_CUDA_INCLUDE = re.compile(
    r"^[ \t]*#[ \t]*include[ \t]*<(?:({0})\.h|c({0}))>".format("|".join(_CUDA_HEADERS)), re.MULTILINE
)
_STATIC = re.compile(r"\A((?:\w+\s+)*?)static\b")


def c_source(text: str, kernel: Declaration) -> KernelSource:
    """Its entry point takes the arguments in slots of SLOT_BYTES."""
    arguments = ", ".join(
        f"*({each.spelling} const *)(tensorrelay_slots + {SLOT_BYTES * at})"
        for at, each in enumerate(kernel.parameters)
    )
    # The parameters' own types need no header, as in CUDA C. C11 lets a header repeat a typedef.
    words = {word for each in kernel.parameters for word in each.spelling.split()}
    types = "".join(
        f"typedef {meaning} {word};\n"
        for word, meaning in _C_TYPES.items()
        if word in words and not re.search(rf"\btypedef\b[^;()]{{0,200}}\b{word}\s*;", text)
    )
    unit = (
        f'{types}#line 1 "{kernel.name}.c"\n{text}\n\n#line 1 "<tensorrelay>"\n'
        f"_Static_assert(_Generic(&{kernel.name}, {_pointer(kernel)}: 1, default: 0){_sizes(kernel)}, "
        f"{_MISREAD});\n"
        f'__attribute__((visibility("default")))\n'
        f"void {kernel.name}{ENTRY_SUFFIX}(const char *tensorrelay_slots) {{ {kernel.name}({arguments}); }}\n"
    )
    return KernelSource(kernel.name, canonical.pack({}), unit, _C_OPTIONS)


def cuda_source(text: str, kernel: Declaration, options: tuple[str, ...] = ()) -> KernelSource:
    """Its entry point is the user's own, with a name that is not mangled."""
    if not kernel.has_linkage:
        text = f'{text[: kernel.start]}extern "C" ' + _STATIC.sub(r"\1", text[kernel.start :])
    headers = "".join(_CUDA_HEADERS[c or cpp] for c, cpp in _CUDA_INCLUDE.findall(text))
    unit = (
        f'{_CUDA_TYPES}{headers}#line 1 "{kernel.name}.cu"\n{_CUDA_INCLUDE.sub("", text)}\n\n'
        '#line 1 "<tensorrelay>"\n'
        "template <typename> struct tensorrelay_read { enum { right = 0 }; };\n"
        f"template <> struct tensorrelay_read<{_pointer(kernel)}> {{ enum {{ right = 1 }}; }};\n"
        f"static_assert(tensorrelay_read<decltype(&{kernel.name})>::right{_sizes(kernel)}, {_MISREAD});\n"
    )
    return KernelSource(kernel.name, canonical.pack({}), unit, options)


def _sizes(kernel: Declaration) -> str:
    """After `#define float double` the spelling that was read still matches, but means something else."""
    types = {
        each.spelling.removesuffix(" *"): each.dtype for each in kernel.parameters if each.dtype != "void"
    }
    return "".join(f" && sizeof({name}) == {DTYPES[dtype].itemsize}" for name, dtype in types.items())


def _pointer(kernel: Declaration) -> str:
    return f"void (*)({', '.join(each.spelling for each in kernel.parameters) or 'void'})"
