"""Random loops, as source text that runs on NumPy's arrays and on tensors alike."""

import random
from functools import partial

import numpy as np

ROWS, COLUMNS = 80, 4

# Integers wrap and never settle, so that one stale or misplaced element shows in the end.
STATEMENTS = [
    "{a} = {b} * 3 + {c}",
    "{a} += {b} * i",
    "{a} ^= {b} >> 3",
    "{a}, {b} = {b}, {a}",
    "{a} = {b}.copy()",
    "{a}[1:-1] = {b}[2:] + {b}[:-2] * 5",
    "{a}[1:-1, 1:-1] = {a}[2:, 1:-1] - {a}[:-2, 2:]",
    "{a}[:, -1] = {a}[:, 0]",
    "{a}[0] = {b}[-1]",
    "{a}[-1, :] = i",
    "{a}[i % ROWS] = {b}[(i * 7) % ROWS] + 1",
    "{a}[i % ROWS] += {a}[(i - 1) % ROWS] * 3",
    "{a}[i % ROWS] = {a}[i * i % ROWS][::-1] * 3",
    "{a} -= {a}[i % ROWS]",
    "{a}[i % 70 : i % 70 + 3] = {a}[i % 70 + 1 : i % 70 + 4] + {b}[i % 60, 2]",
    "{a}[i % ROWS, 1] = {b}[i % ROWS] @ v",
    "{a}[i % ROWS, :2] = 9",
    "v = v + {a}[i % ROWS].sum()",
    "v += {a}.sum(axis=0)",
    "v = {a}.T @ ({b} @ v) + 1",
    "{a} = {a} + v",
    "{a} = {a} * 5 + {b}.max()",
    "t = {a} + 1; t *= {b}; u = t - i; t += 7; {c} = t ^ u",
    "kept.append({a} - i); del kept[:-3]",
    "{a} = {a} + {b}[: i % 5 + 1].sum(axis=0)",
    "if i % 10 == 0: {a} = {a} * 7 + 1",
    "for j in range(3): {a} = {a} * 3 + j",
    "for part in shards({a}): part *= 3",
    "held = shards({a})",
    "for part in held: part += i",
    "t = {a} + 1; [part.__imul__(5) for part in shards({a})]; {b} += t",
    "if i % 30 == 0: {a} = rejoined({a}); shards({b})",
    "if int({a}[i % ROWS, 0]) % 2: v = v + 1",
]


def source(seed, iterations=100):
    chance = random.Random(seed)
    lines = [
        chance.choice(STATEMENTS).format(**dict(zip("abc", chance.choices("xyz", k=3), strict=True)))
        for _ in range(chance.randint(1, 7))
    ]
    return "\n    ".join([f"for i in range({iterations}):", *lines, "pause()"])


def rejoined(split, x):
    """A copy whose shards are buffers of their own."""
    if not hasattr(x, "shards"):
        return x.copy()
    return split.__self__.from_shards([part.copy() for part in x.shards], x.axis)


def run(text, split, whole, pause=lambda: None):
    """`split` and `whole` make a matrix and a vector from NumPy's. Gives all that the loop leaves."""
    values = np.random.default_rng(0).integers(1 << 40, size=(4, ROWS, COLUMNS))
    names = {"ROWS": ROWS, "kept": [], "held": [], "pause": pause, "v": whole(values[3, 0])}
    names |= {"shards": lambda x: getattr(x, "shards", [x]), "rejoined": partial(rejoined, split)}
    names |= {name: split(each) for name, each in zip("xyz", values, strict=False)}
    with np.errstate(over="ignore"):
        exec(text, names)
    left = [*(names[name] for name in "xyzv"), *names["kept"]]
    names.clear()
    return left
