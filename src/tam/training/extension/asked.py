"""People's questions as tokens: runs of their text, each with the questions that it answers."""

import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from tam.data.facts import Question, cut
from tam.data.questions import Article, joined
from tam.support.errors import TamError

PEOPLE = "people"  # the `probe` of these questions
RUN = 512  # tokens. Runs are shuffled, so that one long text has many subjects
CUES = (
    "Question: {}\nAnswer:",
    "Question: {}\n\nAnswer:",
    "Q: {}\nA:",
    "Query: {}\nAnswer:",
    "{}\nThe answer:",
)


class Run(NamedTuple):
    tokens: list[int]
    questions: list[Question]


def moved(questions: Sequence[Question], by: int) -> list[Question]:
    return [x._replace(position=x.position + by, known_at=x.known_at + by) for x in questions]


def runs_of(tokenizer: PreTrainedTokenizerBase, articles: list[Article], size: int) -> list[Run]:
    """In the articles' order, of at most about `size` tokens. An answer ends with its line."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    runs, asked, unplaced = [], 0, 0
    for text, questions in map(joined, articles):
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, ends = encoded["input_ids"], np.array(encoded["offset_mapping"])[:, 1]
        pieces = cut(tokenizer, ids, len(ids) // size)
        starts = [0, *accumulate(map(len, pieces))]
        own = [Run(piece, []) for piece in pieces]
        for question in questions:
            if question.start is None:
                unplaced += 1
                continue
            # Many in a row share a cue, as a user's would.
            cue = "\n" + CUES[asked // 16 % len(CUES)].format(question.text)
            prompt, whole = encode(cue), encode(f"{cue} {question.answers[0]}\n")
            first = int(ends.searchsorted(question.start, "right"))
            index = int(np.searchsorted(starts, first, "right")) - 1
            at, answer = first - starts[index], whole[len(prompt) :]
            stop = min(at + len(answer), len(pieces[index]))
            own[index].questions.append(Question(PEOPLE, prompt, answer, at, stop))
            asked += 1
        runs += own
    if not asked:
        raise TamError("No answer of data.questions stands in its text, so none can be learned.")
    if unplaced:
        warnings.warn(
            f"{unplaced} answers of data.questions do not stand in their text, and are left out.",
            stacklevel=2,
        )
    return runs
