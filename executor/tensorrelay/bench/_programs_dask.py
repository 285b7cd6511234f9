"""The examples in Dask Array, on its threaded scheduler, which is its fastest on one machine.

Its functions differ from NumPy's in what chunks they take, so the import alone cannot be swapped.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

_CHUNK_BYTES = 8 << 20


def _dask() -> Any:
    return importlib.import_module("dask.array")


def _by_rows(x: Any, row_bytes: int = 0) -> Any:
    rows = max(_CHUNK_BYTES // (row_bytes or x[0].nbytes), 1)
    return _dask().from_array(x, (rows, *x.shape[1:]), name=False)


def _computed(*arrays: Any) -> Any:
    with threadpool_limits(1):  # Dask's threads take the cores.
        return _dask().compute(*arrays)


def spectral(vorticity: Any, steps: int = 2, viscosity: float = 1e-3) -> Any:
    da, side = _dask(), len(vorticity)
    dt, rows, columns = 0.2 / side, (max(side // 8, 1), -1), (-1, max(side // 16, 1) + 1)

    def forward(x: Any) -> Any:
        return da.fft.fft(da.fft.rfft(x, axis=1).rechunk(columns), axis=0)

    def back(x: Any) -> Any:
        return da.fft.irfft(da.fft.ifft(x, axis=0).rechunk(rows), axis=1)

    kx = np.fft.fftfreq(side, 1 / side)[:, None]
    ky = da.from_array(np.fft.rfftfreq(side, 1 / side), columns[1])
    k2 = kx**2 + ky**2
    inverse = 1 / da.where(k2 == 0, 1, k2)
    damping = da.exp(-viscosity * k2 * dt) * (k2 < (side / 3) ** 2)
    w = forward(da.from_array(vorticity, rows, name=False))
    for _ in range(steps):
        u, v = back(1j * ky * inverse * w), back(-1j * kx * inverse * w)
        w = damping * (w - dt * forward(u * back(1j * kx * w) + v * back(1j * ky * w)))
    result = back(w)
    return _computed((result**2).mean() / 2, abs(result).max())


def randomized_svd(host: Any, rank: int = 10, spare: int = 10, passes: int = 2) -> Any:
    da, a = _dask(), _by_rows(host)
    a = a - a.mean(axis=0)
    q, _ = da.linalg.qr(a @ np.random.default_rng(1).standard_normal((a.shape[1], rank + spare)))
    for _ in range(passes):
        q, _ = da.linalg.qr(a @ (a.T @ q))
    small, norm = _computed(q.T @ a, da.linalg.norm(a))
    return np.linalg.svd(small, compute_uv=False)[:rank] / norm


def cleaning(host: Any, host_sites: Any) -> Any:
    da, table = _dask(), _by_rows(host)
    sites = da.from_array(host_sites, table.chunks[0], name=False)
    is_usable = da.isnan(table).sum(axis=1) < 2
    table, sites = (each[is_usable].persist().compute_chunk_sizes() for each in (table, sites))
    table = da.where(da.isnan(table), da.nanmedian(table.rechunk((-1, 1)), axis=0).rechunk(-1), table)
    bounds = (
        table.rechunk((-1, 1))
        .map_blocks(np.percentile, [1, 99], axis=0, chunks=(2, 1), dtype=float)
        .rechunk(-1)
    )
    table = da.clip(table, bounds[0], bounds[1])
    table = ((table - table.mean(axis=0)) / table.std(axis=0)).persist()
    first = table[:, 0]
    counts, (names, sizes), sums, correlations = _computed(
        da.histogram(first, 20, (first.min(), first.max()))[0],
        da.unique(sites, return_counts=True),
        da.bincount(sites, first),
        da.corrcoef(table, rowvar=False),
    )
    return np.concatenate([counts / len(table), sums[names] / sizes, correlations[0]])


def nbody(position: Any, velocity: Any, mass: Any, steps: int = 3, dt: float = 0.01) -> Any:
    for _ in range(steps):
        position = position + dt / 2 * velocity
        own = _by_rows(position, 4 * mass.nbytes)
        dx, dy, dz = (position[:, axis] - own[:, axis, None] for axis in range(3))
        inverse_cube = (dx**2 + dy**2 + dz**2 + 0.1**2) ** -1.5
        velocity = velocity + dt * np.stack(_computed(*((d * inverse_cube) @ mass for d in (dx, dy, dz))), 1)
        position = position + dt / 2 * velocity
    return [mass @ np.sum(velocity**2, axis=1) / 2, mass @ np.sum(position**2, axis=1)]


def pricing(
    host: Any, strike: float = 100, rate: float = 0.03, volatility: float = 0.2, steps: int = 50
) -> Any:
    da, spot, dt = _dask(), _by_rows(host, 8 * steps), 1 / steps
    shocks = da.random.default_rng(0).standard_normal((len(spot), steps), chunks=(spot.chunks[0], steps))
    growth = da.cumsum((rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * shocks, axis=1)
    paths = spot[:, None] * da.exp(growth)
    european = da.maximum(paths[:, -1] - strike, 0)
    asian, knock_out = (
        da.maximum(paths.mean(axis=1) - strike, 0),
        da.where(paths.max(axis=1) < 140, european, 0),
    )
    return np.exp(-rate) * np.array(_computed(european.mean(), asian.mean(), knock_out.mean()))


FORMS: dict[str, Callable[..., Any]] = {
    form.__name__: form for form in (spectral, randomized_svd, cleaning, nbody, pricing)
}
