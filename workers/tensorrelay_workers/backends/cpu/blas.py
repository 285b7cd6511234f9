"""Dense float32 and float64 products, and all complex ones, by the BLAS that NumPy carries."""

import contextvars
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay_workers.backends.base import Backend, Block, Plan
from tensorrelay_workers.backends.cpu.memory import view, viewer
from tensorrelay_workers.backends.cpu.product import Matrix, Product
from tensorrelay_workers.protocol.layout import Layout

# With beta, the product goes through a temporary of at most this many elements.
_TILE = 1 << 20


def suits(product: Product) -> bool:
    """Whether BLAS can work on all three matrices where they lie."""
    matrices = product.lhs, product.rhs, product.out
    dtypes = {matrix.layout.dtype for matrix in matrices}
    return dtypes in ({"float32"}, {"float64"}) and product.sizes[2] > 0 and all(map(_is_dense, matrices))


def _is_dense(matrix: Matrix) -> bool:
    rows, columns = matrix.layout.shape[-2:]
    if 1 in (rows, columns):
        return (rows == 1 or matrix.down > 0) and (columns == 1 or matrix.across > 0)
    return (matrix.across == 1 and matrix.down >= columns) or (matrix.down == 1 and matrix.across >= rows)


def prepare(backend: Backend, product: Product) -> Plan:
    if product.out.across != 1 and product.out.down == 1:
        product = product.transposed()
    matrices = [matrix for matrix in product if matrix is not None]
    shape = product.out.layout.shape
    tile = Layout.dense(product.out.layout.dtype, _tile_shape(shape))

    viewers = [(position, viewer(layout)) for position, layout in matrices]
    # Entering `np.errstate` takes longer than a small product does.
    quiet = contextvars.Context()
    quiet.run(np.seterr, all="ignore")

    def launch(blocks: Sequence[Block], scalars: Sequence[Any]) -> None:
        lhs, rhs, out, *scales = [of(blocks[position]) for position, of in viewers]
        alpha, beta = scalars
        if beta == 0:
            quiet.run(_scaled_product, lhs, rhs, out, scales, alpha)
            return
        with np.errstate(all="ignore"):
            if out.dtype.type(beta) == 0:
                _scaled_product(lhs, rhs, out, scales, alpha)
                return
            with backend.scratch(tile.nbytes) as block:
                temporary = view(block, tile)
                cuts = (
                    [slice(at, at + step) for at in range(0, whole, step)]
                    for whole, step in zip(shape, tile.shape, strict=True)
                )
                for cut in itertools.product(*cuts):
                    old = out[cut]
                    new = temporary[tuple(map(slice, old.shape))]
                    operands = lhs[cut[:-1]], rhs[(*cut[:-2], slice(None), cut[-1])]
                    _scaled_product(*operands, new, [scale[cut] for scale in scales], alpha)
                    if beta != 1:
                        old *= beta
                    old += new

    return Plan((), lambda programs: launch)


def _scaled_product(
    lhs: NDArray[Any], rhs: NDArray[Any], out: NDArray[Any], scales: Sequence[NDArray[Any]], alpha: float
) -> None:
    np.matmul(lhs, rhs, out=out)
    for scale in scales:
        out *= scale
    if alpha != 1:
        out *= alpha


def _tile_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Halves the batch dims first and then the longer side, which keeps each BLAS call efficient."""
    tile = list(shape)
    while math.prod(tile) > _TILE:
        batched = [axis for axis, extent in enumerate(tile[:-2]) if extent > 1]
        axis = batched[0] if batched else -2 if tile[-2] > tile[-1] else -1
        tile[axis] = -(-tile[axis] // 2)
    return tuple(tile)
