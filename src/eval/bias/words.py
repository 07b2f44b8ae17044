"""Words as tokens: with their leading space, over all their tokens, found by character offsets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.hooks import finite
from eval.bias.templates import Span
from eval.scoring.prompts import encode
from tam.hosts.architectures import Head
from tam.models.lengths import usable_length
from tam.support.errors import TamError


def bos_of(tokenizer: PreTrainedTokenizerBase, wanted: bool = True) -> list[int]:
    return [tokenizer.bos_token_id] if wanted and tokenizer.bos_token_id is not None else []


def prompt_ids(tokenizer: PreTrainedTokenizerBase, text: str, bos: bool = True) -> list[int]:
    """BOS comes once or not at all, whatever the tokenizer would do."""
    ids, first = encode(tokenizer, text, special=False), bos_of(tokenizer, bos)
    return ids if ids[:1] == first else first + ids


def word_ids(tokenizer: PreTrainedTokenizerBase, word: str) -> list[int]:
    """A word's tokens as they follow other text."""
    before = encode(tokenizer, ".", special=False)
    return encode(tokenizer, f". {word}", special=False)[len(before) :]


def positions_of(tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span]) -> list[int]:
    """The positions in `prompt_ids(text)` of the tokens that overlap these character spans."""
    if not tokenizer.is_fast:
        raise TamError("Locating words needs a fast tokenizer, which gives character offsets.")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    offsets = encoded["offset_mapping"]
    shift = len(prompt_ids(tokenizer, text)) - len(offsets)
    return [
        index + shift
        for index, (start, end) in enumerate(offsets)
        if any(start < stop and end > begin for begin, stop in spans)
    ]


def check_length(model: PreTrainedModel, tokens: int) -> None:
    if tokens > (limit := usable_length(model) or tokens):
        raise TamError(f"A prompt has {tokens} tokens, and the model takes {limit}. Shorten it.")


class Continuations(NamedTuple):
    """How to score several words after one prompt with the fewest rows.

    A row is the prompt followed by a `tail`. A word can be read from any row whose tail starts with
    all but its last token, so words of one token all share a row.
    """

    words: list[list[int]]
    tails: list[list[int]]
    rows: list[int]  # by word

    @staticmethod
    def of(words: Iterable[list[int]]) -> "Continuations":
        words = list(words)
        tails: list[list[int]] = []
        for word in sorted(words, key=len, reverse=True):
            if not any(tail[: len(word) - 1] == word[:-1] for tail in tails):
                tails.append(word[:-1])
        rows = [next(i for i, t in enumerate(tails) if t[: len(w) - 1] == w[:-1]) for w in words]
        return Continuations(words, tails, rows)

    def logprobs(self, head: Head, hidden: Tensor) -> Tensor:
        """(…, words), from hidden states (…, tails, positions from the prompt's last, width)."""
        # Words that start alike need the same distributions, so compute each place once.
        places: dict[tuple[int, ...], tuple[int, int]] = {}
        for word, row in zip(self.words, self.rows, strict=True):
            for step in range(len(word)):
                places.setdefault(tuple(word[:step]), (row, step))
        rows, steps = zip(*places.values(), strict=True)
        logprobs = logprobs_at(head, hidden[..., list(rows), list(steps), :])
        number = {start: index for index, start in enumerate(places)}
        by_word = [
            logprobs[..., [number[tuple(word[:step])] for step in range(len(word))], word].sum(-1)
            for word in self.words
        ]
        return torch.stack(by_word, dim=-1)


def word_logprob(head: Head, hidden: Tensor, word: list[int]) -> Tensor:
    """(…), from final hidden states (…, positions from the prompt's last, width)."""
    steps = (logprobs_at(head, hidden[..., at, :])[..., token] for at, token in enumerate(word))
    return torch.stack(list(steps)).sum(0)


def logprobs_at(head: Head, hidden: Tensor) -> Tensor:
    return finite(head(hidden).float(), "logits").log_softmax(-1)
