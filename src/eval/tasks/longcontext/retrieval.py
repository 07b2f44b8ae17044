"""The rival that a user would pick instead of reading: BM25 chooses passages for a short prompt."""

import re
from collections.abc import Callable
from functools import cache

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

_IDEOGRAPH = "\u4e00-\u9fff"  # each counts as a word
_WORD = re.compile(rf"[{_IDEOGRAPH}]|[^\W{_IDEOGRAPH}]+")
_STEMMER = Stemmer("english")
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]*\s+|[。！？]|\n\s*")


def passages(text: str, words: int) -> list[str]:
    """They join to the text. Each has whole sentences, up to so many words, where that can be.

    One that is half full ends with its paragraph.
    """
    starts = np.array([word.start() for word in _WORD.finditer(text)])
    ends = {match.end(): "\n" in match[0] for match in _SENTENCE_END.finditer(text)}
    borders, cuts = np.array(list(ends), dtype=int), [0]
    while (first := int(starts.searchsorted(cuts[-1]))) + words < len(starts):
        half, full = starts[first + words // 2], starts[first + words]
        inside = borders[slice(*borders.searchsorted([starts[first], full], "right"))].tolist()
        paragraphs = [end for end in inside if ends[end] and end >= half]
        cuts.append((paragraphs or inside or [int(full)])[-1])
    return [text[start:stop] for start, stop in zip(cuts, [*cuts[1:], len(text)], strict=True)]


class Retriever:
    def __init__(self, text: str, words: int, count_tokens: Callable[[str], int]) -> None:
        self.passages, self.count_tokens = passages(text, words), cache(count_tokens)
        self.index = bm25s.BM25()
        self.index.index([_terms(x) for x in self.passages], show_progress=False)

    def best(self, query: str, budget: int) -> str:
        """The passages that score highest and fit in so many tokens, in the text's own order."""
        scores = self.index.get_scores(_terms(query))
        chosen: set[int] = set()
        for index in np.argsort(-scores, kind="stable").tolist():
            if (budget := budget - self.count_tokens(self.passages[index] + "\n\n")) < 0 and chosen:
                break
            chosen.add(index)
        runs = (
            self.passages[i] if i + 1 in chosen else self.passages[i].rstrip() + "\n\n"
            for i in sorted(chosen)
        )
        return "".join(runs).rstrip()


def _terms(text: str) -> list[str]:
    """Never none, which bm25s does not take."""
    words = [x for x in _WORD.findall(text.casefold()) if x not in STOPWORDS_EN_PLUS]
    return _STEMMER.stemWords(words) or ["-"]
