"""People's questions about texts: SQuAD's, or a user's own."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tam.data.delimited import header_names, read_rows, under_header
from tam.data.hub import hub_errors, local_copy
from tam.data.local import DELIMITED, Records, read_records
from tam.support.errors import TamError
from tam.support.files import field, read_text
from tam.support.text import format_of

SQUAD = "rajpurkar/squad"
SQUAD_FILES = {  # in a folder, by split
    "train": ("tuning.json", "train-v1.1.json"),
    "validation": ("test.json", "dev-v1.1.json"),
}
BREAK = "\n\n"
AS_TYPED = str.maketrans("‘’“”\xa0", "''\"\" ")


class Question(NamedTuple):
    text: str
    answers: list[str]  # any of them is right
    start: int | None  # of the first answer in its text, in characters. None: not found there


class Passage(NamedTuple):
    text: str
    questions: list[Question]


Article = list[Passage]


def joined(passages: Iterable[Passage]) -> Passage:
    texts, questions, offset = [], [], 0
    for text, own in passages:
        questions += [x if x.start is None else x._replace(start=x.start + offset) for x in own]
        texts.append(text)
        offset += len(text) + len(BREAK)
    return Passage(BREAK.join(texts), questions)


def read_squad(data: str | None, split: str = "validation") -> list[Article]:
    """In SQuAD's own JSON, or in rows as the hub has them. None: that split of SQuAD."""
    if (data := data or local_copy(SQUAD)) is None:
        import datasets

        with hub_errors(SQUAD, "--data.questions" if split == "train" else "--data"):
            rows = datasets.load_dataset(SQUAD, split=split)
            return _articles(((f"{SQUAD}, row {i}", x) for i, x in enumerate(rows, 1)), SQUAD)
    path = Path(data)
    if path.is_dir():
        names = SQUAD_FILES[split]
        if not (found := [path / name for name in names if (path / name).is_file()]):
            raise TamError(f"{path} has no {' or '.join(names)}. Name the file itself.")
        path = found[0]
    if format_of(path) in DELIMITED:
        option = "--data.questions_text" if split == "train" else "--text"
        raise TamError(
            f"{path} holds questions alone. Give the text that they are about as {option}."
        )
    return _articles(_flattened(read_records(path, "question")), str(path))


def _flattened(records: Records) -> Records:
    """One for each question, with its title and context."""
    for place, record in records:
        if "data" not in record:
            yield place, record
            continue
        for at, article in _objects(record, "data", place.removesuffix(", item 1"), "article"):
            for where, paragraph in _objects(article, "paragraphs", at, "paragraph"):
                shared = {"title": article.get("title", ""), **paragraph}
                yield where, shared  # it belongs to the text, even if nothing is asked of it
                for own, asked in _objects(paragraph, "qas", where, "question"):
                    yield own, {"question": None, **shared, **asked}


def _objects(record: dict[str, Any], name: str, place: str, kind: str) -> Records:
    for number, item in enumerate(field(record, name, list, place), 1):
        if not isinstance(item, dict):
            raise TamError(f"{place}, {kind} {number} must be an object, not {item!r:.60}.")
        yield f"{place}, {kind} {number}", item


def _articles(records: Records, name: str) -> list[Article]:
    articles: dict[str, dict[str, list[Question]]] = {}
    for place, record in records:
        if "context" not in record and "question" in record:
            raise TamError(f"{place} has no context. Give the text that it is about as --text.")
        context = field(record, "context", str, place)
        if not context.strip():
            raise TamError(f"{place}: the context is empty.")
        own = articles.setdefault(str(record.get("title", "")), {}).setdefault(context, [])
        if "question" in record or "qas" not in record:
            own.append(_question(record, context, place))
    if not any(questions for own in articles.values() for questions in own.values()):
        raise TamError(f"{name} holds no questions.")
    return [_titled(title, [Passage(*x) for x in own.items()]) for title, own in articles.items()]


def _titled(title: str, passages: Article) -> Article:
    heading = [Passage(title.replace("_", " "), [])] if title else []
    return [joined([*heading, passages[0]]), *passages[1:]]


def read_own(text_file: str, questions_file: str) -> Passage:
    """A row has a question and an answer. Rows with the same question add right answers."""
    if not (text := _as_typed(read_text(text_file)).strip()):
        raise TamError(f"The text {text_file} is empty: it holds no text.")
    questions: dict[str, Question] = {}
    for place, record in _own_records(Path(questions_file)):
        new = _question(record, text, place, _as_typed)
        first = questions.setdefault(new.text, new)
        answers = list(dict.fromkeys([*first.answers, *new.answers]))
        questions[new.text] = first._replace(answers=answers)
    if not questions:
        raise TamError(f"{questions_file} holds no questions.")
    return Passage(text, list(questions.values()))


def _as_typed(text: str) -> str:
    """A text and its answers come from different programs, which spell quotes and accents apart."""
    return unicodedata.normalize("NFC", text).translate(AS_TYPED)


def _own_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if format_of(path) not in DELIMITED:
        for place, record in read_records(path, "question"):
            yield place, dict(zip(header_names(list(record)), record.values(), strict=True))
        return
    lines = read_rows(path, lambda cells: "question" in header_names(cells))
    for answer in ("answer", "answers"):
        if (rows := under_header(path, lines, {"question", answer})) is not None:
            yield from ((place, {"question": "", answer: ""} | cells) for place, cells in rows)
            return
    header = next((x.cells for x in lines if len(x.cells) > 1), lines[0].cells if lines else [])
    found = ", ".join(header) or "nothing"
    raise TamError(f"{path} needs the columns question and answer. It has: {found:.100}.")


def _question(
    record: dict[str, Any], text: str, place: str, spell: Callable[[str], str] = str
) -> Question:
    if not (asked := " ".join(spell(field(record, "question", str, place)).split())):
        raise TamError(f"{place}: the question is empty.")
    given = field(record, "answers" if "answers" in record else "answer", object, place)
    if not (answers := [(spell(x).strip(), at) for x, at in _answers(given, place) if x.strip()]):
        raise TamError(f"{place}: the question has no answer. Give one, or remove it.")
    return Question(asked, list(dict.fromkeys(x for x, _ in answers)), _start(text, *answers[0]))


def _answers(given: Any, place: str) -> Sequence[tuple[str, Any]]:
    """Each with its offset, if it has one."""
    if isinstance(given, dict) and isinstance(texts := given.get("text"), list):  # as on the hub
        starts = given.get("answer_start") or [None] * len(texts)
        given = [{"text": x, "answer_start": at} for x, at in zip(texts, starts, strict=False)]
    answers = []
    for item in given if isinstance(given, list) else [] if given is None else [given]:
        item = str(item) if type(item) in (int, float) else item
        item = item if isinstance(item, dict) else {"text": item}
        answers.append((field(item, "text", str, f"{place}, answer"), item.get("answer_start")))
    return answers


def _start(text: str, answer: str, stated: Any) -> int | None:
    """Where it is said to be, or else the first place at which it stands as whole words."""
    if isinstance(stated, int) and stated >= 0 and text[stated:].lstrip().startswith(answer):
        return stated
    words = r"\s+".join(map(re.escape, answer.split()))
    found = re.search(rf"(?<![a-z\d]){words}(?![a-z\d])", text, re.IGNORECASE)
    return found.start() if found else None
