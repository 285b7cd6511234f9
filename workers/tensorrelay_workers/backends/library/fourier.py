"""pocketfft's and cuFFT's transforms along one axis."""

from tensorrelay_workers.backends.library.base import Array, Library


def transform(library: Library, x: Array, out: Array, *, name: str, n: int, axis: int, norm: str) -> None:
    """`name` is `fft`, `ifft`, `rfft` or `irfft`, and `n` the length of the signal."""
    if not (x.size and out.size):
        out.fill(0)
        return
    if n > library.piece_size:
        # A line cannot be cut, so the plan and the working copy of a long one count.
        library.require_room(2 * n * out.itemsize)
    library.transform(name, x, out, n, axis % x.ndim, norm)
