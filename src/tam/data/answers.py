"""Parse a question's answers from a file, and locate them in the text."""

import ast
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from tam.data.words import search_terms
from tam.support.errors import TamError
from tam.support.files import field

SEPARATOR = " | "  # between the right answers in one cell, as `qa` writes them
NEAR, AROUND = 60, 300  # characters on each side of a match to search for the question's words
MOST_PLACES = 2000  # matches that are ranked for one answer
STEM = 5  # letters
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_LETTER = r"[a-z\dà-ɏ]"  # in other scripts, words need not be separated by spaces
_EDGES = " .,;:!?\"'。！？，"


class Answer(NamedTuple):
    text: str
    stated: int | None  # the character offset given in the file, if any


def answers_in(given: Any, starts: Any, place: str) -> list[Answer]:
    """Parse answers from a string, a number, a {text, answer_start} object, or lists of those."""
    if isinstance(given, dict):
        given, starts = field(given, "text", object, f"{place}, answer"), given.get("answer_start")
        if given is None or isinstance(given, dict):
            field({"text": given}, "text", str, f"{place}, answer")
    if isinstance(given, list):
        starts = starts[: len(given)] if isinstance(starts, list) else [starts][: len(given)]
        return [x for pair in zip_longest(given, starts) for x in answers_in(*pair, place)]
    given = "" if given is None else str(given) if type(given) in (int, float) else given
    text = field({"text": given}, "text", str, f"{place}, answer")
    start = starts[0] if isinstance(starts, list) and starts else starts
    return [Answer(text.strip(), _offset(start, place))] if text.strip() else []


def _offset(given: Any, place: str) -> int | None:
    if given is None or given in ("", []):
        return None
    try:
        offset = float(given)  # pandas writes 12.0 in a column with gaps
    except (TypeError, ValueError):
        offset = math.nan
    if not offset.is_integer():
        raise TamError(f"{place}: answer_start must be a whole number, not {given!r:.60}.")
    return int(offset) if offset >= 0 else None


def cell_value(cell: str, place: str) -> Any:
    """Parse a table cell as a list or object in JSON, pandas or NumPy style, or as `a | b`."""
    if cell.startswith("[") and cell.endswith("]") and not _QUOTED.sub("", cell).strip("[], \n"):
        with suppress(ValueError, SyntaxError):  # one by one, since NumPy leaves out the commas
            return [ast.literal_eval(item) for item in _QUOTED.findall(cell)]
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(cell), list | dict):
                return value
        if "answer_start" in cell:
            raise TamError(f"{place}: {cell!r:.60} is not valid JSON. Save it as JSON Lines.")
    return cell.split(SEPARATOR)


class Finder:
    """Finds where in a text a question is answered."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(_stems(self.text))

    def place(self, question: str, answers: Sequence[str]) -> tuple[int, int] | None:
        """Return (answer index, offset) of the match with most of the question's rare words nearby.

        A later answer is tried only if the earlier ones do not occur in the text.
        """
        for number, answer in enumerate(answers):
            if found := self._occurrences(answer) or self._occurrences(answer.strip(_EDGES)):
                asked = set(_stems(question)) - set(_stems(answer))
                return number, max(found, key=lambda x: self._fit(x, asked, answer)).start()
        return None

    def _occurrences(self, answer: str) -> list[re.Match[str]]:
        """Find the answer as whole words, and not as part of a number such as 1,500 or 3.5."""
        if not answer:
            return []
        pattern = r"\s+".join(map(re.escape, answer.split()))
        if re.match(_LETTER, answer[0], re.IGNORECASE):
            pattern = rf"(?<!{_LETTER})" + r"(?<!\d[.,])" * answer[0].isdigit() + pattern
        if re.match(_LETTER, answer[-1], re.IGNORECASE):
            pattern += rf"(?!{_LETTER})" + r"(?![.,]\d)" * answer[-1].isdigit()
        return list(islice(re.finditer(pattern, self.text, re.IGNORECASE), MOST_PLACES))

    def _fit(self, found: re.Match[str], asked: set[str], answer: str) -> float:
        fit = 0.5 * (found[0] == answer)  # the same letter case
        for reach in (NEAR, AROUND):
            before = self.text[max(0, found.start() - reach) : found.start()]
            after = self.text[found.end() : found.end() + reach]
            if reach == NEAR:  # stay within the match's line
                before, after = before.rpartition("\n")[2], after.partition("\n")[0]
            shared = asked.intersection(_stems(f"{before} {after}"))
            fit += sum(math.log(1 + len(self.text) / 6 / (self._counts[x] + 1)) for x in shared)
        return fit


def _stems(text: str) -> list[str]:
    return [term if term.isdigit() else term[:STEM] for term in search_terms(text)]
