"""Reads a table of numbers from text, by the rules in docs/jobs.md. A ValueError names the line at fault."""

import bz2
import contextlib
import csv
import gzip
import itertools
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Columns = str | int | Iterable[str | int]
"""Names, or numbers that count from 1. A string may list several, and ranges: `"x,y"` or `"1-4,6"`."""

SUFFIXES = tuple(
    kind + packed for kind in (".csv", ".tsv", ".txt", ".data", ".dat") for packed in ("", ".gz", ".bz2")
)

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open}
_BLANKS = " "  # As a delimiter, any run of spaces and tabs.
_SAMPLE = 20  # This many last rows decide the delimiter and the width.
_is_number = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eEdD][-+]?\d+)?").fullmatch
# Bare signs, a spreadsheet's error code, what starts as a decimal does, or a mark for a missing value.
_BAD_VALUE = re.compile(
    r"\W*|#[^a-z]*|[^\w(]*\d[\d*]*[.,][\d#].*|NA|na|<NA>|NaT|\\N|Err:\d+"
    r"|(?i:n[/.]a\.?|[-+]?(nan(\(.*\))?|inf|infinity)|null|none|nil|missing|true|false)"
)
_THOUSANDS = {mark: re.compile(rf"[-+]?[1-9]\d?\d?([{mark}]\d\d\d)+([^{mark}\d]\d*)?") for mark in ".,"}
_ONE_NUMBER = re.compile(r"[-+]?\d+([.\s]\d{3})*(,\d+([eE][-+]?\d+)?)?")
_AS_PYTHON = str.maketrans("dD,", "ee.")


class Options(NamedTuple):
    columns: Columns | None = None
    header: bool | None = None
    decimal: str | None = None


def read(path: str, options: Options | None = None) -> NDArray[np.float64]:
    """The numbers, less any title and the names of columns and rows. None is a file that takes no options."""
    return _Table(_texts(path), options).values()


def _texts(path: str) -> list[str]:
    """By line number. Plain comments are blanked, as are the empty rows that a spreadsheet leaves last."""
    opener = _OPENERS.get(os.path.splitext(path)[1].lower(), open)
    texts = [""]
    with opener(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
        for text in stream:
            if "\0" in text:
                raise ValueError("it is binary or UTF-16. Save it as UTF-8 text")
            comment = "#" in text and re.search(r"(^|\s)# +[^\s,;]|^ *#+ +[A-Z]?[a-z]|(?<=\d) #[a-z]", text)
            if comment and text.count('"', 0, comment.start()) % 2 == 0:
                text = text[: comment.start()].rstrip()
            texts.append(text.strip(" \n"))
            if '"' in text and text.count('"') % 2 and re.search(r'(^|[,;\t]) *"([^"]|"")*$', text):
                for count, more in enumerate(stream, 1):  # A quoted field may span lines.
                    if more.count('"') % 2:
                        texts[-1:] = [f"{texts[-1]} {more.rstrip()}"] + [""] * count
                        break
                else:
                    raise ValueError(f"line {len(texts) - 1:,} has a quote that is never closed")
    while texts and not texts[-1].strip(",;\t "):
        texts.pop()
    return texts


def _split(text: str, delimiter: str) -> list[str]:
    if '"' not in text:
        return text.split() if delimiter == _BLANKS else list(map(str.strip, text.split(delimiter)))
    text = text.replace("\t", " ").strip() if delimiter == _BLANKS else text
    return list(map(str.strip, next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))))


def _delimiter(texts: list[str], decimal: str | None) -> str:
    """The one that finds the most numbers in most lines. Tabs go before blanks, which hide an empty field."""
    votes: Counter[str] = Counter()
    for text in texts:
        text, fits = text[:300] + _BLANKS, {}
        for each in filter(text.__contains__, "\t; " if decimal == "," and '"' not in text else "\t;, "):
            found = [bool(_is_number(cell)) for cell in _split(text, each) if cell]
            fits[each] = sum(found), -found.count(False)
        best = max(fits, key=fits.__getitem__)
        votes[best] += fits[best][0] > 0
    return max(votes, key=votes.__getitem__, default=_BLANKS)


