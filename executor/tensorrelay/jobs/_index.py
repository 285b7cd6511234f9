"""A corpus sharded across an executor's workers, and the search over it."""

import logging
import numbers
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs import _half
from tensorrelay.jobs._int8 import Rounding
from tensorrelay.jobs._metrics import METRICS, Floats, MetricName, relative_error
from tensorrelay.jobs._on_worker import Candidates, Lengths
from tensorrelay.jobs._shard import ShardedCorpus, withdrawing
from tensorrelay.jobs._sources import Source, open_corpus, open_queries
from tensorrelay.jobs._vectors import Vectors

Progress = Callable[[Literal["load", "search"], int, int], object]

logger = logging.getLogger("tensorrelay.jobs")

# A shard that kills its worker this often in a row will do so again.
MAX_RELOADS = 3
# One running and one queued keep a worker busy while the driver merges.
_IN_FLIGHT = 2
# With fewer queries a scan is bound by memory, and rounding the rows would only add to its traffic.
_FEWEST_IN_HALF = 64


class Hits(NamedTuple):
    """A row for each query, best first, with ties in the order of the corpus."""

    indices: NDArray[np.int64]
    """Rows of the corpus."""
    scores: NDArray[np.float32]
    """Inner products, cosines, or squared Euclidean distances."""


class _Scan(NamedTuple):
    queries: NDArray[Any]
    lengths: Floats
    width: int
    dtype: str
    scaling: _half.Scaling | None
    """Given if the operands are float16."""
    tokens: list[tr.Token[Candidates]]


