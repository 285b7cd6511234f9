"""Gives a function its own copy of a value that came out of Ray's object store.

Such a value's arrays are the store's memory, which every reader on the node shares. They are marked
read-only, but `np.add.at` and SciPy's `overwrite_a` write them all the same.
"""

from typing import Any

import numpy as np
from ray.actor import ActorHandle

from tensorrelay_workers.protocol.pickling import pickled


def unshared(value: Any) -> Any:
    # Each original is held beside its copy, so that its id is not used again.
    parts: dict[int, tuple[Any, Any]] = {}

    def refer(part: Any) -> int | None:
        if id(part) not in parts:
            if type(part) is np.ndarray and not part.dtype.hasobject:
                parts[id(part)] = part, part.copy("K")
            # Pickling a handle would keep its actor for ever, and would bring a CuPy array to the host.
            elif isinstance(part, type | ActorHandle) or type(part).__module__ == "cupy":
                parts[id(part)] = part, part
            else:
                return None
        return id(part)

    try:
        payload = pickled(value, refer)
    except MemoryError:
        raise
    except Exception:
        # A serialiser that only its sender has registered built it, and nothing here can take it apart.
        return value
    return payload.detached().open(lambda name: parts[name][1])
