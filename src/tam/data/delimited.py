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


def find_header(path: Path, name: str) -> Header | None:
    """The first line with this name, in any case, split by the delimiter that finds most cells."""
    for number, line in enumerate(islice(read_pieces(path, by_line=True), LINES_ABOVE), 1):
        found = []
        for delimiter in (NO_DELIMITER, *DELIMITERS):
            cells = [x.strip() for x in next(csv.reader([line[:100_000]], delimiter=delimiter), [])]
            names = cells if name in cells else [cell.casefold() for cell in cells]
            if (wanted := name if name in cells else name.casefold()) not in names:
                continue
            if names.count(wanted) > 1:
                raise TamError(f"{path}, line {number}: two columns are named {name!r}.")
            found.append(Header(len(cells), number, names.index(wanted), delimiter))
        if found:
            return max(found, key=lambda header: header.width)
    return None


def read_column(path: Path, name: str) -> Iterator[tuple[str, str]]:
    """Each cell after its place. Blank rows are passed over."""
    if (header := find_header(path, name)) is None:
        first = next(read_pieces(path, by_line=True), "").strip()
        raise TamError(
            f"{path} has no column {name!r}: it begins {first!r:.100}. Name the one with the text "
            "as text_field."
        )
    csv.field_size_limit(MAX_LINE)
    quoted = header.delimiter != "\t" or _has_sound_quotes(path, header)
    for line, cells in _rows(path, header, quoted):
        if len(cells) <= header.column or any(map(str.strip, cells[header.width :])):
            raise TamError(
                f"{path}, line {line}: {len(cells)} cells under {header.width} headers. A cell "
                "that holds the delimiter or a line break must be in quotes."
            )
        yield f"{path}, line {line}", cells[header.column]


def _has_sound_quotes(path: Path, header: Header) -> bool:
    """Spreadsheets quote the cells of a TSV. Other programs leave its quotation marks as text."""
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
