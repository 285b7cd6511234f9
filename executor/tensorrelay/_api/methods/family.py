"""What every family of methods has to work with."""

import functools

from tensorrelay._api.lifetime import Lifetime
from tensorrelay._passes.stream import Stream


class Family:
    _lifetime: Lifetime

    @functools.cached_property
    def _stream(self) -> Stream:
        return self._lifetime.stream()
