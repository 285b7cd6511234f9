"""Every name of the namespace against NumPy, dense and split.

Compiling is most of the cost, so in the simulation NumPy evaluates the fused kernels, and real workers take a
share of the cases unless TENSORRELAY_TEST_FULL is set.
"""

import os
import re

import pytest

import tensorrelay.numpy as np
from tests.namespace import coverage
from tests.namespace.table import CASES, block, check_all

EVERY = 1 if os.environ.get("TENSORRELAY_TEST_FULL") else 40


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("workers", [1, 3], ids=["dense", "split"])
def test_every_case_gives_numpys_answer(family, workers):
    with block(workers) as ex:
        check_all(CASES[family], np.asarray if workers > 1 else ex.create_dn_tensor)


def test_real_kernels_give_it_too(ex):
    with block(ex):
        check_all([case for cases in CASES.values() for case in cases][::EVERY], np.asarray)


def test_every_function_has_a_case():
    text = "\n".join(case for cases in CASES.values() for case in cases)
    used = {*re.findall(r"\bnp\.((?:linalg\.|fft\.)?\w+)", text)}
    computing = {name for name, mark in coverage.marks().items() if mark != coverage.DESCRIBES}
    on_files = {"fromfile", "load", "save", "savetxt", "savez", "savez_compressed"}
    assert {name for name in computing - used if not name.startswith("random.")} <= on_files


def test_the_manuals_table_is_current_and_has_enough_of_numpys_names():
    assert coverage.table() in coverage.PAGE.read_text(), "run python -m tests.namespace.coverage"
    assert len(coverage.of_numpy()) >= 360
