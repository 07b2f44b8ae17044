"""Saved predictions: LongBench's TASK.jsonl files, and SCROLLS's TASK.json from id to text."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from eval.core.journal import Row
from eval.tasks.longcontext.archives import strings
from tam.support.errors import TamError
from tam.support.files import field, read_json, read_jsonl

FIELDS = ("pred", "answers", "all_classes")


def as_files(folder: str, rows: Mapping[str, list[Row]]) -> dict[str, str]:
    """Return the text of each task's predictions file, keyed by file name."""

    def line(row: Row) -> str:
        return json.dumps({name: row[name] for name in FIELDS}, ensure_ascii=False) + "\n"

    return {f"{folder}/{task}.jsonl": "".join(map(line, own)) for task, own in rows.items()}


def locate(place: str, task: str, suffix: str = ".jsonl") -> Path | None:
    """Find a task's predictions file. `place` is a folder, or that file itself."""
    path = Path(place, task + suffix) if Path(place).is_dir() else Path(place)
    return path if path.is_file() and path.name == task + suffix else None


def read_by_id(path: Path, ids: list[str], whole: bool) -> list[str]:
    """Read the predictions for `ids`. If these are the `whole` task, refuse any other id."""
    if not isinstance(content := read_json(path), dict):
        raise TamError(f"{path} must hold one JSON object, from each example's id to its text.")
    if missing := [name for name in ids if name not in content]:
        raise TamError(
            f"{path} lacks {len(missing)} of {len(ids)} examples, such as {missing[0]!r}. To "
            "score only the first so many, give --limit."
        )
    if whole and (strays := sorted(content.keys() - set(ids))):
        raise TamError(f"{path} has {len(strays)} ids that the data lacks, such as {strays[0]!r}.")
    return [field(content, name, str, str(path)) for name in ids]


def read(
    path: Path, limit: int | None, classes: Callable[[Row, str], list[str] | None]
) -> list[Row]:
    if not (records := list(read_jsonl(path))):
        raise TamError(f"{path} holds no predictions.")
    return [
        {
            "pred": field(record, "pred", str, place),
            "answers": strings(record, "answers", place),
            "all_classes": classes(record, place),
        }
        for place, record in records[:limit]
    ]
