"""The corpus as sharded tensors: how they are loaded, scanned, and mended when a worker is lost.

On CPUs it uses only ops whose kernels `tensorrelay cache warm` builds, and so no fused expression.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from numpy.typing import NDArray

import tensorrelay as tr
from tensorrelay.jobs import _half, _on_worker
from tensorrelay.jobs._cuda.shortlist import shortlist
from tensorrelay.jobs._int8 import Rounding
from tensorrelay.jobs._metrics import METRICS
from tensorrelay.jobs._on_worker import Candidates, Lengths
from tensorrelay.jobs._placing import smallest_device
from tensorrelay.jobs._vectors import StoredVectors, Vectors


class Tiling(NamedTuple):
    queries: int
    """The most in one scan."""
    scores: int
    """The elements of the one buffer on each worker that every tile of a scan is scored into."""


# A topk is dearest at the start of a row, so tiles are as wide as a CPU's last-level cache allows.
TILINGS = {"cpu": Tiling(512, 1 << 22), "cuda": Tiling(2048, 1 << 26)}
# A tile nominates at most this fraction of its rows, which keeps the nominees small beside the shard.
_ROWS_A_NOMINEE = 64

_Nominees = list[list[tuple[int, Any, Any]]]
"""For each worker and tile: the first row, the best scanned values, and their indices within the tile."""


class ShardedCorpus:
    def __init__(self, ex: tr.Executor, source: Vectors, metric: str, rounding: Rounding | None) -> None:
        self.spans: list[range] = []
        """The rows of each worker that has any. The first is the longest."""
        self.lengths = Lengths()
        self._ex = ex
        self._source = source
        self._metric = metric
        self._rounding = rounding
        self._direction = None if rounding is None else rounding.direction
        self.device = smallest_device(ex)
        self._tiling = TILINGS[self.device]
        self._tensors: dict[str, tr.ShardedTensor] = {}
        """The rows, the rest of `Rounded`, and under its name the metric's terms in each dtype of a scan."""
        self._unfilled: set[int] = set()
        self._checksums: dict[int, int] = {}
        """Of each piece of an array as it was first loaded, by its first row."""

    def drop(self) -> None:
        self._tensors = {}

    def load(self, progress: Callable[[int], object]) -> None:
        """Reads the rows that are not on their workers, side by side. `progress` is told how many are."""
        if not self._tensors:
            self._allocate()
        if not self._unfilled:
            return
        workers = sorted(self._unfilled)
        done = self._source.rows - sum(len(self.spans[worker]) for worker in workers)
        stores = [self._stores(worker) for worker in workers]
        flying = [shard.token for x in self._tensors.values() for shard in x.shards]
        with withdrawing(lambda: flying):
            while flying:
                # Each worker has its next piece queued while this waits for the last.
                waited = len(flying)
                flying += [token for store in stores if (token := next(store, None)) is not None]
                for outcome in filter(None, [token.result() for token in flying[:waited]]):
                    if isinstance(outcome, tr.UsageError):
                        raise outcome
                    rows, lengths = outcome
                    done, self.lengths = done + rows, self.lengths.joined(lengths)
                del flying[:waited]
                progress(done)
        if isinstance(self._source, StoredVectors):
            self._source.stored.check_unchanged()
        self._unfilled.clear()

    def _allocate(self) -> None:
        ex, count, dim = self._ex, self._source.rows, self._source.dim
        # A worker that would have no rows takes no part, so that its death is no concern of the search.
        heights = [len(range(at, count, len(ex.workers))) for at in range(min(count, len(ex.workers)))]
        wanted: dict[str, Any] = {"rows": ((dim,), self._source.exact_dtype)}
        if self._rounding is not None:
            wanted = {"rows": ((dim,), "int8"), "scales": ((), "float32")}
        if self._direction is not None:
            wanted |= {f"along {dtype}": ((), dtype) for dtype in ("float32", "float64")}
        if METRICS[self._metric].op:
            wanted |= {dtype: ((), dtype) for dtype in ("float32", "float64")}
        for name, (shape, dtype) in wanted.items():
            shards = [ex.zeros((height, *shape), dtype=dtype, on=at) for at, height in enumerate(heights)]
            self._tensors[name] = ex.from_shards(shards)
        self.spans = [range(*span) for span in pairwise(accumulate(heights, initial=0))]
        self._unfilled = set(range(len(self.spans)))

    def _stores(self, worker: int) -> Iterator[tr.Token[Any]]:
        """A piece at a time, so that a corpus that fits only as int8 is never whole as floats."""
        source, span = self._source, self.spans[worker]
        pieces = source.pieces(span.start, span.stop)
        # The reader stays on the worker between pieces, because a compressed file cannot seek.
        reader = None
        if isinstance(source, StoredVectors):
            reader = self._ex.create_object(source.pieces, span.start, span.stop, on=worker)
        node = self._ex.workers[worker].node
        settings = {"label": source.label, "metric": self._metric, "rounding": self._rounding, "node": node}
        for at in range(0, len(span), source.piece_rows):
            # No shard is kept in a variable, where a traceback would keep its memory.
            yield self._ex.call(
                _on_worker.store,
                self._unchanged(next(pieces), span[at]) if reader is None else reader,
                self._own(worker),
                kwargs={"at": at, "first_row": span[at], **settings},
                writes=self._own(worker).values(),
            )

    def _unchanged(self, piece: NDArray[Any], first_row: int) -> NDArray[Any]:
        checksum = zlib.crc32(piece.data)
        if self._checksums.setdefault(first_row, checksum) != checksum:
            raise tr.UsageError(
                f"{self._source.label}: the array has changed since the index was made, so a lost worker's "
                "rows cannot be loaded again. Make a new index"
            )
        return piece

    def lost(self) -> list[int]:
        """The workers whose shards died with them."""
        lost = []
        for shard in self._tensors["rows"].shards:
            try:
                self._ex.read(shard[:0]).result()
            except tr.WorkerLostError:
                lost.append(shard.worker)
        return lost

    def renew(self, worker: int) -> None:
        """Gives a replacement blank shards, for `load` to fill."""
        for name, x in self._tensors.items():
            shards = list(x.shards)
            shards[worker] = self._ex.zeros(shards[worker].shape, dtype=x.dtype, on=worker)
            self._tensors[name] = self._ex.from_shards(shards)
        self._unfilled.add(worker)

    def batch_size(self, width: int) -> int:
        """The most queries that one scan for `width` candidates may take."""
        narrowest_tile = min(len(self.spans[0]), width * _ROWS_A_NOMINEE)
        return max(1, min(self._tiling.queries, self._tiling.scores // narrowest_tile))

    def scan(
        self, queries: NDArray[Any], width: int, dtype: str, scaling: _half.Scaling | None
    ) -> list[tr.Token[Candidates]]:
        """Each worker's candidates. Merging them on the driver takes one round trip, and no collective.

        With a `scaling`, which is for GPUs, the operands are float16.
        """
        ex, metric = self._ex, self._metric
        if self.device == "cuda":
            exact = self._replicated(queries)
            direction = None if self._direction is None else self._replicated(self._direction)
            directions = [None] * len(self.spans) if direction is None else direction.shards
            if scaling is not None:
                nominees = self._nominate_in_half(exact, directions, width, scaling)
            else:
                lhs = exact if queries.dtype == dtype else self._replicated(queries.astype(dtype))
                nominees = self._nominate(queries, lhs, width)
            return [
                shortlist(ex, self._own(at), tiles, exact.shards[at], width, metric, directions[at])
                for at, tiles in enumerate(nominees)
            ]
        nominees = self._nominate(queries, self._replicated(queries.astype(dtype, copy=False)), width)
        return [
            ex.call(_on_worker.shortlist, self._own(at), tiles, queries, width, metric, self._direction)
            for at, tiles in enumerate(nominees)
        ]

    def _nominate(self, queries: NDArray[Any], lhs: tr.ShardedTensor, width: int) -> _Nominees:
        ex, op, count, dtype = self._ex, METRICS[self._metric].op, len(queries), lhs.dtype.name
        step = self._tile_rows(self._tiling.scores // count, width)
        towards = None
        if self._direction is not None:
            towards = self._replicated((queries @ self._direction[:, None]).astype(dtype))
        scratch = [ex.zeros(count * step, dtype=dtype, on=worker) for worker in range(len(self.spans))]
        nominees: _Nominees = [[] for _ in self.spans]
        for first in range(0, len(self.spans[0]), step):
            tile = {name: self._tile(x, first, step) for name, x in self._tensors.items()}
            heights = zip(scratch, map(len, tile["rows"].shards), strict=False)
            scores = ex.from_shards([room[: count * n].reshape(count, n) for room, n in heights], axis=1)
            ex.matmul(lhs, tile["rows"].T, scores, rhs_scale=tile.get("scales"))
            for worker, part in enumerate(scores.shards):
                if towards is not None:
                    ex.matmul(
                        towards.shards[worker], tile[f"along {dtype}"].shards[worker][None], part, beta=1
                    )
                if op is not None:
                    ex.tensor_op(op, part, tile[dtype].shards[worker], part)
                nominees[worker].append((first, *ex.topk(part, min(width, part.shape[1]))))
        return nominees

    def _nominate_in_half(
        self, queries: tr.ShardedTensor, directions: Sequence[Any], width: int, scaling: _half.Scaling
    ) -> _Nominees:
        ex, (count, dim) = self._ex, queries.shape
        # The rounded tile is bounded as the scores are, and each line of the scores starts aligned.
        step = self._tile_rows(self._tiling.scores // max(count, dim) // 16 * 16, width)
        pairs = zip(queries.shards, directions, strict=True)
        scans = [_half.HalfScan(ex, scaling, own, direction, step) for own, direction in pairs]
        scratch = [ex.zeros(count * step, dtype="float32", on=worker) for worker in range(len(scans))]
        nominees: _Nominees = [[] for _ in self.spans]
        for first in range(0, len(self.spans[0]), step):
            for worker, span in enumerate(self.spans):
                if height := len(span[first : first + step]):
                    tile = {name: x[first : first + step] for name, x in self._own(worker).items()}
                    scores = scratch[worker][: count * height].reshape(count, height)
                    lhs, rhs = scans[worker].operands(tile)
                    ex.matmul(lhs, rhs.T, scores)
                    nominees[worker].append((first, *ex.topk(scores, min(width, height))))
        return nominees

    def _tile_rows(self, fitting: int, width: int) -> int:
        return min(len(self.spans[0]), max(fitting, width * _ROWS_A_NOMINEE))

    def _replicated(self, array: NDArray[Any]) -> tr.ShardedTensor:
        ex, workers = self._ex, len(self.spans)
        if workers == len(ex.workers):
            return ex.replicate(array)
        return ex.from_shards([ex.create_dn_tensor(array, on=at) for at in range(workers)], axis=None)

    def _tile(self, x: tr.ShardedTensor, first: int, step: int) -> tr.ShardedTensor:
        """The same run of rows from every shard that reaches it."""
        if step >= len(self.spans[0]):
            return x
        return self._ex.from_shards([shard[first : first + step] for shard in x.shards if len(shard) > first])

    def _own(self, worker: int) -> dict[str, tr.DenseTensor]:
        return {name: x.shards[worker] for name, x in self._tensors.items()}


@contextmanager
def withdrawing(tokens: Callable[[], list[tr.Token[Any]]]) -> Iterator[None]:
    """Leaves the executor no stray work, and no unseen failure to raise later, if the block fails."""
    try:
        yield
    except BaseException as cause:
        # After a death the other workers' shards are kept, and a cancelled op would poison them.
        for token in () if isinstance(cause, tr.WorkerLostError) else tokens():
            token.cancel()
        if isinstance(cause, Exception):  # Ctrl-C does not wait.
            for token in tokens():
                with suppress(tr.Error):
                    token.result()
        raise