class _Table:
    def __init__(self, texts: list[str], options: Options | None) -> None:
        self.has_options = options is not None
        columns, self.header, self.decimal = options or Options()
        self.wanted = None if columns is None else _listed(columns)
        self.text = texts
        lines = [line for line, text in enumerate(texts) if text]
        last = list(itertools.islice((text for text in reversed(texts) if text and text[0] != "#"), _SAMPLE))
        if not any(re.search(r"\d", text) for text in last[:-1]):
            last = [texts[line] for line in reversed(lines[-_SAMPLE:])]
        self.delimiter = _delimiter(last, self.decimal)
        split = [_split(text, self.delimiter) for text in last]
        if not (rows := [cells for cells in split if any(map(_is_number, cells))]):
            found = f": line {lines[-1]:,} is {texts[-1]!r:.60}" if lines else ""
            raise ValueError(f"it has no numbers in its last lines{found}")
        width = Counter(map(len, rows)).most_common(1)[0][0]
        # A delimiter that ends every line, or a tab that is always doubled, adds no column.
        split += [_split(texts[line], self.delimiter) for line in lines[:_SAMPLE] if texts[line][0] != "#"]
        used = [any(column) for column in zip(*(row for row in split if len(row) == width), strict=True)]
        self.width = sum(used) if self.delimiter == "\t" else width - used[::-1].index(True)
        rows = [cells for cells in map(self._fitted, rows) if len(cells) == self.width]
        self.numeric = [any(_is_number(row[at]) for row in rows) for at in range(self.width)]
        self.lines = self._without_comments(lines)

    def _fitted(self, cells: list[str]) -> list[str]:
        if len(cells) > self.width and not any(cells[self.width :]):
            return cells[: self.width]
        if len(cells) > self.width and self.delimiter == "\t" and sum(map(bool, cells)) == self.width:
            return list(filter(None, cells))
        return cells

    def _cells(self, line: int) -> list[str]:
        return self._fitted(_split(self.text[line], self.delimiter))

    def _without_comments(self, lines: list[int]) -> list[int]:
        """A `#` line of the table's width is a row, unless it has no number and is in the opening text."""
        lines = [at for at in lines if self.text[at][0] != "#" or len(self._cells(at)) == self.width]
        first = 0
        for at, line in enumerate(lines):
            if any(map(_is_number, cells := self._cells(line))):
                break
            if _is_text(cells):
                first = at + (self.text[line][0] == "#")
            if self.text[line][0] != "#":
                break
        return lines[first:]

    def _refusal(self, line: int, problem: str) -> ValueError:
        return ValueError(f"line {line:,} is {self.text[line]!r:.60}, {problem}")

    def _remedy(self, option: str, otherwise: str) -> str:
        return option if self.has_options else otherwise

    def _ambiguous(self, line: int, readings: str, edit: str) -> ValueError:
        option = "Say whether it is a header with --header or --no-header (header= in Python)"
        return self._refusal(line, f"which may be {readings}. {self._remedy(option, edit)}")

    def _first_row(self) -> int:
        """Where the data starts: below the last line of text that is above a full row of values."""
        for start, cells in enumerate(map(self._cells, self.lines)):  # noqa: B007
            if len(cells) == self.width and any(cells) and not _is_text(cells, self.numeric):
                break
        empty = 0
        for cells in map(self._cells, reversed(self.lines[:start])):
            words, values = sum(map(_is_name, cells)), sum(map(bool, map(_is_number, cells)))
            is_prose = all(self.numeric) and words >= values + (len(cells) == self.width)
            if len(cells) == self.width:
                is_text = _is_text(cells) and (not values or (is_prose and self.delimiter == _BLANKS))
            else:
                is_text = (is_prose or not values) and any(map(str.isalpha, "".join(filter(_is_name, cells))))
            if is_text:  # A spreadsheet pads a title, and the empty row below it, with delimiters.
                return start + empty * (self.width > 1 and not any(cells[1:]))
            start, empty = start - 1, 0 if any(cells) else empty + 1
        return start

    def _layout(self) -> tuple[list[str], list[int]]:
        """The header's fields, if there is one, and the lines of data."""
        start = self._first_row()
        above, body = self.lines[:start], self.lines[start:]
        names = self._names_in(above, body[:_SAMPLE]) if above and self.header is not False else []
        if not names and len(body) > 1 and self._is_header(body[0], body[1:_SAMPLE]):
            return self._cells(body[0]), body[1:]
        return names, body

    def _names_in(self, above: list[int], rows: list[int]) -> list[str]:
        """The fields of the last line of text, or none if it is a title."""
        line, names = above[-1], self._cells(above[-1])
        is_prose = ", " in self.text[line] and ", " not in self.text[rows[0]]
        is_header = len(names) == self.width and (self.width == 1 or any(names[1:]))
        may_split = self.header is None if is_header and is_prose else len(names) == 1 < self.width
        may_split &= self.delimiter == _BLANKS or (self.delimiter == "," and not self.decimal)
        if may_split and all(_ONE_NUMBER.fullmatch(self.text[row]) for row in rows):
            edit = "Write decimal points and no mark between thousands, or name both columns as in x,y"
            option = "Pass --decimal , for one, or --decimal . for two (decimal= in Python)"
            remedy = self._remedy(option, edit) if self.delimiter == "," else edit
            row = max(rows, key=lambda row: len(self._cells(row)))
            raise self._refusal(row, f"under one name, so it may be one number or two. {remedy}")
        if self.header is None and line - 1 in above and len(upper := self._cells(line - 1)) == self.width:
            is_title = " " in self.text[line - 1] or any(map(_is_number, upper))
            if upper[-1] and not (is_title and is_header and not any(map(_is_number, names))):
                raise self._ambiguous(line, "a header or a bad row", "Put an empty line below a title")
        if len(names) == self.width - 1:
            # R's write.table names no column for the rows' labels.
            labels = [self._cells(row)[0] for row in rows]
            if self.header or not self.numeric[0] or self._has_quoted_labels(rows) or self._picks_from(names):
                return ["", *names]
            if any(map(str.isdecimal, labels)) and len(set(labels)) == len(labels):
                readings = "a title, or a header that leaves out a column of row numbers"
                raise self._ambiguous(line, readings, "Name every column, or remove the line")
        is_title = is_header or is_prose or self.delimiter == _BLANKS or not any(names[1:])
        if not (is_title or line + 1 < rows[0]):
            raise self._misfit(line)
        return names if is_header else []

    def _is_header(self, line: int, below: list[int]) -> bool:
        """Whether a first line that could be a row names the columns."""
        cells, rows = self._cells(line), [row for row in map(self._cells, below) if len(row) == self.width]
        if self.header is False or len(cells) != self.width:
            return False
        # R quotes names, and never numbers.
        all_quoted = self.text[line].count('"') == 2 * self.width and "," not in "".join(cells)
        stands_out = all_quoted and any(cells) and self.text[below[0]].count('"') < 2 * self.width
        if self.header or self._picks_from(cells) or stands_out:
            return True
        # pandas numbers the columns that have no names, and writes every float with a point or an exponent.
        names = list(itertools.dropwhile(lambda cell: not cell, cells))
        counts = bool(names) and names == list(map(str, range(len(names))))
        years = len(set(names)) > 1 and all(re.fullmatch(r"(19|20)\d\d", name) for name in names)
        if counts or years:
            if len(names) < self.width:
                return True
            floats = (not any(row[at].lstrip("-").isdecimal() for row in rows) for at in range(self.width))
            if any(floats) or (counts and self.width > 2):
                edit = f"Remove it if it is a header, and otherwise write its {names[0]} as {names[0]}.0"
                raise self._ambiguous(line, "a header or a row", edit)
        # A word that comes again in its column is a value, as a species is.
        words = [at for at, cell in enumerate(cells) if _is_name(cell)]
        if any(all(row[at] != cells[at] for row in rows) for at in words):
            raise self._ambiguous(line, "a header or a row", "Remove it, or mend it")
        return False

    def _picks_from(self, cells: list[str]) -> bool:
        return any(name in cells and not _span(name, self.width) for name in self.wanted or ())

    def _has_quoted_labels(self, rows: list[int]) -> bool:
        """Whether the first field is always quoted, with no comma to call for it, and some other is not."""
        quoted = all(re.match(r'"(?![-+]?\d+,\d)', self.text[row]) for row in rows)
        return quoted and all(self.text[row].count('"') < 2 * self.width for row in rows)

    def _misfit(self, line: int) -> ValueError:
        count = len(self._cells(line))
        return self._refusal(
            line,
            f"which has {count} field{'s' * (count > 1)} where the table has {self.width}. "
            "Mend it, or start it with '# ' if it is no row",
        )

    def values(self) -> NDArray[np.float64]:
        header, body = self._layout()
        # pandas and R leave the columns that label the rows unnamed.
        labels = next((at for at, name in enumerate(header) if name), self._has_quoted_labels(body[:_SAMPLE]))
        names = header or [""] * self.width
        picked = range(labels, self.width) if self.wanted is None else _pick(self.wanted, names)
        if self.delimiter != ";" and self.decimal != ",":
            # Going row by row reads the other dialects, or finds the cause.
            with contextlib.suppress(ValueError):
                values = np.loadtxt(
                    [self.text[line] for line in body],
                    delimiter=None if self.delimiter == _BLANKS else self.delimiter,
                    converters=dict.fromkeys(set(range(self.width)).difference(picked), len),
                    comments=None,
                    quotechar='"',
                    ndmin=2,
                )
                if values.shape == (len(body), self.width) and np.isfinite(values).all():
                    return values if picked == range(self.width) else values.take(picked, axis=1)
        return self._row_by_row(body, names, picked)

    def _row_by_row(self, body: list[int], names: list[str], picked: Sequence[int]) -> NDArray[np.float64]:
        values = np.empty((len(body), len(picked)))
        seen: dict[str, str] = {}
        decimal: set[str] = set()
        for row, line in enumerate(body):
            if len(cells := self._cells(line)) != self.width:
                raise self._misfit(line)
            texts = [cells[at] for at in picked]
            if self.decimal:
                other = ".,".replace(self.decimal, "")
                texts = [t.replace(other, "" if _THOUSANDS[other].fullmatch(t) else "?") for t in texts]
            joined = "\0".join(texts)
            for mark in ".,":
                if mark not in decimal and mark in joined:
                    marked = [text for text in texts if mark in text]
                    seen.setdefault(mark, f"line {line:,} holds {marked[0]!r:.40}")
                    if self.decimal or not all(map(_THOUSANDS[mark].fullmatch, marked)):
                        decimal.add(mark)
            if (parsed := _floats(joined)) is None:
                at = next(at for at, text in zip(picked, texts, strict=True) if _floats(text) is None)
                raise self._bad_cell(line, at, names, may_be_header=row == 0 and not any(names))
            values[row] = parsed
        remedy = self._remedy(
            "Name the decimal mark with --decimal . or --decimal , (decimal= in Python)",
            "Save it with commas between fields, decimal points, and no mark between thousands",
        )
        if len(seen) > 1:
            raise ValueError(f"{seen[',']}, and {seen['.']}: only one mark can be decimal. {remedy}")
        for mark in seen.keys() - decimal:
            if mark == "," or self.delimiter == ";":
                raise ValueError(f"{seen[mark]}, whose {mark!r} may mark decimals or thousands. {remedy}")
        return values

    def _bad_cell(self, line: int, at: int, names: list[str], may_be_header: bool) -> ValueError:
        text = self._cells(line)[at]
        place = f"line {line:,}, column {at + 1}" + (f" ({names[at]!r:.40})" if names[at] else "")
        if not self.numeric[at] and _is_name(text):
            spans = []
            for numeric, run in itertools.groupby(range(self.width), self.numeric.__getitem__):
                first, *rest = (at + 1 for at in run)
                spans += [f"{first}-{rest[-1]}" if rest else str(first)] * numeric
            option = (
                f"Pick columns by name or number, as in --columns {','.join(spans):.80} (columns= in Python)"
            )
            return ValueError(
                f"{place} holds text, such as {text!r:.40}. {self._remedy(option, 'Remove it')}"
            )
        problem = f"holds {text!r:.40}, which is not a finite number" if text else "is empty"
        remedy = "Mend it, or start the line with '# ' to leave it out"
        if _THOUSANDS["."].fullmatch(text) or _THOUSANDS[","].fullmatch(text):
            remedy = self._remedy("Name the decimal mark with --decimal (decimal= in Python)", remedy)
        elif may_be_header:
            remedy += self._remedy(". If it is a header, pass --header (header=True in Python)", "")
        return ValueError(f"{place} {problem}. {remedy}")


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


def _floats(joined: str) -> list[float] | None:
    """The numbers between NULs, if all are finite. A row at a time is faster than a cell at a time."""
    with contextlib.suppress(ValueError):
        parsed = list(map(float, joined.translate(_AS_PYTHON).split("\0")))
        if "_" not in joined and all(map(math.isfinite, parsed)):  # Python reads 2020_01 as 202001.
            return parsed
    return None


def _is_name(text: str) -> bool:
    return not (_is_number(text) or _BAD_VALUE.fullmatch(text))


def _is_text(cells: list[str], among: Iterable[bool] = itertools.repeat(True)) -> bool:
    """Whether a line has a name in it. One word over and over is a mark for missing values."""
    return any(map(_is_name, itertools.compress(cells, among))) and (len(cells) == 1 or len(set(cells)) > 1)
