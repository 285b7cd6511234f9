"""A block that leaves another tensor where it took one from is refused: a replay would not be the loop."""

import collections
import contextlib
import dataclasses
import functools
import gc
import textwrap
import threading
import types

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay._api.capture import rebinding, scopes
from tests.support.interpreter import interpreted


@pytest.fixture
def ex():
    with interpreted(workers=2) as (ex, network):
        network.flakiness = 0
        yield ex


@dataclasses.dataclass(slots=True)
class Slotted:
    u: object
    v: object

    def swap(self):
        self.u, self.v = self.v, self.u


def stepper(u, v):
    while True:
        v[...] = u + 1
        u, v = v, u
        yield


def delegating(u, v):
    yield from stepper(u, v)


def counter(x, factor=2):
    def step():
        nonlocal x
        x = x * factor

    return step


class Installed:
    __module__ = "numpy"

    def __init__(self, it):
        self.it = it

    def add(self, amount):
        self.it += amount


NAMES = {
    "np": np,
    "tr": tr,
    "collections": collections,
    "functools": functools,
    "types": types,
    "Slotted": Slotted,
    "stepper": stepper,
    "counter": counter,
    "delegating": delegating,
    "nest": Installed,
    "threading": threading,
}

# What comes before the block, the block, and the place that the error names.
REBINDINGS = {
    "swap": ("", "v[...] = u + 1; u, v = v, u", "u|v"),
    "kept under another name": ("", "old = u; u = u * 2", "u"),
    "held elsewhere": ("held = [u]", "u = u * 2", "u"),
    "another view": ("u = u[:, None]", "v += u.sum(); u = u[::-1]", "u"),
    "an element": ("t = u[0]; held = t", "t += 1", "t"),
    "only on one branch": ("held = u", "\nif len(v) > 9: u = v\nu = u + 1", "u"),
    "in a handler": ("held = u", "\ntry: 1 / 0\nexcept ZeroDivisionError: u = u + 1", "u"),
    "attributes": ("s = types.SimpleNamespace(u=u, v=v)", "s.v[...] = s.u; s.u, s.v = s.v, s.u", r"s\.u"),
    "slots": ("s = Slotted(u, v)", "s.v[...] = s.u + 1; s.swap()", r"s\.u"),
    "a bound method": ("swap = Slotted(u, v).swap", "v[...] = u + 1; swap()", r"swap\.__self__\.u"),
    "a class": ("S = type('S', (), {'u': u, '__module__': __name__})", "S.u = S.u * 2", r"S\.u"),
    "a list": ("s = [u, v]", "s[1][...] = s[0]; s.reverse()", r"s\[0\]"),
    "a long list": ("s = [0.5] * 100 + [u]", "s[100] = s[100] * 2", r"s\[100\]"),
    "a history": ("s = [u]", "s.append(s[-1] * 2)", r"s\[-1\]"),
    "a dict": ("s = {'a': {('b', 1): u}}", "s['a']['b', 1] = s['a']['b', 1] * 2", r"s\['a'\]\[\('b', 1\)\]"),
    "a new tuple": ("s = (u, v)", "s = (s[0] + s[1], s[1])", r"s\[0\]"),
    "a deque": ("s = collections.deque([u, v])", "s[1][...] = s[0]; s.rotate()", r"s\[0\]"),
    "an array of objects": ("s = np.empty(1, object); s[0] = u", "s[0] = s[0] * 2", r"s\[0\]"),
    "a closure": ("step = counter(u)", "step()", "step's variable x"),
    "a partial": ("step = functools.partial(counter(u))", "step()", r"step\.func's variable x"),
    "a generator": ("steps = stepper(u, v)", "next(steps)", "steps's variable [uv]"),
    "a number": ("total = 0", "total += u.sum()", "total"),
    "a number in an attribute": ("s = Slotted(0.0, v)", "s.u = s.u + u.sum()", r"s\.u"),
    "a host array": ("total = np.zeros(4)", "total = total + v", "total"),
    "a host list": ("total = [0.0] * 4", "total = v + total", "total"),
    "a moving average": ("m = 1.0", "m = 0.5 * m + 0.5 * u", "m"),
    "a counter": ("s = collections.defaultdict(float)", "s['loss'] += u.sum()", r"s\['loss'\]"),
    "a list of totals": ("s, i = [0, 0], 1", "s[i] += u.sum()", r"s\[1\]"),
    "a lazy attribute": ("s = Slotted(None, v)", "s.u = u + 0 if s.u is None else s.u + u", r"s\.u"),
    "a lazy item": ("s = {}", "s['m'] = s.get('m', 0) + u", r"s\['m'\]"),
    "a number in a closure": ("step = counter(1, u)", "step()", "step's variable x"),
    "a wrapped generator": ("steps = enumerate(delegating(u, v)); next(steps)", "next(steps)", "steps.*[uv]"),
    "a thread's own": ("s = threading.local(); s.u = u", "s.u = s.u * 2", "s.*u.*"),
    "a cached object": ("s = functools.cache(lambda: Slotted(u, v)); s()", "s().u = s().u * 2", r"s.*\.u"),
    "among much data": ("s = [{'id': [i]} for i in range(99)] + [[u]]", "s[99][0] = u * 2", r"s\[99\]\[0\]"),
    "objects of an installed package": (
        "s = nest(nest(nest(u)))",
        "t = s.it.it; t.it = t.it * 2",
        r"s(\.it)+",
    ),
    "a method of such an object": ("s = nest(0)", "s.add(u.sum())", r"s\.it"),
}

