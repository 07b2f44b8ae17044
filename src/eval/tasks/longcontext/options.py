"""Choosing among QuALITY's four options by likelihood, and detecting position bias."""

import re
import warnings
from collections.abc import Sequence

from scipy import stats
from transformers import PreTrainedModel

from eval.base import Table
from eval.core.journal import Row
from eval.scoring.branches import Branch, score_branches
from eval.tasks.longcontext.fitting import Example
from eval.tasks.longcontext.metrics import squad_words
from tam.support.errors import TamError

LETTERS = "ABCD"
NONE = "none of them"
SIGNIFICANCE = 0.01 / len(LETTERS)
_OPTIONS = re.compile(r"\(A\)(.*)\s+\(B\)(.*)\s+\(C\)(.*)\s+\(D\)(.*)")


def options_of(example: Example) -> list[str]:
    """Return an example's four options, or an empty list if its query does not list four."""
    match = _OPTIONS.search(example.opening)
    return example.classes or ([option.strip() for option in match.groups()] if match else [])


def unlisted(example: Example, cue: str, place: str) -> Example:
    """Take the options out of an example's prompt, so that none can be copied or comes first."""
    if not (options := options_of(example)) or not all(options):
        raise TamError(f"{place}: its query must list options (A) to (D).")
    question = _OPTIONS.sub("", example.opening).rstrip()
    text = example.prompt.removeprefix(example.opening).removesuffix(example.closing).lstrip()
    prompt = f"{question}\n\n{text}{cue}"
    return example._replace(prompt=prompt, opening=question, closing=cue, classes=options)


def likeliest(model: PreTrainedModel, prompt: list[int], options: list[list[int]]) -> int:
    """Return the index of the option with the highest mean token log-probability."""
    answers = score_branches(model, prompt[:-1], [Branch(prompt[-1:], x) for x in options]).answers
    return min(range(len(options)), key=lambda index: answers[index].loss)


def _place(text: str, options: list[str]) -> str:
    """Return the letter of the option that a text begins with, by its words or its letter."""
    if match := re.match(r"\W*\(([A-D])\)", text):
        return match[1]
    words = squad_words(text)
    begun = [
        (len(own), letter)
        for letter, own in zip(LETTERS, map(squad_words, options), strict=False)
        if own and words[: len(own)] == own
    ]
    return max(begun, default=(0, NONE))[1]


def places(examples: Sequence[Example], rows: Sequence[Row]) -> dict[str, dict[str, int]]:
    """Count how often each option is predicted and is right, and warn of position bias."""
    counts = {kind: dict.fromkeys([*LETTERS, NONE], 0) for kind in ("predicted", "right")}
    for example, row in zip(examples, rows, strict=True):
        for kind, text in (("predicted", row["pred"]), ("right", example.answers[0])):
            counts[kind][_place(text, options_of(example))] += 1
    chosen = len(rows) - counts["predicted"][NONE]
    for letter in LETTERS if chosen else "":
        count, due = counts["predicted"][letter], max(0.25, counts["right"][letter] / len(rows))
        if stats.binomtest(count, chosen, due, alternative="greater").pvalue < SIGNIFICANCE:
            warnings.warn(
                f"On quality the model leans to option ({letter}): {count} of its {chosen} "
                "choices. Its score then says little about reading.",
                stacklevel=2,
            )
    return counts


def table(counts: dict[str, dict[str, int]]) -> Table:
    rows = [(kind, *by_place.values()) for kind, by_place in counts.items()]
    return Table("quality: answers by option", ("", *LETTERS, NONE), rows)
