"""The leading singular values of a tall matrix with its columns centred, by a randomized range finder."""

import tensorrelay.numpy as np


def make(size=5000 * 256):
    """Of about `size` elements: a few strong directions, and noise."""
    rng, rows = np.random.default_rng(0), size // 256
    strengths = 10 / np.arange(1, 13)
    signal = (rng.standard_normal((rows, 12)) * strengths) @ rng.standard_normal((12, 256))
    return (signal + rng.normal(3, 0.1, (rows, 256)),)


def run(a, rank=10, spare=10, passes=2):
    """Gives the singular values, as shares of the matrix's norm."""
    a = a - a.mean(axis=0)
    q, _ = np.linalg.qr(a @ np.random.default_rng(1).standard_normal((a.shape[1], rank + spare)))
    for _ in range(passes):
        q, _ = np.linalg.qr(a @ (a.T @ q))
    return np.linalg.svd(q.T @ a, compute_uv=False)[:rank] / np.linalg.norm(a)


if __name__ == "__main__":
    print(run(*make()))
