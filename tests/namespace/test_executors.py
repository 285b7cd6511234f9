"""Which executor a function runs on, where its arrays lie, and what reaches the driver."""

import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy
import pytest

import tensorrelay as tr
import tensorrelay.numpy as np
from tensorrelay._ops import checkpoint_order, transfer
from tensorrelay_workers.protocol.pickling import pickled
from tests.namespace.table import block
from tests.support.sandbox import ROOT, Sandbox


def test_an_array_is_split_once_each_share_is_large_enough():
    with block(3, min_shard_bytes=800):
        axes = [
            np.zeros(299).axis,
            np.zeros(300).axis,
            np.ones((2, 200)).axis,
            np.asarray(numpy.ones(300)).axis,
        ]
        assert axes == [None, 0, 1, 0]
        assert np.zeros(300, "float32").axis is None


def test_a_large_result_of_small_replicated_operands_is_split():
    with block(2, min_shard_bytes=1 << 20):
        x = np.arange(1000.0)
        assert (x.axis, (x[:, None] - x).axis, (x[:9, None] - x).axis) == (None, 0, None)
        assert float((x[:, None] - x)[-1].sum()) == 999 * 500


def test_a_function_runs_on_its_operands_executor_and_else_on_the_innermost(executors):
    outer, inner = executors("cpu"), executors("cuda")
    with block(outer):
        x = np.arange(3)
        with block(inner):
            made = [np.ones(3), np.tril(x), np.ones(3, device=outer), x.to_device(inner)]
            thread = threading.Thread(target=lambda: made.append(np.ones(3)))
            thread.start()
            thread.join()
        assert [each.device == x.device for each in (*made, np.ones(1))] == [
            False,
            True,
            True,
            False,
            False,
            True,
        ]
        assert made[3].tolist() == [0, 1, 2]


def test_print_reads_only_the_values_that_it_shows():
    with block(3), mock.patch.object(transfer, "read", wraps=transfer.read) as read:
        assert str(np.arange(1e4).reshape(100, 100)) == str(numpy.arange(1e4).reshape(100, 100))
        assert [call.args[2].shape for call in read.call_args_list] == [(7, 7)]


def test_a_missing_function_shows_how_to_run_it():
    with pytest.raises(AttributeError, match=r"has no is_busday.*ex\.call.*ex\.map_shards"):
        _ = np.is_busday
    with (
        block(1),
        pytest.raises(tr.UsageError, match=r"numpy\.is_busday does not run.*ex\.call.*ex\.map_shards"),
    ):
        numpy.is_busday(np.ones(3))


@pytest.mark.parametrize("workers", [1, 3])
def test_the_advice_for_a_missing_function_works_as_it_is_written(workers):
    with pytest.raises(AttributeError) as raised:
        _ = np.is_busday
    with block(workers) as ex:
        x = np.arange(12.0)
        for advice in re.findall(r"ex\.\w+\(fn, x\S*\)", str(raised.value)):
            result = eval(advice, {"ex": ex, "fn": numpy.negative, "x": x})
            values = result.result() if isinstance(result, tr.Token) else result
            assert values.tolist() == [-at for at in range(12)]
    assert advice.startswith("ex.map_shards")


def run(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=200, check=False)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.slow
def test_the_default_executor_starts_by_itself_and_finishes_its_work_at_exit(tmp_path):
    program = f"""
import pathlib, time
import tensorrelay.numpy as np
from tensorrelay.numpy._base import _default
x = np.arange(3)
print(x)
_default[0].call(lambda: (time.sleep(0.5), pathlib.Path({str(tmp_path)!r}, "done").touch()))
y = x[x + 9]
"""
    with Sandbox() as sandbox:
        child = sandbox.child()
        status, printed, errors = child.run(run, "-c", program)
        sandbox.require_only(child, seconds=10)
    assert (status, printed, (tmp_path / "done").exists()) == (0, "[0 1 2]\n", True)
    assert "out of range" in errors


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example_gives_what_it_does_with_numpys_import(path):
    ours, theirs, source = {}, {}, path.read_text()
    exec(source, ours)
    exec(source.replace("import tensorrelay.numpy as np", "import numpy as np"), theirs)
    inputs = theirs["make"]()
    with block(3):
        assert [each.shape for each in ours["make"]()] == [each.shape for each in inputs]
        found = numpy.asarray(ours["run"](*map(np.asarray, inputs)))
    # Two of them draw random numbers as they run.
    rtol = {"pricing": 0.05, "randomized_svd": 1e-4}.get(path.stem, 1e-9)
    numpy.testing.assert_allclose(found, theirs["run"](*inputs), rtol, 1e-12)


