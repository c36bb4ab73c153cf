"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rlhub.core.format import Conversion
from rlhub.core.guesses import setting, with_option
from rlhub.core.source import Source
from rlhub.core.wording import counted
from rlhub.errors import DamagedFileError, FormatError, UsageError, unknown_choice

from .._common.field_names import find_fields
from .categories import as_categories, kept_as_written
from .cells import NO_VALUE, Cells, Notation, filled, guess_decimal, is_number, may_be_rounded, parsed
from .columns import Batch
from .text import BATCH_CHARACTERS, Lines
from .totals import ColumnSums, is_total_label

_DELIMITERS = ",;\t| "
_MARK_NAMES = {"comma": ",", "point": ".", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
HEADER_WITHIN_LINES = 50
_FIRST_CHARACTERS = 1 << 16
_NO_UNITS = {word.lower() for word in NO_VALUE} | {"nan", "inf", "-inf"}


class LineReader(Protocol):
    """A text file, or a sheet that is spelt out as one."""

    file: str
    count: int

    def read(self, characters: int) -> list[str]: ...


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    known: int
    """How many of the names belong to fields."""


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line.strip("\n ")], **_dialect(delimiter)), [])]
    return []


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _known(names: list[str], mapping: Mapping[str, Any] | None) -> int:
    try:
        return sum(map(len, find_fields(names, mapping).values()))
    except (FormatError, UsageError):
        return _known(names, None)


def find_header(lines: list[str], delimiters: str = _DELIMITERS, mapping: Any = None) -> Header | None:
    """Among the first lines, the one with most names of fields, or else with most names, above a row of values."""
    candidates: list[Header] = []
    for delimiter in delimiters:
        if delimiter == " " and candidates:
            break
        above: list[Header] = []
        for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
            cells = _cells(line.lstrip("# "), delimiter)  # np.savetxt writes its header as a comment.
            names = [cell for cell in cells if cell and not is_number(cell)]
            if any(map(is_number, cells)) and (fits := [one for one in above if len(one.cells) <= len(cells)]):
                candidates += fits if delimiter != " " else []
                if any(one.known > 1 for one in fits):
                    break
            if names and len(cells) > 1:
                above.append(Header(number, delimiter, cells, _known(cells, mapping)))
        candidates += [one for one in above if one.known > 1 + (delimiter == " ")]
    return max(candidates, key=_merit, default=None)


def _merit(header: Header) -> tuple[int, int, int]:
    return header.known, sum(bool(cell) and not is_number(cell) for cell in header.cells), -header.line


def is_numbers_alone(lines: list[str]) -> bool:
    """Whether a file's first lines are those of a table that lacks its header."""
    rows = [re.split(r"[,;\s]+", line.strip()) for line in lines[:2]]
    return len(rows) == 2 and all(len(row) > 1 and all(map(is_number, row)) for row in rows)


def _mark(conversion: Conversion, option: str) -> str | None:
    given = conversion.options.get(option)
    mark = None if given is None else _MARK_NAMES.get(str(given).lower(), str(given))
    if option == "decimal" and mark not in (None, ".", ","):
        raise unknown_choice("decimal mark", given, ("point", "comma"))
    if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
        raise UsageError(f"{option} is one character, or tab or space, not {given!r}.")
    return mark


def stated_notation(conversion: Conversion) -> Notation | None:
    stated = _mark(conversion, "decimal")
    return Notation(stated, is_stated=True) if stated else None


