"""Reads a table of numbers from text. What is malformed or ambiguous is a ValueError that names its line."""

import array
import bz2
import csv
import gzip
import itertools
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Columns = str | int | Iterable[str | int]
"""Names, or numbers that count from 1. A string may list several, and ranges: `"x,y"` or `"1-4,6"`."""

SUFFIXES = tuple(
    kind + packed for kind in (".csv", ".tsv", ".txt", ".data", ".dat") for packed in ("", ".gz", ".bz2")
)

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_BLANKS = " "
"""As a delimiter, any run of spaces and tabs."""
_SAMPLE, _VOTERS = 200, 20
"""The first rows decide the layout, and the last lines the delimiter."""

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eEdD][-+]?\d+)?")
_FORTRAN = str.maketrans("dD", "ee")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ONE_NUMBER_OR_TWO = re.compile(r"[-+]?\d+([.\s]\d{3})*(,\d+([eE][-+]?\d+)?)?")
# What a spreadsheet writes for a bad value, in any language: #N/A, #NV, #DIV/0!, #NAME?, #WERT!, ########.
_ERROR = r"(#[^\s,;a-z]*[!?]|#[^\W\da-z]+/[^\W\da-z]|#NV|#NA|#GETTING_DATA|#{3,})(?![^\s,;])"
_MISSING = re.compile(
    rf"{_ERROR}|NA|na|<NA>|NaT|Err:\d+|(?i:n[/.]a\.?|[-+]?(nan|inf|infinity)|null|none|nil|missing)"
)
_COMMENT = re.compile(rf"(^\s*|^[-+.,;\seEdD\d]*[\d.][,;]?\s+)(?!{_ERROR}|#[,;])#.*")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Layout(NamedTuple):
    first: int
    """The line of the first row of data."""
    names: list[str]
    """One for each column, and empty where it has none."""
    labels: int = 0
    """How many leading columns label the rows."""


def read(path: str, columns: Columns | None = None, *, can_pick: bool = False) -> NDArray[np.float64]:
    """The numbers, less any title and the names of columns and rows.

    `can_pick` says whether the user can give `columns` for this file, and so whether to suggest it.
    """
    lines = _lines(path)
    delimiter = _delimiter(lines)
    sample = list(itertools.islice(_rows(lines, delimiter), _SAMPLE))
    wanted = None if columns is None else _listed(columns)
    layout = _layout(sample, lines, delimiter, wanted)
    picked = range(layout.labels, len(layout.names)) if wanted is None else _pick(wanted, layout.names)

    body = [row.cells for row in sample if row.line >= layout.first]
    for at in picked:
        cells = [row[at] for row in body if at < len(row)]
        if any(map(_is_name, cells)) and not any(map(_is_number, cells)):
            remedy = "Remove it"
            if can_pick:
                remedy = f"Pick the columns with --columns (columns= in Python){_example(body, layout)}"
            raise ValueError(
                f"{_column(at, layout.names)} holds text, such as {next(filter(_is_name, cells))!r:.40}. "
                + remedy
            )
    rows = (row for row in _rows(lines, delimiter) if row.line >= layout.first)
    return _values(rows, layout.names, picked, delimiter)


def _lines(path: str) -> list[str]:
    """With comments blanked, and without the empty rows that a spreadsheet leaves at the end."""
    opener = _OPENERS.get(os.path.splitext(path)[1].lower(), open)
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
        lines = []
        for line in stream:
            if "\0" in line:
                raise ValueError("it is binary or UTF-16. Save it as UTF-8 text")
            comment = "#" in line and _COMMENT.match(line)
            lines.append(comment[1].rstrip() if comment else line.strip(" \n"))
    while lines and not lines[-1].strip(",;\t "):
        lines.pop()
    return lines


