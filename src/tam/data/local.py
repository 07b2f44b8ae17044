"""The documents of a local file, read as they are needed. Any format may be compressed."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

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
    if kind in (*DELIMITED, *ROW_SUFFIXES):
        for text in _rows(path, text_field):
            has_text = has_text or bool(text.strip())
            yield [text]
    elif has_text := any(map(str.strip, read_pieces(path))):
        yield read_pieces(path)
    if not has_text:
        raise TamError(f"{path} is empty: it holds no text. Give a file with some.")


def _rows(path: Path, text_field: str) -> Iterator[str]:
    if format_of(path) in DELIMITED:
        return read_column(path, text_field)
    return (field(row, text_field, str, place) for place, row in read_records(path, text_field))


def read_records(path: Path, wanted: str) -> Records:
    """Where a file has the field `wanted`, others may be left out."""
    kind = format_of(existing_file(path, MAX_BYTES))
    if kind in COLUMNAR:
        yield from ((f"{path}, row {i}", row) for i, row in enumerate(_columnar(path, wanted), 1))
    elif _is_one_value(path):
        content = read_json(path, MAX_TEXT_BYTES)
        for number, row in enumerate(content if isinstance(content, list) else [content], 1):
            yield f"{path}, item {number}", row if isinstance(row, dict) else {wanted: row}
    else:
        yield from read_jsonl(path)


def _is_one_value(path: Path) -> bool:
    """A list, or an object on several lines, and not JSON Lines."""
    first = next(filter(None, map(str.strip, read_pieces(path, by_line=True))), "{}")
    return first.startswith("[") or (format_of(path) == ".json" and not first.endswith("}"))


def _columnar(path: Path, wanted: str) -> Iterator[dict[str, Any]]:
    kind = format_of(path)
    with tempfile.TemporaryDirectory() as folder:
        # `datasets` takes a path as a pattern, and both formats need a file that can seek.
        plain = Path(folder, f"rows{kind}")
        if path.suffix.lower() in OPENERS:
            with opened(path) as source, plain.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        else:
            plain.symlink_to(path.resolve())
        try:
            yield from (_parquet if kind == ".parquet" else _arrow)(plain, wanted)
        except (pa.ArrowException, OSError) as error:
            raise TamError(
                f"{path} is not a whole {kind[1:].title()} file ({first_line(error)})."
            ) from error


def _parquet(path: Path, wanted: str) -> Iterable[dict[str, Any]]:
    import datasets

    if wanted not in (schema := pq.read_schema(path)).names:
        return [dict.fromkeys(schema.names)]  # for the message that lists them
    # The one column alone: `datasets` has no type for some that others may have.
    features = datasets.Features.from_arrow_schema(pa.schema([schema.field(wanted)]))
    return datasets.IterableDataset.from_parquet(
        str(path), features=features, columns=[wanted], cache_dir=str(path.parent)
    )


def _arrow(path: Path, wanted: str) -> Iterator[dict[str, Any]]:
    """A stream, as `datasets` saves it, or a file, as Feather and polars do."""
    with pa.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source)
        for batch in batches:
            yield from (
                batch.select([wanted]) if wanted in batch.schema.names else batch
            ).to_pylist()
