"""The double's `cupy.ndarray` and a few functions on it, deferred on the current stream."""

import operator
from types import SimpleNamespace

import numpy as np

from tests.support.cuda import routines, solvers

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
BITWISE = ("and", "or", "xor", "rshift")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def view(address, shape, dtype, strides) -> np.ndarray:
    """NumPy's array at an address. It keeps nothing alive, just as queued work on a GPU does not."""
    interface = {
        "version": 3,
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
        "data": (address, False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def zeros_like(array) -> np.ndarray:
    """Where the array repeats its elements, so do the zeros."""
    pairs = zip(array.shape, array.strides, strict=True)
    zeros = np.zeros([extent if stride else min(extent, 1) for extent, stride in pairs], array.dtype)
    return zeros if zeros.shape == array.shape else np.broadcast_to(zeros, array.shape)


def define(cupy, gpu) -> None:
    """Adds the array type and its functions to one double."""

    def host(value):
        if isinstance(value, tuple):
            return tuple(map(host, value))
        if isinstance(value, np.ndarray) and value.ndim:
            raise TypeError(f"Unsupported type {type(value)}")
        return value._host if isinstance(value, ndarray) else value

    def defer(function, *arguments):
        views = host(arguments)

        def work():
            with np.errstate(all="ignore"):
                function(*views)

        gpu.submit(cupy.cuda.get_current_stream().ptr, work)

    def rehearse(function, *arguments):
        """Runs it now on zeros, for the result's shape and dtype and the errors that CuPy raises at once."""
        if any(isinstance(each, ndarray) and each.dtype.name.startswith("float8") for each in arguments):
            raise ValueError("CuPy has no kernels for float8")
        zeros = (zeros_like(each._host) if isinstance(each, ndarray) else host(each) for each in arguments)
        with np.errstate(all="ignore"):
            return np.asarray(function(*zeros))

    def update(function, *arguments):
        rehearse(function, *arguments)
        defer(function, *arguments)

    def compute(function, *arguments):
        like = rehearse(function, *arguments)
        result = ndarray(like.shape, like.dtype)
        defer(lambda out, *views: np.copyto(out, function(*views)), result, *arguments)
        return result

    def indices(key):
        """CuPy takes host arrays as indices, though not as operands."""
        parts = key if isinstance(key, tuple) else (key,)
        parts = tuple(asarray(each) if isinstance(each, np.ndarray | list) else each for each in parts)
        if any(isinstance(each, ndarray) and each.dtype == bool for each in parts):
            raise NotImplementedError("the double has no boolean indexing")
        return parts

    class ndarray:
        __module__, __qualname__ = "cupy", "ndarray"
        __array_ufunc__ = __hash__ = None

        def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
            shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
            if memptr is None:
                memptr = cupy.cuda.alloc(max(int(np.prod(shape)) * dtype.itemsize, 1))
            self.data = memptr
            self._host = view(memptr.ptr, shape, dtype, strides or None)

        def _view(self, seen):
            return ndarray(
                seen.shape, seen.dtype, self.data + (seen.ctypes.data - self.data.ptr), seen.strides
            )

        @property
        def T(self):
            return self._view(self._host.T)

        @property
        def imag(self):
            return self._view(self._host.imag)

        def diagonal(self, offset=0, axis1=0, axis2=1):
            return self._view(self._host.diagonal(offset, axis1, axis2))

        def view(self, dtype=None):
            return self._view(self._host.view(dtype or self.dtype))

        def reshape(self, *shape):
            return (whole := self if self._host.flags.c_contiguous else self.copy())._view(
                whole._host.reshape(*shape)
            )

        def __getitem__(self, key):
            key = indices(key)
            if any(isinstance(each, ndarray) for each in key):
                return compute(routines.gather, self, *key)
            return self._view(self._host[key if ... in key else (*key, ...)])

        def __setitem__(self, key, value):
            update(routines.assign, self, value, *indices(key))

        def fill(self, value):
            self[...] = value

        def copy(self, order="C"):
            return compute(np.copy, self)

        def astype(self, dtype):
            return compute(lambda array: array.astype(dtype), self)

        def get(self, stream=None, order="C", out=None, blocking=True):
            (stream or cupy.cuda.get_current_stream()).synchronize()
            return self._host.copy()

        def set(self, arr, stream=None):
            if (arr.shape, arr.dtype) != (self.shape, self.dtype):
                raise ValueError(f"cannot set {self.dtype}{self.shape} from {arr.dtype}{arr.shape}")
            values, target = arr.copy(), self._host
            gpu.submit((stream or cupy.cuda.get_current_stream()).ptr, lambda: np.copyto(target, values))

        def item(self):
            return self.get().item()

        def tolist(self):
            return self.get().tolist()

        def __array__(self, dtype=None, copy=None):
            raise TypeError("a CuPy array does not convert to NumPy implicitly; use `.get()`")

        def __reduce__(self):
            return _unpickle, (self.get(),)

        def __len__(self):
            return len(self._host)

        def __neg__(self):
            return compute(operator.neg, self)

    def in_place(function):
        def method(self, other):
            update(function, self, other)
            return self

        return method

    def method(name):
        return lambda self, *a, **k: compute(lambda array: getattr(array, name)(*a, **k), self)

    for name in ("shape", "dtype", "strides", "size", "ndim", "nbytes", "itemsize"):
        setattr(ndarray, name, property(lambda self, name=name: getattr(self._host, name)))
    for name in ("sum", "mean", "min", "max", "any", "all"):
        setattr(ndarray, name, method(name))
        setattr(cupy, name, method(name))
    for kind in (bool, int, float):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))
    for name in ARITHMETIC + BITWISE + COMPARISONS:
        function = getattr(operator, f"__{name}__")
        setattr(ndarray, f"__{name}__", lambda self, other, f=function: compute(f, self, other))
        if hasattr(operator, f"i{name}"):
            setattr(ndarray, f"__r{name}__", lambda self, other, f=function: compute(f, other, self))
            setattr(ndarray, f"__i{name}__", in_place(getattr(operator, f"i{name}")))

    def asarray(a, dtype=None):
        if isinstance(a, ndarray):
            return a if dtype in (None, a.dtype) else a.astype(dtype)
        values = np.asarray(a, dtype)
        result = ndarray(values.shape, values.dtype)
        result.set(values)
        return result

    def asnumpy(a):
        return a.get() if isinstance(a, ndarray) else np.asarray(a)

    def get_array_module(*args):
        return cupy if any(isinstance(each, ndarray) for each in args) else np

    cupy.ndarray, cupy.asarray, cupy.asnumpy = ndarray, asarray, asnumpy
    cupy.get_array_module = get_array_module
    routines.define(cupy, compute, update)
    cupy._companions = solvers.define(cupy, compute)
    for name in ("empty", "zeros", "ones", "full", "arange"):
        setattr(cupy, name, lambda *a, name=name, **k: asarray(getattr(np, name)(*a, **k)))


def _unpickle(values):
    import cupy

    return cupy.asarray(values)
