"""Cleans a table of measurements: drops bad rows, fills gaps, clips outliers, and sums it up by site."""

import tensorrelay.numpy as np


def make(size=20_000 * 8):
    """A table of about `size` values with gaps and spikes, and the site of each row."""
    rng, shape = np.random.default_rng(0), (size // 8, 8)
    table = rng.normal(np.arange(8), 1 + np.arange(8) / 4, shape)
    table[rng.random(shape) < 0.001] *= 100
    table[rng.random(shape) < 0.05] = np.nan
    return table, rng.integers(0, 50, len(table)) * 7


def run(table, sites):
    """Gives the first column's histogram, its mean at each site, and its correlations."""
    is_usable = np.isnan(table).sum(axis=1) < 2
    table, sites = table[is_usable], sites[is_usable]
    table = np.where(np.isnan(table), np.nanmedian(table, axis=0), table)
    low, high = np.percentile(table, [1, 99], axis=0)
    table = np.clip(table, low, high)
    table = (table - table.mean(axis=0)) / table.std(axis=0)

    counts, _ = np.histogram(table[:, 0], bins=20)
    names, sizes = np.unique(sites, return_counts=True)
    means = np.bincount(sites, weights=table[:, 0])[names] / sizes
    return np.concatenate([counts / len(table), means, np.corrcoef(table, rowvar=False)[0]])


if __name__ == "__main__":
    print(run(*make()))
