"""Documents in local files: text, JSONL or Parquet."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tam.support.errors import TamError, first_line
from tam.support.files import existing_file, field, read_json, read_jsonl, read_text

ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
SUFFIXES = (*ROW_SUFFIXES, ".txt", ".raw", ".tokens", ".md")
NOT_TEXT = {"readme", "license", "dataset_info", "dataset_infos", "dataset_dict"}
SPLIT_WORDS = {
    "train": {"train"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}


def split_files(folder: Path) -> dict[str, list[Path]]:
    """A folder's files by the split in their names. With no such names, all are under "all"."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() in SUFFIXES
        and path.stem.lower() not in NOT_TEXT
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise TamError(f"The folder {folder} has no file ending in {', '.join(SUFFIXES)}.")
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))
        named = [split for split, names in SPLIT_WORDS.items() if words & names]
        if len(named) > 1:
            raise TamError(f"The name of {path} fits the splits {' and '.join(named)}. Rename it.")
        splits.setdefault(named[0] if named else "all", []).append(path)
    if "all" in splits and len(splits) > 1:
        _settle_unnamed(folder, splits)
    return splits


def _settle_unnamed(folder: Path, splits: dict[str, list[Path]]) -> None:
    """Beside held-out files, the rest is training text. Beside training files, it could be any."""
    unnamed = splits.pop("all")
    if "train" in splits:
        raise TamError(
            f"In {folder}, {splits['train'][0].name} is named as training text, and "
            f"{unnamed[0].name} after no split. Put train, valid or test in every name, or in none."
        )
    held_out = ", ".join(f"{paths[0].name} as {split} text" for split, paths in splits.items())
    warnings.warn(
        f"By their names, {folder} has {held_out}, and {len(unnamed)} files of training text.",
        stacklevel=2,
    )
    splits["train"] = unnamed


def read_documents(path: Path, text_field: str) -> list[str]:
    """The rows of a JSONL or Parquet file. Any other file is one document, as it stands."""
    if path.suffix.lower() in ROW_SUFFIXES:
        records = read_records(path, text_field)
        documents = [field(record, text_field, str, place) for place, record in records]
    else:
        documents = [read_text(path)]
    if not any(document.strip() for document in documents):
        raise TamError(f"{path} is empty: it holds no text. Give a file with some.")
    return documents


def read_records(path: Path, wanted: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row after its place. Where a file has the field `wanted`, others may be left out."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from ((f"{path}, row {i}", row) for i, row in enumerate(_parquet(path, wanted), 1))
    elif suffix == ".json" and read_text(path).lstrip().startswith("["):
        for number, row in enumerate(read_json(path), 1):
            yield f"{path}, item {number}", row if isinstance(row, dict) else {wanted: row}
    else:
        yield from read_jsonl(existing_file(path))


def _parquet(path: Path, wanted: str) -> Iterator[dict[str, Any]]:
    try:
        file = pq.ParquetFile(existing_file(path))
        columns = [wanted] if wanted in file.schema_arrow.names else None
        for batch in file.iter_batches(1024, columns=columns):
            yield from batch.to_pylist()
    except pa.ArrowException as error:
        raise TamError(f"{path} is not a whole Parquet file ({first_line(error)}).") from error
