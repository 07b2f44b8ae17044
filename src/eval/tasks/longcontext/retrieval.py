"""The retrieval baseline: BM25 picks passages for a short prompt, in place of the whole text."""

import re
import warnings
from collections.abc import Callable, Container
from functools import cache, cached_property
from itertools import accumulate

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

from tam.data.words import WORD, search_terms

LONGEST_SENTENCE = 1000  # characters
_STEMMER = Stemmer("english")
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]*\s+|[。！？]|\n\s*")


def passages(text: str, words: int) -> list[str]:
    """Split a text into passages of at most `words` words, at sentence ends where possible.

    A passage that is at least half full ends with its paragraph. Joined, they give back the text.
    """
    starts = np.array([word.start() for word in WORD.finditer(text)])
    ends = {match.end(): "\n" in match[0] for match in _SENTENCE_END.finditer(text)}
    borders, cuts = np.array(list(ends), dtype=int), [0]
    while (first := int(starts.searchsorted(cuts[-1]))) + words < len(starts):
        half, full = starts[first + words // 2], starts[first + words]
        inside = borders[slice(*borders.searchsorted([starts[first], full], "right"))].tolist()
        paragraphs = [end for end in inside if ends[end] and end >= half]
        cuts.append((paragraphs or inside or [int(full)])[-1])
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]


class Retriever:
    """BM25 over the passages of one text.

    Attributes:
        unmatched: How many queries shared no word with the text, and so got its opening.
    """

    def __init__(self, text: str, words: int, count_tokens: Callable[[str], int]) -> None:
        self.passages, self.count_tokens = passages(text, words), cache(count_tokens)
        self.text, self.words, self.unmatched = text, words, 0
        self.index = _index([_terms(x) for x in self.passages])

    @cached_property
    def _index_with_stop_words(self) -> bm25s.BM25:
        return _index([_terms(x, stop_words=()) for x in self.passages])

    def best(self, query: str, budget: int) -> str:
        """Return the best passages that fit in `budget` tokens, joined in the text's order."""
        return self.joined(self.spans(query, budget))

    def joined(self, spans: list[tuple[int, int]]) -> str:
        return "\n\n".join(self.text[start:stop].rstrip() for start, stop in spans)

    def spans(self, query: str, budget: int) -> list[tuple[int, int]]:
        """Return where those passages start and stop, in characters. Neighbours are one span."""
        scores = self.index.get_scores(_terms(query) or ["?"])
        if not scores.any():  # as for "What is IT?"
            scores = self._index_with_stop_words.get_scores(_terms(query, stop_words=()) or ["?"])
        self.unmatched += not scores.any()
        order = np.argsort(-scores, kind="stable").tolist()
        ends = [0, *accumulate(map(len, self.passages))]
        if self.count_tokens((top := self.passages[order[0]]).rstrip()) > budget and self.words > 1:
            inside = Retriever(top, self.words * 3 // 4, self.count_tokens).spans(query, budget)
            return [(ends[order[0]] + start, ends[order[0]] + stop) for start, stop in inside]
        chosen: set[int] = set()
        for index in order:
            if (budget := budget - self.count_tokens(self.passages[index] + "\n\n")) < 0 and chosen:
                break
            chosen.add(index)
        starts = [ends[i] for i in sorted(chosen) if i - 1 not in chosen]
        stops = [ends[i + 1] for i in sorted(chosen) if i + 1 not in chosen]
        return list(zip(starts, stops, strict=True))


def shared_words(question: str, text: str, at: int) -> float:
    """Return the share of a question's search terms that are in the text's sentence at `at`."""
    start = max(0, at - LONGEST_SENTENCE)
    ends = [match.end() for match in _SENTENCE_END.finditer(text, start, at + LONGEST_SENTENCE)]
    start = max((end for end in ends if end <= at), default=start)
    stop = min((end for end in ends if end > at), default=at + LONGEST_SENTENCE)
    asked = set(_terms(question))
    return len(asked & set(_terms(text[start:stop]))) / max(1, len(asked))


def warn_of_unmatched(count: int) -> None:
    if count:
        warnings.warn(
            f"--retrieval found no word of {count} questions in their text, and read its opening.",
            stacklevel=2,
        )


def _index(documents: list[list[str]]) -> bm25s.BM25:
    index = bm25s.BM25()
    # bm25s refuses an empty document.
    index.index([terms or ["-"] for terms in documents], show_progress=False)
    return index


def _terms(text: str, stop_words: Container[str] = frozenset(STOPWORDS_EN_PLUS)) -> list[str]:
    return _STEMMER.stemWords([x for x in search_terms(text) if x not in stop_words])
