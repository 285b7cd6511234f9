"""The copies of a replicated tensor are equal whenever it is used as a whole."""

import numpy as np
import pytest

import tensorrelay as tr
from tests.support.interpreter import interpreted

DIFFER = r"only some copies of a replicated tensor have been written: \w+ at .*test_replicas.py.*ex.broadcast"
COMPARED = r"copies of a replicated tensor differ since \w+ at .*test_replicas.py.*ex.broadcast"


@pytest.fixture
def three():
    with interpreted(0, 3) as (ex, network):
        network.flakiness = 0
        yield ex
        ex.synchronize().result()


def copies(w):
    return [np.asarray(copy).tolist() for copy in w.shards]


WRITES = {
    "memset": lambda ex, copy: ex.memset(copy, 1),
    "operator": lambda ex, copy: copy.__iadd__(1),
    "element": lambda ex, copy: copy.__setitem__(0, 1),
    "upload": lambda ex, copy: ex.memcpy(copy, np.ones(1)),
    "tensor_op": lambda ex, copy: ex.tensor_op("not", copy, None, copy),
    "call": lambda ex, copy: ex.call(lambda array: array.fill(1), copy, writes=[copy]),
    "scatter": lambda ex, copy: tr.scatter_add(copy, [0], 1.0),
    "from a split tensor": lambda ex, copy: ex.memcpy(copy, ex.ones(1, shard=0)),
}
USES = {
    "read": lambda ex, w: ex.read(w),
    "with a split tensor": lambda ex, w: ex.zeros(4, shard=0) + w,
    "with a dense tensor": lambda ex, w: ex.zeros(4) + w,
    "through a view": lambda ex, w: w[None].T * 2,
    "element": lambda ex, w: w[0],
    "in place": lambda ex, w: w.__imul__(2),
    "as a value": lambda ex, w: ex.zeros(4, shard=0).__setitem__(..., w),
    "reduction": lambda ex, w: w.sum(),
    "product": lambda ex, w: ex.ones((4, 1), shard=0) @ w,
    "copy": lambda ex, w: w.copy(),
    "gather": lambda ex, w: w.to(1),
    "join": lambda ex, w: tr.concat([w, w]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("pending", [False, True])
def test_the_whole_is_refused_until_every_copy_has_been_written(three, write, pending):
    w = three.replicate([0.0]) * 1 if pending else three.replicate([0.0])
    for copy in w.shards:
        WRITES[write](three, copy)
        if copy is not w.shards[-1]:
            with pytest.raises(tr.UsageError, match=DIFFER):
                three.read(w)
    assert np.asarray(three.zeros(4, shard=0) + w).tolist() == [1] * 4
    WRITES[write](three, w.shards[1])
    with pytest.raises(tr.UsageError, match=DIFFER):
        three.read(w)


@pytest.mark.parametrize("use", USES)
def test_every_use_of_the_whole_is_refused(three, use):
    w = three.replicate([0.0])
    three.memset(w.shards[0], 1)
    with pytest.raises(tr.UsageError, match=DIFFER):
        USES[use](three, w)


def test_unequal_copies_are_not_saved(three, tmp_path):
    w = three.replicate([0.0])
    three.memset(w.shards[0], 1)
    with pytest.raises(tr.UsageError, match=DIFFER):
        three.save(tmp_path, {"w": w})


REMEDIES = {
    "broadcast": lambda ex, w: ex.broadcast(w.shards, 1),
    "broadcast of the part": lambda ex, w: ex.broadcast([copy[:1] for copy in w.shards], 1),
    "all_reduce": lambda ex, w: ex.all_reduce(w.shards),
    "all_reduce in buckets": lambda ex, w: [ex.all_reduce([c[at, None] for c in w.shards]) for at in (0, 1)],
    "assignment to the part": lambda ex, w: w.__setitem__(0, 5),
    "product": lambda ex, w: ex.matmul(ex.replicate(np.eye(2)), ex.replicate([5.0, 0]), w),
    "copies": lambda ex, w: [ex.memcpy(w.shards[at], w.shards[1]) for at in (0, 2)],
    "assignment": lambda ex, w: w.__setitem__(..., [5, 0]),
    "upload": lambda ex, w: ex.memcpy(w, np.array([5.0, 0])),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_what_makes_the_copies_equal_makes_the_whole_usable(three, remedy):
    w = three.replicate([0.0, 0.0])
    w.shards[1][0] = 4
    w.shards[1][0] += 1
    REMEDIES[remedy](three, w)
    assert copies(w * 2) == [[10, 0]] * 3


def test_a_write_to_part_of_the_whole_hides_no_difference(three):
    w = three.replicate([0.0, 0.0])
    w.shards[0][0] = 1
    w[1] = 2
    with pytest.raises(tr.OpError, match=COMPARED):
        three.read(w).result()


UNLIKE = {
    "other values": lambda ex, w: [ex.memset(copy, at) for at, copy in enumerate(w.shards)],
    "other places": lambda ex, w: [copy.__setitem__(at % 2, 1) for at, copy in enumerate(w.shards)],
    "one more write": lambda ex, w: [copy.__iadd__(1) for copy in (*w.shards, w.shards[2])],
    "a broadcast of another part": lambda ex, w: [
        ex.memset(w.shards[0], 1),
        ex.broadcast([copy[:1] for copy in w.shards]),
    ],
}


@pytest.mark.parametrize("name", UNLIKE)
def test_copies_that_were_all_written_but_differ_fail_the_next_use(three, name):
    w = three.replicate([0.0, 0.0])
    UNLIKE[name](three, w)
    with pytest.raises(tr.OpError, match=COMPARED):
        np.asarray(three.zeros((3, 2), shard=0) + w)
    three.recover(w)
    assert len({str(each) for each in copies(w)}) == 1


def test_a_write_to_the_whole_or_a_collective_needs_no_comparison(three):
    def launches(use):
        before = three.stats().result().launches
        use()
        three.read(w).result()
        return three.stats().result().launches - before

    w = three.replicate([1.0])
    parts = w.shards
    assert launches(lambda: w.__iadd__(1)) == 3
    assert launches(lambda: [three.memset(parts[0], 1), three.all_reduce(parts)]) == 1


def test_parts_that_were_promised_equal_are_watched_and_the_rest_of_their_buffers_is_not(three):
    arenas = [three.zeros((2, 2), on=worker) for worker in range(3)]
    w = three.from_shards([arena[:, 0] for arena in arenas], None)
    arenas[0][:, 1] = 7
    assert np.asarray(w).tolist() == [0, 0]
    arenas[0][0] = 7
    with pytest.raises(tr.UsageError, match=DIFFER):
        three.read(w)
    three.recover(w)
    assert [np.asarray(arena).tolist() for arena in arenas[:2]] == [[[7, 7], [0, 7]], [[7, 0], [0, 0]]]


def test_a_replay_is_held_to_the_same_rule(three):
    w, total = three.replicate([0.0]), three.zeros(3, shard=0)
    with three.capture() as using:
        total += w
    with three.capture() as writing:
        w.shards[0][...] += 1
    with three.capture() as spreading:
        three.broadcast(w.shards)
        total += w
    with pytest.raises(tr.UsageError, match=DIFFER), three.capture():  # noqa: PT012
        total += w
        w.shards[0][...] += 1
    using.replay()
    writing.replay(times=3)
    with pytest.raises(tr.UsageError, match=DIFFER):
        using.replay()
    spreading.replay(times=2)
    using.replay()
    assert np.asarray(total).tolist() == [9, 9, 9]


def test_copies_that_a_graph_writes_apart_are_compared_in_each_iteration(three):
    w, steps, total = (
        three.replicate([0.0]),
        [three.ones(1, on=at) for at in range(3)],
        three.zeros(3, shard=0),
    )
    with three.capture() as graph:
        total += w
        for copy, step in zip(w.shards, steps, strict=True):
            copy += step
    graph.replay(times=3)
    assert np.asarray(total).tolist() == [3] * 3
    steps[1] += 1
    with pytest.raises(tr.OpError, match=COMPARED):
        graph.replay(times=3).result()


def test_a_graph_from_before_the_promise_is_watched_too(three):
    parts = [three.zeros(1, on=worker) for worker in range(3)]
    with three.capture() as graph:
        parts[0] += 1
    w = three.from_shards(parts, None)
    graph.replay()
    with pytest.raises(tr.UsageError, match="only some copies"):
        three.read(w)


def test_recovering_after_a_failure_on_one_worker_leaves_equal_copies(three):
    w = three.replicate([1.0])
    first, second, third = w.shards
    three.memset(first, 2), three.memset(third, 2)
    with pytest.raises(tr.OpError):
        three.memset(second, 2, after=three.call(lambda: 1 / 0)).result()
    three.recover(w)
    assert copies(w) == [[2]] * 3
