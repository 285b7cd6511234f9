"""Random programs on the public API, recorded so that `oracle` can run them again serially in NumPy."""

import random

import numpy as np
import scipy.sparse

import tensorrelay as tr
from tests.support.joint_moves import JointMoves
from tests.support.program_records import Entry, Gate, View, queue_of

BLEND = "lambda a, x, y: a * x - y if x > y else y + 1"
ACCUMULATE = """
void accumulate(const int *x, int *total, int n, int step) {
    for (int i = 0; i < n; i++) total[i] += x[i] + step;
}"""
ACCUMULATE_ON_GPU = """
__global__ void accumulate(const int *x, int *total, int n, int step) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) total[i] += x[i] + step;
}"""


def bump(x, y, fail):
    x += 1
    if fail:
        raise ArithmeticError("asked to fail")
    return int(y.sum())


class Program(JointMoves):
    """Every tensor is a square of int32, so that results are exact and an op applied twice shows."""

    def __init__(self, ex, seed, side, new_gate, *, faults, favourite=None):
        self.ex, self.side, self.faults = ex, side, faults
        self.random = random.Random(seed)
        self.entries, self.gates, self.tensors, self.shapes = [], [], {}, []
        self._new_gate, self._capturing = new_gate, False
        self._values = np.random.default_rng(seed)
        self._moves = [
            self.create,
            self.elementwise,
            self.elementwise,
            self.copy,
            self.copy,
            self.read,
            self.call,
        ]
        self._moves += [
            self.fill,
            self.matmul,
            self.topk,
            self.launch,
            self.express,
            self.reduce,
            self.collective,
            self.replay,
            self.destroy,
            self.join,
            self.open_gate,
        ]
        self._moves += [self.cancel, self.recover] if faults else []
        # Each program leans on one move, which reaches states that an even mix seldom does.
        self._moves += [getattr(self, favourite) if favourite else self.random.choice(self._moves)] * 12
        self._fewest = self.random.choice([1, 2, 6]) * (2 if favourite else 1)

    def step(self):
        (self.random.choice(self._moves) if len(self.tensors) >= self._fewest else self.create)()

    def finish(self):
        """Opens the remaining gates and reads every tensor."""
        for gate in self.gates:
            if not gate.is_open:
                gate.open()
        for buffer in list(self.tensors):
            self._read(self._whole(buffer), chance=0)
        self.tensors.clear()

    def create(self):
        shape, on = (self.side, self.side), self.random.randrange(len(self.ex.workers))
        host, (after, keywords) = self._host(shape), self._after()
        kind = self.random.choice(["host", "lent", "zeros", "ref"] + ["tensor"] * bool(self.tensors))
        source = self._whole(self._pick()) if kind == "tensor" else None
        if kind == "tensor":
            tensor = self.ex.create_dn_tensor(source.tensor, on=on, **keywords)
        elif kind == "zeros":
            host[:] = 0
            tensor = self.ex.create_dn_tensor(shape=shape, dtype="int32", on=on, **keywords)
        elif kind == "ref":
            after.append(self._gate(host))
            tensor = self.ex.create_dn_tensor(after[-1].ref, shape=shape, dtype="int32", on=on, **keywords)
        else:
            given = host.copy()
            tensor = self.ex.create_dn_tensor(given, on=on, copy=kind == "host", **keywords)
            if kind == "host":
                given[:] = -1
        self.tensors[self._declare(shape)] = tensor
        out = self._whole(len(self.shapes) - 1)
        values = source.of if source else lambda _: host
        self._assign(tensor.token, after, out, values, [source] if source else [])

    def elementwise(self):
        shape = self._shape()
        out = self._view(shape)
        worker = out.tensor.worker
        a, b = self._view(shape, worker), self._view(self.random.choice([shape, (1, shape[1])]), worker)
        name, function = self.random.choice([("add", np.add), ("max", np.maximum)])
        alpha, beta = self.random.choice([1, 3]), self.random.choice([0, 0, 1])
        after, keywords = self._after()
        first, second, old = a.of, b.of, out.of
        reads = [a, b, out] if beta else [a, b]
        for _ in range(self.random.choice([1, 1, 3])):
            token = self.ex.tensor_op(
                name, a.tensor, b.tensor, out.tensor, alpha_1=alpha, beta=beta, **keywords
            )
            self._assign(
                token, after, out, lambda m: function(alpha * first(m), second(m)) + beta * old(m), reads
            )

    def matmul(self):
        out = self._view((2, 3))
        a, b = self._view((2, 4), out.tensor.worker), self._view((4, 3), out.tensor.worker)
        after, keywords = self._after()
        token, lhs, rhs = self.ex.matmul(a.tensor, b.tensor, out.tensor, **keywords), a.of, b.of
        self._assign(token, after, out, lambda m: lhs(m) @ rhs(m), [a, b])

    def launch(self):
        """The kernel is removed at once: an op that was submitted keeps the one that it was given."""
        number, (after, keywords) = self.random.randint(1, 3), self._after()
        if self.random.random() < 0.6:
            shape = self._shape()
            out = self._view(shape)
            a, b = self._view(shape, out.tensor.worker), self._view((1, shape[1]), out.tensor.worker)
            target, source, args = tr.KernelTarget.GENERIC, BLEND, (number, a.tensor, b.tensor, out.tensor)
            x, y = a.of, b.of

            def values(m):
                return np.where(x(m) > y(m), number * x(m) - y(m), y(m) + 1)
        else:
            out = b = self._whole(self._pick())
            a = self._whole(self._pick(out.tensor.worker))
            target, source, args = tr.KernelTarget.CPU, ACCUMULATE, (a.tensor, b.tensor, self.side**2, number)
            if self.ex.workers[0].device == "cuda":
                target, source = tr.KernelTarget.GPU, ACCUMULATE_ON_GPU
                keywords |= {"grid": 1, "block": 32}
            x, y = a.of, b.of

            def values(m):
                return y(m) + x(m) + number

        kernel = self.ex.kernels.register("move", 1, tr.KernelPrecision.I32, target, 2, [], source)
        token = self.ex.launch(kernel, *args, writes=[out.tensor], **keywords)
        self.ex.kernels.remove(kernel)
        self._assign(token, after, out, values, [a, b])

    def express(self):
        shape, first = self._shape(), self.ex._stream.table.last_id + 1
        out = self._view(shape)
        a, b = self._view(shape, out.tensor.worker), self._view((1, shape[1]), out.tensor.worker)
        x, y, old = a.of, b.of, out.of
        if self.random.random() < 0.5:
            out.tensor[...] = (a.tensor - b.tensor) * 3
            self._assign(out.tensor.token, [], out, lambda m: (x(m) - y(m)) * 3, [a, b])
        else:
            out.tensor += a.tensor
            self._assign(out.tensor.token, [], out, lambda m: old(m) + x(m), [a, out])
        self.entries[-1].intermediates = range(first, out.tensor.token._id)

    def reduce(self):
        a, first = self._view((2, 4)), self.ex._stream.table.last_id + 1
        b = self._view((2, 4), a.tensor.worker)
        total, buffer, x, y = tr.max(a.tensor ^ b.tensor, axis=1), self._declare((2,)), a.of, b.of
        out = View(buffer, total, lambda m: m[buffer], whole=True)
        self._assign(total.token, [], out, lambda m: (x(m) ^ y(m)).max(axis=1), [a, b])
        self.entries[-1].intermediates = range(first, total.token._id)
        self._read(out)

    def topk(self):
        x, (after, keywords) = self._view((2, 4)), self._after()
        values, _ = self.ex.topk(x.tensor, 2, **keywords)
        buffer, of = self._declare((2, 2)), x.of
        out = View(buffer, values, lambda m: m[buffer], whole=True)
        self._assign(values.token, after, out, lambda m: np.sort(of(m))[:, :1:-1], [x])
        self._read(out)

    def spmv(self):
        """Only ever a favourite. The matrix is dropped at once, and so lives only as long as its op."""
        rows, columns, count = (self.random.randint(1, self.side) for _ in range(3))
        y, first = self._view((1, rows)), self.ex._stream.table.last_id + 1
        x, (after, keywords) = self._view((1, columns), y.tensor.worker), self._after()
        places = [self._values.integers(extent, size=count) for extent in (rows, columns)]
        host = scipy.sparse.coo_array((self._host(count), places), shape=(rows, columns))
        beta, flip = self.random.choice([0, 1]), self.random.random() < 0.3
        a = self.ex.create_sp_mat(host.T if flip else host, y.tensor.worker)
        token = self.ex.spmv(a, x.tensor[0], y.tensor[0], alpha=3, beta=beta, transpose_a=flip, **keywords)
        source, old = x.of, y.of
        self._assign(token, after, y, lambda m: (3 * host) @ source(m)[0] + beta * old(m), [x, *[y] * beta])
        self.entries[-1].intermediates = range(first, token._id)
        self.entries[-1].queues |= {queue_of(each) for each in a._stored}

    def copy(self):
        shape, (after, keywords) = self._shape(), self._after()
        dst = self._view(shape)
        if self.random.random() < 0.25 and not self._capturing:  # There it is an op of its own.
            host = self._host(shape)
            self._assign(self.ex.memcpy(dst.tensor, host, **keywords), after, dst, lambda _: host, [])
        else:
            src = self._view(shape)
            self._assign(self.ex.memcpy(dst.tensor, src.tensor, **keywords), after, dst, src.of, [src])

    def fill(self):
        dst, value, (after, keywords) = self._view(self._shape()), self.random.randrange(9), self._after()
        self._assign(self.ex.memset(dst.tensor, value, **keywords), after, dst, lambda _: value, [])

    def call(self):
        x, (after, keywords) = self._view(self._shape()), self._after()
        y = self._view((1, 2), x.tensor.worker)
        fail = self.faults and self.random.random() < 0.4
        token, first, second = (
            self.ex.call(bump, x.tensor, y.tensor, fail, writes=[x.tensor], **keywords),
            x.of,
            y.of,
        )
        entry = self._record(token, lambda m: bump(first(m), second(m), False), after, [x, y], [x])
        entry.returns, entry.raises, entry.lent = True, fail, {x.buffer, y.buffer}

    def read(self):
        self._read(self._view(self._shape()))

    def destroy(self):
        view = self._whole(self._pick())
        del self.tensors[view.buffer]
        if self.random.random() < 0.5:
            after, keywords = self._after()
            self._record(
                self.ex.destroy_dn_tensor(view.tensor, **keywords), lambda _: None, after, [], [view]
            )

    def recover(self):
        view, (after, keywords) = self._whole(self._pick()), self._after()
        self._assign(self.ex.recover(view.tensor, **keywords), after, view, view.of, [])

    def join(self):
        after, keywords = self._after(chance=1)
        self._record(self.ex.wait(*keywords["after"]), lambda _: None, after, [], [])

    def cancel(self):
        entry = self.random.choice(self.entries[-6:])
        entry.cancelled |= entry.token.cancel()

    def open_gate(self):
        if closed := [gate for gate in self.gates if not gate.is_open]:
            self.random.choice(closed).open()

    def _read(self, view, chance=0.1):
        (after, keywords), of = self._after(chance), view.of
        self._record(
            self.ex.read(view.tensor, **keywords), lambda m: of(m).copy(), after, [view], []
        ).returns = True

    def _assign(self, token, after, out, values, reads):
        of = out.of

        def effect(model):
            of(model)[...] = np.array(values(model))

        entry = self._record(token, effect, after, reads, [out])
        entry.covers = {out.buffer} - entry.reads if out.whole else set()
        entry.is_rank = token._whole is not None
        if token._is_collective:  # A small copy between workers.
            entry.parts = {out.buffer: token._on(out.tensor.worker)}

    def _record(self, token, effect, after, reads, writes):
        with self.ex._stream.lock:
            self.ex._stream.replayer.send()  # The oracle needs the token's id and its queue.
        entry = Entry(token, effect, after, {view.buffer for view in reads}, {view.buffer for view in writes})
        entry.queues = {token._queue, *(queue_of(view.tensor) for view in (*reads, *writes))} - {None}
        self.entries.append(entry)
        return entry

    def _after(self, chance=0.3):
        after = []
        while len(after) < 3 and not self._capturing and self.random.random() < chance:
            recent = self.entries[-8:]
            after.append(
                self.random.choice(recent) if recent and self.random.random() < 0.7 else self._gate()
            )
        return after, {"after": tuple(item.ref if isinstance(item, Gate) else item.token for item in after)}

    def _gate(self, value=None):
        self.gates.append(Gate(*self._new_gate(), self.faults and self.random.random() < 0.15, value))
        return self.gates[-1]

    def _declare(self, shape):
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _host(self, shape):
        return self._values.integers(-50, 50, shape, dtype=np.int32)

    def _shape(self):
        if self.random.random() < 0.5:
            return self.side, self.side
        # A capture leaves out a copy of nothing.
        return self.random.randint(self._capturing, self.side), self.random.randint(1, self.side)

    def _pick(self, worker=None):
        return self.random.choice(
            [key for key, tensor in self.tensors.items() if worker in (None, tensor.worker)]
        )

    def _whole(self, buffer):
        return View(buffer, self.tensors[buffer], lambda model: model[buffer], whole=True)

    def _view(self, shape, worker=None):
        buffer = self._pick(worker)
        starts = [self.random.randint(0, self.side - extent) for extent in shape]
        window = tuple(slice(start, start + extent) for start, extent in zip(starts, shape, strict=True))
        turned, step = self.random.random() < 0.2, self.random.choice([1, 1, 1, -1])

        def cut(square):
            return (square.T if turned else square)[::step][window]

        return View(
            buffer, cut(self.tensors[buffer]), lambda m: cut(m[buffer]), shape == (self.side, self.side)
        )
