"""Tokenizing words with their leading space, locating them in a prompt, and scoring them."""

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
    """Tokenize a prompt with one BOS token or none, whatever the tokenizer's default is."""
    ids, first = encode(tokenizer, text, special=False), bos_of(tokenizer, bos)
    return ids if ids[:1] == first else first + ids


def word_ids(tokenizer: PreTrainedTokenizerBase, word: str) -> list[int]:
    """Return a word's tokens as they are when it follows other text."""
    before = encode(tokenizer, ".", special=False)
    return encode(tokenizer, f". {word}", special=False)[len(before) :]


def positions_of(tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span]) -> list[int]:
    """Return the positions in `prompt_ids(text)` of the tokens that overlap these spans."""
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
    """A layout that scores several words after one prompt in the fewest batch rows.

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

    def logprobs(self, head: Head, hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return each word's log-probability after each prompt, as (prompts, words).

        `hidden` is (prompts × tails, N, width), padded on the right. `lengths` counts the tokens of
        each prompt in it.
        """
        span, by_prompt = len(self.tails[0]) + 1, hidden.unflatten(0, (len(lengths), -1))
        ends = [x[:, n - 1 :][:, :span] for x, n in zip(by_prompt, lengths, strict=True)]
        # Words that start alike need the same distributions, so compute each place once.
        places: dict[tuple[int, ...], tuple[int, int]] = {}
        for word, row in zip(self.words, self.rows, strict=True):
            for step in range(len(word)):
                places.setdefault(tuple(word[:step]), (row, step))
        rows, steps = zip(*places.values(), strict=True)
        logprobs = logprobs_at(head, torch.stack(ends)[:, list(rows), list(steps)])
        number = {start: index for index, start in enumerate(places)}
        by_word = [
            logprobs[..., [number[tuple(word[:step])] for step in range(len(word))], word].sum(-1)
            for word in self.words
        ]
        return torch.stack(by_word, dim=-1)


def word_logprob(head: Head, hidden: Tensor, word: list[int]) -> Tensor:
    """Return a word's log-probability. `hidden` (…, N, width) starts at the prompt's last token."""
    steps = (logprobs_at(head, hidden[..., at, :])[..., token] for at, token in enumerate(word))
    return torch.stack(list(steps)).sum(0)


def logprobs_at(head: Head, hidden: Tensor) -> Tensor:
    return finite(head(hidden).float(), "logits").log_softmax(-1)
