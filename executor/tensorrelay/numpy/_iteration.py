"""Python code for each element: `vectorize` on the workers, and the iterators in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from tensorrelay._api import conversion
from tensorrelay._ir.errors import Unsupported
from tensorrelay._ir.placement import Placement
from tensorrelay._ir.site import here
from tensorrelay._ops import call, checks, mapping, memory, orders
from tensorrelay._ops.handle import Tensor
from tensorrelay.numpy._base import arrays, asarray, is_text, placed
from tensorrelay.numpy._creation import zeros
from tensorrelay.numpy._shapes import broadcast_arrays
from tensorrelay_workers.protocol import parts
from tensorrelay_workers.protocol.errors import UsageError

__all__ = ["ndenumerate", "nditer", "vectorize"]

Arguments = dict[int | str, Any]
"""By position, in order, and then by name."""


class vectorize:
    """Each worker calls the function on the elements of its own shard. Without `otypes` it blocks for the
    first call, whose results give the dtypes, as in NumPy."""

    def __init__(
        self,
        pyfunc: Callable[..., Any] | None = None,
        otypes: Any = None,
        doc: str | None = None,
        excluded: Iterable[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        if signature is not None:
            raise Unsupported(
                "vectorize: takes no signature. For a function of whole rows, use ex.map_shards"
            )
        self.pyfunc, self.otypes, self.excluded = pyfunc, otypes, set(excluded or ())
        self.__name__ = getattr(pyfunc, "__name__", "vectorized")
        self.__doc__ = doc or pyfunc.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        """Within another function on a worker, it is NumPy's."""
        return np.vectorize, (self.pyfunc, self.otypes, None, self.excluded)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.pyfunc is None:  # As in `@vectorize(otypes=[float])`.
            return vectorize(args[0], self.otypes, excluded=self.excluded)
        given: Arguments = dict([*enumerate(args), *kwargs.items()])
        keys = [key for key, each in given.items() if key not in self.excluded and _is_array(each)]
        if all(is_text(given[key]) for key in keys):  # Text, like plain numbers, is no work for a worker.
            return np.vectorize(self.pyfunc, self.otypes, excluded=self.excluded)(*args, **kwargs)
        site, operands = here("vectorize"), _split_alike(tensors := arrays(*(given[key] for key in keys)))
        lead, split = operands[0], dict(zip(keys, operands, strict=True))
        if self.otypes is None:
            dtypes = self._first_dtypes(site, lead, given, split)
        else:
            dtypes = [checks.dtype("vectorize", each).numpy for each in self.otypes]
        if not lead.size:
            results = [zeros(lead.shape, each, like=lead) for each in dtypes]
            return results[0] if len(results) == 1 else tuple(results)
        whole = _copied(site, given, split, lead._spec.placement.along(None))
        arguments, stream = (self.pyfunc, dtypes, self.excluded, whole | split), lead._stream
        if len(dtypes) == 1:
            result = mapping.map_shards(stream, site, parts.by_element, arguments, lead.shape, dtypes[0])
            orders.inherit(result, tensors)
            return result
        ends = np.cumsum([dtype.itemsize for dtype in dtypes]).tolist()
        packed: Any = mapping.map_shards(
            stream, site, parts.by_element, arguments, (*lead.shape, ends[-1]), "uint8"
        )
        return tuple(
            packed[..., end - dtype.itemsize : end].copy().view(dtype)[..., 0]
            for dtype, end in zip(dtypes, ends, strict=True)
        )

    def _first_dtypes(self, site: str, lead: Tensor, given: Arguments, split: Arguments) -> list[Any]:
        if not lead.size:
            raise UsageError("vectorize: an empty array has no first element to show the dtype. Give otypes")
        conversion.warn_of_blocking(lead._stream, "vectorize() without otypes=", "one with it", 4)
        first = {key: x[(*[0] * x.ndim, ...)] for key, x in split.items()}
        own = _copied(site, given | first, {}, Placement.on(0))
        token = call.call(
            lead._stream, site, parts.output_dtypes, (self.pyfunc, self.excluded, own), None, (), 0, ()
        )
        return [checks.dtype("vectorize", each).numpy for each in token.result()]


