"""Prices a European, an Asian and a knock-out call by Monte Carlo, on paths of geometric Brownian motion."""

import tensorrelay.numpy as np


def make(size=20_000 * 50):
    """The starting price of each path, for about `size` steps in all."""
    return (np.full(size // 50, 100.0),)


def run(spot, strike=100, barrier=140, rate=0.03, volatility=0.2, steps=50):
    """Gives the three prices, for one year."""
    rng, dt = np.random.default_rng(0), 1 / steps
    shocks = rng.standard_normal((len(spot), steps))
    growth = np.cumsum((rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * shocks, axis=1)
    paths = spot[:, None] * np.exp(growth)

    european = np.maximum(paths[:, -1] - strike, 0)
    asian = np.maximum(paths.mean(axis=1) - strike, 0)
    knock_out = np.where(paths.max(axis=1) < barrier, european, 0)
    return np.exp(-rate) * np.array([european.mean(), asian.mean(), knock_out.mean()])


if __name__ == "__main__":
    print(run(*make()))
