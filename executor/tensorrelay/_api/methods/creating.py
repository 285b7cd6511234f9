"""The executor's methods that make a tensor on the workers."""

import functools
from typing import Any

from tensorrelay._api.methods.family import Family
from tensorrelay._ir.site import here
from tensorrelay._ops import creation


class Creating(Family):
    def zeros(
        self, shape: Any, *, dtype: Any = None, on: int = 0, shard: int | None = None, after: Any = ()
    ) -> Any:
        """Zeros, of float64 unless told. Here and below, `shard` is an axis to split over all workers."""
        where = creation.Where(on, shard)
        return creation.full(self._stream, here("zeros"), shape, 0.0, dtype, where, after)

    def ones(
        self, shape: Any, *, dtype: Any = None, on: int = 0, shard: int | None = None, after: Any = ()
    ) -> Any:
        """Ones, of float64 unless told."""
        where = creation.Where(on, shard)
        return creation.full(self._stream, here("ones"), shape, 1.0, dtype, where, after)

    def full(
        self,
        shape: Any,
        fill_value: Any,
        *,
        dtype: Any = None,
        on: int = 0,
        shard: int | None = None,
        after: Any = (),
    ) -> Any:
        """`fill_value` broadcast to a shape, in its own dtype unless told."""
        where = creation.Where(on, shard)
        return creation.full(self._stream, here("full"), shape, fill_value, dtype, where, after)

    def arange(
        self,
        start: float,
        /,
        stop: float | None = None,
        step: float = 1,
        *,
        dtype: Any = None,
        on: int = 0,
        shard: int | None = None,
        after: Any = (),
    ) -> Any:
        """From `start` up to `stop`, or from 0 up to a lone argument: int64, or float64 if any is a float."""
        where = creation.Where(on, shard)
        return creation.arange(self._stream, here("arange"), start, stop, step, dtype, where, after)

    def linspace(
        self,
        start: float,
        stop: float,
        /,
        num: int = 50,
        *,
        endpoint: bool = True,
        dtype: Any = None,
        on: int = 0,
        shard: int | None = None,
        after: Any = (),
    ) -> Any:
        """`num` evenly spaced values, worked out in float64."""
        where = creation.Where(on, shard)
        return creation.linspace(
            self._stream, here("linspace"), start, stop, num, endpoint, dtype, where, after
        )

    @functools.cached_property
    def random(self) -> creation.Random:
        """`uniform`, `normal` and `seed`."""
        return creation.Random(self._stream)