def csv_batches(source: Source, name: str, conversion: Conversion) -> Generator[Batch, None, None]:
    """The rows below a CSV file's header, a few megabytes at a time."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # A cell may hold a whole image.
    with closing(Lines(source, name, conversion)) as lines:
        texts = lines.read(_FIRST_CHARACTERS)
        header = find_header(texts, _mark(conversion, "delimiter") or _DELIMITERS, conversion.options.get("map"))
        if header is None:
            raise FormatError(
                f"{lines.file} has no row of column names in its first {HEADER_WITHIN_LINES} lines. Add one, such "
                "as obs_0,obs_1,action,reward,done, or name the delimiter with "
                f"{with_option('delimiter', 'CHARACTER')}."
            )
        yield from body_batches(lines, texts, header, conversion, stated_notation(conversion))


def body_batches(
    lines: LineReader, texts: list[str], header: Header, conversion: Conversion, notation: Notation | None
) -> Iterator[Batch]:
    """The rows below the header, which is among the `texts` that were read first."""
    if header.line > 1:
        conversion.note(f"The column names are on line {header.line}. The lines above it were left out.")
    body = _Body(lines, header, conversion, notation)
    yield body.batch(texts[header.line :] or lines.read(_FIRST_CHARACTERS))
    # Each column of each batch is an array, so a wide table needs larger batches.
    while texts := lines.read(BATCH_CHARACTERS * min(1 + len(header.cells) // 256, 16)):
        yield body.batch(texts)
    # A word that comes again is a value of its column.
    if len(body.steps_called_total) == 1 and not body.totals:
        conversion.warn(
            f"{lines.file}, line {body.steps_called_total[0]} is labelled as a total, but does not hold the sums "
            f"of the rows above, so it was kept. {with_option('totals', 'sums')} confirms that, and "
            f"{with_option('totals', 'labelled')} leaves it out."
        )


class _Body:
    """Parses the lines below a header, one batch after another.

    The parser is the standard library's. Arrow's is faster, but it cannot tell the line of a row, skip the space
    before a quote, or keep the rows with too many cells that unquoted vectors make. Regular lines of numbers go to
    NumPy's, without which a large table takes 1.7 times as long.
    """

    def __init__(self, lines: LineReader, header: Header, conversion: Conversion, notation: Notation | None) -> None:
        self.lines, self.header, self.conversion = lines, header, conversion
        self.names = [cell or f"column {number}" for number, cell in enumerate(header.cells, 1)]
        self.named_width = max(number for number, cell in enumerate(header.cells, 1) if cell)
        self.notation, self.categories = notation, kept_as_written(self.names, conversion)
        self.plain: set[str] = set()
        """The columns that had only plain numbers in the last batch."""
        self.totals = setting(conversion, "totals", ("none", "sums", "labelled"))
        self.sums, self.subtotals = ColumnSums(), ColumnSums()
        self.steps_called_total: list[int] = []
        """The lines that have the label of a row of totals, but other numbers."""
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise FormatError(f"{lines.file}, line {header.line}: two columns are called {twice[0]!r}. Rename one.")

    def batch(self, texts: list[str]) -> Batch:
        """The rows that start in these lines, which are the last that were read."""
        first = self.lines.count - len(texts) + 1
        if (columns := self._regular(texts)) is None:
            columns, lines = self._row_by_row(texts, first)
        else:
            self._add_to_sums(columns)
            lines = list(range(first, first + len(texts)))
        self.plain = {
            name
            for name, cells in columns.items()
            if cells.values.dtype == np.float64 and cells.values.ndim == 1 and not cells.gaps.any()
        }
        notation = self.notation or Notation()
        return Batch(columns=columns, file=self.lines.file, lines=np.array(lines, np.int64), notation=notation)

    def _row_by_row(self, texts: list[str], first: int) -> tuple[dict[str, Cells], list[int]]:
        """The columns, and the line of each row."""
        rows = dict(self._rows(texts, first))
        if _is_units(rows.get(self.header.line + 1, []), rows.values()):
            self.conversion.note(f"Line {self.header.line + 1} has no numbers, and was taken to hold units.")
            del rows[self.header.line + 1]
        if self.notation is None:
            unlabelled = [row for row in rows.values() if not is_total_label(row[0])]
            self.notation = self._notation(itertools.chain(*(unlabelled or rows.values())))
        if self.totals != "none" and any(map(is_total_label, {row[0] for row in rows.values()})):
            rows = self._without_totals(rows, self.notation)
            columns = self._columns(rows.values(), self.notation)
        else:
            columns = self._columns(rows.values(), self.notation)
            self._add_to_sums(columns)
        return columns, list(rows)

    def _columns(self, rows: Iterable[list[str]], notation: Notation) -> dict[str, Cells]:
        cells, width = list(itertools.chain.from_iterable(rows)), len(self.names)
        return {name: self._parsed(name, cells[number::width], notation) for number, name in enumerate(self.names)}

    def _parsed(self, name: str, texts: list[str], notation: Notation) -> Cells:
        return as_categories(texts) if name in self.categories else parsed(texts, notation)

    def _add_to_sums(self, columns: dict[str, Cells]) -> None:
        self.sums.add(columns)
        self.subtotals.add(columns)

    def _without_totals(self, rows: dict[int, list[str]], notation: Notation) -> dict[int, list[str]]:
        """The rows, less those that sum up all rows above them, or the rows since the last such row."""
        kept: dict[int, list[str]] = {}
        not_summed: list[list[str]] = []
        for line, row in rows.items():
            if is_total_label(row[0]):
                self._add_to_sums(self._columns(not_summed, notation))
                not_summed = []
                has_sums = any(sums.are_in(self.names, row, notation) for sums in (self.sums, self.subtotals))
                if has_sums or self.totals == "labelled":
                    (self.conversion.note if self.totals else self.conversion.warn)(
                        f"{self.lines.file}, line {line} is a row of totals, and was left out. "
                        f"{with_option('totals', 'sums')} confirms that, and {with_option('totals', 'none')} keeps it "
                        "as a step."
                    )
                    self.subtotals = ColumnSums()
                    continue
                self.steps_called_total.append(line)
            kept[line] = row
            not_summed.append(row)
        self._add_to_sums(self._columns(not_summed, notation))
        return kept

    def _notation(self, cells: Iterable[str]) -> Notation:
        decimal = guess_decimal(cells, self.header.delimiter)
        if decimal == ",":
            self.conversion.note("Commas in numbers were read as decimal marks.")
        return Notation(decimal)

    def _regular(self, texts: list[str]) -> dict[str, Cells] | None:
        """The columns, if each line is one full row and the columns of plain numbers have stayed so."""
        if not (self.notation and self.plain) or self.notation.decimal == "," or texts[-1].count('"') % 2:
            return None
        delimiter = self.header.delimiter
        if texts[-1].isspace():
            return None
        dtype = [(name, np.float64 if name in self.plain else object) for name in self.names]
        try:
            rows = np.loadtxt(texts, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
        except ValueError:
            return None
        numbers = {name: filled(rows[name].copy()) for name in self.plain}
        if len(rows) != len(texts) or any(may_be_rounded(cells.values) for cells in numbers.values()):
            return None
        others = {name: rows[name].tolist() for name in self.names if name not in self.plain}
        if any(map(is_total_label, set(others.get(self.names[0], ())))):
            return None
        # NumPy keeps the quotes of a cell that has a space before them.
        if any(' "' in "".join(cells) for cells in others.values()):
            return None
        return {name: numbers.get(name) or self._parsed(name, others[name], self.notation) for name in self.names}

    def _rows(self, texts: list[str], first: int) -> Iterator[tuple[int, list[str]]]:
        """Each row of values, and its line. A quoted cell may run on beyond `texts`."""
        more = itertools.chain.from_iterable(iter(lambda: self.lines.read(1), []))
        reader = csv.reader(itertools.chain(texts, more), strict=True, **_dialect(self.header.delimiter))
        while reader.line_num < len(texts):
            line = first + reader.line_num
            try:
                row = next(reader)
            except csv.Error as error:
                raise FormatError(
                    f"{self.lines.file}, line {line}: a quote is not closed where it should be ({error}). "
                    "Correct the line, and check that the file is complete."
                ) from error
            start = row[0].strip() if row else ""
            if not (start or "".join(row).strip()):
                continue
            if start.lstrip("# ") == self.header.cells[0] and [c.strip() for c in row[1:]] == self.header.cells[1:]:
                continue  # Files that were joined end to end repeat their header.
            if len(row) == len(self.names):
                yield line, row
            elif is_total_label(start) and len(row) < len(self.names):
                yield line, row + [""] * (len(self.names) - len(row))
            elif not start.startswith(("#", "```")):
                yield line, self._fitted(row, line, is_cut=line == self.lines.count and texts[-1][-1] != "\n")

    def _fitted(self, row: list[str], line: int, *, is_cut: bool) -> list[str]:
        width = len(self.names)
        cells = _bracketed(row, self.header.delimiter)
        if len(cells) >= self.named_width and not "".join(cells[width:]).strip():
            return (cells + [""] * width)[:width]
        found = counted(len(cells), "cell")
        problem = f"{self.lines.file}, line {line} has {found}, but the header has {self.named_width}."
        if is_cut and len(cells) < width:
            raise DamagedFileError(f"{problem} The file is cut short. Get a fresh copy, or delete the line.")
        raise FormatError(
            f"{problem} Give every row a cell for each column, and quote those that hold {self.header.delimiter!r}, "
            f"or name another delimiter with {with_option('delimiter', 'CHARACTER')}."
        )


def _is_units(row: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether the first row has no values, and a word above one of the second row's several numbers."""
    second: list[str] = next(itertools.islice(rows, 1, None), [])
    has_values = any(re.match(r"\W*\d", cell) or cell.strip().lower() in ("true", "false") for cell in row)
    above_numbers = [cell.strip().lower() for cell, below in zip(row, second, strict=False) if is_number(below)]
    # Without such a word it may be a first state that is given in words, or a step whose values are missing.
    has_unit = any(cell not in _NO_UNITS for cell in above_numbers)
    return has_unit and not has_values and len(above_numbers) > 1


def _bracketed(row: list[str], delimiter: str) -> list[str]:
    """The row with the pieces of each unquoted vector joined again."""
    cells: list[str] = []
    depth = 0
    for piece in row:
        cells.append(f"{cells.pop()}{delimiter}{piece}" if depth > 0 else piece)
        depth += piece.count("[") + piece.count("(") - piece.count("]") - piece.count(")")
    return cells
