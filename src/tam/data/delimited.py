"""A column of a CSV or TSV file, cell for cell as it was written.

Readers that infer types turn the text "None" into a null and "007" into a number.
"""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tam.support.errors import TamError
from tam.support.text import MAX_LINE, read_pieces

DELIMITERS, NO_DELIMITER = ",;\t|", "\x1f"
LINES_ABOVE = 20  # the header may follow so many, such as a title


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
    csv.field_size_limit(MAX_LINE)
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


def _rows(path: Path, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_pieces(path, by_line=True), header.line, None)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise TamError(
            f"{path}, line {start}: not valid CSV ({error}). Look for a stray quotation mark."
        ) from None
