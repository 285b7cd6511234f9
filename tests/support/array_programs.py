"""Random array code, run on tensors in any placement and on NumPy's arrays side by side."""

import random

import numpy as np

import tensorrelay as tr
from tensorrelay._ops import gathers
from tensorrelay._passes.reshard import builder, tiles


def small_limits(chance):
    """Tiles, rounds and rings start at tensors of a few elements."""
    tile = chance.choice([16, 64, 1 << 20])
    return {
        tiles: {"LEAST_TILE_BYTES": tile},
        gathers: {"MOST_ROUND_BYTES": chance.choice([tile, 1 << 20])},
        builder: {"SMALL_BYTES": chance.choice([0, 1 << 20])},
    }


def unevenly(ex, host, axis, chance):
    """At random bounds, empty shards included, on the workers in a random order."""
    workers = chance.sample(range(len(ex.workers)), len(ex.workers))
    cuts = sorted(chance.randint(0, host.shape[axis]) for _ in workers[1:])
    parts = zip(np.split(host, cuts, axis), workers, strict=True)
    return ex.from_shards([ex.create_dn_tensor(part, on=at) for part, at in parts], axis)


class ArrayProgram:
    """A value is a tensor and its NumPy twin. Views are kept too, so a write must reach what shares it."""

    def __init__(self, ex, seed):
        self.ex, self.random, self.rng = ex, random.Random(seed), np.random.default_rng(seed)
        self.home = self.random.randrange(len(ex.workers))
        self.values, self.log = [], []

    def step(self):
        move = self.random.choice([getattr(self, name) for name in dir(self) if name.startswith("do_")])
        self.log.append(move.__name__)
        if (made := move()) is not None:
            tensor, expected = made
            assert tensor.shape == np.shape(expected), self.log
            self.values.append((tensor, np.array(expected, order="C")))
        if len(self.values) > 6:
            self.check(self.values.pop(self.random.randrange(len(self.values))))

    def check(self, value):
        np.testing.assert_array_equal(np.asarray(value[0]), value[1], str(self.log), strict=True)

    # Operands

    def placed(self, host):
        way = self.random.choice(["dense", "replicated", *["even", "even", "uneven"] * bool(host.ndim)])
        if way == "dense":
            return self.ex.create_dn_tensor(host, on=self.home)
        if way == "replicated":
            return self.ex.replicate(host)
        axis = self.random.randrange(host.ndim)
        return self.ex.shard(host, axis) if way == "even" else unevenly(self.ex, host, axis, self.random)

    def shape(self, rank=None):
        rank = self.random.choice([1, 2, 2, 2, 3]) if rank is None else rank
        return tuple(self.random.choice([0, *[1, 2, 3, 5, 7] * 6]) for _ in range(rank))

    def operand(self, shape=None, least_rank=1):
        """A view of a value where one is large enough, and else of a new one."""
        if shape is None:
            kept = [twin.shape for _, twin in self.values if twin.ndim >= least_rank]
            is_new = not kept or self.random.random() < 0.3
            shape = self.shape(max(len(self.shape()), least_rank)) if is_new else self.random.choice(kept)
        for tensor, twin in self.random.sample(self.values, len(self.values)):
            order = self.random.sample(range(twin.ndim), twin.ndim)
            if twin.ndim and (key := self._window(twin.transpose(order).shape, shape)):
                return tr.permute_dims(tensor, order)[key], twin.transpose(order)[key]
        host = self.rng.integers(
            -9, 9, [extent + self.random.choice([0, 0, 1, 2]) for extent in shape or [2]]
        )
        self.values.append((self.placed(host), host))
        key = self._window(host.shape, shape)
        return self.values[-1][0][key], host[key]

    def _window(self, have, want):
        spare = len(have) - len(want)
        if spare < 0 or not all(have[:spare]) or any(a < b for a, b in zip(have[spare:], want, strict=True)):
            return None
        key = [self.random.randrange(-extent, extent) for extent in have[:spare]]
        for extent, length in zip(have[spare:], want, strict=True):
            step = self.random.choice([1, 1, 1, 1, 2]) if 2 * length <= extent else 1
            picked = range(
                start := self.random.randint(0, extent - step * length), start + step * length, step
            )
            if length and self.random.random() < 0.2:
                key.append(slice(picked[-1], start - 1 if start else None, -step))
            else:
                key.append(slice(picked.start, picked.stop, step))
        return (*key, ...)

    def broadcastable(self, shape):
        kept = shape[self.random.choice([0, 0, self.random.randint(0, len(shape))]) :]
        tensor, twin = self.operand(tuple(1 if self.random.random() < 0.1 else extent for extent in kept))
        return (twin.copy() if self.random.random() < 0.1 else tensor), twin

    def indices(self, size, shape):
        host = self.rng.integers(-size, size, shape)
        if len(shape) == 1 and self.random.random() < 0.3:
            host = np.sort(host % size)
        return (host if self.random.random() < 0.5 else self.placed(host)), host

    def key(self, shape):
        """With one integer array or two, or None if the axes have nothing to pick."""
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(len(shape), 2)))
        if not all(shape[axis] for axis in axes):
            return None
        picks = self.shape(self.random.choice([1, 1, 2]))
        pairs = [
            self.indices(size, picks) if at in axes else (slice(None),) * 2 for at, size in enumerate(shape)
        ]
        return tuple(zip(*pairs, strict=True))

    def axis(self, twin):
        return self.random.randrange(twin.ndim)

    # Moves. Those that give a tensor and its expected values make a new value.

    def do_arithmetic(self):
        a, x = self.operand()
        (b, y), (c, z) = self.broadcastable(x.shape), self.broadcastable(x.shape)
        return (a * b - c) % 19 - 9, (x * y - z) % 19 - 9

    def do_update(self):
        a, x = self.operand()
        b, y = self.broadcastable(x.shape)
        a -= b
        x -= y

    def do_assign(self):
        a, x = self.operand()
        b, y = self.broadcastable(x.shape)
        if self.random.random() < 0.5:
            c, z = self.operand(x.shape)
            b, y = c ^ b, z ^ y
        a[...], x[...] = b, y.copy()

    def do_stencil(self):
        a, x = self.operand()
        for each in a, x:
            each[1:-1] = (each[2:] + each[:-2] - each[1:-1]) % 7

    def do_view(self):
        self.values.append(self.operand())

    def do_reshape(self):
        (a, x), shape = self.operand(), []
        for _ in range(self.random.randint(0, 2)):
            left = x.size // int(np.prod(shape))
            shape.append(self.random.choice([n for n in range(1, max(left, 1) + 1) if left % n == 0]))
        shape.insert(self.random.randint(0, len(shape)), x.size // int(np.prod(shape)))
        twin = x.reshape(shape)
        self.values.append((tr.reshape(a, shape), twin if np.shares_memory(x, twin) else twin.copy()))

    def do_matmul(self):
        rows, inner, columns = self.shape(3)
        batch = self.shape(1) * (self.random.random() < 0.2)
        a, x = self.operand(self.random.choice([(inner,), (*batch, rows, inner), (*batch, rows, inner)]))
        b, y = self.operand(self.random.choice([(inner,), (inner, columns), (*batch, inner, columns)]))
        product = self.random.choice([lambda: a @ b] * 4 + [lambda: a @ y.copy(), lambda: x.copy() @ b])
        return product() % 11, (x @ y) % 11

    def do_matmul_into(self):
        pairs = [self.operand(shape) for shape in [self.shape(1) * 2] * 3]
        (a, x), (b, y), (c, z) = *pairs[:2], self.random.choice(pairs)
        self.ex.matmul(a, b, c, beta=(beta := self.random.randint(0, 1)))
        z[...] = (x @ y + beta * z) % 11
        c %= 11

    def do_reduce(self):
        a, x = self.operand()
        b, y = self.broadcastable(x.shape)
        op = self.random.choice(["sum", "max", "argmin"] if x.size else ["sum"])
        axis = self.random.choice([None, self.axis(x)])
        return getattr(tr, op)(a + b, axis), getattr(np, op)(x + y, axis)

    def do_gather(self):
        a, x = self.operand()
        keys = self.key(x.shape)
        return keys and (a[keys[0]], x[keys[1]])

    def do_scatter(self):
        a, x = self.operand()
        if keys := self.key(x.shape):
            b, y = self.broadcastable(x[keys[1]].shape)
            a[keys[0]], x[keys[1]] = b, y.copy()

    def do_scatter_add(self):
        a, x = self.operand()
        if x.shape[0]:
            at, host = self.indices(x.shape[0], self.shape(1))
            b, y = self.broadcastable(x[host].shape)
            tr.scatter_add(a, at, b)
            np.add.at(x, host, y.copy())

    def do_mask(self):
        a, x = self.operand()
        if self.random.random() < 0.5:
            mask = self.rng.random(x.shape[: self.random.randint(1, x.ndim)]) < 0.5
            return a[mask], x[mask]
        b, y = self.operand(x.shape)
        a[b > 0], x[y > 0] = 3, 3
        return None

    def do_order(self):
        a, x = self.operand()
        axis, op = self.axis(x), self.random.choice(["sort", "argsort"])
        return getattr(tr, op)(a, axis), getattr(np, op)(x, axis, stable=True)

    def do_topk(self):
        a, x = self.operand()
        k = self.random.randint(0, x.shape[axis := self.axis(x)])
        return self.ex.topk(a, k, axis=axis)[1], np.argsort(-x, axis, stable=True).take(range(k), axis)

    def do_take_along(self):
        a, x = self.operand()
        if not x.shape[axis := self.axis(x)]:
            return None
        at, host = self.indices(x.shape[axis], (*x.shape[:axis], *self.shape(1), *x.shape[axis + 1 :]))
        return tr.take_along_axis(a, at, axis), np.take_along_axis(x, host, axis)

    def do_scan(self):
        a, x = self.operand()
        options = {"axis": self.axis(x), "include_initial": self.random.random() < 0.3}
        return tr.cumulative_sum(a, **options), np.cumulative_sum(x, **options)

    def do_concat(self):
        a, x = self.operand()
        axis = self.axis(x)
        b, y = self.operand((*x.shape[:axis], *self.shape(1), *x.shape[axis + 1 :]))
        return (tr.concat([a, b], axis), np.concat([x, y], axis)) if x.size < 200 else None

    def do_roll(self):
        (a, x), shift = self.operand(), self.random.randint(-9, 9)
        axis = self.random.choice([None, self.axis(x)])
        return tr.roll(a, shift, axis).copy(), np.roll(x, shift, axis)

    def do_count(self):
        (a, x), (b, y) = (self.operand(shape) for shape in [self.shape(1)] * 2)
        return tr.bincount(a % 4, b, 4).astype("int64"), np.bincount(x % 4, y, 4).astype("int64")

    def do_tensor_op(self):
        a, x = self.operand()
        (b, y), (c, z) = self.operand(x.shape), self.operand(x.shape[1:])
        self.ex.tensor_op("max", b, c, a, beta=(beta := self.random.randint(0, 1)))
        x[...] = np.maximum(y, z) + beta * x

    def do_replay(self):
        a, x = self.operand()
        b, y = self.operand(x.shape)
        with self.ex.capture() as graph:
            a[...] = (tr.roll(a, 1, 0) + b) % 5 + a.sum() % 3
        graph.replay(times := self.random.randint(1, 3))
        for _ in range(times):
            x[...] = (np.roll(x, 1, 0) + y) % 5 + x.sum() % 3
