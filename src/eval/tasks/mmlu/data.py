"""Reading MMLU's questions from the hub, a copy of its Parquet files, or the original CSVs."""

import re
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from eval.core.journal import Row
from eval.tasks.mmlu.subjects import SUBJECTS
from tam.data.delimited import Line, header_names, read_rows
from tam.data.hub import hub_errors
from tam.support.digests import digest_of
from tam.support.errors import TamError, first_line
from tam.support.files import field

REPOSITORY = "cais/mmlu"
LETTERS = "ABCD"
ANSWER_HEADERS = ("answer", "correct", "correct_answer", "label", "target", "key")


class Item(NamedTuple):
    question: str
    choices: list[str]
    answer: str  # a letter


def choose_subjects(data: Path | None, wanted: list[str] | None) -> list[str]:
    """Return the `wanted` subjects after checking that they exist, or else all subjects."""
    known = list(SUBJECTS) if data is None else _local_subjects(data)
    if not known:
        raise TamError(f"--data {data} has no file named SUBJECT_test.csv.")
    for subject in wanted or ():
        if subject not in known:
            close = get_close_matches(subject, known, 3) or known[:3]
            raise TamError(f"--subjects: there is no {subject!r}. Try {', '.join(close)}.")
    return wanted or known


def _local_subjects(data: Path) -> list[str]:
    if not data.exists():
        raise TamError(f"--data {data} does not exist.")
    if data.is_file():
        return [data.stem.removesuffix("_test")]
    csvs = {path.stem.removesuffix("_test") for path in data.rglob("[!.]*_test.csv")}
    return sorted(
        csvs | ({path.parent.name for path in data.rglob("test-*.parquet")} & SUBJECTS.keys())
    )


def read_split(data: Path | None, subjects: list[str], split: str) -> dict[str, list[Item]]:
    """Read a split by subject. The hub is asked once for all, since it rate-limits requests."""
    if data is not None:
        return {subject: _read_local(data, subject, split) for subject in subjects}
    import datasets

    rows: dict[str, list[Row]] = {subject: [] for subject in subjects}
    with hub_errors(REPOSITORY):
        for row in datasets.load_dataset(REPOSITORY, "all", split=split):
            rows.get(row["subject"], []).append(row)
    if absent := [subject for subject, own in rows.items() if not own]:
        raise TamError(f"{REPOSITORY} has no {split} rows of {absent[0]}. Give a copy as --data.")
    return {subject: _from_rows(own, f"{REPOSITORY}, {subject}") for subject, own in rows.items()}


def _read_local(data: Path, subject: str, split: str) -> list[Item]:
    path = _locate(data, subject, split)
    if path.suffix != ".parquet":
        items = read_csv(path)
        if subject in SUBJECTS:
            _warn_if_altered(path, items, subject, split)
        return items
    try:
        return _from_rows(pq.read_table(path).to_pylist(), str(path))
    except pa.ArrowException as error:
        raise TamError(f"{path} is not a whole Parquet file ({first_line(error)}).") from error


def _locate(data: Path, subject: str, split: str) -> Path:
    if data.is_file() and split == "test":
        return data
    name, folder = f"{subject}_{split}.csv", data.parent if data.is_file() else data
    candidates = [folder / name, folder / split / name]
    if data.is_dir():
        candidates += sorted([*data.rglob(name), *data.rglob(f"{subject}/{split}-*.parquet")])
    candidates.append(folder.resolve().parent / split / name)
    if path := next((candidate for candidate in candidates if candidate.is_file()), None):
        return path
    advice = " The shots come from it; --num_fewshot 0 needs none." if split == "dev" else ""
    raise TamError(f"--data {data} has no {split}/{name}.{advice}")


def _from_rows(rows: Iterable[Row], name: str) -> list[Item]:
    items = []
    for number, row in enumerate(rows, start=1):
        place = f"{name}, row {number}"
        choices, answer = field(row, "choices", list, place), field(row, "answer", int, place)
        if len(choices) != 4 or not 0 <= answer < 4:
            raise TamError(f"{place}: needs four choices, and an answer from 0 to 3.")
        items.append(Item(field(row, "question", str, place), choices, LETTERS[answer]))
    return items


def _is_letter(cell: str) -> bool:
    return cell.strip().upper() in tuple(LETTERS)


def _fits(cells: list[str]) -> bool:
    return len(cells) >= 6 and any(map(_is_letter, cells))


def read_csv(path: Path) -> list[Item]:
    """Read rows of question, four choices and answer letter, skipping any title and header."""
    lines, columns, width = read_rows(path, _fits), list(range(6)), 6
    while lines and len(lines[0].cells) <= 2:  # a title
        lines = lines[1:]
    if lines and (named := _header(lines[0].cells)):
        columns, width, lines = named, len(lines[0].cells), lines[1:]
    if not lines:
        raise TamError(f"{path} has no rows of question, four choices and answer letter.")
    return [_item(path, line, columns, width) for line in lines]


def _header(cells: list[str]) -> list[int] | None:
    """Return the columns of the question, choices and answer, or None if this is no header."""
    names = header_names(cells)
    answer = next((i for i, name in enumerate(names) if name in ANSWER_HEADERS), None)
    if answer is None or (_is_letter(cells[-1]) and "question" not in names):
        return None
    names = [re.sub("^(option|choice|answer)_", "", name) for name in names]
    wanted = ["question", *LETTERS.lower()]
    if all(name in names for name in wanted):
        return [*map(names.index, wanted), answer]
    return list(range(answer - 5, answer + 1)) if answer >= 5 else None


def _item(path: Path, line: Line, columns: list[int], width: int) -> Item:
    place = f"{path}, line {line.number}"
    if not max(columns) < len(line.cells) <= width:
        raise TamError(
            f"{place}: {len(line.cells)} cells, not {width} (question, four choices, answer "
            "letter). A cell that holds the delimiter or a line break must be in quotes."
        )
    question, *choices, answer = (line.cells[column] for column in columns)
    if not question.strip():
        raise TamError(f"{place}: the question is empty.")
    if not _is_letter(answer):
        why = " A number could count from 0 or from 1." if answer.strip().isdecimal() else ""
        raise TamError(f"{place}: the answer {answer[:40]!r} is not A, B, C or D.{why}")
    return Item(question, choices, answer.strip().upper())


def fingerprint(items: list[Item]) -> str:
    return digest_of([(item.question.strip(), *item[1:]) for item in items])[:6]


def _warn_if_altered(path: Path, items: list[Item], subject: str, split: str) -> None:
    published = SUBJECTS[subject]
    count, wanted = (published.questions, published.test) if split == "test" else (5, published.dev)
    if fingerprint(items) == wanted:
        return
    cause = (
        f"It has {len(items)} questions, not {count}."
        if len(items) != count
        else "A spreadsheet does this unasked: it rewrites cells such as 1/2, 0.50 and True."
    )
    warnings.warn(
        f"{path} differs from the published {subject}, so its score may too. {cause}", stacklevel=2
    )
