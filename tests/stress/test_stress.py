"""A taste of `python -m tests.stress`."""

import pytest

from tests.stress import __main__ as command
from tests.stress import kills, soak
from tests.support.sandbox import Sandbox

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def child():
    with Sandbox() as sandbox:
        yield sandbox.child()


def test_a_soak_gives_numpys_values_and_leaves_nothing_behind(child):
    # Seconds are too few to tell a leak from warming up, so the resident memory is the command's to judge.
    assert child.run(soak.run, 3, 0).ops


def test_random_programs_give_numpys_values_or_the_loss_under_real_kills(child):
    done = child.run(kills.run, 3, 0)
    assert [kill.of_node for kill in done] == [False, False, True]


def test_the_command_fails_on_a_fault(monkeypatch, capsys):
    leak = soak.Soak(8, 100, {"driver": (0, 0), "relay": (0, 2 * soak.GROWTH)})
    monkeypatch.setattr(command, "_sandboxed", lambda *_, **__: leak)
    assert command.main(["--only", "soak"]) == 1
    assert "the memory of the relay grows" in capsys.readouterr().out
