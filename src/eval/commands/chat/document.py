"""A document that a model is asked about: its tokens, and where a run of them stands in it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from tam.data.tokens import as_text
from tam.support.errors import TamError


class Passage(NamedTuple):
    """A part of a document. Lines count from 1."""

    first_line: int
    last_line: int
    text: str

    @staticmethod
    def of(text: str, start: int, stop: int) -> "Passage":
        """Return the passage between two characters of a text, without white space at its ends."""
        own = text[start:stop]
        first = text.count("\n", 0, stop - len(own.lstrip())) + 1
        return Passage(first, first + own.strip().count("\n"), own.strip())


def check_text(text: str, name: str = "The text") -> str:
    if not text.strip():
        raise TamError(f"{name} is empty. Give a text to ask about.")
    return text


class Document:
    """A text as tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
        encoded = as_text(tokenizer, text.rstrip(), return_offsets_mapping=True)
        self.text, self.tokens, self._spans = text, encoded["input_ids"], encoded["offset_mapping"]

    def most_chosen(self, choices: Iterable[Sequence[range]], count: int) -> list[Passage]:
        """Return the passages that were chosen most, best first. Neighbouring blocks are joined.

        `choices` has, for each token of an answer, its blocks of this document's tokens by rank.
        """
        scores: Counter[range] = Counter()
        for blocks in choices:
            for rank, block in enumerate(blocks):
                if block.stop > 0 and block.start < len(self.tokens):
                    scores[block] += 1 / (1 + rank)  # type: ignore[assignment]
        runs: list[range] = []
        for block, _ in scores.most_common(count):
            beside = [x for x in runs if x.stop == block.start or x.start == block.stop]
            place = min(map(runs.index, beside), default=len(runs))
            runs = [x for x in runs if x not in beside]
            joined = [block, *beside]
            runs.insert(place, range(min(x.start for x in joined), max(x.stop for x in joined)))
        spans = (self._spans[max(0, run.start) : run.stop] for run in runs)
        return [Passage.of(self.text, own[0][0], own[-1][1]) for own in spans]
