"""Steps of a softened N-body system by leapfrog, with every pair's force."""

import tensorrelay.numpy as np


def make(size=3 * 400 * 400):
    """Positions, velocities and masses of as many bodies as have about `size` components of distance."""
    rng, count = np.random.default_rng(0), int((size / 3) ** 0.5)
    return (
        rng.standard_normal((count, 3)),
        rng.normal(0, 0.3, (count, 3)),
        rng.uniform(0.5, 1.5, count) / count,
    )


def acceleration(position, mass, softening=0.1):
    x, y, z = position.T
    dx, dy, dz = x - x[:, None], y - y[:, None], z - z[:, None]
    inverse_cube = (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
    return np.stack([(d * inverse_cube) @ mass for d in (dx, dy, dz)], axis=1)


def run(position, velocity, mass, steps=3, dt=0.01):
    """Gives the kinetic energy and the moment of inertia."""
    for _ in range(steps):
        position = position + dt / 2 * velocity
        velocity = velocity + dt * acceleration(position, mass)
        position = position + dt / 2 * velocity
    return np.array([mass @ np.sum(velocity**2, axis=1) / 2, mass @ np.sum(position**2, axis=1)])


if __name__ == "__main__":
    print(run(*make()))
