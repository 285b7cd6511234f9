"""The loop that stores an expression into every element of a tensor, and the struct that it is given.

The entry point has the kernel's name. In C it takes a pointer to the struct; in CUDA C it takes the
struct by value, and any one-dimensional grid covers the work. Every member has eight bytes:

    buffer[tensors]     the address of each tensor's buffer, or 0 for one that only has offsets
    s0, s1, ...         the scalars
    offset[tensors]     in elements
    work                elements in C, lines in CUDA C
    rank
    aligned             whether every line may be moved whole, which only a kernel for any layout asks
    dim[]               innermost first: the extent, then each tensor's stride

A C kernel has a second entry point, `<name>_part`, whose struct starts with two more members, `part`
and `parts`; it does that share of the work.
"""

import dataclasses
import struct
from collections.abc import Sequence
from string import Template
from typing import NamedTuple

from tensorrelay_workers.kernels import ir, render
from tensorrelay_workers.kernels.args import TensorCompilationArg
from tensorrelay_workers.kernels.render import STORAGE, Dialect
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.layout import MAX_RANK

Dim = tuple[int, tuple[int, ...]]
"""An extent, and each tensor's stride along it."""

# A GPU launch copies the whole struct, so the usual ranks get a small one.
_SMALL_RANK = 4


class Formula(NamedTuple):
    """What a kernel computes."""

    name: str
    tensors: tuple[str, ...]
    """The dtype of each."""
    scalars: tuple[str, ...]
    output: int
    """The position among `tensors` of the one that gets `value`."""
    value: ir.Expr
    cost: int = 1
    """Of one element, as `ir.cost` counts."""
    positions: range = range(0)
    """The tensors that have no memory, and give their offsets. Only a kernel for any layout has such."""


class Variant(NamedTuple):
    """How it walks memory along the innermost dim.

    If the output's line size is 1, every tensor has a stride of its own. Otherwise each has either the
    output's line size and a stride of 1, or a line size of 1 and a stride of 0.

    A kernel for `any_layout` looks at the strides as it runs, so sizes never call for another.
    """

    tensors: tuple[TensorCompilationArg, ...]
    max_rank: int
    any_layout: bool = False


def max_rank(rank: int, dialect: Dialect) -> int:
    return _SMALL_RANK if dialect.threaded and rank <= _SMALL_RANK else MAX_RANK


def pack_geometry(
    offsets: Sequence[int], work: int, dims: Sequence[Dim], aligned: bool, variant: Variant, dialect: Dialect
) -> bytes:
    """The struct from `offset` on, which is the same for every launch of a plan."""
    values = [
        *offsets,
        work,
        len(dims),
        aligned,
        *(each for extent, strides in dims for each in (extent, *strides)),
    ]
    if dialect.threaded:
        values += [0] * ((variant.max_rank - len(dims)) * (1 + len(offsets)))
    return struct.pack(f"<{len(values)}q", *values)


def arguments(formula: Formula, geometry: bytes) -> struct.Struct:
    """Packs the whole struct from the buffers' addresses, the scalars and `geometry`."""
    scalars = "".join(ir.SCALAR_CODES[dtype] for dtype in formula.scalars)
    buffers = "".join("8x" if at in formula.positions else "Q" for at in range(len(formula.tensors)))
    return struct.Struct(f"<{buffers}{scalars}{len(geometry)}s")


_STRUCT = Template("""
#define TENSORS $count
struct args {
    void *buffer[TENSORS];$scalars
    i64 offset[TENSORS], work, rank, aligned;
    struct { i64 extent, stride[TENSORS]; } dim[$max_rank];
};
""")

_C_ROW = Template("""
$head(const struct args *a, i64 n, $parameters) {
    $constants
    $loop
}
""")

_C_PLAIN = Template("for (i64 i = 0; i < n; i++) $statement")

# A draw is one long chain of dependent steps, so the processor idles unless several vectors go together.
_C_INTERLEAVED = Template("""i64 i = 0;
#ifdef __clang__
#pragma clang loop interleave_count(4)
    for (; i < (n & -32); i++) $statement
#endif
    for (; i < n; i++) $statement""")
_MOST_INTERLEAVED_COST = 24
"""Room for one draw. Several in one expression overlap by themselves."""

