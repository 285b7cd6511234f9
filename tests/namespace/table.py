"""The cases in `cases/`: each line is some statements and then an expression, with `np` and a few inputs."""

import ast
import contextlib
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import scipy.linalg
import scipy.special

import tensorrelay as tr
from tensorrelay._api import devices
from tests.support.interpreter import interpreted

_random = numpy.random.default_rng(0)
INPUTS = {
    "v": _random.normal(size=7),
    "w": _random.normal(size=7),
    "p": _random.uniform(0.1, 0.9, 7),
    "f": _random.normal(size=7).astype("float32"),
    "z": _random.normal(size=7) + 1j * _random.normal(size=7),
    "odd": numpy.array([1.5, numpy.nan, -numpy.inf, -0.0, 2.5, numpy.inf, 0.0]),
    "i": numpy.array([3, 0, 6, 3, 1, 5, 3]),
    "j": numpy.array([2, -5, 1, 4, -1, 3, 2]),
    "m": numpy.array([True, False, False, True, True, False, True]),
    "a": _random.normal(size=(7, 4)),
    "b": _random.normal(size=(4, 5)),
    "s": _random.normal(size=(7, 7)),
    "holes": numpy.where(numpy.arange(28).reshape(7, 4) % 5 == 1, numpy.nan, _random.normal(size=(7, 4))),
    "t": _random.normal(size=(4, 3, 5)),
}
CASES = {
    path.stem: [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt"))
}
_KINDS = (IndexError, ValueError, TypeError, OverflowError, numpy.linalg.LinAlgError)


@contextlib.contextmanager
def block(ex, min_shard_bytes=0):
    """An executor's `with` block, which does not close it. A number is that many simulated workers."""
    with contextlib.ExitStack() as stack:
        if isinstance(ex, int):
            ex, _ = stack.enter_context(interpreted(0, ex, checked=False))
        stack.enter_context(mock.patch.object(ex._stream, "min_shard_bytes", min_shard_bytes))
        devices.enter(ex._stream)
        stack.callback(devices.leave, ex._stream)
        yield ex


class _Reference:
    """NumPy, with what the namespace has from SciPy and CuPy."""

    erf, erfc, expit = scipy.special.erf, scipy.special.erfc, scipy.special.expit
    linalg = SimpleNamespace(**vars(numpy.linalg), solve_triangular=scipy.linalg.solve_triangular)
    asnumpy = staticmethod(numpy.asarray)

    def __getattr__(self, name):
        return getattr(numpy, name)


def _evaluated(case, np, upload):
    """`host` is always NumPy, so `host.dot(a, b)` shows that its functions dispatch."""
    *statements, last = ast.parse(case).body
    used = {node.id for node in ast.walk(ast.parse(case)) if isinstance(node, ast.Name)}
    names = {name: upload(INPUTS[name]) for name in sorted(used & INPUTS.keys())} | {"np": np, "host": numpy}
    try:
        exec(compile(ast.Module(statements, []), case, "exec"), names)
        return eval(compile(ast.Expression(last.value), case, "eval"), names)
    finally:
        names.clear()


def _assert_alike(ours, theirs):
    if isinstance(theirs, tuple | list):
        assert isinstance(ours, tuple | list)
        for pair in zip(ours, theirs, strict=True):
            _assert_alike(*pair)
    elif isinstance(ours, tr.numpy.ndarray):
        theirs = numpy.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind in "biu":
            numpy.testing.assert_array_equal(numpy.asarray(ours), theirs)
        else:
            tolerance = numpy.finfo(theirs.dtype).eps ** 0.7
            numpy.testing.assert_allclose(numpy.asarray(ours), theirs, rtol=tolerance, atol=tolerance)
    else:
        assert type(ours) is type(theirs)
        numpy.testing.assert_equal(ours, theirs)


def check(case, upload):
    """Ours gives NumPy's shapes, dtypes and values, or an error of NumPy's kind."""
    if not case.endswith("# raises"):
        with warnings.catch_warnings(action="ignore"):
            theirs = _evaluated(case, _Reference(), numpy.copy)
        _assert_alike(_evaluated(case, tr.numpy, upload), theirs)
        return
    with pytest.raises(_KINDS) as expected:
        _evaluated(case, _Reference(), numpy.copy)
    with pytest.raises(tr.Error) as raised:
        _evaluated(case, tr.numpy, upload)
    assert all(isinstance(raised.value, kind) for kind in _KINDS if isinstance(expected.value, kind)), raised


def check_all(cases, upload):
    errors = []
    for case in cases:
        try:
            check(case, upload)
        except Exception as error:
            error.add_note(case)
            errors.append(error)
    if errors:
        raise ExceptionGroup("cases differ from NumPy", errors)
