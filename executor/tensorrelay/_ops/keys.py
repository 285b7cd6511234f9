"""Works out what a key with arrays in it selects, by NumPy's rules."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir import layouts, views
from tensorrelay._ir.errors import OutOfRange
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import checks
from tensorrelay._ops.handle import Tensor
from tensorrelay_workers.protocol.errors import UsageError
from tensorrelay_workers.protocol.layout import Shape

Index: TypeAlias = Tensor | NDArray[Any]


class Selection(NamedTuple):
    spec: Spec
    """A view in which the indexed axes are neighbours."""
    axis: int
    """The first of them."""
    indices: Sequence[Index]
    """Integers, one for each indexed axis; or a lone bool tensor that covers them all."""
    labels: Sequence[int]
    """The numbers that the user knows those axes by."""

    @property
    def outer(self) -> Shape:
        return self.spec.shape[: self.axis]

    @property
    def inner(self) -> Shape:
        return self.spec.shape[self.axis + len(self.labels) :]

    @property
    def mask(self) -> Tensor | None:
        first = self.indices[0]
        return first if isinstance(first, Tensor) and first.dtype == bool else None

    def picks(self, op: str) -> Shape:
        """What stands in the place of the indexed axes."""
        return layouts.broadcast_shapes(op, [index.shape for index in self.indices])


def has_ellipsis(key: Any) -> bool:
    return key is ... or (isinstance(key, tuple) and any(item is ... for item in key))


def is_advanced(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    # A 0-d host array is an integer.
    return any(_is_array(item) and (not isinstance(item, np.ndarray) or item.ndim) for item in items)


def index_of(op: str, value: Any, *, masks: bool = False) -> Index:
    index = value if isinstance(value, Tensor) else checks.host_array(op, value)
    if isinstance(index, np.ndarray) and not index.size and not isinstance(value, np.ndarray):
        return index.astype(np.int64)
    if index.dtype.kind not in "iu" and not (masks and index.dtype == bool):
        raise UsageError(f"{op}: indices must be integers, got {index.dtype.name}")
    return index


def selection(op: str, spec: Spec, key: Any) -> Selection:
    """`key` holds an array or more."""
    given = key if isinstance(key, tuple) else (key,)
    items = [index_of(op, item, masks=True) if _is_array(item) else item for item in given]
    widths = [_width_of(item) for item in items]
    basic: list[Any] = []
    for item, width in zip(items, widths, strict=True):
        basic += [slice(None)] * width if _is_array(item) else [item]
    view = views.sliced(spec, tuple(basic)) or views.indexed(spec, tuple(basic))

    indices: list[Index] = []
    labels: list[int] = []
    moved: list[int] = []
    starts: list[int] = []
    axis = view_axis = 0
    for item, width in zip(items, widths, strict=True):
        width = len(spec.shape) - sum(widths) if item is Ellipsis else width
        if _is_array(item):
            indices += _resolved(op, item, spec.shape, axis)
            labels += range(axis, axis + width)
            moved += range(view_axis, view_axis + width)
            starts.append(view_axis)
        axis += width
        view_axis += 1 if item is None else 0 if _is_integer(item) else width
    if len(indices) > 1 and any(index.dtype == bool for index in indices):
        raise UsageError(f"{op}: a bool tensor must be the only array in a key. Combine masks with & first")

    # Beside an array an integer counts as one, and if anything parts them their axes come first.
    places = [at for at, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    if places[-1] - places[0] < len(places):
        return Selection(view, starts[0], indices, labels)
    order = (*moved, *(at for at in range(len(view.shape)) if at not in moved))
    return Selection(views.permuted(view, order), 0, indices, labels)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | list | tuple | range)


def _is_integer(item: Any) -> bool:
    return isinstance(item, numbers.Integral)


def _width_of(item: Any) -> int:
    """How many axes it uses up. An ellipsis takes what is left."""
    if item is None or item is Ellipsis:
        return 0
    return len(item.shape) if _is_array(item) and item.dtype == bool else 1


def _resolved(op: str, index: Index, shape: Shape, axis: int) -> Sequence[Index]:
    """A host mask becomes the indices of its True elements."""
    if index.dtype != bool:
        return [index]
    if (covered := shape[axis : axis + len(index.shape)]) != index.shape:
        raise OutOfRange(f"{op}: the mask is {index.shape}, but from axis {axis} on, x is {covered}")
    if isinstance(index, Tensor):
        return [index]
    if not index.shape:
        raise UsageError(f"{op}: a 0-d bool array is not an index. Use None for a new axis")
    return index.nonzero()
