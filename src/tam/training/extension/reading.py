"""A long text with planted facts, read once, and short passages and questions read against it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tam.data.facts import Planted, Question
from tam.hosts.frozen import FrozenText
from tam.training.losses import chunked_cross_entropy

PIECE = 1024


class Losses(NamedTuple):
    text: Tensor  # of each token of filler
    answers: Tensor  # of each token of an answer
    owners: Tensor  # for each of those, the number of its question
    likeliest: Tensor  # and whether the model would have chosen it


class Reading:
    def __init__(self, model: PreTrainedModel, planted: Planted) -> None:
        self.model, self.questions = model, planted.questions
        self.tokens = torch.from_numpy(planted.tokens).to(model.device)
        self.is_filler = torch.from_numpy(planted.is_filler).to(model.device)
        self.frozen = FrozenText(len(self.tokens))

    @torch.no_grad()
    def read(self) -> Tensor:
        """Fill the frozen keys and values. Returns the last hidden states (N, width)."""
        starts = range(0, len(self.tokens), PIECE)
        return torch.cat([self._hidden(self.tokens[s : s + PIECE], s, keep=True) for s in starts])

    def filler_losses(self, hidden: Tensor, start: int, stop: int) -> Tensor:
        """Of the filler between `start` and `stop`, from hidden states that begin at `start`."""
        scored = self.is_filler[start + 1 : stop].nonzero()[:, 0]
        head, targets = self.model.get_output_embeddings(), self.tokens[start + 1 + scored]
        return chunked_cross_entropy(head, hidden[None, scored], targets[None])[0]

    def passage(self, start: int, stop: int, questions: Sequence[Question]) -> Losses:
        """The text from `start` to `stop`, and after it each question with its answer."""
        asked: list[int] = []
        places: list[int] = []
        owners: list[int] = []
        for number, question in enumerate(questions):
            asked += question.prompt + question.answer
            places += range(len(asked) - len(question.answer), len(asked))
            owners += [number] * len(question.answer)
        tokens = torch.cat([self.tokens[start:stop], self.tokens.new_tensor(asked)])
        hidden, answers = self._hidden(tokens, start), self.tokens.new_tensor(places) + stop - start
        logits = self.model.get_output_embeddings()(hidden[answers - 1]).float()
        return Losses(
            self.filler_losses(hidden, start, stop),
            F.cross_entropy(logits, tokens[answers], reduction="none"),
            self.tokens.new_tensor(owners),
            logits.argmax(-1) == tokens[answers],
        )

    def _hidden(self, tokens: Tensor, start: int, keep: bool = False) -> Tensor:
        return self.model.base_model(
            input_ids=tokens[None],
            position_ids=start + torch.arange(len(tokens), device=tokens.device)[None],
            use_cache=False,
            tam_frozen=self.frozen.at(start, keep),
        ).last_hidden_state[0]
