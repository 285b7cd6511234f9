"""The double's `cupy.linalg`, `cupy.fft` and `cupyx`, which are as silent about bad matrices as CuPy."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np

LINALG = ("cholesky", "qr", "svd", "eigh", "eigvalsh", "eig", "eigvals", "det", "slogdet", "inv", "solve")
FFT = ("fft", "ifft", "rfft", "irfft")
FUNCTIONS = (*(f"linalg.{name}" for name in LINALG), *(f"fft.{name}" for name in FFT))


def define(cupy, compute):
    """Gives the modules of `cupyx` by name. A factorisation waits for the stream, as a checked one does."""
    state = threading.local()

    @contextlib.contextmanager
    def errstate(*, linalg):
        state.raises = linalg == "raise"
        try:
            yield
        finally:
            state.raises = False

    def run(function, *arrays, **options):
        try:
            results = function(*(each.get() for each in arrays), **options)
        except np.linalg.LinAlgError as error:
            if getattr(state, "raises", False):
                raise np.linalg.LinAlgError("Error reported by a routine in cuSOLVER") from error
            results = np.full(arrays[-1].shape, np.nan, arrays[-1].dtype)
        return tuple(map(cupy.asarray, results)) if isinstance(results, tuple) else cupy.asarray(results)

    def solve(a, b):
        if a.shape[:-1] != b.shape[:-1]:
            raise ValueError("CuPy does not broadcast the stacks of a solve")
        return run(np.linalg.solve, a, b)

    def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False):
        def substitute(a, b):
            a = np.tril(a) if lower else np.triu(a)
            return np.linalg.solve(np.where(np.eye(a.shape[-1]) * unit_diagonal, 1, a), b)

        return run(substitute, a, b)

    def plain(name):
        return lambda a: run(getattr(np.linalg, name), a)

    def hermitian(name):
        return lambda a, UPLO="L": run(getattr(np.linalg, name), a, UPLO=UPLO)

    def transform(name):
        def checked(x, n, axis, norm):
            """cuFFT defines no result for a spectrum that is not Hermitian."""
            ends = [at for at in ([0] if n % 2 else [0, n // 2]) if at < x.shape[axis]]
            is_undefined = name == "irfft" and x.take(ends, axis).imag.any()
            return getattr(np.fft, name)(x, n, axis, norm) * (np.nan if is_undefined else 1)

        return lambda a, n=None, axis=-1, norm=None: compute(lambda x: checked(x, n, axis, norm), a)

    cupy.linalg = SimpleNamespace(
        **{name: plain(name) for name in ("cholesky", "eig", "eigvals", "det", "slogdet", "inv")},
        **{name: hermitian(name) for name in ("eigh", "eigvalsh")},
        qr=lambda a, mode="reduced": run(np.linalg.qr, a, mode=mode),
        svd=lambda a, full_matrices=True, compute_uv=True: run(
            np.linalg.svd, a, full_matrices=full_matrices, compute_uv=compute_uv
        ),
        solve=solve,
    )
    cupy.fft = SimpleNamespace(**{name: transform(name) for name in FFT})
    return {
        "cupyx": SimpleNamespace(errstate=errstate),
        "cupyx.scipy.linalg": SimpleNamespace(solve_triangular=solve_triangular),
    }
