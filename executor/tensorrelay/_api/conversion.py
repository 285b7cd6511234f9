"""The few calls that download a tensor's values and block."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.site import op_of
from tensorrelay._ops import blocking, checks, indexing, transfer
from tensorrelay._ops.handle import Tensor
from tensorrelay._passes.stream import Stream
from tensorrelay_workers.protocol.errors import UsageError


class NotOnHost(UsageError, BufferError):
    """Also a BufferError, as DLPack asks."""


def read(site: str, x: Tensor) -> NDArray[Any]:
    if op := checks.CONVERTING.get():
        raise checks.TensorInside(op, x)
    warn_of_blocking(x._stream, f"{op_of(site)}() of a tensor", "`await ex.read(t)`", 5)
    return transfer.read(x._stream, site, x).result()


def warn_of_blocking(stream: Stream, what: str, instead: str, stacklevel: int) -> None:
    if blocking.is_first_on_a_loop(stream):
        warnings.warn(f"{what} blocks the event loop; {instead} does not block", RuntimeWarning, stacklevel)


def array(site: str, x: Tensor, dtype: Any, copy: bool | None) -> NDArray[Any]:
    if copy is False:
        raise NotOnHost(
            f"{op_of(site)}: {x!r} is not on this machine, so its values cannot be had without a copy"
        )
    return np.asarray(read(site, x), dtype)


def element(site: str, x: Tensor) -> Any:
    if x.size != 1:
        error = UsageError if op_of(site) in ("bool", "item") else Unsupported
        raise error(
            f"{op_of(site)}: needs a tensor of one element, got shape {x.shape}. Reduce it, as with "
            "tr.any or tr.all; to tell handles apart, use `is`"
        )
    return read(site, x).item()


def text(site: str, x: Tensor) -> str:
    """As NumPy prints it. Only the values that are shown are read."""
    options = np.get_printoptions()
    edge = options["edgeitems"]
    if x.size <= options["threshold"] or max(x.shape) <= 2 * edge:
        return str(read(site, x))
    # One more position in the middle of a long axis makes NumPy put its dots there.
    shown = [np.r_[: edge + 1, size - edge : size] if size > 2 * edge else np.r_[:size] for size in x.shape]
    return np.array2string(read(site, indexing.getitem(x, np.ix_(*shown))), threshold=0)
