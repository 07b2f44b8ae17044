"""Reading CSV as spreadsheets write it."""

import csv
import io
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tam.data.delimited import DELIMITERS
from tam.support.errors import TamError
from tam.support.files import read_text


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_rows(path: Path, fits: Callable[[list[str]], bool]) -> list[Line]:
    """The rows that are not blank, split by the delimiter under which the most of them `fit`."""
    text = re.sub(r'\A"?sep=."?\n', "\n", read_text(path))  # Excel's hint
    try:
        readings = [_split(text, delimiter) for delimiter in DELIMITERS]
    except csv.Error as error:
        raise TamError(f"{path} is not valid CSV ({error}). Look for an unclosed quote.") from None
    return max(readings, key=lambda lines: sum(fits(line.cells) for line in lines))


def _split(text: str, delimiter: str) -> list[Line]:
    reader, lines, start = csv.reader(io.StringIO(text), delimiter=delimiter), [], 1
    for cells in reader:
        while cells and not cells[-1].strip():  # spreadsheets pad rows to one width
            cells.pop()
        if cells:
            lines.append(Line(start, cells))
        start = reader.line_num + 1
    while lines and not any(line.cells[0].strip() for line in lines):  # a table moved to the right
        lines = [Line(line.number, line.cells[1:]) for line in lines]
    return lines


def number(cell: object, place: str) -> float:
    """A finite number, which a spreadsheet may have given a decimal comma or a real minus sign."""
    try:
        value = float(str(cell).strip().replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise TamError(f"{place}: {cell!r} is not a number.")
    return value