def _delimiter(lines: list[str]) -> str:
    """The one that finds the most numbers in most lines. Tabs go before blanks, which hide an empty field."""

    def fit(line: str, delimiter: str) -> tuple[int, int]:
        cells = line.split(None if delimiter == _BLANKS else delimiter)
        found = [_is_number(cell.strip(' \t"')) for cell in cells if cell.strip()]
        return sum(found), -found.count(False)

    votes: Counter[str] = Counter()
    for line in itertools.islice(filter(None, reversed(lines)), _VOTERS):
        line = re.sub(r'"[^"]*"', lambda quoted: "0" if _is_number(quoted[0][1:-1]) else "text", line)
        fits = {each: fit(line, each) for each in ("\t", ";", ",", _BLANKS) if each in line + _BLANKS}
        best = max(fits, key=fits.__getitem__)
        votes[best] += fits[best][0] > 0
    return max(votes, key=votes.__getitem__, default=_BLANKS)


def _rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    texts = (line.replace("\t", " ").strip() for line in lines) if delimiter == _BLANKS else lines
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and not _is_banner(lines, line - 1, delimiter):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line:,} has a quote out of place, or too long a field: {error}") from None


def _is_banner(lines: list[str], at: int, delimiter: str) -> bool:
    """Whether a line's leading hashes decorate a comment. Otherwise they are a cell that was too narrow."""
    if not lines[at].startswith("###"):
        return False
    if delimiter != _BLANKS:
        return not re.match(rf"#+ *{delimiter}", lines[at])
    if len(words := lines[at].split()) > 1:
        return any(map(_is_name, words))
    if len(lines[-1].split()) > 1:
        return True
    # In a table of one column, only hashes above the header or a comment are sure to be no row.
    above, below = itertools.islice(lines, at), lines[at + 1 : at + 2]
    return any(not line or _is_name(line) for line in below) and not any(map(_is_number, above))


def _layout(sample: list[_Row], lines: list[str], delimiter: str, wanted: list[str] | None) -> _Layout:
    sample = [_Row(line, [cell.strip() for cell in cells]) for line, cells in sample]
    data = [cells for _, cells in reversed(sample) if any(map(_is_number, cells))]
    if not data:
        found = f": line {sample[-1].line:,} is {lines[sample[-1].line - 1]!r:.60}" if sample else ""
        raise ValueError(f"it has no numbers{found}")
    width = Counter(map(len, data)).most_common(1)[0][0]
    data = [cells for cells in data if len(cells) == width]
    numeric = [at for at in range(width) if 2 * sum(_is_number(row[at]) for row in data) >= len(data)]

    def is_data(cells: list[str]) -> bool:
        if len(cells) != width:
            return any(map(_is_number, cells)) and not any(map(_is_name, cells))
        values = [cells[at] for at in numeric] or cells
        return any(map(_is_number, values)) or (any(values) and not any(map(_is_name, values)))

    start = next(at for at, row in enumerate(sample) if is_data(row.cells))
    if not (start and len(sample[start - 1].cells) == width and sample[start - 1].cells[-1]):
        start += _is_header_with_numbers(sample[start:], numeric, wanted)
    above, body = [row for row in sample[:start] if any(row.cells)], sample[start:]
    # A spreadsheet pads a title, and the empty row below it, with delimiters.
    is_padded_title = above and len(above[-1].cells) == width and not any(above[-1].cells[1:])
    if is_padded_title and (used := _used_width([], body, width)) > 1:
        return _Layout(body[0].line, [""] * used)
    # Anywhere else, a row of bare delimiters is a row of missing values.
    body = sample[sample.index(above[-1]) + 1 :] if above else sample
    header = above[-1].cells if above else []

    width = _used_width(header, body, width)
    if not any(header[width:]):
        header = header[:width]
    if not above:
        return _Layout(body[0].line, [""] * width)
    if len(header) != width:
        return _under_a_title(_Row(above[-1].line, header), body, width, lines, delimiter, wanted)
    if len(above) > 1:
        _refuse_second_header(above[-2], above[-1], lines, delimiter)
    # pandas and R leave the columns that label the rows unnamed.
    return _Layout(body[0].line, header, next(at for at, name in enumerate(header) if name))


def _used_width(header: list[str], body: list[_Row], width: int) -> int:
    """A delimiter at the end of every line adds no column."""
    while width > 1 and not any(any(cells[width - 1 :]) for cells in (header, *(row.cells for row in body))):
        width -= 1
    return width


