"""A template: a worker's share of many instructions, which a NAME note defines and a RUN note then stands
for.

A RUN note has the buffer ids, and as its value the template's number, the op id at which its ids start, and
its scalars, packed by themselves so that a worker sees at a glance that they have not changed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

FREE = -1


class Row(NamedTuple):
    offset: int
    """Of its op id from the first; or FREE, for a note that frees its one buffer."""
    form: int
    slots: Sequence[int]
    """Positions among the buffer ids."""
    args: Sequence[int]
    """Positions among the scalars and then the constants. A collective gets its op id before these."""
    site: int


class Definition(NamedTuple):
    rows: Sequence[Row]
    constants: Sequence[Any]
