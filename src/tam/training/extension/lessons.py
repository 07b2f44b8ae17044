"""Build each step's training example: a long text, a passage, and questions on what precedes it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tam.data.facts import Planted, Question, plant
from tam.data.questions import Article
from tam.data.tokens import opening_of
from tam.data.wordings import Probe, Split
from tam.training.extension.asked import PEOPLE, RUN, PeoplesQuestions, Run, moved

# Planted questions per 8,192 tokens of text. Training favours the kinds that small models learn.
QUESTIONS: dict[Split, dict[Probe, int]] = {
    "train": {"phrase": 24, "multikey": 48, "multivalue": 24, "multihop": 6},
    "validation": dict.fromkeys(get_args(Probe), 16),
}
PLANTED_SHARE = 1 / 4  # of a text and of a step's questions, when data.questions is given
NEAR_SHARE = 1 / 4  # of a step's questions at most, with data.few_shot
HELD_OUT_QUESTIONS = 48  # the most of data.questions that are scored on each held-out text
GOLDEN = (5**0.5 - 1) / 2  # its multiples cover the text evenly, however few the steps


class Lesson(NamedTuple):
    start: int
    stop: int
    questions: list[Question]

    @property
    def tokens(self) -> int:
        return self.stop - self.start + sum(len(q.prompt) + len(q.answer) for q in self.questions)


@dataclass
class Lessons:
    tokenizer: PreTrainedTokenizerBase
    length: int
    trained_length: int
    gap: int  # tokens between a far question and what it asks about, at least
    passage: int  # tokens
    questions: int
    runs: dict[Split, list[Run]] = field(default_factory=dict)
    near_questions: int = 0  # the most of a step's questions that ask about the last `gap` tokens

    def learn_from(self, articles: list[Article], seed: int, few_shot: bool) -> PeoplesQuestions:
        people = PeoplesQuestions(self.tokenizer, articles, min(RUN, self.length // 8))
        if few_shot:
            people.show_examples()
            self.near_questions = round(NEAR_SHARE * self.questions)
        parts: dict[Split, list[Run]] = {"train": people.training, "validation": people.held_out}
        for split, own in parts.items():
            self.runs[split] = [own[i] for i in np.random.default_rng(seed).permutation(len(own))]
        return people

    def text(self, tokens: Tensor, split: Split, number: int, *seed: int) -> Planted:
        """Build text `number`: filler with planted facts, between any runs from data.questions."""
        runs = self._runs(split, number)
        length = self.length - sum(len(run.tokens) for run in runs)
        counts = {probe: max(1, n * length // 8192) for probe, n in QUESTIONS[split].items()}
        filler = [*(opening := opening_of(self.tokenizer)), *tokens.tolist()]
        seed = (zlib.crc32(np.array(filler).tobytes()), *seed)
        planted = plant(self.tokenizer, filler, length, counts, split, seed)
        before, after = (_end_to_end(x) for x in (runs[: len(runs) // 2], runs[len(runs) // 2 :]))
        at = [len(opening)] * len(before.tokens) + [len(planted.tokens)] * len(after.tokens)
        asked = moved(before.questions, len(opening))
        asked += moved(after.questions, len(before.tokens) + len(planted.tokens))
        if split != "train":
            asked = asked[:: -(-len(asked) // HELD_OUT_QUESTIONS) or 1]
        return Planted(
            np.insert(planted.tokens, at, before.tokens + after.tokens),
            np.insert(planted.is_filler, at, True),
            moved(planted.questions, len(before.tokens)) + asked,
        )

    def _runs(self, split: Split, number: int) -> list[Run]:
        """Return a text's runs. They continue where the previous text's ended, and none repeats."""
        runs, room = self.runs.get(split, []), (1 - PLANTED_SHARE) * self.length
        if split != "train":  # so that few questions about a long text are all scored
            runs = sorted(runs, key=lambda run: not run.questions)
        first, count = 0, 0
        for _ in range(number + 1 if runs else 0):
            first = (first + count) % len(runs)
            sizes = np.cumsum([len(run.tokens) for run in runs[first:] + runs[:first]])
            count = int(sizes.searchsorted(room, "right"))
        return (runs[first:] + runs[:first])[:count]

    def draw(self, total: int, questions: list[Question], steps: range) -> Lesson:
        """Draw the passage and questions for the last of `steps`, least-asked questions first."""
        known_at = np.array([question.known_at for question in questions])
        enough = int(np.sort(known_at)[: self.questions][-1]) + self.gap
        earliest = min(total, max(enough, self.trained_length + self.passage))
        is_planted = np.array([question.probe != PEOPLE for question in questions])
        times = np.zeros(len(questions))
        for step in steps:
            rng = np.random.default_rng([total, step])
            stop = total - round(step * GOLDEN % 1 * (total - earliest))
            is_far = known_at <= max(known_at.min(), stop - self.gap)
            far = np.flatnonzero(is_far)
            far = far[np.argsort(times[far] + rng.random(len(far)))]
            planted, people = far[is_planted[far]], far[~is_planted[far]]
            people = people[: self.questions - round(PLANTED_SHARE * self.questions)]
            chosen = rng.permutation([*people, *planted[: self.questions - len(people)]])
            times[chosen] += 1
        near = np.flatnonzero(~is_far & ~is_planted & (known_at <= stop))
        near = rng.permutation(near)[: self.near_questions]
        asked = [questions[index] for index in (*near, *chosen[len(near) :])]
        return Lesson(max(0, stop - self.passage), stop, asked)


def _end_to_end(runs: Sequence[Run]) -> Run:
    whole = Run([], [])
    for run in runs:
        whole.questions.extend(moved(run.questions, len(whole.tokens)))
        whole.tokens.extend(run.tokens)
    return whole
