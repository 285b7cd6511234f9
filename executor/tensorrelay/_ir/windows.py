"""Views that move through their buffer, as `x[i]` does in a loop.

Such a view is a *window*: the spec of one position, and a shift in bytes. The shift travels among an op's
scalars, so that all positions share one check, one plan and one template.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorrelay._ir.spec import CACHED, Spec
from tensorrelay_workers.protocol.layout import Layout

POSITIONS = 32
"""A view moves once it has been at more than this many. So a stencil's do not, and share their edges."""
MAX_BYTES = 1 << 20
"""The ops on a larger view take longer than planning them does."""
ALIGNMENT = 16
"""Of a shift, since a GPU's kernels are chosen by how their operands are aligned."""

Key = tuple[Any, ...]

_visited: dict[tuple[Spec, Key], set[tuple[Key, int]]] = {}


class Moving(NamedTuple):
    """What all positions of a window have in common."""

    kin: Spec


class Window(Spec):
    __slots__ = ("_real", "kin", "shift")

    def __init__(self, kin: Spec, shift: Any) -> None:
        """While a template is worked out, the shift is an `Arg`."""
        self.kin, self.shift, self.moving = kin, shift, Moving(kin)
        self.dtype, self.shape, self.placement = kin.dtype, kin.shape, kin.placement
        self.mask, self.is_sharded, self.shard_bytes = kin.mask, kin.is_sharded, kin.shard_bytes
        self.size, self.nbytes = kin.size, kin.nbytes
        self.is_permuted, self.repeats = kin.is_permuted, kin.repeats
        self._real: Spec | None = None

    @property
    def real(self) -> Spec:
        """The ordinary spec of its position. Of a split one, the offset of the `view` means nothing."""
        if self._real is None:
            self._real = self.kin.mapped(self._moved, self.placement.axis)
        return self._real

    @property
    def view(self) -> Layout:  # type: ignore[override]
        return self.real.view

    @property
    def layouts(self) -> Mapping[int, Layout]:  # type: ignore[override]
        return self.real.layouts

    def then(self, view: Spec) -> Spec:
        """Takes a view of its kin, and gives that view of the window."""
        return (
            Window(view.kin, view.shift + self.shift)
            if isinstance(view, Window)
            else Window(view, self.shift)
        )

    def _moved(self, layout: Layout) -> Layout:
        return (
            layout._replace(offset=layout.offset + self.shift // layout.itemsize) if layout.size else layout
        )


def kin_of(spec: Spec | Moving) -> Spec:
    return spec.kin if isinstance(spec, Moving | Window) else spec


def shifts_of(*specs: Spec) -> list[Any]:
    return [spec.shift for spec in specs if isinstance(spec, Window)]


def window(
    spec: Spec, key: Sequence[Any], view_of: Callable[..., Spec], forget: Callable[[], None]
) -> Window | None:
    """None unless `spec[key]` moves. In the key, a slice is a tuple of its three fields.

    `forget` is called when a view starts to move, as its earlier positions are windows too from then on.
    """
    if (found := _anchored(spec, key)) is None:
        return None
    family, anchor, shift = found
    if len(_visited) > CACHED:
        _visited.clear()
    positions = _visited.setdefault((spec, family), set())
    if len(positions) <= POSITIONS:
        positions.add((anchor, shift))
        if len(positions) <= POSITIONS:
            return None
        forget()
    kin = view_of(spec, *anchor)
    return Window(kin, shift) if kin.nbytes <= MAX_BYTES else None


def _anchored(spec: Spec, key: Sequence[Any]) -> tuple[Key, Key, int] | None:
    """Gives the key of the very first position, which all share; that of the first which is aligned alike and
    in the same shard; and the bytes from there."""
    shape, placement, itemsize = spec.shape, spec.placement, spec.dtype.itemsize
    strides = spec.layouts[placement.workers[0]].strides
    family, anchor, shift, axis = [*key], [*key], 0, -1
    for at, item in enumerate(key):
        if item is None:
            continue
        axis += len(shape) - len(key) + key.count(None) + 1 if item is ... else 1
        if item is ...:
            continue
        if not 0 <= axis < len(shape):
            return None
        if type(item) is int:
            first, length = item + shape[axis] * (item < 0), 1
        elif item[2] is None and item[0] is not None:
            first, stop, _ = slice(*item).indices(shape[axis])
            length = stop - first
        else:
            continue
        if length <= 0 or not 0 <= first < shape[axis]:
            return None
        low, step = 0, strides[axis] * itemsize
        if axis == placement.axis:
            shard = bisect.bisect(placement.bounds, first)
            if first + length > placement.bounds[shard]:
                continue
            low = placement.bounds[shard - 1]
        if placement.axis is not None and any(
            each.strides[axis] != strides[axis] for each in spec.layouts.values()
        ):
            continue
        start = low + (first - low) % (ALIGNMENT // math.gcd(step, ALIGNMENT))
        family[at] = 0 if type(item) is int else (0, length, None)
        anchor[at] = start if type(item) is int else (start, start + length, None)
        shift += (first - start) * step
    is_uniform = placement.axis is not None or len(spec.layouts) == 1 or len({*spec.layouts.values()}) == 1
    return (tuple(family), tuple(anchor), shift) if shift and is_uniform else None
