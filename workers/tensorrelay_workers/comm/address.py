"""How one incarnation of a worker is reached."""

from dataclasses import dataclass
from typing import Any

from tensorrelay_workers.comm.ring import Door


@dataclass(frozen=True, slots=True)
class Address:
    actor: Any
    incarnation: int
    door: Door | None
