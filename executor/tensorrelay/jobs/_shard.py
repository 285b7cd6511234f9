"""One worker's rows of the corpus: the ops that load them and the ops that scan them."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs import _on_worker
from tensorrelay.jobs._metrics import METRICS, Floats
from tensorrelay.jobs._on_worker import Candidates, Lengths
from tensorrelay.jobs._vectors import FileVectors, Vectors

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Tiling(NamedTuple):
    queries: int
    """The most in one scan."""
    scores: int
    """The elements of the one buffer that every tile of a scan is scored into."""


# A topk is dearest at the start of a row, so tiles are as wide as a CPU's last-level cache allows.
TILINGS = {"cpu": Tiling(512, 1 << 22), "cuda": Tiling(2048, 1 << 26)}
# A tile nominates at most this fraction of its rows, which keeps the nominees small beside the shard.
_ROWS_A_NOMINEE = 64


class Shard:
    def __init__(
        self,
        ex: tr.Executor,
        worker: int,
        corpus: Vectors,
        span: range,
        *,
        metric: str,
        int8: bool,
        centre: Floats | None,
    ) -> None:
        self.worker = worker
        self.span = span
        self.loaded = 0
        """Rows known to be on the worker."""
        self.lengths = Lengths()
        self.loads = 0
        self.losses = 0
        """Deaths of the worker since it last answered a scan."""
        self._ex = ex
        self._corpus = corpus
        self._metric = metric
        self._int8 = int8
        self._centre = centre
        self._tiling = TILINGS[ex.workers[worker].device]
        self._rows: tr.DenseTensor | None = None
        self._scales: tr.DenseTensor | None = None
        self._terms: dict[np.dtype[Any], tr.DenseTensor] = {}

    def drop(self) -> None:
        self.loaded, self.lengths = 0, Lengths()
        self._rows, self._scales, self._terms = None, None, {}

    def load(self) -> Generator[tuple[int, tr.Token[Any]], None, None]:
        """Submits one op for each step taken, and gives its token with the rows that it stores."""
        corpus, span = self._corpus, self.span
        self.drop()
        self.loads += 1
        self._rows = self._zeros(
            (len(span), corpus.dim), np.dtype(np.int8) if self._int8 else corpus.exact_dtype
        )
        yield 0, self._rows.token
        if self._int8:
            self._scales = self._zeros((len(span),), FLOAT32)
            yield 0, self._scales.token
        for dtype in (FLOAT32, FLOAT64) if METRICS[self._metric].op else ():
            self._terms[dtype] = self._zeros((len(span),), dtype)
            yield 0, self._terms[dtype].token

        terms = list(self._terms.values())
        written = [tensor for tensor in (self._rows, self._scales, *terms) if tensor is not None]
        pieces = corpus.pieces(span.start, span.stop)
        # The reader stays on the worker between pieces, because a compressed file cannot seek.
        reader = None
        if isinstance(corpus, FileVectors):
            reader = self._ex.create_object(corpus.pieces, span.start, span.stop, on=self.worker)
        settings = {"label": corpus.label, "metric": self._metric, "centre": self._centre}
        for at in range(0, len(span), corpus.piece_rows):
            token = self._ex.call(
                _on_worker.store,
                next(pieces) if reader is None else reader,
                self._rows,
                self._scales,
                terms,
                kwargs={"at": at, "first_row": span.start + at, **settings},
                writes=written,
            )
            yield min(corpus.piece_rows, len(span) - at), token

    def stored(self, rows: int, token: tr.Token[Any]) -> None:
        """Waits for a step of `load`."""
        outcome = token.result()
        if isinstance(outcome, tr.UsageError):
            raise outcome
        if rows:
            self.loaded += rows
            self.lengths = self.lengths.joined(outcome)

    def batch_size(self, width: int) -> int:
        """The most queries that one scan for `width` candidates may take."""
        narrowest_tile = min(len(self.span), width * _ROWS_A_NOMINEE)
        return max(1, min(self._tiling.queries, self._tiling.scores // narrowest_tile))

    def scan(self, queries: NDArray[Any], width: int, dtype: np.dtype[Any]) -> tr.Token[Candidates]:
        """Submits the whole scan at once, so that it costs one round trip."""
        ex, rows, scales, op = self._ex, self._rows, self._scales, METRICS[self._metric].op
        assert rows is not None
        count = len(self.span)
        width = min(width, count)
        step = min(count, max(self._tiling.scores // len(queries), width * _ROWS_A_NOMINEE))

        lhs = ex.create_dn_tensor(queries.astype(dtype, copy=False), on=self.worker)
        scratch = self._zeros((len(queries) * step,), dtype)
        tiles = []
        for first in range(0, count, step):
            size = min(step, count - first)
            tile = slice(first, first + size)
            scores = scratch[: len(queries) * size].reshape((len(queries), size))
            ex.matmul(lhs, rows[tile].T, scores, rhs_scale=None if scales is None else scales[tile])
            if op is not None:
                ex.tensor_op(op, scores, self._terms[dtype][tile], scores)
            tiles.append((first, *ex.topk(scores, min(width, size))))
        return ex.call(_on_worker.shortlist, rows, scales, tiles, queries, width, self._metric)

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tr.DenseTensor:
        return self._ex.create_dn_tensor(shape=shape, dtype=dtype, on=self.worker)
