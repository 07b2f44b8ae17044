"""The documents of a local file, read as they are needed. Any format may be compressed."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tam.data.delimited import find_header, read_column
from tam.support.errors import TamError, first_line
from tam.support.files import MAX_TEXT_BYTES, existing_file, field, read_json, read_jsonl
from tam.support.text import OPENERS, format_of, opened, read_pieces

Document = Iterable[str]  # its text, in pieces
Records = Iterator[tuple[str, dict[str, Any]]]  # each after its place, for messages

DELIMITED, COLUMNAR = (".csv", ".tsv"), (".parquet", ".arrow")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", *COLUMNAR)
SUFFIXES = (*ROW_SUFFIXES, *DELIMITED, ".txt", ".text", ".raw", ".tokens", ".md", ".rst")
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".ods", ".docx", ".pdf")
MAX_BYTES = 2**36


def lacks_column(path: Path, text_field: str) -> bool:
    return format_of(path) in DELIMITED and find_header(path, text_field) is None


def read_documents(path: Path, text_field: str) -> Iterator[Document]:
    """A table's rows. Any other file is one document, as it stands."""
    kind, has_text = format_of(existing_file(path, MAX_BYTES)), False
    if kind in ARCHIVES:
        raise TamError(f"{path} is not read. Unpack it, or save it as text, CSV or JSONL.")
    if kind in DELIMITED:
        texts = (text for _, text in read_column(path, text_field))
    elif kind in ROW_SUFFIXES:
        texts = (
            field(row, text_field, str, place) for place, row in read_records(path, text_field)
        )
    else:
        texts = (text for text in ())
        if has_text := any(map(str.strip, read_pieces(path))):
            yield read_pieces(path)
    for text in texts:
        has_text = has_text or bool(text.strip())
        yield [text]
    if not has_text:
        raise TamError(f"{path} is empty: it holds no text. Give a file with some.")


def read_records(path: Path, wanted: str) -> Records:
    """Where a file has the field `wanted`, others may be left out."""
    kind = format_of(existing_file(path, MAX_BYTES))
    if kind in COLUMNAR:
        yield from ((f"{path}, row {i}", row) for i, row in enumerate(_columnar(path, wanted), 1))
    elif kind == ".json" and not _is_json_lines(path):
        content = read_json(path, MAX_TEXT_BYTES)
        for number, row in enumerate(content if isinstance(content, list) else [content], 1):
            yield f"{path}, item {number}", row if isinstance(row, dict) else {wanted: row}
    else:
        yield from read_jsonl(path)


def _is_json_lines(path: Path) -> bool:
    first = next(filter(None, map(str.strip, read_pieces(path, by_line=True))), "{}")
    return first.startswith("{") and first.endswith("}")


def _columnar(path: Path, wanted: str) -> Iterator[dict[str, Any]]:
    import datasets
    import pyarrow as pa

    kind = format_of(path)
    with ExitStack() as stack:
        # `datasets` takes a path as a pattern, and both formats need a file that can seek.
        plain = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"rows{kind}")
        if path.suffix.lower() in OPENERS:
            with opened(path) as source, plain.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        else:
            plain.symlink_to(path.resolve())
        try:
            is_parquet, stream = kind == ".parquet", datasets.IterableDataset
            rows = (stream.from_parquet if is_parquet else stream.from_file)(str(plain))
            rows = rows.select_columns(wanted) if wanted in (rows.column_names or ()) else rows
            yield from rows
        except (pa.ArrowException, OSError, ValueError) as error:
            raise TamError(
                f"{path} is not a whole {kind[1:].title()} file ({first_line(error)})."
            ) from error
