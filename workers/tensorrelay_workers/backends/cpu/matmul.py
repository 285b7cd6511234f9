"""Plans for `matmul`: BLAS where it suits, and otherwise the kernel in matmul.c."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorrelay_workers.backends.base import Backend, Block, Launch, Plan
from tensorrelay_workers.backends.cpu import blas
from tensorrelay_workers.backends.cpu.product import Matrix, Product
from tensorrelay_workers.backends.cpu.team import WORKSPACE_BYTES, Team
from tensorrelay_workers.backends.elementwise import NOTHING
from tensorrelay_workers.backends.staging import with_staging
from tensorrelay_workers.kernels import ir, render
from tensorrelay_workers.kernels.args import TensorCompilationArg, TensorInputsCompilationArg
from tensorrelay_workers.kernels.render import STORAGE
from tensorrelay_workers.kernels.source import KernelSource
from tensorrelay_workers.protocol.dtypes import COMPLEXES, DTYPES, FLOATS
from tensorrelay_workers.protocol.signature import Signature


class _Method(NamedTuple):
    """A way to sum a tile, and the blocks that keep its data in the caches."""

    name: str
    rows: int
    columns: int
    depth_bytes: int


# The first two take few rows only. Past that many, packing rhs saves more than it costs.
_DOTS = _Method("DOTS", 16, 1024, 16384)
_SWEEPS = _Method("SWEEPS", 8, 2048, 16384)
_PANELS = _Method("PANELS", 264, 256, 1536)

# For each accumulator, what operands convert to and what sums are held in. Unsigned sums may wrap.
_LANES_AND_SUMS = {
    "int32": ("int16", "uint32"),
    "int64": ("uint64", "uint64"),
    "float32": ("float32", "float32"),
    "float64": ("float64", "float64"),
}


def prepare(backend: Backend, signature: Signature, team: Team) -> Plan:
    def plan(safe: Signature) -> Plan:
        product = Product.of(safe)
        if product.out.layout.size == 0:
            return NOTHING
        product, method = _choose(product.folded())
        if safe.params["accumulator"] in COMPLEXES or (blas.suits(product) and not _is_streamed(product)):
            return blas.prepare(backend, product)
        return _compiled(product, method, safe.params["accumulator"], team)

    return with_staging(backend, signature, plan)


def _is_streamed(product: Product) -> bool:
    """Whether reading one large operand from memory is most of the work. BLAS would copy it first."""
    m, n, k = product.sizes
    return m <= 32 and k >= 32 and n * k >= 1 << 18 and product.rhs.down == 1


def _choose(product: Product) -> tuple[Product, _Method]:
    """The method, and the product turned so that it has few rows or else writes along its rows."""
    m, n, _ = product.sizes
    thin = product.transposed() if n < m else product
    for method, step in (_DOTS, thin.rhs.down), (_SWEEPS, thin.rhs.across):
        if step == 1 and min(m, n) <= method.rows:
            return thin, method
    if min(m, n) <= _SWEEPS.rows:
        return thin, _PANELS
    return product.transposed() if abs(product.out.down) < abs(product.out.across) else product, _PANELS


def _compiled(product: Product, method: _Method, accumulator: str, team: Team) -> Plan:
    m, n, k = product.sizes
    batches = math.prod(product.batch)
    # The kernel reads no absent scale, so anything may fill its place.
    matrices = [matrix or product.out for matrix in product]
    fields = [team.workspace.address, m, n, k, batches]
    fields += [matrix.layout.offset for matrix in matrices]
    fields += [matrix.down for matrix in matrices] + [matrix.across for matrix in matrices]
    fields.append(len(product.batch))
    for axis, extent in enumerate(product.batch):
        fields += [extent, *(matrix.layout.strides[axis] for matrix in matrices)]
    geometry = struct.pack(f"<{len(fields)}q", *fields)
    is_float = product.out.layout.dtype in FLOATS
    pack = struct.Struct(f"<2{'d' if is_float else 'Q'}5Q{len(geometry)}s").pack
    positions = [matrix.position for matrix in matrices]

    cost = batches * n * (m + k + m * k // 8)
    tiles = batches * -(-m // method.rows) * -(-n // method.columns)

    def bind(programs: Sequence[Any]) -> Launch:
        run = team.sharer(programs[0], cost, min(team.parts(cost), tiles))

        def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
            factors = scalars if is_float else [scalar % (1 << 64) for scalar in scalars]
            run(pack(*factors, *[blocks[position].address for position in positions], geometry))

        return launch

    return Plan((_source(product, method, accumulator),), bind, recordable=True)


def _source(product: Product, method: _Method, accumulator: str) -> KernelSource:
    lhs, rhs, out = (matrix.layout.dtype for matrix in (product.lhs, product.rhs, product.out))
    lane, total = _LANES_AND_SUMS[accumulator]
    wide = DTYPES[total].itemsize == 8
    if out in FLOATS:
        scalar, real = "float64", "float64" if wide or out == "float64" else "float32"
    else:
        scalar = real = "uint64"

    def scale(matrix: Matrix | None) -> TensorCompilationArg | None:
        return None if matrix is None else TensorCompilationArg()

    line = TensorCompilationArg(render.C.line_bytes // DTYPES[lane].itemsize)
    args = TensorInputsCompilationArg(
        lhs=line,
        lhs_scale=scale(product.lhs_scale),
        rhs=TensorCompilationArg() if method is _PANELS else line,
        rhs_scale=scale(product.rhs_scale),
        dtype=rhs,
    )
    types = {
        "lhs_t": lhs,
        "rhs_t": rhs,
        "out_t": out,
        "lane": lane,
        "sum": total,
        "real": real,
        "scalar": scalar,
    }
    flags = {
        method.name: True,
        "PAIRED": lane != total,
        "WIDE_SUMS": wide,
        "RHS_IS_NATIVE": rhs not in (*ir.SMALL_FLOATS, "bool"),
    }
    numbers = {
        "MC": method.rows,
        "NC": method.columns,
        "KC": method.depth_bytes // DTYPES[lane].itemsize,
        "HAS_LHS_SCALE": int(args.lhs_scale is not None),
        "HAS_RHS_SCALE": int(args.rhs_scale is not None),
        "WORKSPACE_BYTES": WORKSPACE_BYTES,
    }
    conversions = {
        "lhs_lane": ir.cast(ir.Load(0, lhs), lane, quiet=True),
        "rhs_lane": ir.cast(ir.Load(0, rhs), lane, quiet=True),
        "sum_real": ir.cast(ir.cast(ir.Load(0, total), accumulator), real),
        "out_real": ir.cast(ir.Load(0, out), real, quiet=True),
        "real_out": ir.cast(ir.Load(0, real), out, quiet=True),
    }
    pieces = [
        render.prelude(render.C),
        *(f"typedef {STORAGE[dtype]} {name};" for name, dtype in types.items()),
        *(f"#define {name}" for name, is_set in flags.items() if is_set),
        *(f"#define {name} {number}" for name, number in numbers.items()),
        *(render.function(name, value, render.C) for name, value in conversions.items()),
        render.packaged_text(__package__, "matmul.c"),
    ]
    return KernelSource("matmul", args.pack(), "\n".join(pieces), ("-ffp-contract=fast",))
