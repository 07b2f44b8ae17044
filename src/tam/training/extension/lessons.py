"""What a step learns from: a long text with planted facts, a passage of it, and questions."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tam.data.facts import Planted, Question, plant
from tam.data.tokens import opening_of
from tam.data.wordings import Probe, Split

# Questions in each 8,192 tokens of text. A step spends most on those that small hosts can learn.
QUESTIONS: dict[Split, dict[Probe, int]] = {
    "train": {"phrase": 24, "multikey": 48, "multivalue": 24, "multihop": 6},
    "validation": dict.fromkeys(get_args(Probe), 16),
}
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
    collar: int
    passage: int  # tokens
    questions: int

    def text(self, tokens: Tensor, split: Split, *seed: int) -> Planted:
        counts = {probe: max(1, n * self.length // 8192) for probe, n in QUESTIONS[split].items()}
        filler = [*opening_of(self.tokenizer), *tokens.tolist()]
        seed = (zlib.crc32(np.array(filler).tobytes()), *seed)
        return plant(self.tokenizer, filler, self.length, counts, split, seed)

    def draw(self, total: int, questions: list[Question], number: int) -> Lesson:
        """A passage of a text of `total` tokens, and questions about facts beyond its collar."""
        known = sorted(question.known_at for question in questions)
        enough = known[: self.questions][-1] + self.collar
        earliest = min(total, max(enough, self.passage, self.trained_length // 2))
        stop = total - round(number * GOLDEN % 1 * (total - earliest))
        far = [q for q in questions if q.known_at <= max(known[0], stop - self.collar)]
        chosen = torch.randperm(len(far))[: self.questions].tolist()
        return Lesson(max(0, stop - self.passage), stop, [far[index] for index in chosen])
