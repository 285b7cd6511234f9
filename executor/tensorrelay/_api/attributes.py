"""What `x.flat` and `x.flags` give."""

from collections.abc import Iterator
from typing import Any

from tensorrelay._api import dispatch
from tensorrelay._ir import layouts
from tensorrelay._ir.errors import Unsupported


class Flat:
    """`x.flat`: the elements in C order, to read or to assign."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        yield from self.base.ravel()

    def __getitem__(self, key: Any) -> Any:
        return self.base.take(self._positions(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.base.put(self._positions(key), value)

    def _positions(self, key: Any) -> Any:
        if isinstance(key, slice) or key is ...:
            bounds = (slice(None) if key is ... else key).indices(self.base.size)
            return dispatch.namespace.arange(*bounds, device=self.base.device)
        return key


class Flags:
    """`x.flags`, by attribute or by key. A split tensor has those that it would have on one worker."""

    c_contiguous: bool
    f_contiguous: bool
    owndata: bool
    writeable: bool
    aligned: bool

    def __init__(self, x: Any) -> None:
        view = x._spec.view
        vars(self).update(
            c_contiguous=view.is_contiguous,
            f_contiguous=x.T._spec.view.is_contiguous,
            owndata=x.base is None,
            writeable=not (x._buffer.read_only or layouts.overlaps_itself(view)),
            aligned=True,
        )

    @property
    def contiguous(self) -> bool:
        return self.c_contiguous

    def __getitem__(self, key: str) -> bool:
        return bool(vars(self)[_SHORT_FLAGS.get(key, key.lower())])

    def __setattr__(self, name: str, value: Any) -> None:
        if bool(value) != self[name]:
            raise Unsupported(
                f"flags: {name} cannot be changed. For a tensor that can be written, take a copy"
            )

    __setitem__ = __setattr__

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {value}\n" for name, value in vars(self).items())


_SHORT_FLAGS = {
    "C": "c_contiguous",
    "CONTIGUOUS": "c_contiguous",
    "F": "f_contiguous",
    "FORTRAN": "f_contiguous",
    "O": "owndata",
    "W": "writeable",
    "A": "aligned",
}