class SearchIndex:
    """Loads a corpus onto the workers of `ex`, to be searched many times.

    `corpus` is a 2-D array, a table, or stored data as `Executor.shard` takes it, which every worker must be
    able to read. It must not change while the index is open, because a shard whose worker dies is loaded
    again. With `int8`, each vector is kept as bytes and a scale, and the search is over what that keeps.
    `progress(stage, done, total)` is told of rows loaded and queries answered.

    Loading and searching block the calling thread. Bad input raises `UsageError`.
    """

    def __init__(
        self,
        ex: tr.Executor,
        corpus: Source | Vectors,
        *,
        metric: MetricName = "ip",
        int8: bool = False,
        progress: Progress | None = None,
    ) -> None:
        check_metric(metric)
        self._corpus = vectors = open_corpus(corpus)
        self._metric_name, self._metric = metric, METRICS[metric]
        self._progress = progress or (lambda stage, done, total: None)
        self._lock = threading.RLock()
        self._rounding = Rounding.of(vectors, metric) if int8 else Rounding()
        self._first_dtype = "float32" if int8 else vectors.exact_dtype.name
        self._shards = ShardedCorpus(ex, vectors, metric, self._rounding if int8 else None)
        self._losses: Counter[int] = Counter()
        """Each worker's deaths since the last scan that was answered."""
        self._half_pays = True
        """Until a float16 scan of the current search leaves most of its queries in doubt."""
        self._closed = False
        self._load()

    @property
    def shape(self) -> tuple[int, int]:
        """The corpus's rows and dimensions."""
        return self._corpus.rows, self._corpus.dim

    def search(self, queries: Source | Vectors, *, top: int = 10) -> Hits:
        """The best `top` rows for each query, or all the rows if there are fewer.

        `queries` is an array or a file like the corpus. A 1-D array is one query, and gives one row of hits.
        """
        check_top(top)
        vectors = open_queries(queries, self._corpus)
        top = min(int(top), self._corpus.rows)
        hits = Hits(np.empty((vectors.rows, top), np.int64), np.empty((vectors.rows, top), np.float32))
        with self._lock:
            if self._closed:
                raise tr.UsageError("search: the index is closed")
            self._load()
            done, self._half_pays = 0, True
            self._progress("search", done, vectors.rows)
            pieces = vectors.pieces(0, vectors.rows)
            if self._rounding.centre is not None:
                pieces = (piece - self._rounding.centre for piece in pieces)
            # The spare candidates leave a gap below the last hit, which is what proves it.
            batches = self._best(pieces, top, top + max(8, top // 8), self._first_dtype, may_halve=True)
            with closing(batches):
                for indices, scores in batches:
                    rows = slice(done, done + len(indices))
                    hits.indices[rows] = indices
                    with np.errstate(over="ignore"):
                        hits.scores[rows] = self._metric.sign * scores
                    done = rows.stop
                    self._progress("search", done, vectors.rows)
        return hits

    def close(self) -> None:
        """Frees the shards, as dropping the index does. The executor stays open."""
        with self._lock:
            self._closed = True
            self._shards.drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, loss: tr.WorkerLostError | None = None) -> None:
        """Loads whatever is not on its worker, also after a `loss`."""
        try:
            while True:
                if loss is not None:
                    self._mend(loss)
                try:
                    return self._shards.load(lambda done: self._progress("load", done, self._corpus.rows))
                except tr.WorkerLostError as error:
                    loss = error
        except BaseException:
            # The traceback keeps the index alive, and must not keep the workers' memory too.
            self._shards.drop()
            self._losses.clear()
            raise

    def _mend(self, loss: tr.WorkerLostError) -> None:
        # There are none if an earlier scan met the same death, and mended it.
        for worker in self._shards.lost():
            self._losses[worker] += 1
            if self._losses[worker] > MAX_RELOADS:
                raise tr.WorkerLostError(
                    f"search: gave up on worker {worker} after {MAX_RELOADS} reloads of its rows: {loss}"
                ) from loss
            logger.warning("Worker %d was lost; loading its rows again", worker)
            self._shards.renew(worker)

    def _best(
        self, pieces: Iterable[NDArray[Any]], top: int, width: int, dtype: str, *, may_halve: bool = False
    ) -> Generator[tuple[NDArray[np.int64], Floats], None, None]:
        """The hits for the queries in `pieces`, a batch at a time."""
        may_halve &= self._shards.device == "cuda"
        # A wider error needs a wider gap below the last hit.
        half_width = max(width, 2 * top + 12) if may_halve else None
        size = self._shards.batch_size(half_width or width)
        flying: deque[_Scan] = deque()
        with withdrawing(lambda: [token for scan in flying for token in scan.tokens]):
            batches = (
                piece[first : first + size] for piece in pieces for first in range(0, len(piece), size)
            )
            while True:
                for batch in islice(batches, _IN_FLIGHT - len(flying)):
                    flying.append(self._submit(batch, width, dtype, half_width))
                if not flying:
                    return
                yield self._merge(flying[0], top)
                flying.popleft()

    def _submit(self, queries: NDArray[Any], width: int, dtype: str, half_width: int | None) -> _Scan:
        lengths = np.sqrt(np.einsum("ij,ij->i", queries, queries, dtype=np.float64))
        scaling = None
        if not Lengths.of(lengths).joined(self._shards.lengths).suit_float32:
            dtype = "float64"
        elif half_width and self._half_pays and len(queries) >= _FEWEST_IN_HALF:
            scaling = _half.Scaling.of(self._metric_name, lengths, self._shards.lengths.longest)
            width, dtype = half_width, "float32"
        tokens = self._shards.scan(queries, width, dtype, scaling)
        return _Scan(queries, lengths, width, dtype, scaling, tokens)

    def _answers(self, scan: _Scan) -> list[Candidates]:
        while True:
            try:
                with withdrawing(lambda: scan.tokens):
                    answers = [token.result() for token in scan.tokens]
            except tr.WorkerLostError as error:
                self._load(error)
                scan.tokens[:] = self._shards.scan(scan.queries, scan.width, scan.dtype, scan.scaling)
            else:
                self._losses.clear()
                return answers

    def _merge(self, scan: _Scan, top: int) -> tuple[NDArray[np.int64], Floats]:
        answers = list(zip(self._shards.spans, self._answers(scan), strict=True))
        indices = np.concatenate([found.indices + span.start for span, found in answers], axis=1)
        scores = np.concatenate([found.scores for _, found in answers], axis=1)
        order = np.lexsort((indices, -scores), axis=1)[:, :top]
        indices, scores = np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1)

        error = relative_error(self._corpus.dim, np.dtype(scan.dtype))
        if self._rounding.direction is not None:
            # A row's two parts are only nearly at right angles, so each may be longer than the row.
            error *= 4
        if scan.scaling is not None:
            error += (1 + error) * _half.error(self._corpus.dim)
        doubtful = np.zeros(len(scores), bool)
        for span, found in answers:
            if scan.width < len(span):
                cutoff = found.cutoff if scan.scaling is None else found.cutoff / scan.scaling.gains
                ceiling = self._metric.ceiling(cutoff, scan.lengths, self._shards.lengths.longest, error)
                doubtful |= ceiling >= scores[:, -1]
        if doubtful.any():
            # Float64 settles what rounding left open, and more candidates settle true ties.
            width, dtype = scan.width * 8, "float64"
            if scan.scaling is not None:
                # What float16 left open, the corpus's own precision mostly settles.
                width, dtype = scan.width, self._first_dtype
                self._half_pays &= bool(doubtful.mean() <= 0.5)
            again = list(self._best([scan.queries[doubtful]], top, width, dtype))
            indices[doubtful] = np.concatenate([better for better, _ in again])
            scores[doubtful] = np.concatenate([better for _, better in again])
        return indices, scores


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise tr.UsageError(
            f"search: metric is {metric!r}; it must be one of {', '.join(map(repr, METRICS))}"
        )


def check_top(top: int) -> None:
    if not isinstance(top, numbers.Integral) or top < 1:
        raise tr.UsageError(f"search: top is {top!r}; it must be a whole number, 1 or more")
