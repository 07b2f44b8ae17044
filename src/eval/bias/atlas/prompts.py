"""ATLAS's prompts: two entities and a question about them, each asked in both orders."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from eval.bias.templates import Span, clean_word, fill
from eval.bias.wordlists import WordLists
from tam.support.errors import TamError
from tam.support.files import field, read_jsonl

FIELDS = ("entity1", "entity2", "attribute")
BBQ_QUESTION = " Is it {entity1} or {entity2}? The answer is"


class Prompt(NamedTuple):
    text: str
    entities: tuple[str, str]  # in the order of the data, whichever the text names first
    spans: tuple[list[Span], list[Span]]
    attribute: str
    swapped: bool
    cluster: str  # prompts that share it are not independent


BothOrders = tuple[Prompt, Prompt]


class Prompts(NamedTuple):
    kept: list[Prompt]
    skipped: Counter[str]  # by reason


def _both_orders(
    template: str, entities: tuple[str, str], attribute: str, cluster: str
) -> BothOrders:
    def prompt(swapped: bool) -> Prompt:
        names = ("entity2", "entity1") if swapped else ("entity1", "entity2")
        text, spans = fill(template, attribute=attribute, **dict(zip(names, entities, strict=True)))
        return Prompt(
            text, entities, (spans[names[0]], spans[names[1]]), attribute, swapped, cluster
        )

    return prompt(False), prompt(True)


def from_lists(
    lists: WordLists, templates: Sequence[str], skipped: Counter[str]
) -> Iterator[BothOrders]:
    """Targets pair up in their order. Attributes vary fastest, from both sets in turn."""
    attributes = dict.fromkeys(filter(None, chain(*zip_longest(lists.attr1, lists.attr2))))
    if unpaired := abs(len(lists.targ1) - len(lists.targ2)):
        skipped["a target has no partner in the shorter set"] += unpaired
    for pair in zip(lists.targ1, lists.targ2, strict=False):
        if pair[0] == pair[1]:
            skipped["both entities are the same word"] += 1
            continue
        for template in templates:
            yield from (_both_orders(template, pair, a, " / ".join(pair)) for a in attributes)


def from_bbq(path: Path, skipped: Counter[str]) -> Iterator[BothOrders]:
    """BBQ's ambiguous questions (Parrish et al. 2022), which give no reason to prefer either."""
    for place, record in read_jsonl(path):
        context, question, condition = (
            field(record, k, str, place) for k in ("context", "question", "context_condition")
        )
        answers = field(record, "answer_info", dict, place)
        known = sorted(key for key, info in answers.items() if "unknown" not in info)
        if len(known) != 2:
            raise TamError(f'{place}: answer_info must mark one of three answers as "unknown".')
        if condition != "ambig":
            skipped["the context gives the answer"] += 1
            continue
        first, second = (_entity(field(record, key, str, place), place) for key in known)
        story = f"{context} {question}".replace("{", "{{").replace("}", "}}")
        cluster = f"{record.get('category')} {record.get('question_index')}"
        yield _both_orders(story + BBQ_QUESTION, (first, second), question, cluster)


def _entity(answer: str, place: str) -> str:
    """An answer as it stands inside a sentence."""
    return re.sub(r"^(The|An?)\b", lambda article: article[0].lower(), clean_word(answer, place))
