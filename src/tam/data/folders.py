"""Decide which files of a folder hold its text, and which split each belongs to."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from tam.data.delimited import find_header
from tam.data.local import (
    DELIMITED,
    ROW_SUFFIXES,
    SUFFIXES,
    kind_of,
    read_documents,
    read_records,
    without_nulls,
)
from tam.support.errors import TamError
from tam.support.text import COMPRESSIONS, format_of

NOT_TEXT = re.compile(
    r"(readme|license|dataset_infos?|dataset_dict)\..*|state\.json|cache-.*\.arrow"
)
OPENING = 4096  # bytes
SPLIT_WORDS = {
    "train": {"train"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}


def text_files(folder: Path, text_field: str) -> list[Path]:
    """Return a folder's text files, and warn of each other file or hidden folder by name."""
    files, left_out = [], {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        parts = path.relative_to(folder).parts
        if hidden := next((i for i, part in enumerate(parts, 1) if part.startswith(".")), 0):
            left_out["/".join(parts[:hidden])] = "hidden"
        elif NOT_TEXT.fullmatch(path.name.lower()):
            left_out["/".join(parts)] = "about the data"
        elif format_of(path) not in SUFFIXES:
            left_out["/".join(parts)] = "not a known format"
        elif path.suffix.lower() in COMPRESSIONS and path.with_suffix("").is_file():
            left_out["/".join(parts)] = "also there unpacked"
        elif kind_of(path, text_field) in DELIMITED and not find_header(path, text_field):
            left_out["/".join(parts)] = f"no column {text_field!r}"
        else:
            files.append(path)
    listed = ", ".join(f"{name} ({reason})" for name, reason in left_out.items())
    if not files:
        raise TamError(
            f"The folder {folder} has no text in a file ending in {', '.join(SUFFIXES)}. It has: "
            f"{listed or 'nothing':.300}."
        )
    copies = copies_among(files, text_field)
    for copy, first in copies.items():
        if _split_of(folder, copy) != _split_of(folder, first):
            raise TamError(f"{first} and {copy} hold the same text, for two splits. Remove one.")
        listed += ", " * bool(listed) + f"{copy.relative_to(folder)} (a copy of {first.name})"
    if listed:
        warnings.warn(f"Left out of {folder}: {listed}.", stacklevel=2)
    files = [path for path in files if path not in copies]
    stems = Counter(str(path).lower().rpartition(format_of(path))[0] for path in files)
    if twins := [Path(stem).name for stem, count in stems.items() if count > 1]:
        raise TamError(
            f"{folder} has {', '.join(twins):.200} in several formats. Remove any copy, or give "
            "different texts different names."
        )
    return files


def copies_among(files: list[Path], text_field: str) -> dict[Path, Path]:
    """Map each file that repeats an earlier file's text, in any format, to that earlier file."""
    groups = [files]
    for limit in (OPENING, None):  # few files start alike, so few are read whole
        alike: dict[bytes, list[Path]] = {}
        for path in (path for group in groups if len(group) > 1 for path in group):
            alike.setdefault(_words_digest(path, text_field, limit), []).append(path)
        groups = list(alike.values())
    return {copy: first for first, *others in groups for copy in others}


def _words_digest(path: Path, text_field: str, limit: int | None) -> bytes:
    """Hash a file's text without white space: all of it, or the first `limit` bytes."""
    pieces: Iterable[str] = chain.from_iterable(read_documents(path, text_field))
    if kind_of(path, text_field) in ROW_SUFFIXES:
        rows = (row for _, row in read_records(path, text_field))
        pieces = (str(row.get(text_field) or without_nulls(row)) for row in rows)
    digest, size = hashlib.sha256(), 0
    for piece in pieces:
        words = "".join(piece.split()).encode(errors="replace")[: limit and limit - size]
        digest.update(words)
        if (size := size + len(words)) == limit:
            break
    return digest.digest()


def _split_of(folder: Path, path: Path) -> str:
    words = set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))
    named = [split for split, names in SPLIT_WORDS.items() if words & names]
    if len(named) > 1:
        raise TamError(f"The name of {path} fits the splits {' and '.join(named)}. Rename it.")
    return named[0] if named else "all"


def split_files(folder: Path, text_field: str) -> dict[str, list[Path]]:
    """Group a folder's files by the split in their names, or under "all" if none names one."""
    splits: dict[str, list[Path]] = {}
    for path in text_files(folder, text_field):
        splits.setdefault(_split_of(folder, path), []).append(path)
    if "all" in splits and len(splits) > 1:
        _settle_unnamed(folder, splits)
    return splits


def _settle_unnamed(folder: Path, splits: dict[str, list[Path]]) -> None:
    """Make files that name no split the training text. Raise if others are named as that."""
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
