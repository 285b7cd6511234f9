"""The calls by which `map_shards` and `vectorize` run a user's function on one worker's parts."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorrelay_workers.protocol.errors import UsageError

IN_A_CALL = ContextVar("in_a_call", default=False)
"""Whether this is a worker that is running a user's function."""


def kept(fn: Callable[..., Any], *args: Any) -> Any:
    """A copy of the result, which may be a view of arguments that are valid only during the call."""
    return _array(fn(*args)).copy()


def outline(result: Any) -> tuple[str, tuple[int, ...]]:
    return result.dtype.name, result.shape


def stored(out: Any, casts: bool, fn: Callable[..., Any], *args: Any) -> None:
    result = _array(fn(*args))
    if result.shape != out.shape:
        raise UsageError(
            f"map_shards: fn gave shape {result.shape}, but this worker's part of the result is {out.shape}. "
            "shape= is that of the whole; leave it out if fn changes the length of the split axis"
        )
    if not casts and result.dtype != out.dtype:
        raise UsageError(f"map_shards: fn gave {result.dtype}, but the result is {out.dtype}. Pass dtype=")
    fill(out, result)


def fill(out: Any, result: Any) -> None:
    """On a GPU, the result may be a host array."""
    if isinstance(result, np.ndarray) and not isinstance(out, np.ndarray):
        out.set(np.ascontiguousarray(result, out.dtype).reshape(out.shape))
    else:
        out[...] = result


def by_element(fn: Callable[..., Any], dtypes: Any, excluded: Any, given: Mapping[int | str, Any]) -> Any:
    """Several outputs lie side by side, as bytes along a new last axis."""
    results = _vectorized(fn, dtypes, excluded, given)
    if len(results) == 1:
        return results[0]
    return np.concatenate([np.ascontiguousarray(each[..., None]).view("uint8") for each in results], -1)


def output_dtypes(fn: Callable[..., Any], excluded: Any, given: Mapping[int | str, Any]) -> list[Any]:
    return [each.dtype for each in _vectorized(fn, None, excluded, given)]


def _vectorized(
    fn: Callable[..., Any], dtypes: Any, excluded: Any, given: Mapping[int | str, Any]
) -> list[Any]:
    """NumPy's `vectorize`, on the worker's host. The arguments are by position, and then by name."""
    own = {key: each.get() if _is_cupys(each) else each for key, each in given.items()}
    args = [own.pop(key) for key in given if isinstance(key, int)]
    results = np.vectorize(fn, dtypes, excluded=excluded)(*args, **{str(key): own[key] for key in own})
    return [*map(np.asarray, results if isinstance(results, tuple) else (results,))]


def _is_cupys(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "cupy"


def _array(result: Any) -> Any:
    if isinstance(result, int | float | complex | np.generic):
        return np.asarray(result)
    if not (_is_cupys(result) or isinstance(result, np.ndarray)):
        raise UsageError(f"map_shards: fn must return one array or number, got {type(result).__name__}")
    return result
