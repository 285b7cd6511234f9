"""What `tensorrelay bench` writes, from parts that measure nothing."""

import importlib
import json
import re
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from tensorrelay._text import columns
from tensorrelay.bench import _document, _plot
from tensorrelay.bench._figures import Axis, Figure, Panel
from tensorrelay.bench._measure import Report, Row, WrongResultError, faster
from tensorrelay.cli import main

PARTS = ["replay", "metg", "scaling", "devices"]
SVG = "{http://www.w3.org/2000/svg}"
MARKUP = '_<b a="1">R&D</b> $x^$ [bold]:smile:'


def report(name, words="plain"):
    figure = Figure(
        name, words, Axis(words, "log"), Axis(words), [Panel(words, {words: [(1, 0), (100, 80)]})], 50
    )
    rows = [faster(words, "ms", 1, words, 2, 4), faster("met", "ms", 1, "", 5, 4), Row("plain", 1, "us")]
    nodes = [{"node": node, "cpu": words} for node in "ab"]
    return Report(name, {"size": words}, rows, nodes=nodes, notes=[words], figures=[figure])


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The options that each part was run with."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_plot, "draw", lambda _: "<svg/>")  # Drawing is slow, and has its own test.
    found = {}
    for name in PARTS:

        def run(name=name, **options):
            found[name] = options
            return report(name)

        monkeypatch.setattr(importlib.import_module(f"tensorrelay.bench._{name}"), "run", run)
    return found


def bench(*words):
    return CliRunner().invoke(main, ["bench", *words], catch_exceptions=False)


def test_plain_bench_runs_every_part_and_writes_over_no_earlier_report(asked, tmp_path):
    result = bench()
    assert list(asked) == PARTS
    assert "2x the speed" in result.stdout
    assert "bench-report/report.html" in result.stderr
    names = {path.name for path in (tmp_path / "bench-report").iterdir()}
    assert names == {"report.html", "report.json", *(f"{name}.svg" for name in PARTS)}
    assert "bench-report-2/report.html" in bench().stderr


def test_each_part_gets_the_options_that_it_takes_and_its_own_defaults(asked, tmp_path):
    printed = json.loads(
        bench("--address=head:1", "--device=cpu", "--repeats=7", "--out=a/b", "--json").stdout
    )
    shared = {"address": "head:1", "repeats": 7}
    assert asked == {
        "replay": {**shared, "device": "cpu"},
        "metg": {**shared, "workers": 2},
        "scaling": {**shared, "device": "cpu", "workers": None, "megabytes": 256},
        "devices": {**shared, "workers": 16},
    }
    written = json.loads((tmp_path / "a/b/report.json").read_text())
    assert {**written, "written": None} == {**printed, "written": None}
    assert [part["benchmark"] for part in written["benchmarks"]] == PARTS
    assert [node["node"] for node in written["nodes"]] == ["a", "b"]
    assert {"cpu", "cores", "memory_gib", "python", "tensorrelay", "ray", "numpy"} <= written[
        "machine"
    ].keys()


def test_a_part_writes_files_only_when_it_is_told_where(asked, tmp_path):
    assert json.loads(bench("metg", "--json").stdout)["benchmark"] == "metg"
    assert not list(tmp_path.iterdir())
    bench("metg", "--out=here")
    assert {path.name for path in (tmp_path / "here").iterdir()} == {"report.html", "report.json", "metg.svg"}


@pytest.mark.parametrize(("failing", "kept"), [("replay", None), ("scaling", PARTS[:2])])
def test_a_wrong_result_fails_the_command_and_keeps_the_parts_before_it(
    asked, monkeypatch, tmp_path, failing, kept
):
    def wrong(**_):
        raise WrongResultError("A peer gave a wrong result")

    monkeypatch.setattr(sys.modules[f"tensorrelay.bench._{failing}"], "run", wrong)
    result = bench()
    assert (result.exit_code, "wrong result" in result.stderr) == (1, True)
    if kept is None:
        assert not list(tmp_path.iterdir())
    else:
        written = json.loads((tmp_path / "bench-report/report.json").read_text())
        assert [part["benchmark"] for part in written["benchmarks"]] == kept


def test_what_would_waste_a_run_is_refused_before_it(asked, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    assert "--out file: cannot be written" in bench("--out=file").stderr
    assert "--address before metg has no effect" in bench("--address=head:1", "metg").stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "matplotlib, which is not installed" in bench("devices", "--out=here").stderr
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert "pip install '.[bench]' in a clone" in bench().stderr
    assert not asked


def test_the_page_escapes_its_text_and_needs_nothing_else():
    files = _document.files([report("metg", MARKUP)])
    page = ElementTree.fromstring(files["report.html"])
    assert not [*page.iter("b"), *page.iter(f"{SVG}b")]
    assert MARKUP in [cell.text for cell in page.iter("td")]
    texts = [text.text for text in ElementTree.fromstring(files["metg.svg"]).iter(f"{SVG}text")]
    assert texts.count(MARKUP) == 5  # Two titles, two axes and the legend.
    assert {"1", "10", "100", "0", "80"} <= set(texts)
    assert len(list(page.iter(f"{SVG}svg"))) == 1
    assert not re.search(r"<script|<link|src=|href=.(?!#)|url\((?!#)|@import", files["report.html"])
    assert page.find("body/h2").text == "Targets: 1 of 2 met"
    assert f"2 nodes with workers: cpu {MARKUP}." in [p.text for p in page.iter("p")]


def test_a_table_in_a_pipe_keeps_its_text_whole_and_as_it_is(asked, monkeypatch):
    words = " ".join([MARKUP] * 10)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setattr(
        sys.modules["tensorrelay.bench._metg"], "run", lambda **_: report("metg", f"{words}\x1b")
    )
    assert bench("metg").stdout.count(f"{words}\\x1b") == 5
    assert columns([["1", words], ["100", "\x1b\n"]], right=[0]) == [f"  1  {words}", "100  \\x1b\\n"]
