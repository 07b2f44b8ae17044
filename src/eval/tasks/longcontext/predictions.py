"""Saved predictions: a folder of TASK.jsonl files, as LongBench's own scripts write them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from eval.core.journal import Row
from eval.tasks.longcontext.archives import strings
from tam.support.errors import TamError
from tam.support.files import field, read_jsonl

FIELDS = ("pred", "answers", "all_classes")


def as_files(folder: str, rows: Mapping[str, list[Row]]) -> dict[str, str]:
    """By name, the text of each task's file."""

    def line(row: Row) -> str:
        return json.dumps({name: row[name] for name in FIELDS}, ensure_ascii=False) + "\n"

    return {f"{folder}/{task}.jsonl": "".join(map(line, own)) for task, own in rows.items()}


def locate(folder: str, task: str) -> Path | None:
    path = Path(folder, f"{task}.jsonl")
    return path if path.is_file() else None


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
