"""The files of a run: JSON, one page that needs nothing else, and each plot by itself."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from html import escape
from typing import Any

from tensorrelay.bench import _plot
from tensorrelay.bench._hardware import alike
from tensorrelay.bench._measure import HEADINGS, Report, Row

PAGE = "report.html"

_STYLE = """
:root { color-scheme: light dark; --paper: #fff; --ink: #24292f; --dim: #57606a; --rule: #d8dee4;
  --yes: #1a7f37; --no: #cf222e }
@media (prefers-color-scheme: dark) { :root { --paper: #0d1117; --ink: #e6edf3; --dim: #9da7b3;
  --rule: #30363d; --yes: #3fb950; --no: #ff7b72 } }
body { background: var(--paper); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
  max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem }
svg { display: block; max-width: 100%; height: auto; margin: 1rem 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--rule); padding: .3rem .5rem; text-align: left }
td:nth-child(2), td:nth-child(n+4) { white-space: nowrap }
th:nth-child(2), td:nth-child(2), th:nth-child(4), td:nth-child(4) { text-align: right }
.met td:last-child { color: var(--yes) }
.missed td:last-child { color: var(--no); font-weight: 600 }
.facts { color: var(--dim); font-size: 13px }
"""


def as_json(reports: Sequence[Report]) -> dict[str, Any]:
    return {
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": reports[0].machine,
        "nodes": _nodes(reports),
        "benchmarks": [report.as_json() for report in reports],
    }


def files(reports: Sequence[Report]) -> dict[str, str]:
    """Each one's text, by its name."""
    whole = as_json(reports)
    plots = {f"{figure.name}.svg": _plot.draw(figure) for report in reports for figure in report.figures}
    page = "\n".join(_page(reports, plots, whole["written"]))
    return {"report.json": json.dumps(whole, indent=2) + "\n", PAGE: page, **plots}


def facts(known: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in known.items() if value is not None)


def _nodes(reports: Sequence[Report]) -> list[dict[str, Any]]:
    """Of the benchmark that used the most: each has an embedded Ray of its own, with a new id."""
    return max((report.nodes for report in reports), key=len)


def _page(reports: Sequence[Report], plots: Mapping[str, str], written: str) -> Iterator[str]:
    yield '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"/>'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1"/>'
    yield f"<title>Tensorrelay benchmarks</title><style>{_STYLE}</style></head><body>"
    yield _tag("h1", "Tensorrelay benchmarks")
    yield _tag("p", f"Written {written}. Driver: {facts(reports[0].machine)}.", "facts")
    for count, kind in alike(_nodes(reports)):
        yield _tag("p", f"{count} {'node' if count == 1 else 'nodes'} with workers: {facts(kind)}.", "facts")
    if judged := [row for report in reports for row in report.rows if row.met is not None]:
        yield _tag("h2", f"Targets: {sum(bool(row.met) for row in judged)} of {len(judged)} met")
        yield from _table(judged)
    for report in reports:
        yield _tag("h2", f"tensorrelay bench {report.benchmark}")
        yield from (_tag("p", note) for note in report.notes)
        yield from (plots[f"{figure.name}.svg"] for figure in report.figures)
        yield from _table(report.rows)
        yield _tag("p", facts(report.settings), "facts")
    yield "</body></html>\n"


def _table(rows: Iterable[Row]) -> Iterator[str]:
    yield f'<div class="table"><table><tr>{"".join(_tag("th", heading) for heading in HEADINGS)}</tr>'
    for row in rows:
        start = {None: "<tr>", True: '<tr class="met">', False: '<tr class="missed">'}[row.met]
        yield f"{start}{''.join(_tag('td', cell) for cell in row.cells())}</tr>"
    yield "</table></div>"


def _tag(name: str, words: str, kind: str = "") -> str:
    style = f' class="{kind}"' if kind else ""
    return f"<{name}{style}>{escape(words)}</{name}>"
