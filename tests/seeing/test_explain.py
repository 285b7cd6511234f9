"""`token.explain()` follows a wait down to its root."""

import os
import re
import time

import pytest

import tensorrelay as tr

REAL_RESULT = tr.Token.result


def chain(token):
    """Its lines, without the paths and the addresses."""
    return re.sub(r" at \S+?:\d+| object at 0x\w+", "", token.explain()).split("\n  -> ")


def test_a_wait_is_followed_across_buffers_copies_and_workers_to_the_users_ref(sim):
    ex, network = sim
    a, b, (ref, resolve) = ex.zeros(3), ex.zeros(3, on=1), network.gate()
    held = ex.memset(a, 1, after=ref)
    ex.memcpy(b, a)
    last = ex.wait(ex.memset(ex.zeros(3, on=1), 0, after=ex.read(b)))
    network.run()
    assert chain(last) == [
        "wait waits for",
        "memset, on worker 1, comes after",
        "read, on worker 1, waits for a tensor that is in use by",
        "memcpy, on worker 1, waits for another rank,",
        "memcpy, on worker 0, waits for a tensor that is in use by",
        "memset, on worker 0, waits for <tests.faults.network.Ref>",
    ]
    assert f"memset at {__file__}:" in held.explain()
    assert chain(ex.synchronize())[1:] == chain(held)
    resolve(None)
    last.result()
    assert chain(last) == ["wait is done"]


def test_a_collective_points_to_the_part_that_holds_it_up(sim):
    ex, network = sim
    a, b, (ref, _) = ex.zeros(3), ex.zeros(3, on=1), network.gate()
    held = ex.memset(b, 1, after=ref)
    token = ex.all_reduce([a, b])
    network.run()
    for waiting in token, a.token:
        assert chain(waiting)[-2:] == [
            "all_reduce, on worker 1, waits for a tensor that is in use by",
            *chain(held),
        ]
    held.cancel()
    network.run()
    assert chain(token) == ["all_reduce has failed with OpCancelledError"]


def test_an_op_that_has_only_just_been_submitted_is_followed_to_its_root(sim):
    ex, network = sim
    x, (ref, _) = ex.zeros(3), network.gate()
    network.run()
    assert chain(ex.memset(x, 1, after=ref))[-1].endswith("Ref>")


def test_tokens_of_one_line_each_follow_their_own_op(sim):
    ex, network = sim
    tokens = [ex.from_ref(network.gate()[0], on=worker) for worker in range(2)]
    network.run()
    assert [chain(token)[1][:21] for token in tokens] == ["from_ref, on worker 0", "from_ref, on worker 1"]


def test_a_restore_and_a_second_save_are_followed_to_what_holds_the_first_save(sim, tmp_path):
    ex, network = sim
    held = ex.zeros(3, after=network.gate()[0])
    ex.save(tmp_path, {"x": held})
    second = ex.save(tmp_path, {"x": ex.zeros(3, on=1)})
    restored = ex.restore(tmp_path)["x"]
    network.run()
    assert [chain(token)[-1] for token in (second, restored.token)] == chain(held.token) * 2


def test_a_long_chain_shows_its_two_ends(sim):
    ex, network = sim
    x, (ref, _) = [ex.zeros(3, on=worker) for worker in range(2)], network.gate()
    token = ex.memset(x[0], 0, after=ref)
    for turn in range(1, 40):
        token = ex.memset(ex.zeros(1, on=turn % 2), 0, after=token)
    network.run()
    lines = chain(token)
    assert (len(lines), lines[6][:11], lines[-1][-4:]) == (13, "28 more ops", "Ref>")


def test_a_timeout_names_the_function_that_is_in_the_way(cpu_ex, tmp_path):
    def block(folder):
        (folder / "started").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)

    x = cpu_ex.zeros(3)
    cpu_ex.call(block, tmp_path, on=0)
    try:
        while not os.path.exists(tmp_path / "started"):
            time.sleep(0.01)
        with pytest.raises(
            TimeoutError, match=r"(?s)read at .* is not done after 1 s.*-> call at .*, on worker 0"
        ):
            cpu_ex.read(x).result(timeout=1)
    finally:
        (tmp_path / "go").touch()


def test_without_an_answer_it_says_what_the_driver_knows(sim):
    ex, _ = sim
    first = ex.zeros(3).token
    second = ex.zeros(3).token
    with pytest.raises(TimeoutError, match="has not said why, and its oldest op is\n  -> zeros"):
        REAL_RESULT(second, 0)
    assert not first.done()