def test_an_assertion_fails_on_values_that_differ():
    with block(1), pytest.raises(AssertionError, match="Mismatched elements: 2 / 3"):
        np.testing.assert_allclose(np.arange(3), np.ones(3))


def test_a_scalar_type_and_vectorize_download_nothing():
    with block(3), mock.patch.object(transfer, "read") as read:
        x = np.arange(6.0)
        results = np.uint8(x), np.float32(x.sum()), np.vectorize(round)(x)
        assert all(isinstance(each, np.ndarray) for each in results)
        read.assert_not_called()


def test_in_a_function_on_a_worker_the_namespace_is_numpy(ex):
    with block(ex):
        x, inner = np.arange(4.0), np.vectorize(lambda value: np.array([value, 1.0]).max())
        assert np.vectorize(lambda value: inner(value) + np.linalg.norm([3, 4]))(x).tolist() == [6, 6, 7, 8]
        assert ex.call(lambda kind: kind is numpy.float32, np.float32).result(60)
        with pytest.raises(tr.OpError, match="would start an executor"):
            ex.call(eval, "__import__('tensorrelay.numpy').numpy.ones(1)", {}).result(60)


def test_what_the_namespace_names_goes_to_a_worker_as_numpys_and_its_other_objects_are_refused():
    pairs = [(np.mgrid, numpy.mgrid), (np.random.rand, numpy.random.rand), (np.add.at, numpy.add.at)]
    pairs += (np.finfo("f4"), numpy.finfo("f4")), (np.linalg.norm, numpy.linalg.norm), (np.bfloat16,) * 2
    for ours, theirs in pairs:
        assert pickled(ours).open() == theirs
    for own in np.random.default_rng(0), np.random.RandomState(0).rand, np.erf:
        with pytest.raises(pickle.PicklingError, match="needs the executor"):
            pickled(own)


def test_a_tensor_is_not_equal_to_a_token_or_another_kind_of_handle():
    with block(1) as ex:
        x = np.ones(2)
        assert [ex.create_object(list), x.token, x].index(x) == 2


def test_a_file_is_overwritten_only_after_the_loads_that_read_it(tmp_path):
    with block(1), mock.patch.object(checkpoint_order, "_resolved", wraps=os.fspath) as waited:
        x = np.ones(2)
        x.tofile(tmp_path / "a")
        np.savetxt(fname=tmp_path / "b", X=x)
        np.savez(file=tmp_path / "c")
        assert [Path(call.args[0]).name for call in waited.call_args_list] == ["a", "b", "c.npz"]


def test_text_and_archives_are_written_and_read_back(tmp_path):
    with block(3):
        x = np.arange(6.0)
        np.savez(tmp_path / "a", x=x)
        numpy.savez_compressed(tmp_path / "b", x)
        np.savetxt(tmp_path / "c", x)
        x.tofile(tmp_path / "d")
        archived = np.load(tmp_path / "a.npz")["x"], np.load(tmp_path / "b.npz")["arr_0"]
        for each in *archived, np.loadtxt(tmp_path / "c"), np.fromfile(tmp_path / "d"):
            assert np.array_equal(each, x)


def test_a_file_may_change_as_soon_as_load_has_returned(tmp_path):
    with block(3):
        numpy.save(tmp_path / "a.npy", [1, 2, 3])
        x = np.load(tmp_path / "a.npy")
        numpy.save(tmp_path / "a.npy", [4])
        assert x.tolist() == [1, 2, 3]


def test_text_in_a_file_is_loaded_as_numpys_array(tmp_path):
    with block(1):
        np.savez(tmp_path / "a", name="run", x=np.ones(2))
        np.save(tmp_path / "b", np.array(["a", "bc"]))
        assert str(np.load(tmp_path / "a.npz")["name"]) == "run"
        assert np.load(tmp_path / "b.npy").tolist() == ["a", "bc"]


def test_the_other_byte_order_is_read_but_never_pretended():
    other = numpy.dtype("uint16").newbyteorder()
    with block(1):
        x = np.frombuffer(numpy.array([1, 2], other).tobytes(), other)
        assert x.tolist() == [1, 2]
        for make in x.astype, x.view, lambda dtype: np.array([1], dtype), lambda dtype: np.ones(1, dtype):
            with pytest.raises(tr.UsageError, match="byte order"):
                make(other)


@pytest.mark.parametrize("position", [4, -1])
def test_unravel_index_fails_for_a_position_out_of_range(position):
    with block(1), pytest.raises(tr.Error, match="out of range"):
        np.unravel_index(np.array([0, position]), (2, 2))[0].get()
