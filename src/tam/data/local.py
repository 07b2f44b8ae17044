"""Read the documents of a local file lazily. Any format may be compressed."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tam.data.delimited import read_column
from tam.support.errors import TamError, first_line
from tam.support.files import MAX_TEXT_BYTES, existing_file, field, read_json, read_jsonl
from tam.support.text import format_of, opened, read_pieces

Document = Iterable[str]  # a document's text, in pieces
Records = Iterator[tuple[str, dict[str, Any]]]  # (location for error messages, row)

DELIMITED, COLUMNAR = (".csv", ".tsv"), (".parquet", ".arrow")
ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", *COLUMNAR)
SUFFIXES = (*ROW_SUFFIXES, *DELIMITED, ".txt", ".text", ".raw", ".tokens", ".md", ".rst")
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".ods", ".docx", ".pdf")
MAX_BYTES, ROWS_AT_ONCE = 2**36, 256


def kind_of(path: Path, text_field: str) -> str:
    """Return a file's format suffix. JSON rows are ".json" even if Notepad has added ".txt"."""
    if (kind := format_of(existing_file(path, MAX_BYTES))) in (*ROW_SUFFIXES, *ARCHIVES):
        return kind
    start = next(read_pieces(path), "")
    has_field = re.search(rf'"(messages|{re.escape(text_field)})"\s*:', start)
    return ".json" if has_field and re.match(r'\s*(\[\s*)?\{\s*"', start) else kind


def read_documents(path: Path, text_field: str) -> Iterator[Document]:
    """Yield one document for each row of a table. Any other file is one document, unchanged."""
    kind, has_text = kind_of(path, text_field), False
    if kind in ARCHIVES:
        raise TamError(f"{path} is not read. Unpack it, or save it as text, CSV or JSONL.")
    if kind in (*DELIMITED, *ROW_SUFFIXES):
        for text in (read_column if kind in DELIMITED else _field_values)(path, text_field):
            has_text = has_text or bool(text.strip())
            yield [text]
    elif has_text := any(map(str.strip, read_pieces(path))):
        yield read_pieces(path)
    if not has_text:
        raise TamError(f"{path} is empty: it holds no text. Give a file with some.")


def _field_values(path: Path, text_field: str) -> Iterator[str]:
    records = read_records(path, text_field, alone=True)
    return (field(row, text_field, str, place) for place, row in records)


def read_records(path: Path, wanted: str, alone: bool = False) -> Records:
    """Yield a JSON, Parquet or Arrow file's rows. `alone` may drop fields other than `wanted`."""
    if format_of(existing_file(path, MAX_BYTES)) in COLUMNAR:
        rows = _columnar(path, wanted if alone else None)
        yield from ((f"{path}, row {i}", row) for i, row in enumerate(rows, 1))
    elif _is_one_value(path):
        content = read_json(path, MAX_TEXT_BYTES)
        for number, row in enumerate(content if isinstance(content, list) else [content], 1):
            yield f"{path}, item {number}", row if isinstance(row, dict) else {wanted: row}
    else:
        yield from read_jsonl(path)


def without_nulls(value: Any) -> Any:
    """Drop null fields recursively. Arrow fills in as null every field that another row has."""
    if isinstance(value, dict):
        return {name: without_nulls(x) for name, x in value.items() if x is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_one_value(path: Path) -> bool:
    """Return whether the file is one JSON list or multi-line object, rather than JSON Lines."""
    first = next(filter(None, map(str.strip, read_pieces(path, by_line=True))), "{}")
    is_lines = format_of(path) in (".jsonl", ".ndjson") or first.endswith("}")
    return first.startswith("[") or not is_lines


def _columnar(path: Path, only: str | None) -> Iterator[dict[str, Any]]:
    kind = format_of(path)
    with opened(path) as file:
        try:
            for batch in _parquet(file, only) if kind == ".parquet" else _arrow(file):
                is_there = only in batch.schema.names
                rows = (batch.select([only]) if is_there else batch).to_pylist()
                yield from rows if only else map(without_nulls, rows)
            file.read()  # reach the checksum of a compressed file
        except (pa.ArrowException, OSError) as error:
            raise TamError(
                f"{path} is not a whole {kind[1:].title()} file ({first_line(error)})."
            ) from error


def _parquet(file: IO[bytes], only: str | None) -> Iterator[pa.RecordBatch]:
    table = pq.ParquetFile(file)
    columns = [only] if only in table.schema_arrow.names else None
    return table.iter_batches(ROWS_AT_ONCE, columns=columns)


def _arrow(file: IO[bytes]) -> Iterator[pa.RecordBatch]:
    """Read an Arrow stream, as `datasets` saves it, or an Arrow file, as Feather and polars do."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return pa.ipc.open_stream(file)
    table = pa.ipc.open_file(file)
    return map(table.get_batch, range(table.num_record_batches))
