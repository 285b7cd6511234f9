"""A reshape is a view on any number of workers, even where the shards cannot be viewed at the new shape."""

import numpy as np
import pytest

import tensorrelay as tr

HOST = np.arange(28).reshape(7, 4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_write_to_either_of_a_tensor_and_its_reshape_shows_in_the_other(many, axis):
    def run(x):
        wide, flat = x.reshape(4, 7), x.reshape(-1)
        wide[1:, 2] = -1
        x[3] += flat[:4]
        flat[[5, 27]] = wide[0, :2]
        x *= 2
        return x, wide, flat, wide.T

    for ours, expected in zip(run(many.shard(HOST, axis)), run(HOST.copy()), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), expected)


def test_a_reshape_alone_keeps_no_more_than_its_own_memory(many):
    wide = many.shard(HOST).reshape(4, 7)
    wide += 1
    np.testing.assert_array_equal(np.asarray(wide), HOST.reshape(4, 7) + 1)
    assert many.stats().result().live_bytes == HOST.nbytes


def test_a_replay_that_writes_a_tensor_reaches_its_reshape(many):
    x = many.shard(HOST)
    with many.capture() as before:
        x += 1
    wide = x.reshape(4, 7)
    with many.capture() as after:
        wide[0] *= 2
    before.replay(2)
    after.replay(2)
    expected = (HOST + 2).reshape(4, 7) * np.array([[4], [1], [1], [1]])
    np.testing.assert_array_equal(np.asarray(x), expected.reshape(7, 4))


@pytest.mark.parametrize(
    ("shift", "axis"), [(3, None), (-9, 0), (0, 1), ((1, 2), (0, 1)), (1, (0, -1)), ((1, 2), 0)]
)
def test_roll_gives_a_copy_with_numpys_values(many, shift, axis):
    for x in many.shard(HOST), many.shard(HOST, 1), many.create_dn_tensor(HOST):
        rolled = tr.roll(x, shift, axis)
        x[...] = 0
        np.testing.assert_array_equal(np.asarray(rolled), np.roll(HOST, shift, axis))


@pytest.mark.parametrize(
    ("message", "shift", "axis"),
    [("must be an integer", 0.5, 0), ("no axis 2", 1, 2), ("one for each axis", (1, 2, 3), (0, 1))],
)
def test_roll_refuses_what_numpy_does(many, message, shift, axis):
    with pytest.raises(tr.UsageError, match=message):
        tr.roll(many.shard(HOST), shift, axis)
