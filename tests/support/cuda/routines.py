"""The double's functions on arrays, with CuPy's faults: indices wrap, and duplicates have no order."""

import numpy as np

FUNCTIONS = ("take_along_axis", "sort", "argsort", "cumsum", "where", "ascontiguousarray", "add.at")
FUNCTIONS += ("cumprod", "searchsorted", "flatnonzero", "count_nonzero")
UFUNCS = ("subtract", "multiply", "minimum", "maximum", "invert")
ATOMIC = ("int32", "uint32", "uint64", "float16", "float32", "float64")


def wrapped(array, key):
    if not any(isinstance(each, np.ndarray) for each in key):
        return key
    used = [each for each in key if each is not None]
    at = next((at for at, each in enumerate(used) if each is Ellipsis), len(used))
    sizes = iter((*array.shape[:at], None, *array.shape[array.ndim - len(used) + at + 1 :]))
    pairs = ((each, None if each is None else next(sizes)) for each in key)
    return tuple(wrap(each, size) if isinstance(each, np.ndarray) else each for each, size in pairs)


def wrap(index, size):
    """In the index's own dtype, as CuPy does: a size that does not fit is an error here."""
    return index % max(size, 1)


def gather(array, *key):
    return array[wrapped(array, key)]


def assign(array, source, *key):
    """Of duplicates the first wins, which is as likely on a GPU as the last."""
    if not any(isinstance(each, np.ndarray) for each in key):
        array[key] = source
        return
    places = gather(np.arange(array.size).reshape(array.shape), *key)
    values = np.empty(places.shape, array.dtype)
    values[...] = source
    array.flat[places.ravel()[::-1]] = values.ravel()[::-1]


def define(cupy, compute, update):
    def take_along_axis(a, indices, axis):
        return compute(lambda x, index: np.take_along_axis(x, wrap(index, x.shape[axis]), axis), a, indices)

    def sort(a, axis=-1):
        return compute(lambda x: np.sort(x, axis, stable=True), a)

    def argsort(a, axis=-1):
        return compute(lambda x: np.argsort(x, axis, stable=True), a)

    def cumsum(a, axis=None, dtype=None):
        return compute(lambda x: np.cumsum(x, axis, dtype), a)

    def cumprod(a, axis=None, dtype=None):
        return compute(lambda x: np.cumprod(x, axis, dtype), a)

    def searchsorted(a, v, side="left"):
        return compute(lambda x, values: np.searchsorted(x, values, side), a, v)

    def count_nonzero(a):
        return compute(np.count_nonzero, a)

    def flatnonzero(a):
        return cupy.asarray(np.flatnonzero(a.get()))

    def where(condition, x, y):
        return compute(np.where, condition, x, y)

    def ascontiguousarray(a, dtype=None):
        return (
            a if a._host.flags.c_contiguous and a.dtype == (dtype or a.dtype) else a.astype(dtype or a.dtype)
        )

    def at(a, indices, b=None):
        if a.dtype.name not in ATOMIC:
            raise TypeError(f"cupy.add.at does not support {a.dtype}")
        key = indices if isinstance(indices, tuple) else (indices,)
        update(lambda x, values, *index: np.add.at(x, wrapped(x, index), values), a, b, *key)

    def add(*operands):
        return compute(np.add, *operands)

    cupy.add, add.at = add, at
    for function in (take_along_axis, sort, argsort, cumsum, where, ascontiguousarray):
        setattr(cupy, function.__name__, function)
    for function in (cumprod, searchsorted, count_nonzero, flatnonzero):
        setattr(cupy, function.__name__, function)
    for name in UFUNCS:
        setattr(cupy, name, lambda *operands, name=name: compute(getattr(np, name), *operands))
