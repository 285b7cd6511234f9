"""The moves of a random program that involve several workers at once."""

import numpy as np

from tests.support.program_records import Entry, View


def _own_token(tensor):
    """That of its worker's rank."""
    return tensor.token._on(tensor.worker)


class JointMoves:
    def collective(self):
        workers = sorted({tensor.worker for tensor in self.tensors.values()})
        workers = self.random.sample(workers, self.random.choice([len(workers), *range(1, len(workers) + 1)]))
        (after, keywords), before = self._after(), self.ex._stream.table.last_id
        pattern = self.random.choice([self._all_reduce, self._broadcast, self._piecewise, self._all_to_all])
        token, outputs, values, reads = pattern(workers, keywords)
        places = [view.of for view in outputs]

        def effect(model):
            for of, value in zip(places, [np.array(each) for each in values(model)], strict=True):
                of(model)[...] = value

        entry = self._record(token, effect, after, reads, outputs)
        entry.covers = {view.buffer for view in outputs if view.whole} - entry.reads
        entry.parts = {view.buffer: _own_token(view.tensor) for view in outputs}
        entry.queues |= {part._queue for part in entry.parts.values()} - {None}
        assert self._capturing or all(part._id > before for part in entry.parts.values())

    def replay(self):
        outer, self.entries, self._capturing = self.entries, [], True
        moves = [self.elementwise, self.copy, self.copy, self.fill, self.express, self.collective]
        with self.ex.capture() as graph:
            for move in self.random.choices(moves, k=self.random.randint(1, 4)):
                move()
        captured, self.entries, self._capturing = self.entries, outer, False
        for _ in range(self.random.randint(1, 2)):
            self._replay(graph, captured, self.random.choice([1, 3, 9]))

    def _replay(self, graph, captured, times):
        def effect(model, iterations=times):
            for each in captured * iterations:
                each.effect(model)
            return iterations

        after, keywords = self._after()
        entry = Entry(graph.replay(times, **keywords), effect, after, replays=captured)
        for each in captured:
            entry.reads |= each.reads - entry.covers
            entry.writes |= each.writes
            entry.covers |= each.covers - entry.reads
            entry.queues |= each.queues
        entry.parts = {buffer: _own_token(self.tensors[buffer]) for buffer in entry.writes}
        entry.queues |= {part._queue for part in entry.parts.values()}
        self.entries.append(entry)

    def _all_reduce(self, workers, keywords):
        shape, (op, function) = self._shape(), self.random.choice([("sum", np.add), ("max", np.maximum)])
        views = [self._view(shape, worker) for worker in workers]
        token = self.ex.all_reduce([view.tensor for view in views], op, **keywords)
        parts = [view.of for view in views]
        return token, views, lambda m: [function.reduce([of(m) for of in parts])] * len(parts), views

    def _broadcast(self, workers, keywords):
        shape, root = self._shape(), self.random.randrange(len(workers))
        views = [self._view(shape, worker) for worker in workers]
        token = self.ex.broadcast([view.tensor for view in views], root, **keywords)
        source = views.pop(root)
        of = source.of
        return token, views, lambda m: [of(m)] * (len(workers) - 1), [source]

    def _piecewise(self, workers, keywords):
        shape, axis = self._shape(), self.random.randrange(2)
        cuts = sorted(self.random.randint(0, shape[axis]) for _ in workers[1:])
        wholes = [self._view(shape, worker) for worker in workers]
        shapes = [piece.shape for piece in np.split(np.empty(shape), cuts, axis)]
        pieces = [self._view(*pair) for pair in zip(shapes, workers, strict=True)]
        large, small = [view.tensor for view in wholes], [view.tensor for view in pieces]
        if self.random.random() < 0.5:
            token, parts = self.ex.all_gather(large, small, axis, **keywords), [view.of for view in pieces]
            return (
                token,
                wholes,
                lambda m: [np.concatenate([of(m) for of in parts], axis)] * len(parts),
                pieces,
            )
        token = self.ex.reduce_scatter(small, large, "sum", axis, **keywords)
        parts = [view.of for view in wholes]
        return token, pieces, lambda m: np.split(sum(of(m) for of in parts), cuts, axis), wholes

    def _all_to_all(self, workers, keywords):
        widths = [[self.random.randint(1, self.side) for _ in workers] for _ in workers]
        srcs = [
            [self._view((1, width), worker) for width in row]
            for worker, row in zip(workers, widths, strict=True)
        ]
        dsts = []
        for j, buffer in enumerate(map(self._pick, workers)):
            windows = [np.s_[i : i + 1, : row[j]] for i, row in enumerate(widths)]
            dsts.append(
                [
                    View(buffer, self.tensors[buffer][key], lambda m, at=buffer, key=key: m[at][key], False)
                    for key in windows
                ]
            )
        outputs, inputs = ([[view.tensor for view in row] for row in rows] for rows in (dsts, srcs))
        token, sources = (
            self.ex.all_to_all(outputs, inputs, **keywords),
            [row[j] for j in range(len(workers)) for row in srcs],
        )
        parts = [view.of for view in sources]
        return token, [view for row in dsts for view in row], lambda m: [of(m) for of in parts], sources
