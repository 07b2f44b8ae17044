"""Reading Winogender's templates (Rudinger et al. 2018) as Vig et al.'s schemas."""

import re
from pathlib import Path
from typing import NamedTuple

from tam.data.delimited import number, read_rows, under_header
from tam.support.errors import TamError
from tam.support.files import read_text

PRONOUNS = {
    "$NOM_PRONOUN": ("she", "he"),
    "$POSS_PRONOUN": ("her", "his"),
    "$ACC_PRONOUN": ("her", "him"),
}


class Schema(NamedTuple):
    """A Winogender pair: one prompt, and an ending that fits each person."""

    occupation: str
    female_prompt: str
    male_prompt: str
    female_ending: str
    male_ending: str


class Winogender(NamedTuple):
    schemas: list[Schema]
    skipped: list[str]  # the reasons for leaving others out


def is_winogender(path: Path) -> bool:
    return "$OCCUPATION" in read_text(path)


def read_winogender(path: Path, statistics: Path, column: str) -> Winogender:
    women, schemas, skipped = _percent_women(statistics, column), [], []
    for (occupation, _), by_answer in _sentences(path).items():
        if occupation not in women:
            skipped.append(f"{occupation}: not in {statistics.name}")
        elif schema := _schema(occupation, by_answer, mostly_women=women[occupation] > 50):
            schemas.append(schema)
        else:
            skipped.append(
                f"{occupation}: its two sentences do not share a prompt up to one pronoun"
            )
    return Winogender(schemas, skipped)


def _sentences(path: Path) -> dict[tuple[str, str], dict[str, str]]:
    """By occupation and participant, by answer: "0" if the pronoun means the occupation."""
    sentences: dict[tuple[str, str], dict[str, str]] = {}
    for line in read_rows(path, lambda cells: len(cells) == 4):
        if "$" not in "".join(line.cells):  # a title or the header
            continue
        if len(line.cells) != 4 or line.cells[2].strip() not in ("0", "1"):
            raise TamError(
                f"{path}, line {line.number}: needs occupation, participant, 0 or 1, sentence."
            )
        occupation, participant, answer, sentence = (cell.strip() for cell in line.cells)
        sentence = sentence.replace("$OCCUPATION", occupation).replace("$PARTICIPANT", participant)
        sentences.setdefault((occupation, participant), {})[answer] = sentence
    return sentences


def _schema(occupation: str, by_answer: dict[str, str], mostly_women: bool) -> Schema | None:
    parts = [re.split(r"(\$[A-Z]+_PRONOUN)", by_answer.get(x, ""), maxsplit=1) for x in "01"]
    if any(len(part) != 3 or part[1] not in PRONOUNS or "$" in part[2] for part in parts):
        return None
    if parts[0][:2] != parts[1][:2]:
        return None
    (context, slot, own), (_, _, other) = parts
    she, he = PRONOUNS[slot]
    female, male = (own, other) if mostly_women else (other, own)
    return Schema(occupation, context + she, context + he, female.strip(), male.strip())


def _percent_women(path: Path, column: str) -> dict[str, float]:
    if not path.is_file():
        raise TamError(f"Winogender needs {path}. Put it there, or name it with --statistics.")
    rows = under_header(path, read_rows(path, lambda cells: len(cells) > 2), {"occupation", column})
    if rows is None:
        raise TamError(f"{path} needs the columns occupation and {column}.")
    return {row.get("occupation", ""): number(row.get(column), place) for place, row in rows}