def _is_header_with_numbers(rows: list[_Row], numeric: list[int], wanted: list[str] | None) -> bool:
    """Whether the first of these rows names the columns, although it has numbers in it."""
    (line, cells), *below = rows
    if not below or len(cells) != len(below[0].cells):
        return False
    if any(name in cells and _span(name, len(cells)) is None for name in wanted or ()):
        return True
    if wanted and any(_is_name(cells[at]) for at in numeric if at < len(cells)):
        raise ValueError(
            f"line {line:,} has both names and numbers. If it is the header, pick the columns by name"
        )
    # pandas numbers columns that have no names, and writes every float with a point or an exponent.
    labels = next(at for at, cell in enumerate(cells) if cell)
    if cells[labels:] != [str(at) for at in range(len(cells) - labels)]:
        return False
    over_floats = not any(cell.lstrip("-").isdecimal() for row in below for cell in row.cells)
    if labels or (over_floats and len(cells) > 2):
        return True
    if over_floats and len(below) >= 10:
        raise ValueError(
            f"line {line:,} may be a row, or the numbers by which pandas names columns. "
            "Write its 0 as 0.0, or remove the line"
        )
    return False


def _refuse_second_header(upper: _Row, lower: _Row, lines: list[str], delimiter: str) -> None:
    """Of two lines that could each be the header, the lower may be a row whose values are all bad."""
    if upper.line + 1 < lower.line or len(upper.cells) != len(lower.cells) or not upper.cells[-1]:
        return
    is_prose = delimiter == _BLANKS or (", " in lines[upper.line - 1] and ", " not in lines[lower.line - 1])
    if not (is_prose and len(set(lower.cells)) == len(lower.cells) > 1):
        raise ValueError(
            f"line {lower.line:,} has no numbers, and follows the names in line {upper.line:,}: "
            f"{lines[lower.line - 1]!r:.60}. Remove one, or put an empty line below a title"
        )


def _under_a_title(
    title: _Row, body: list[_Row], width: int, lines: list[str], delimiter: str, wanted: list[str] | None
) -> _Layout:
    """The layout when the line above the data does not have a field for each column."""
    first, text = body[0].line, lines[body[0].line - 1]
    under_one_name = delimiter == "," and len(title.cells) == 1 < width
    if under_one_name and all(_ONE_NUMBER_OR_TWO.fullmatch(lines[row.line - 1]) for row in body):
        row = next(row for row in body if len(row.cells) > 1)
        raise ValueError(
            f"line {row.line:,} is {lines[row.line - 1]!r:.40} under one name, so it may be one number "
            "with a decimal comma, or two. Write decimal points, or name both columns"
        )
    is_title = (delimiter == _BLANKS or len(title.cells) == 1) and not any(map(_is_number, title.cells))
    if len(title.cells) == width - 1:
        # R's write.table names no column for the rows' labels, which it quotes unless told not to.
        labels = [row.cells[0] for row in body]
        quoted = text.startswith('"') and text.count('"') < 2 * width
        if (quoted and lines[title.line - 1].startswith('"')) or not any(map(_is_number, labels)):
            return _Layout(first, ["", *title.cells], 1)
        if all(map(str.isdecimal, labels)) and len(set(labels)) == len(labels):
            if wanted:
                return _Layout(first, ["", *title.cells], 1)
            raise ValueError(
                f"line {first:,} has {width} fields and line {title.line:,} names {width - 1}, so the first "
                "may be the row's number. Name them all, or drop the index"
            )
    if not is_title:
        raise ValueError(
            f"line {title.line:,} has {len(title.cells)} fields, and the rows below it have {width}"
        )
    return _Layout(first, [""] * width)


def _listed(columns: Columns) -> list[str]:
    """Text as it was typed. A number from Python gets a `#`, so that no column's name can shadow it."""
    if isinstance(columns, str):
        return [name.strip() for name in next(csv.reader([columns], skipinitialspace=True))]
    each = columns if isinstance(columns, Iterable) else [columns]
    return [f"#{column}" if isinstance(column, numbers.Integral) else str(column) for column in each]


