"""Draws a figure with matplotlib, as SVG that needs no script, font or network."""

import io
import itertools
import math
from importlib.util import find_spec
from typing import Any

import tensorrelay as tr
from tensorrelay.bench._figures import Axis, Figure

_WIDTH_INCHES, _ROW_INCHES, _MARGIN_INCHES = 9.5, 2.7, 0.8
_LEGEND_COLUMNS = 3

# The background is the reader's, so each colour has contrast on white and on near black. Markers differ too,
# for those who do not tell the colours apart.
_INK = "#737a84"
_COLOURS = ("#2b7bdc", "#14a07a", "#d9730d", "#c452a8", "#8a8f98", "#d64545")
_MARKERS = "os^DvP"
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "grid.alpha": 0.25,
    "grid.color": _INK,
    "legend.frameon": False,
    "savefig.transparent": True,
    "svg.fonttype": "none",
    "svg.hashsalt": "tensorrelay",  # The same figure then gives the same file.
    "text.parse_math": False,
}


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise tr.UsageError(
            "bench draws its plots with matplotlib, which is not installed: pip install '.[bench]' in a clone"
        )


def draw(figure: Figure) -> str:
    """One `svg` element, which serves as a file and within a page."""
    # Every command imports this module, and matplotlib is optional and slow to import.
    import matplotlib.figure
    import matplotlib.style

    columns = 3 if len(figure.panels) % 3 == 0 else min(len(figure.panels), 2)
    rows = math.ceil(len(figure.panels) / columns)
    labels = dict.fromkeys(label for panel in figure.panels for label in panel.curves)
    looks = dict(zip(labels, itertools.cycle(zip(_COLOURS, _MARKERS, strict=True))))
    lines, written = {}, io.StringIO()
    with matplotlib.style.context(["default", _STYLE]):
        size = _WIDTH_INCHES, _MARGIN_INCHES + rows * _ROW_INCHES
        sheet = matplotlib.figure.Figure(size, layout="constrained")
        sheet.suptitle(figure.title, fontweight="bold")
        for at, panel in enumerate(figure.panels, 1):
            axes = sheet.add_subplot(rows, columns, at, title=panel.title)
            for label, points in panel.curves.items():
                colour, marker = looks[label]
                across, up = [x for x, _ in points], [y for _, y in points]
                (lines[label],) = axes.plot(across, up, color=colour, marker=marker, clip_on=False)
            if figure.guide is not None:
                axes.axhline(figure.guide, color=_INK, linestyle="--", linewidth=1)
            shown = [point for curve in panel.curves.values() for point in curve]
            _scale(axes, "x", figure.x, [x for x, _ in shown])
            _scale(axes, "y", figure.y, [y for _, y in shown])
        sheet.legend([*lines.values()], [*lines], loc="outside lower center", ncols=_LEGEND_COLUMNS)
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        sheet.savefig(written, format="svg", metadata={"Title": figure.title, **unsigned})
    text = written.getvalue()
    return text[text.index("<svg") :]


def _scale(axes: Any, name: str, axis: Axis, values: list[float]) -> None:
    axes.set(**{f"{name}label": axis.label})
    if axis.scale == "linear":
        axes.set(**{f"{name}lim": (0, None)})
    else:
        axes.set(**{f"{name}scale": "log"})
    drawn = getattr(axes, f"{name}axis")
    if axis.scale == "counts":
        drawn.set_ticks(sorted(set(values)))
    elif axis.scale == "log" and values:
        # Whole decades, so that even a short range has ticks.
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        axes.set(**{f"{name}lim": (10.0**low, 10.0**high)})
    drawn.minorticks_off()
    drawn.set_major_formatter(lambda value, _: _number(value))


def _number(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"
