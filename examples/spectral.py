"""Two-dimensional turbulence in a periodic box: the vorticity equation, by a pseudo-spectral method."""

import tensorrelay.numpy as np


def make(size=128 * 128):
    """A double shear layer on a grid of about `size` points."""
    side = 2 ** round(size.bit_length() / 2 - 0.5)
    x, y = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    return (np.exp(-8 * (y - 2) ** 2) - np.exp(-8 * (y - 4) ** 2) + 0.3 * np.cos(x) * np.sin(y),)


def run(vorticity, steps=2, viscosity=1e-3):
    """Gives the enstrophy and the largest vorticity."""
    side = len(vorticity)
    dt = 0.2 / side
    kx, ky = np.fft.fftfreq(side, 1 / side)[:, None], np.fft.rfftfreq(side, 1 / side)
    k2 = kx**2 + ky**2
    inverse = 1 / np.where(k2 == 0, 1, k2)
    damping = np.exp(-viscosity * k2 * dt) * (k2 < (side / 3) ** 2)

    w = np.fft.rfft2(vorticity)
    for _ in range(steps):
        u, v = np.fft.irfft2(1j * ky * inverse * w), np.fft.irfft2(-1j * kx * inverse * w)
        advection = u * np.fft.irfft2(1j * kx * w) + v * np.fft.irfft2(1j * ky * w)
        w = damping * (w - dt * np.fft.rfft2(advection))
    vorticity = np.fft.irfft2(w)
    return np.array([np.mean(vorticity**2) / 2, np.abs(vorticity).max()])


if __name__ == "__main__":
    print(run(*make()))
