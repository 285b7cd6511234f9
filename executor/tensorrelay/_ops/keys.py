"""Works out what a key with arrays in it selects, by NumPy's rules."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorrelay._ir import layouts, views
from tensorrelay._ir.errors import OutOfRange, Unsupported
from tensorrelay._ir.site import op_of
from tensorrelay._ir.spec import Spec
from tensorrelay._ops import manipulation, masks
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
        try:
            return layouts.broadcast_shapes(op, [index.shape for index in self.indices])
        except UsageError as error:
            raise OutOfRange(str(error)) from None


def has_ellipsis(key: Any) -> bool:
    return key is ... or (isinstance(key, tuple) and any(item is ... for item in key))


def is_advanced(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return any(_is_array(item) and not _stands_for_an_integer(item) for item in items)


def _stands_for_an_integer(item: Any) -> bool:
    return isinstance(item, np.ndarray) and not item.ndim and item.dtype != bool


def with_integers(x: Tensor, key: Any) -> Any:
    """Reads the scalars in a key that NumPy takes for a view, such as `x[y.argmax()]` of a matrix. Else None.

    An element is a copy in any case, so it is gathered without a wait. So is everything in a capture.
    """
    items = key if isinstance(key, tuple) else (key,)
    arrays = [item for item in items if _is_array(item)]
    if not all(
        isinstance(each, Tensor) and each._is_scalar and each._spec.dtype.is_integer for each in arrays
    ):
        return None
    is_element = len(items) == x.ndim and all(_is_array(item) or _is_integer(item) for item in items)
    if is_element or x._stream.capture() is not None:
        return None
    return tuple(operator.index(item) if _is_array(item) else item for item in items)


def index_of(op: str, value: Any, *, or_mask: bool = False) -> Index:
    index = manipulation.tensor_or_host(op, value)
    if isinstance(index, np.ndarray) and not index.size and not isinstance(value, np.ndarray):
        return index.astype(np.int64)
    if index.dtype.kind not in "iu" and not (or_mask and index.dtype == bool):
        raise (Unsupported if op == "take" else OutOfRange)(
            f"{op}: indices must be integers, got {index.dtype.name}"
        )
    return index


def selection(site: str, spec: Spec, key: Any) -> Selection:
    """`key` holds an array or more. With a bool tensor beside another array, it blocks."""
    op = op_of(site)
    given = key if isinstance(key, tuple) else (key,)
    items = [index_of(op, item, or_mask=True) if _is_array(item) else item for item in given]
    widths = [_width_of(item) for item in items]
    basic: list[Any] = []
    for item, width in zip(items, widths, strict=True):
        basic += ([slice(None)] * width or [None]) if _is_array(item) else [item]
    view = views.sliced(spec, tuple(basic)) or views.indexed(spec, tuple(basic))

    indices: list[Index] = []
    labels: list[int] = []
    moved: list[int] = []
    starts: list[int] = []
    axis = view_axis = 0
    for item, width in zip(items, widths, strict=True):
        width = len(spec.shape) - sum(widths) if item is Ellipsis else width
        made = 1 if item is None else 0 if _is_integer(item) else width
        if _is_array(item):
            made = max(width, 1)  # A 0-d mask selects from a new axis of size 1.
            indices += _resolved(site, item, spec.shape, axis, sum(map(_is_array, items)) == 1)
            labels += range(axis, axis + made)
            moved += range(view_axis, view_axis + made)
            starts.append(view_axis)
        axis += width
        view_axis += made

    # Beside an array an integer counts as one, and if anything parts them their axes come first.
    places = [at for at, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    if places[-1] - places[0] < len(places):
        return Selection(view, starts[0], indices, labels)
    order = (*moved, *(at for at in range(len(view.shape)) if at not in moved))
    return Selection(views.permuted(view, order), 0, indices, labels)


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | list | tuple | range | bool | np.bool_)


def _is_integer(item: Any) -> bool:
    return isinstance(item, numbers.Integral)


def _width_of(item: Any) -> int:
    """How many axes it uses up. An ellipsis takes what is left."""
    if item is None or item is Ellipsis:
        return 0
    return len(item.shape) if _is_array(item) and item.dtype == bool else 1


def _resolved(site: str, index: Index, shape: Shape, axis: int, is_alone: bool) -> Sequence[Index]:
    """A mask becomes the indices of its True elements, unless it is a tensor and the key's only array."""
    op = op_of(site)
    if index.dtype != bool:
        return [index]
    if (covered := shape[axis : axis + len(index.shape)]) != index.shape:
        if all(own in (0, size) for own, size in zip(index.shape, covered, strict=True)):
            return [np.empty(0, np.int64)] * index.ndim  # NumPy lets an empty axis of a mask cover any.
        raise OutOfRange(f"{op}: the mask is {index.shape}, but from axis {axis} on, x is {covered}")
    if not isinstance(index, Tensor):
        return np.atleast_1d(index).nonzero()
    mask = index if index.shape else manipulation.view(op, index, None)
    return [mask] if is_alone else masks.nonzero(site, mask)