_C_MOVE = Template("""
static __attribute__((noinline))
void move_$type(i64 n, $type *RESTRICT to, i64 to_step, const $type *RESTRICT from, i64 step) {
    if (!step) {
        for (i64 i = 0; i < n; i++) to[i] = *from;
    } else {
        for (i64 i = 0; i < n; i++) to[i * to_step] = from[i * step];
    }
}
""")

# Whatever is not contiguous passes through a buffer, so the one loop that computes always vectorises.
_C_BUFFERED_ROW = Template("""
#define BATCH 256
INLINE void run(const struct args *a, i64 n, $parameters) {
    const i64 *step = a->dim[0].stride, batch = $contiguous ? n : BATCH;
    $buffers
    for (i64 done = 0; done < n; done += batch) {
        const i64 count = n - done < batch ? n - done : batch;
        $gathers
        compute(a, count, $pointers);
        if (step[$at] != 1) move_$type(count, p$at + done * step[$at], step[$at], b$at, 1);
    }
}
""")

_C_GATHER = Template("""if (step[$at] != 1 && (step[$at] || !done))
            move_$type(count, b$at, 1, p$at + done * step[$at], step[$at]);""")

_C_LOOP = Template("""$row
/* Of the `left` elements from `first` on, does those whose column is in [low, high). */
static void walk_strip(const struct args *a, i64 first, i64 left, i64 low, i64 high) {
    const i64 extent = a->dim[0].extent;
    i64 index[$max_rank], row[TENSORS], at[TENSORS], column = first % extent;
    for (int t = 0; t < TENSORS; t++) row[t] = a->offset[t];
    for (i64 d = 1, rest = first / extent; d < a->rank; rest /= a->dim[d++].extent) {
        index[d] = rest % a->dim[d].extent;
        for (int t = 0; t < TENSORS; t++) row[t] += index[d] * a->dim[d].stride[t];
    }
    for (;; column = 0) {
        const i64 from = column > low ? column : low, to = column + left < high ? column + left : high;
        for (int t = 0; t < TENSORS; t++) at[t] = row[t] + from * a->dim[0].stride[t];
        if (from < to) run(a, to - from, $pointers);
        if ((left -= extent - column) <= 0) return;
        for (i64 d = 1;; d++) {
            for (int t = 0; t < TENSORS; t++) row[t] += a->dim[d].stride[t];
            if (++index[d] < a->dim[d].extent) break;
            for (int t = 0; t < TENSORS; t++) row[t] -= index[d] * a->dim[d].stride[t];
            index[d] = 0;
        }
    }
}

static void walk(const struct args *a, i64 first, i64 count) {
    const i64 extent = a->dim[0].extent;
    i64 strip = extent;
    /* In narrow strips, the cache lines that one row reads of a transposed input last until the next. */
    for (int t = 0; t < TENSORS && a->rank > 1; t++) {
        const i64 down = __builtin_llabs(a->dim[1].stride[t]);
        if (down && down < __builtin_llabs(a->dim[0].stride[t])) strip = 32;
    }
    for (i64 low = 0; low < extent; low += strip)
        walk_strip(a, first, count, low, low + strip < extent ? low + strip : extent);
}

void $name(const struct args *a) { walk(a, 0, a->work); }

struct share { i64 part, parts; struct args args; };

void ${name}_part(const struct share *s) {
    const i64 each = (s->args.work / s->parts + 64) / 64 * 64, first = s->part * each;
    const i64 left = s->args.work - first;
    if (left > 0) walk(&s->args, first, left < each ? left : each);
}
""")

_CUDA_LOOP = Template("""
#define LINE $line
template <typename T> struct alignas(sizeof(T) * LINE) line_of { T lane[LINE]; };

extern "C" __global__ void $name(const struct args arguments) {
    const struct args *a = &arguments;
    $constants
    const i64 extent = a->dim[0].extent, lines_a_row = (extent + LINE - 1) / LINE;
    const i64 threads = (i64)gridDim.x * blockDim.x;
    for (i64 line = (i64)blockIdx.x * blockDim.x + threadIdx.x; line < a->work; line += threads) {
        i64 at[TENSORS], rest = a->rank > 1 ? (i64)((u64)line / (u64)lines_a_row) : 0;
        const i64 column = (line - rest * lines_a_row) * $spacing;
        for (int t = 0; t < TENSORS; t++) at[t] = a->offset[t] + column * a->dim[0].stride[t];
        for (int d = 1; d < $max_rank && d < a->rank; d++) {
            const i64 outer = d + 1 < a->rank ? (i64)((u64)rest / (u64)a->dim[d].extent) : 0;
            const i64 index = rest - outer * a->dim[d].extent;
            for (int t = 0; t < TENSORS; t++) at[t] += index * a->dim[d].stride[t];
            rest = outer;
        }
        $declarations
        $body
    }
}
""")

