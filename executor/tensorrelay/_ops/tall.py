"""QR and SVD. A tall matrix goes by TSQR: each worker replaces its rows by their R, and only those travel.

The first n rows of an m by n matrix are kept as they are. Householder's reflections take their signs from
those rows alone, so the factors have LAPACK's signs for any number of workers.
"""

from collections.abc import Sequence
from typing import Any

from tensorrelay._ir.placement import PerWorker, Placement
from tensorrelay._ir.primitive import Kernel, Outline
from tensorrelay._ir.site import op_of
from tensorrelay._ops import library, memory, routines
from tensorrelay._ops.bind import bind
from tensorrelay._ops.handle import Tensor
from tensorrelay._ops.manipulation import permute_dims
from tensorrelay._passes.reshard.builder import Local
from tensorrelay_workers.protocol.layout import Shape
from tensorrelay_workers.protocol.region import Region
from tensorrelay_workers.protocol.signature import READ, WRITE

_LEAST_ASPECT = 2
"""From this many rows a column, LAPACK also starts an SVD with a QR."""


class Compress(Local):
    """From a tall matrix to a short one with the same R, and if it has two outputs the Q between them."""

    kept: PerWorker[int]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        uses = [("x", READ, operands[0]), *(("out", WRITE, each) for each in operands[1:])]
        return library.kernel("compress", *uses, kept=self.kept[worker])


class Expand(Local):
    """Multiplies the Q of `Compress`, in place, by a matrix that lies as the short one does."""

    kept: PerWorker[int]

    def lower(self, worker: int, *operands: Region) -> Kernel:
        short, q = operands
        return library.kernel("expand", ("x", READ, short), ("out", READ | WRITE, q), kept=self.kept[worker])


def is_tall(x: Tensor) -> bool:
    """Whether it can be compressed. A replicated matrix is not, as its factors are computed only once."""
    placement = x._spec.placement
    has_one_copy = placement.axis is not None or len(placement.workers) == 1
    return x.ndim == 2 and has_one_copy and 0 < _LEAST_ASPECT * x.shape[1] <= x.shape[0]


class Compressed:
    """A tall matrix as `short`, which has the same R and the same singular values."""

    def __init__(self, site: str, x: Tensor, *, expands: bool = False) -> None:
        (m, n), placement = x.shape, x._spec.placement
        if placement.axis == 1:
            x = memory.copied(site, x, placement := Placement.even(placement.workers, 0, m))
        spans = {x._worker: (0, m)} if placement.axis is None else placement.spans
        kept = {worker: max(min(stop, n) - start, 0) for worker, (start, stop) in spans.items()}
        lengths = [min(stop - start, kept[worker] + n) for worker, (start, stop) in spans.items()]
        rows = placement if placement.axis is None else Placement.split(spans, 0, lengths)
        stream, op, dtype = x._stream, op_of(site), x._spec.dtype
        self._site, self._kept = site, PerWorker(kept)
        self.short: Any = memory.fresh(stream, op, dtype, (sum(lengths), n), rows)
        self._q = [memory.fresh(stream, op, dtype, x.shape, placement)] if expands else []
        bind(site, Compress(self._kept), x, out=(self.short, *self._q))

    def expanded(self, factor: Tensor) -> Tensor:
        """Takes a left factor of `short` to that of the tall matrix. It can be called once."""
        q = self._q.pop()
        bind(self._site, Expand(self._kept), factor, out=(q,))
        return q


def qr(site: str, x: Tensor, mode: str) -> Sequence[Any]:
    if mode not in ("reduced", "r") or not is_tall(x):
        return routines.linalg(site, "qr", [x], _qr_outlines(x, mode), mode=mode)
    tall = Compressed(site, x, expands=mode != "r")
    short = tall.short
    if mode == "r":
        return routines.linalg(site, "qr", [short], _qr_outlines(short, mode), mode=mode)
    q, r = routines.linalg(site, "qr", [short], _qr_outlines(short, mode), [short._spec.placement])
    return tall.expanded(q), r


def _qr_outlines(x: Tensor, mode: str) -> list[Outline]:
    batch, (m, n) = x.shape[:-2], x.shape[-2:]
    k = m if mode == "complete" else min(m, n)
    shapes: list[Shape] = [(n, m), (k,)] if mode == "raw" else [(k, n)] if mode == "r" else [(m, k), (k, n)]
    return [(x._spec.dtype, (*batch, *shape)) for shape in shapes]


def svd(site: str, x: Tensor, *, is_full: bool) -> Sequence[Any]:
    if x.ndim == 2 and not is_full:
        if is_tall(x):
            tall = Compressed(site, x, expands=True)
            u, s, vh = _svd(site, tall.short, False, [tall.short._spec.placement])
            return tall.expanded(u), s, vh
        if is_tall(_transposed(x)):
            tall = Compressed(site, _transposed(x), expands=True)
            wide = _transposed(tall.short)
            u, s, vh = _svd(site, wide, False, [None, None, wide._spec.placement])
            return u, s, _transposed(tall.expanded(_transposed(vh)))
    return _svd(site, x, is_full)


def _svd(site: str, x: Tensor, is_full: bool, placements: Sequence[Placement | None] = ()) -> list[Any]:
    batch, (m, n), dtype = x.shape[:-2], x.shape[-2:], x._spec.dtype
    k = min(m, n)
    outlines = [
        (dtype, (*batch, m, m if is_full else k)),
        (dtype.real, (*batch, k)),
        (dtype, (*batch, n if is_full else k, n)),
    ]
    return routines.linalg(site, "svd", [x], outlines, placements, full_matrices=is_full)


def singular_values(site: str, x: Tensor) -> Any:
    if x.ndim == 2 and is_tall(upright := x if x.shape[0] > x.shape[1] else _transposed(x)):
        x = Compressed(site, upright).short
    outline = x._spec.dtype.real, (*x.shape[:-2], min(x.shape[-2:]))
    return routines.linalg(site, "svd", [x], [outline], compute_uv=False)[0]


def _transposed(x: Tensor) -> Any:
    return permute_dims(x, (1, 0))
