"""Loops as people write them for NumPy. `xp` is NumPy or Tensorrelay, and nothing else differs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

PRESSURE_SWEEPS = 50
_DENSITY, _VISCOSITY = 1.0, 0.1

LAYERS, HEADS, WIDTH, VOCABULARY, POSITIONS = 6, 12, 768, 50257, 1024
"""Those of distilgpt2."""


def cavity(u: Any, v: Any, p: Any, b: Any, steps: int) -> Any:
    """Navier-Stokes in a square whose lid moves, by finite differences. It changes its arguments."""
    dx = dy = 2 / (len(u) - 1)
    dt, rho, nu = dx * dx, _DENSITY, _VISCOSITY
    for _ in range(steps):
        un, vn = u.copy(), v.copy()
        du_dx, du_dy = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * dx), (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * dy)
        dv_dx, dv_dy = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * dx), (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * dy)
        b[1:-1, 1:-1] = rho * ((du_dx + dv_dy) / dt - du_dx**2 - 2 * du_dy * dv_dx - dv_dy**2)
        for _ in range(PRESSURE_SWEEPS):
            pn = p.copy()
            p[1:-1, 1:-1] = (
                (pn[1:-1, 2:] + pn[1:-1, :-2]) * dy**2 + (pn[2:, 1:-1] + pn[:-2, 1:-1]) * dx**2
            ) / (2 * (dx**2 + dy**2)) - dx**2 * dy**2 / (2 * (dx**2 + dy**2)) * b[1:-1, 1:-1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
        for new, old, push in (
            (u, un, (p[1:-1, 2:] - p[1:-1, :-2]) / dx),
            (v, vn, (p[2:, 1:-1] - p[:-2, 1:-1]) / dy),
        ):
            new[1:-1, 1:-1] = (
                old[1:-1, 1:-1]
                - un[1:-1, 1:-1] * dt / dx * (old[1:-1, 1:-1] - old[1:-1, :-2])
                - vn[1:-1, 1:-1] * dt / dy * (old[1:-1, 1:-1] - old[:-2, 1:-1])
                - dt / (2 * rho) * push
                + nu * dt / dx**2 * (old[1:-1, 2:] - 2 * old[1:-1, 1:-1] + old[1:-1, :-2])
                + nu * dt / dy**2 * (old[2:, 1:-1] - 2 * old[1:-1, 1:-1] + old[:-2, 1:-1])
            )
            new[0, :] = 0
            new[:, 0] = 0
            new[:, -1] = 0
        u[-1, :] = 1
        v[-1, :] = 0
    return u


def conjugate_gradients(a: Any, b: Any, tolerance: float) -> tuple[Any, int]:
    """Also gives the number of steps, each of which tests the residual on the host."""
    x, r, p, steps = b * 0, b.copy(), b.copy(), 0
    squares = r @ r
    while math.sqrt(float(squares)) >= tolerance:
        q = a @ p
        alpha = squares / (p @ q)
        x += alpha * p
        r -= alpha * q
        squares, before = r @ r, squares
        p = r + squares / before * p
        steps += 1
    return x, steps


def regression(xp: Any, x: Any, y: Any, w: Any, steps: int) -> Any:
    """The tutorial's."""
    for _ in range(steps):
        p = 1 / (1 + xp.exp(-(x @ w)))
        w -= 2 * (x.T @ (p - y)) / len(x)
    return w


def transformer_weights(layers: int) -> dict[str, NDArray[np.float32]]:
    """Random, under the names and in the shapes of GPT-2's."""
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    parts = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in parts.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * WIDTH, columns * WIDTH)
            shapes[f"h.{layer}.{name}.bias"] = (columns * WIDTH,)
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(shape, np.float32) * 0.05 for name, shape in shapes.items()}
    for name in ("ln_f", *(f"h.{layer}.ln_{at}" for layer in range(layers) for at in (1, 2))):
        weights[f"{name}.weight"], weights[f"{name}.bias"] = (
            np.ones(WIDTH, np.float32),
            np.zeros(WIDTH, np.float32),
        )
    return weights


def decode(
    xp: Any, weights: Mapping[str, Any], caches: list[tuple[Any, Any]], tokens: list[int], count: int
) -> None:
    """Greedily adds to `tokens`. The caches, of (heads, positions, size), hold all but the last."""

    def normalised(x: Any, name: str) -> Any:
        centred = x - x.mean()
        return (
            centred / xp.sqrt((centred * centred).mean() + 1e-5) * weights[f"{name}.weight"]
            + weights[f"{name}.bias"]
        )

    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    for _ in range(count):
        position = len(tokens) - 1
        x = weights["wte.weight"][tokens[-1]] + weights["wpe.weight"][position]
        for layer, (keys, values) in enumerate(caches):
            q, k, v = linear(normalised(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn").reshape(3, HEADS, -1)
            keys[:, position], values[:, position] = k, v
            scores = q[:, None] @ keys[:, : position + 1].mT / math.sqrt(WIDTH / HEADS)
            shares = xp.exp(scores - scores.max(axis=-1, keepdims=True))
            mixed = shares / shares.sum(axis=-1, keepdims=True) @ values[:, : position + 1]
            x = x + linear(mixed.reshape(WIDTH), f"h.{layer}.attn.c_proj")
            h = linear(normalised(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            h = 0.5 * h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
            x = x + linear(h, f"h.{layer}.mlp.c_proj")
        tokens.append(int((weights["wte.weight"] @ normalised(x, "ln_f")).argmax()))
