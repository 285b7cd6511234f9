"""Every name of the namespace against NumPy, dense and split.

Compiling is most of the cost, so in the simulation NumPy evaluates the fused kernels, and real workers take a
share of the cases unless TENSORRELAY_TEST_FULL is set.
"""

import os
import re

import pytest

import tensorrelay.numpy as np
from tensorrelay._api import devices
from tests.namespace import coverage
from tests.namespace.table import CASES, check_all
from tests.support.interpreter import interpreted

EVERY = 1 if os.environ.get("TENSORRELAY_TEST_FULL") else 40


@pytest.fixture
def inside(monkeypatch):
    """Opens an executor's block, in which every array is split, without closing the executor."""
    entered = []

    def enter(ex):
        monkeypatch.setattr(ex._stream, "min_shard_bytes", 0)
        devices.enter(ex._stream)
        entered.append(ex._stream)

    yield enter
    for stream in entered:
        devices.leave(stream)


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("workers", [1, 3], ids=["dense", "split"])
def test_every_case_gives_numpys_answer(family, workers, inside):
    with interpreted(0, workers, checked=False) as (ex, _):
        inside(ex)
        check_all(CASES[family], np.asarray if workers > 1 else ex.create_dn_tensor)


def test_real_kernels_give_it_too(ex, inside):
    inside(ex)
    check_all([case for cases in CASES.values() for case in cases][::EVERY], np.asarray)


def test_every_function_has_a_case():
    text = "\n".join(case for cases in CASES.values() for case in cases)
    used = {*re.findall(r"\bnp\.((?:linalg\.|fft\.)?\w+)", text)}
    computing = {name for name, mark in coverage.marks().items() if mark != coverage.DESCRIBES}
    assert {name for name in computing - used if not name.startswith("random.")} <= {"load", "save"}


def test_the_manuals_table_is_current_and_has_enough_of_numpys_names():
    assert coverage.table() in coverage.PAGE.read_text(), "run python -m tests.namespace.coverage"
    assert len(coverage.of_numpy()) >= 360