_CUDA_LINES = Template("""if (column + LINE <= extent) {
            $loads
            line_of<$type> result;
#pragma unroll
            for (int i = 0; i < LINE; i++) result.lane[i] = $value;
            *(line_of<$type> *)$output = result;
        } else {
            for (int i = 0; i < (int)(extent - column); i++) $statement
        }""")

# Unless lines are aligned, a thread's elements lie `gap` apart, so that a warp still reads neighbours.
_CUDA_ANY_LINES = Template("""const bool whole = a->aligned && column + LINE <= extent;
        const i64 gap = a->aligned ? 1 : lines_a_row, *step = a->dim[0].stride;
        $loads
        line_of<$type> result;
#pragma unroll
        for (int i = 0; i < LINE; i++) result.lane[i] = $value;
        if (whole) {
            *(line_of<$type> *)p$at = result;
        } else {
#pragma unroll
            for (int i = 0; i < LINE; i++)
                if (column + i * gap < extent) p$at[i * gap * step[$at]] = result.lane[i];
        }""")

_CUDA_ANY_LOAD = Template("""line_of<$type> l$at;
        if (whole && step[$at]) {
            l$at = *(const line_of<$type> *)p$at;
        } else {
#pragma unroll
            for (int i = 0; i < LINE; i++)
                l$at.lane[i] = column + i * gap < extent ? p$at[i * gap * step[$at]] : $type();
        }""")


def source(formula: Formula, variant: Variant, dialect: Dialect) -> KernelSource:
    scalars = "".join(f"\n    {STORAGE[dtype]} s{at};" for at, dtype in enumerate(formula.scalars))
    loop = (_AnyLayoutLoop if variant.any_layout else _Loop)(formula, variant)
    text = (
        render.prelude(dialect, formula.value)
        + _STRUCT.substitute(count=len(formula.tensors), scalars=scalars, max_rank=variant.max_rank)
        + "\n"
        + render.function("element", formula.value, dialect)
        + (loop.in_cuda() if dialect.threaded else loop.in_c())
    )
    args = {
        "dtypes": formula.tensors,
        "tensors": [dataclasses.asdict(tensor) for tensor in variant.tensors],
        "max_rank": variant.max_rank,
    }
    return KernelSource(formula.name, canonical.pack(args), text, dialect.exact_options)