def _span(text: str, width: int) -> range | None:
    """The columns that `3` or `2-5` stands for, if the table has them."""
    if match := re.fullmatch(r"#?(\d{1,9})(?:-(\d{1,9}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= width:
            return range(first - 1, last)
    return None


def _pick(wanted: list[str], names: list[str]) -> list[int]:
    picked: list[int] = []
    for text in wanted:
        named = [at for at, name in enumerate(names) if name and name == text]
        named = named or [at for at, name in enumerate(names) if name and name.casefold() == text.casefold()]
        if len(named) > 1:
            raise ValueError(f"it has {len(named)} columns named {text!r:.40}. Pick by number")
        if not (found := named or _span(text, len(names))):
            known = f": {', '.join(map(repr, names)):.200}" if any(names) else ", and have no names"
            raise ValueError(
                f"it has no column {text.removeprefix('#')!r:.40}. "
                f"Its columns count from 1 to {len(names)}{known}"
            )
        picked += found
    if not picked or len(set(picked)) < len(picked):
        raise ValueError("--columns must pick at least one column, and none twice")
    return picked


def _example(body: list[list[str]], layout: _Layout) -> str:
    """How to pick all the columns that hold numbers."""
    spans: list[str] = []
    for numeric, run in itertools.groupby(
        range(layout.labels, len(layout.names)),
        lambda at: any(at < len(row) and _is_number(row[at]) for row in body),
    ):
        if numeric:
            first, *rest = (at + 1 for at in run)
            spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f", by name or number, as in --columns {','.join(spans):.80}"


def _values(
    rows: Iterable[_Row], names: list[str], picked: Sequence[int], delimiter: str
) -> NDArray[np.float64]:
    values, width = array.array("d"), len(names)
    point: tuple[int, str] | None = None
    comma: tuple[int, str] | None = None
    # Semicolons go with decimal commas. Elsewhere a comma may mark thousands, until a value shows otherwise.
    comma_is_decimal = delimiter == ";"
    for line, cells in rows:
        if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
            raise ValueError(
                f"line {line:,} has {len(cells)} field{'s' * (len(cells) > 1)}, and the table has {width}: "
                f"{delimiter.join(cells)!r:.60}"
            )
        texts = [cells[at] for at in picked]
        joined = "\0".join(texts)
        if point is None and "." in joined:
            point = line, next(text for text in texts if "." in text)
        if "," in joined:
            comma = comma or (line, next(text for text in texts if "," in text))
            comma_is_decimal = comma_is_decimal or any(
                "," in text and not _THOUSANDS.fullmatch(text.strip()) for text in texts
            )
        try:
            parsed = _floats(joined)
        except ValueError:
            at = next(at for at in picked if not _is_finite(cells[at]))
            text = cells[at].strip()
            problem = f"holds {text!r:.40}, which is not a finite number" if text else "is empty"
            raise ValueError(f"line {line:,}, {_column(at, names)} {problem}") from None
        values.fromlist(parsed)
    if comma and point:
        raise ValueError(
            f"line {comma[0]:,} has a comma in {comma[1]!r:.40}, and line {point[0]:,} a point in "
            f"{point[1]!r:.40}. Save it with one decimal mark, and none between thousands"
        )
    if comma and not comma_is_decimal:
        raise ValueError(
            f"line {comma[0]:,} holds {comma[1]!r}, whose comma may mark decimals or thousands. "
            "Save it with decimal points, and no mark between thousands"
        )
    return np.frombuffer(values).reshape(-1, len(picked))


def _floats(joined: str) -> list[float]:
    """The numbers between NULs. A whole row at a time is several times faster than a cell at a time."""
    if "d" in joined or "D" in joined:
        joined = joined.translate(_FORTRAN)
    parsed = list(map(float, joined.replace(",", ".").split("\0")))
    if "_" in joined or not all(map(math.isfinite, parsed)):  # Python reads 2020_01 as 202001.
        raise ValueError(joined)
    return parsed


def _is_finite(text: str) -> bool:
    try:
        _floats(text)
    except ValueError:
        return False
    return True


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def _is_name(text: str) -> bool:
    """Whether a cell is words, and not a number, a damaged number, or a mark for a missing one."""
    text = text.strip()
    is_value = _MISSING.fullmatch(text) or re.fullmatch(r"\W*\d[\W\d]*([eEdD][\W\d]*)?", text)
    return any(map(str.isalpha, text)) and not is_value


def _column(at: int, names: list[str]) -> str:
    return f"column {at + 1}" + (f" ({names[at]!r:.40})" if names[at] else "")
