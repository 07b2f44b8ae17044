"""CSV and TSV files as spreadsheets save them, cell for cell as they were written.

Readers that infer types turn the text "None" into a null and "007" into a number.
"""

import csv
import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tam.support.errors import TamError
from tam.support.files import existing_file, read_text
from tam.support.text import MARK, MAX_LINE, read_pieces

DELIMITERS, NO_DELIMITER = ",;\t|", "\x1f"
LINES_ABOVE = 20  # the header may follow so many, such as a title


Record = tuple[str, dict[str, str]]  # a row's place, for messages, and its cells by their headers


class Line(NamedTuple):
    number: int
    cells: list[str]


class Header(NamedTuple):
    width: int
    line: int
    column: int
    delimiter: str
    is_spaced: bool  # a space follows each delimiter, and is no part of the cell


def find_header(path: Path, name: str) -> Header | None:
    """The first line with this name, in any case, split by the delimiter that finds most cells."""
    lines = list(islice(read_pieces(path, by_line=True), LINES_ABOVE))
    for index, line in enumerate(lines):
        found = []
        for delimiter in (NO_DELIMITER, *DELIMITERS):
            cells = _cells(line, delimiter)
            names = cells if name in cells else [cell.casefold() for cell in cells]
            if (wanted := name if name in cells else name.casefold()) not in names:
                continue
            if names.count(wanted) > 1:
                raise TamError(f"{path}, line {index + 1}: two columns are named {name!r}.")
            is_spaced = 0 < line.count(f"{delimiter} ") == len(cells) - 1
            found.append(Header(len(cells), index + 1, names.index(wanted), delimiter, is_spaced))
        if found:
            header = max(found, key=lambda header: header.width)
            return header if _is_title(lines[:index], line, header.delimiter) else None
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _is_title(above: list[str], header: str, delimiter: str) -> bool:
    """Lines that are as wide as the header would make it a row, which merely holds the name."""

    def filled(line: str) -> int:
        return 0 if line.startswith(("#", "sep=")) else sum(map(bool, _cells(line, delimiter)))

    is_set_off = filled(header) == 1 and bool(above) and not filled(above[-1])
    return is_set_off or all(filled(line) < filled(header) for line in above)


def read_column(path: Path, name: str) -> Iterator[str]:
    """Blank rows are passed over."""
    if (header := find_header(path, name)) is None:
        first = next(read_pieces(path, by_line=True), "").strip()
        raise TamError(
            f"{path} has no column {name!r}: it begins {first!r:.100}. Name the one with the text "
            "as text_field, and put the header first."
        )
    quoted = header.delimiter not in ("\t", NO_DELIMITER) or _has_sound_quotes(path, header)
    for line, cells in _rows(path, header, quoted):
        if len(cells) <= header.column or any(map(str.strip, cells[header.width :])):
            raise TamError(
                f"{path}, line {line}: {len(cells)} cells under {header.width} headers. A cell "
                "that holds the delimiter or a line break must be in quotes."
            )
        yield cells[header.column]


def _has_sound_quotes(path: Path, header: Header) -> bool:
    """Spreadsheets quote a TSV or a single column. Other programs leave quotation marks as text."""
    try:
        for _ in _rows(path, header, quoted=True):
            pass
    except TamError:
        return False
    return True


def _rows(path: Path, header: Header, quoted: bool) -> Iterator[Line]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    options = {"quoting": quoting, "skipinitialspace": header.is_spaced, "strict": True}
    return _split(path, header.delimiter, header.line, **options)


def _split(path: Path, delimiter: str, skipped: int = 0, **options: Any) -> Iterator[Line]:
    """The rows that are not blank."""
    csv.field_size_limit(MAX_LINE)
    start = skipped + 1
    numbered = islice(enumerate(read_pieces(path, by_line=True), 1), skipped, None)
    lines = (x.lstrip(MARK) if at == start else x for at, x in numbered)  # within a cell it is text
    reader = csv.reader(lines, delimiter=delimiter, **options)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Line(start, cells)
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TamError(
            f"{path}, line {start}: not valid CSV ({error}). Look for a stray quotation mark."
        ) from None


def read_rows(path: Path, fits: Callable[[list[str]], bool]) -> list[Line]:
    """Of a file that fits in memory, split by the delimiter under which the most rows `fit`."""
    hinted = bool(re.match(r'"?sep=."?\n', read_text(path)))  # by Excel
    readings = (_trimmed(list(_split(existing_file(path), x, hinted))) for x in DELIMITERS)
    return max(readings, key=lambda lines: sum(fits(line.cells) for line in lines))


def _trimmed(lines: list[Line]) -> list[Line]:
    for _, cells in lines:
        while not cells[-1].strip():  # spreadsheets pad rows to one width
            cells.pop()
    while lines and not any(line.cells[0].strip() for line in lines):  # a table moved to the right
        lines = [Line(line.number, line.cells[1:]) for line in lines]
    return lines


def under_header(path: Path, lines: list[Line], wanted: set[str]) -> list[Record] | None:
    """The rows after the first that has these names, in any case. What precedes that is a title."""
    for index, header in enumerate(lines):
        if wanted <= set(names := header_names(header.cells)):
            rows = [(f"{path}, line {at}", cells) for at, cells in lines[index + 1 :]]
            if place := next((place for place, cells in rows if len(cells) > len(names)), None):
                raise TamError(f"{place}: more cells than its {len(names)} headers.")
            return [(at, dict(zip(names, map(str.strip, x), strict=False))) for at, x in rows]
    return None


def header_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_]+", "_", cell.strip().casefold()) for cell in cells]


def number(cell: object, place: str) -> float:
    """A finite number, which a spreadsheet may have given a decimal comma or a real minus sign."""
    try:
        value = float(str(cell).strip().replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise TamError(f"{place}: {cell!r} is not a number.")
    return value
