"""Which files of a folder are its text, and in which split."""

import re
import warnings
from collections import Counter
from pathlib import Path

from tam.data.local import SUFFIXES, lacks_column
from tam.support.errors import TamError
from tam.support.text import OPENERS, format_of

NOT_TEXT = re.compile(
    r"(readme|license|dataset_infos?|dataset_dict)\..*|state\.json|cache-.*\.arrow"
)
SPLIT_WORDS = {
    "train": {"train"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}


def text_files(folder: Path, text_field: str) -> list[Path]:
    """It warns of every other one by name. A hidden folder counts as one."""
    files, left_out = [], {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        parts = path.relative_to(folder).parts
        if hidden := next((i for i, part in enumerate(parts, 1) if part.startswith(".")), 0):
            left_out["/".join(parts[:hidden])] = "hidden"
        elif NOT_TEXT.fullmatch(path.name.lower()):
            left_out["/".join(parts)] = "about the data"
        elif format_of(path) not in SUFFIXES:
            left_out["/".join(parts)] = "not a known format"
        elif path.suffix.lower() in OPENERS and path.with_suffix("").is_file():
            left_out["/".join(parts)] = "also there unpacked"
        elif lacks_column(path, text_field):
            left_out["/".join(parts)] = f"no column {text_field!r}"
        else:
            files.append(path)
    listed = ", ".join(f"{name} ({reason})" for name, reason in left_out.items())
    if not files:
        raise TamError(
            f"The folder {folder} has no text in a file ending in {', '.join(SUFFIXES)}. It has: "
            f"{listed or 'nothing':.300}."
        )
    if left_out:
        warnings.warn(f"Left out of {folder}: {listed}.", stacklevel=2)
    stems = Counter(str(path).lower().rpartition(format_of(path))[0] for path in files)
    if twins := [Path(stem).name for stem, count in stems.items() if count > 1]:
        warnings.warn(
            f"{folder} has {', '.join(twins)} in several formats. All are read: remove any copy.",
            stacklevel=2,
        )
    return files


def split_files(folder: Path, text_field: str) -> dict[str, list[Path]]:
    """A folder's files by the split in their names. With no such names, all are under "all"."""
    splits: dict[str, list[Path]] = {}
    for path in text_files(folder, text_field):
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
