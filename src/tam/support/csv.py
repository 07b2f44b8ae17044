"""Writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence


def to_csv(
    columns: Sequence[str], rows: Iterable[Sequence[object]], comments: Iterable[str] = ()
) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A comment is one cell, so that no part of it can start a formula.
    text.writelines("# " + re.sub(r"[,;\s]+", " ", comment) + "\n" for comment in comments)
    writer.writerows([[_inert(value) for value in row] for row in (columns, *rows)])
    return text.getvalue()


def _inert(value: object) -> object:
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
