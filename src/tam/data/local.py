"""Documents in local files: text, JSONL or Parquet."""

import re
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tam.errors import TamError, first_line
from tam.files import existing_file, field, read_json, read_jsonl, read_text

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
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        documents = _parquet(path, text_field)
    elif suffix == ".json" and read_text(path).lstrip().startswith("["):
        rows = [row if isinstance(row, dict) else {text_field: row} for row in read_json(path)]
        documents = [field(r, text_field, str, f"{path}, item {i}") for i, r in enumerate(rows, 1)]
    elif suffix in ROW_SUFFIXES:
        documents = [
            field(row, text_field, str, place) for place, row in read_jsonl(existing_file(path))
        ]
    else:
        documents = [read_text(path)]
    if not any(document.strip() for document in documents):
        raise TamError(f"{path} is empty: it holds no text. Give a file with some.")
    return documents


def _parquet(path: Path, text_field: str) -> list[str]:
    try:
        file = pq.ParquetFile(existing_file(path))
        if text_field not in (names := file.schema_arrow.names):
            raise TamError(f"{path}: no field {text_field!r}. It has: {', '.join(names)}.")
        rows = file.read([text_field]).to_pylist()
    except pa.ArrowException as error:
        raise TamError(f"{path} is not a whole Parquet file ({first_line(error)}).") from error
    return [field(row, text_field, str, f"{path}, row {i}") for i, row in enumerate(rows, 1)]