class _Loop:
    spacing = "LINE"
    """The columns from the start of one line to that of the next."""

    def __init__(self, formula: Formula, variant: Variant) -> None:
        self.formula, self.variant = formula, variant
        self.line = variant.tensors[formula.output].line_size
        # Tensors that are one and the same share a pointer, which keeps RESTRICT true.
        self.owner = [at if each.alias is None else each.alias for at, each in enumerate(variant.tensors)]
        self.output = self.owner[formula.output]
        self.types = {at: STORAGE[formula.tensors[at]] for at in self.owner if at not in formula.positions}
        self.tensors = [*self.types, *formula.positions]
        self.leaves = render.leaves(formula.value)
        self.read = sorted({self.owner[leaf.position] for leaf in self.leaves if isinstance(leaf, ir.Load)})

    def in_c(self) -> str:
        return _C_LOOP.substitute(
            name=self.formula.name,
            max_rank=self.variant.max_rank,
            row=self._c_row(),
            pointers=", ".join(map(self._pointer, self.tensors)),
        )

    def in_cuda(self) -> str:
        return _CUDA_LOOP.substitute(
            name=self.formula.name,
            max_rank=self.variant.max_rank,
            line=self.line,
            spacing=self.spacing,
            constants=self._constants(),
            declarations=" ".join(f"{self._declaration(at)} = {self._pointer(at)};" for at in self.tensors),
            body=self._cuda_line(),
        )

    def _c_row(self, head: str = "INLINE void run") -> str:
        if self.line == 1:
            steps = "".join(f" const i64 step{at} = a->dim[0].stride[{at}];" for at in self.types)
            elements = {at: f"p{at}[i * step{at}]" for at in self.types}
        else:
            steps, elements = "", self._neighbours()
        for at in self.formula.positions:
            steps += f" const i64 step{at} = a->dim[0].stride[{at}];"
            elements[at] = f"p{at} + i * step{at}"
        draws = any(
            isinstance(node, ir.Apply) and node.op.startswith("random_")
            for node in ir.in_order(self.formula.value)
        )
        loop = _C_INTERLEAVED if draws and self.formula.cost <= _MOST_INTERLEAVED_COST else _C_PLAIN
        return _C_ROW.substitute(
            head=head,
            parameters=", ".join(map(self._declaration, self.tensors)),
            constants=self._constants() + steps,
            loop=loop.substitute(statement=self._statement(elements)),
        )

    def _cuda_line(self) -> str:
        elements = self._neighbours()
        if self.line == 1:
            return self._statement(elements)
        lines = {at: f"line_of<{self.types[at]}>" for at in self.read if self._has_lines(at)}
        return _CUDA_LINES.substitute(
            loads=" ".join(f"const {kind} l{at} = *(const {kind} *)p{at};" for at, kind in lines.items()),
            type=self.types[self.output],
            value=self._value(elements | {at: f"l{at}.lane[i]" for at in lines}),
            output=f"p{self.output}",
            statement=self._statement(elements),
        )

    def _has_lines(self, at: int) -> bool:
        return self.variant.tensors[at].line_size > 1

    def _neighbours(self) -> dict[int, str]:
        return {at: f"p{at}[i]" if self._has_lines(at) else f"p{at}[0]" for at in self.types}

    def _declaration(self, at: int) -> str:
        if at in self.formula.positions:
            return f"const i64 p{at}"
        return f"{'' if at == self.output else 'const '}{self.types[at]} *RESTRICT p{at}"

    def _pointer(self, at: int) -> str:
        if at in self.formula.positions:
            return f"at[{at}]"
        return f"({self.types[at]} *)a->buffer[{at}] + at[{at}]"

    def _constants(self) -> str:
        scalars = (leaf for leaf in self.leaves if isinstance(leaf, ir.Scalar))
        return " ".join(f"const {STORAGE[s.dtype]} s{s.position} = a->s{s.position};" for s in scalars)

    def _value(self, elements: dict[int, str]) -> str:
        operands = (
            render.leaf_name(leaf) if isinstance(leaf, ir.Scalar) else elements[self.owner[leaf.position]]
            for leaf in self.leaves
        )
        return f"element({', '.join(operands)})"

    def _statement(self, elements: dict[int, str]) -> str:
        return f"{elements[self.output]} = {self._value(elements)};"


class _AnyLayoutLoop(_Loop):
    spacing = "(a->aligned ? LINE : 1)"

    def _c_row(self, head: str = "static __attribute__((noinline)) void compute") -> str:
        moves = "".join(_C_MOVE.substitute(type=kind) for kind in dict.fromkeys(self.types.values()))
        pointers = [f"step[{at}] == 1 ? p{at} + done : b{at}" for at in self.types]
        pointers += [f"p{at} + done * step[{at}]" for at in self.formula.positions]
        buffered = _C_BUFFERED_ROW.substitute(
            parameters=", ".join(map(self._declaration, self.tensors)),
            contiguous=" && ".join(f"step[{at}] == 1" for at in self.types),
            buffers=" ".join(f"_Alignas(64) {kind} b{at}[BATCH];" for at, kind in self.types.items()),
            gathers=self._for_each_input(_C_GATHER),
            pointers=", ".join(pointers),
            type=self.types[self.output],
            at=self.output,
        )
        return moves + super()._c_row(head) + buffered

    def _cuda_line(self) -> str:
        offsets = {at: f"p{at} + i * gap * step[{at}]" for at in self.formula.positions}
        return _CUDA_ANY_LINES.substitute(
            loads=self._for_each_input(_CUDA_ANY_LOAD),
            value=self._value({at: f"l{at}.lane[i]" for at in self.read} | offsets),
            type=self.types[self.output],
            at=self.output,
        )

    def _for_each_input(self, template: Template) -> str:
        return "\n        ".join(template.substitute(at=at, type=self.types[at]) for at in self.read)