# Each ends with `u` as 4 after two iterations.
HARMLESS = {
    "there and back": ("", "\nfor _ in range(2): v[...] = u + 0.75; u, v = v, u"),
    "a result of a warm-up": ("y = u * 2", "y = u * 2; u[...] = y"),
    "an alias that is set first": ("y = u", "y = u * 2; u[...] = y"),
    "the variable of an inner loop": ("\nfor t in v, u: pass", "\nfor t in u, v: t *= 2"),
    "objects in an inner loop": ("s = [Slotted(u, 0), Slotted(v, 0)]; t = s[0]", "\nfor t in s: t.u *= 2"),
    "the same view again": ("", "u = u[...]; u *= 2"),
    "a placeholder": ("s = Slotted(0.0, None)", "s.u = s.v = u * 2; u[...] = s.u"),
    "a placeholder like a constant": ("s = types.SimpleNamespace(z=0)", "u *= 2; s.z = tr.maximum(u, 0)"),
    "a placeholder set in a loop": ("y = 0.0", "\nfor _ in range(1): y = u * 2\nu[...] = y"),
    "a new item": ("s = {}", "s['y'] = u * 2; u[:] += s['y'] - u"),
    "another object's attribute": ("s, t = types.SimpleNamespace(), Slotted(u, v)", "s.v = t.v; u *= 2"),
    "a list that keeps tensors": ("s = [u]", "s.append(u + 1); u *= 2"),
    "tensors that it does not use": ("w = v + 1", "u *= 2; v, w = w, v"),
}


def run(ex, scope, make, before, block):
    """Runs the program as a script or as a function's body, and gives `u` after two iterations."""
    program = f"{before}\nwith ex.capture() as graph:\n{textwrap.indent(block.strip(), '    ')}\n"
    program += "graph.replay(times=2)\nfound.append(np.asarray(u))"
    if scope == "function":
        program = f"def main(u, v):\n{textwrap.indent(program, '    ')}\nmain(*given)"
    else:
        program = f"u, v = given\n{program}"
    names = NAMES | {
        "__name__": __name__,
        "ex": ex,
        "found": [],
        "given": (make(np.ones(4)), make(np.ones(4))),
    }
    exec(program, names)
    return names["found"][0]


@pytest.mark.parametrize("scope", ["script", "function"])
@pytest.mark.parametrize("name", REBINDINGS)
def test_a_rebinding_is_refused_by_name(ex, scope, name):
    before, block, place = REBINDINGS[name]
    for make in ex.create_dn_tensor, ex.replicate:
        with pytest.raises(tr.UsageError, match=rf"`({place})` is (read and then )?rebound.*[Ww]rite into"):
            run(ex, scope, make, before, block)


@pytest.mark.parametrize("scope", ["script", "function"])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_a_loop_would_not_carry_is_not_refused(ex, scope, name):
    for make in ex.create_dn_tensor, ex.shard:
        assert run(ex, scope, make, *HARMLESS[name]).tolist() == [4] * 4


def test_a_global_that_a_function_rebinds_is_refused(ex):
    before = "held = u\ndef step():\n    global u\n    u = u * 2"
    with pytest.raises(tr.UsageError, match="`u` is rebound"):
        run(ex, "script", ex.shard, before, "step()")


@contextlib.contextmanager
def captured(ex):
    with ex.capture() as graph:
        yield graph


def test_a_block_is_seen_through_other_context_managers(ex):
    x = held = ex.ones(3)
    with pytest.raises(tr.UsageError, match="`x` is rebound"), captured(ex):
        x = x * 2
    x = held
    with pytest.raises(tr.UsageError, match="`x` is rebound"), contextlib.ExitStack() as stack:  # noqa: PT012
        stack.enter_context(ex.capture())
        x = x * 2


def test_looking_runs_none_of_the_users_code(ex):
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

        def __iter__(self):
            raise AssertionError

    touchy, x = Touchy(a=1), ex.ones(3)
    with ex.capture() as graph:
        x *= 2
    graph.replay(times=2)
    assert (np.asarray(x).tolist(), len(touchy)) == ([4] * 3, 1)


def test_looking_stops_short_of_all_that_a_framework_holds(ex, monkeypatch):
    framework, x, looked = Installed([[Installed(at) for at in range(60)] for _ in range(60)]), ex.ones(3), []
    monkeypatch.setattr(rebinding, "MAX_OUTSIDE", 100)
    monkeypatch.setattr(
        scopes, "_attributes", lambda value, real=scopes._attributes: looked.append(id(value)) or real(value)
    )
    with ex.capture():
        x *= 2
    assert 0 < len({id(each) for row in framework.it for each in row}.intersection(looked)) < 100


def test_looking_leaves_what_locals_gave(ex):
    x = ex.ones(3)
    config = locals()
    with ex.capture():
        x *= 2
    assert config["x"] is x


def test_looking_keeps_no_tensor_alive(ex):
    x, spare = ex.ones(1000), [ex.ones(1000)]
    gc.disable()
    try:
        with ex.capture() as graph:
            x += 1
        del x, spare, graph
        assert ex.stats().result().live_bytes == 0
    finally:
        gc.enable()
