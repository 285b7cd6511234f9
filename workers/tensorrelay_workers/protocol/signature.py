"""All of an op but its buffers and scalars. Ops with equal signatures share one check and one plan.

The kinds that a back end prepares, with their operands in order ([optional]), params and scalars:

tensor_op   input_1, [input_2], output, [alpha_1], [alpha_2], [beta]; params `op`;
            scalars (alpha_1, alpha_2, beta).
            Inputs have the output's dtype and are already broadcast to its shape. The output is read
            if and only if its access says so, which it does unless beta is the number 0. A scalar
            given as a 0-d tensor is an operand under its own name, of any dtype for a float output
            and of an integer or bool dtype otherwise, and its place in `scalars` holds 0.
            Scalars are floats for float outputs, else ints wrapped to the signed 64-bit range.
copy        src, dst, of one shape and dtype.
fill        dst; scalars (bits,): the element's bytes read as a little-endian unsigned integer.
            A complex128 gets them in both of its parts.
matmul      lhs (*batch, m, k), rhs (*batch, k, n), out (*batch, m, n), [lhs_scale] (*batch, m),
            [rhs_scale] (*batch, n); params `accumulator`; scalars (alpha, beta).
            Everything is already broadcast, by zero strides. The accumulator is int32 (two 8-bit
            integer operands whose sum fits), int64 (other integers), float64 (any float64 tensor) or float32.
            An integer `out` has integer operands, no scales and int scalars, and wraps.
            A complex product has one dtype throughout, which is its accumulator, real scalars and no scales.
            Its `out` lies by rows.
topk        x (*rows, n), values (*rows, k), indices (*rows, k) of int64; params `largest`.
            Best first, ties to the lowest index, NaN above everything. Outputs have buffers of their own.
expression  an `input` for each tensor argument, broadcast, then output, all of one dtype; params `source`
            and `numbers`, which says of each parameter whether it is a number; scalars: those numbers.
launch      a contiguous `tensor` for each pointer; params `source`, `language` (c or cuda), `entry` and
            `edition`, which tells registrations of one text apart, as its headers may have changed;
            scalars: the geometry, then a value for each parameter, with None for a pointer.
fused       an `input` for each input node, then output; params `nodes` (see fused.py); scalars: one for each
            scalar node. Inputs have dtypes of their own and are already broadcast to the output's shape.
            The last node's value is cast to the output's dtype. The param `positions` has a layout for each
            position node, broadcast as the inputs are.
concat      an `input` for each that any part reads, then output, in a buffer of its own; params `parts`, each
            the packed `fused` signature of a slice of the output, with the positions of its operands and of
            its scalars among the op's.
reduce      the inputs of `fused`, broadcast to (*kept, *reduced), then output (*kept), in a buffer of its
            own; params `nodes`, `op` and `reduced`, the number of axes that go; scalars: those of the nodes,
            then for var and std the divisor, a float. `op` is one of fused.REDUCTIONS, over the last node's
            values. A position counts through the reduced axes in C order. Only sum, prod, mean, var, std,
            any and all are given nothing to reduce. With the param `unfinished`, the output is the
            contiguous uint64 totals of one of fused.TOTAL_WORDS, a row each, and the divisor is ignored.
            Complex values take only sum, prod, min, max, any and all, and are never unfinished.
            The op may also be `checksum`, of unsigned integers into uint64.
totals      two such outputs, then a third that gets them merged, and may be one of them; or one, then the
            contiguous float answers (*kept), with the scalars (count, divisor); params `op`.
softmax     as `reduce`, with no `op`, but the output has the inputs' shape and the last node's float dtype.
spmm        indptr, indices, values of a CSR matrix with m rows, by_column (count, n), by_row (m, n), [halo];
            params `first`, `low` and `skip` (see kernels/sparse.h) and `canonical`, which says that each
            row's columns strictly ascend; scalars (alpha, beta), as for matmul. It writes by_row; an spmv has
            n = 1. The driver has checked the indices, and the kernels trust them.
sddmm       as `spmm`, but it writes values: each gets the dot product of its row's and its column's lines.
library     params `function`, a row of the table in backends/library, which says what the rest are.
collective  see collective.py and replay.py. The runtime breaks it up into copies and kernels.

A built-in op whose kernel a user has replaced also has the params `source` and, unless that is an
expression, `language`, `entry` and `edition`.

With the param `windows`, some operands lie at a shift from where their layouts say.

Any input may overlap the output, and any tensor may be empty or 0-d.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.protocol import canonical
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Layout

READ = 1
WRITE = 2

MAX_BYTES = 64 << 20
"""Room for the ops of a graph."""


class Operand(NamedTuple):
    role: str
    access: int
    """READ, WRITE or both."""
    alias: int
    """The position of the first operand in the same buffer: its own, if there is no earlier one."""
    layout: Layout

    @property
    def covers(self) -> bool:
        """Whether it replaces every element of its buffer without looking at any."""
        return self.access == WRITE and self.layout.size == self.layout.capacity


class Windows(NamedTuple):
    shifts: int
    """How many of the op's last args are shifts, in bytes."""
    operands: Sequence[tuple[int, int]]
    """The position of each operand that is shifted, and of its shift among those."""


WINDOWED = frozenset(
    "tensor_op copy fill matmul topk expression launch fused concat reduce totals softmax library "  # noqa: SIM905
    "collective export".split()
)
"""The kinds that may have them."""


class Signature(NamedTuple):
    kind: str
    operands: tuple[Operand, ...]
    params: dict[str, Any]

    @property
    def is_collective(self) -> bool:
        """Whether it is a collective's rank."""
        return self.kind == "collective"

    def pack(self) -> bytes:
        return canonical.pack(self)

    @classmethod
    def unpack(cls, data: bytes) -> "Signature":
        """Kernels trust a signature with raw addresses, so one that leaves its buffers is refused."""
        fields = canonical.unpack(data, "signature", max_bytes=MAX_BYTES)
        try:
            kind, rows, params = fields
            operands = tuple(Operand(role, access, at, Layout(*rest)) for role, access, at, rest in rows)
            sound = isinstance(kind, str) and isinstance(params, dict)
            sound &= all(operand.layout.is_sound for operand in operands)
        except (TypeError, ValueError):
            sound = False
        if not sound:
            raise UsageError("signature: expected a kind, operands that lie within their buffers, and params")
        return cls(kind, operands, params)