def _copied(site: str, given: Arguments, but: Arguments, placement: Placement) -> Arguments:
    """With each tensor in that placement, but for some."""
    return {
        key: memory.copied(site, each, placement) if isinstance(each, Tensor) and key not in but else each
        for key, each in given.items()
    }


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def _split_alike(given: list[Any]) -> list[Any]:
    """At one shape, and in one placement."""
    spread = broadcast_arrays(*given)
    whole = [x for x, own in zip(spread, given, strict=True) if x.shape == own.shape]
    lead = min(whole, key=lambda x: x._spec.placement.axis is None) if whole else placed(spread[0])
    placement = lead._spec.placement
    return [
        x if x._spec.placement == placement else memory.copied(here("vectorize"), x, placement)
        for x in spread
    ]


def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    x = asarray(arr)
    return ((at, x[at]) for at in np.ndindex(x.shape))


class nditer:
    """Gives 0-d views, which can be written. Of NumPy's flags it has those that ask for the index."""

    def __init__(self, op: Any, flags: Any = (), op_flags: Any = None, *, order: str = "K") -> None:
        if unknown := {*(flags or ())} - {"multi_index", "c_index", "f_index", "zerosize_ok", "refs_ok"}:
            raise Unsupported(f"nditer: has no flag {min(unknown)!r}. Write the loop's body on whole arrays")
        self.operands = tuple(arrays(*op) if isinstance(op, list | tuple) else arrays(op))
        self._views = broadcast_arrays(*self.operands)
        self.shape, self.itersize, self.iterindex = self._views[0].shape, self._views[0].size, 0
        self._axes, self._backwards = _walk(self._views, order)
        self._has_started = False
        self._index_order: Any = "F" if "f_index" in (flags or ()) else "C"

    @property
    def finished(self) -> bool:
        return bool(self.iterindex >= self.itersize)

    @property
    def multi_index(self) -> tuple[int, ...]:
        counts = np.unravel_index(self.iterindex, [self.shape[at] for at in self._axes])
        return tuple(
            int(self.shape[at] - 1 - count if at in self._backwards else count)
            for at, count in sorted(zip(self._axes, counts, strict=True))
        )

    @property
    def index(self) -> int:
        return int(np.ravel_multi_index(self.multi_index, self.shape, order=self._index_order))

    @property
    def value(self) -> Any:
        return self[0] if len(self._views) == 1 else tuple(self[at] for at in range(len(self._views)))

    def iternext(self) -> bool:
        self.iterindex += 1
        return not self.finished

    def reset(self) -> None:
        self.iterindex, self._has_started = 0, False

    def __getitem__(self, at: int) -> Any:
        return self._views[at][(*self.multi_index, ...)]

    def __setitem__(self, at: int, value: Any) -> None:
        self[at][...] = value

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.iterindex += self._has_started
        self._has_started = True
        if self.finished:
            raise StopIteration
        return self.value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Every write has gone straight to its array."""


def _walk(views: Sequence[Any], order: Any) -> tuple[tuple[int, ...], set[int]]:
    """The axes, outermost first, and those that are walked backwards."""
    order = orders.letter("nditer", order)
    whole = [x for x in views if not x._spec.repeats]
    nestings = {orders.in_memory("nditer", x, order) for x in whole or views}
    if len(nestings) > 1:
        raise Unsupported('nditer: the operands lie in memory in different orders. Give the order "C" or "F"')
    steps = zip(*(x._spec.view.strides for x in views), strict=True)
    backwards = {at for at, own in enumerate(steps) if order == "K" and min(own) < 0 and max(own) <= 0}
    return nestings.pop(), backwards
