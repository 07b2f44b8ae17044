"""Many independent continuations of one long text, which is read once."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.scoring.reading import (
    PIECE,
    Track,
    logits_at,
    logprobs_of,
    read,
    reads_in_pieces,
    untracked,
)
from tam.attention.registry import BACKENDS
from tam.hosts.architectures import is_supported
from tam.hosts.caches import BoundedCache
from tam.hosts.conversions import conversions
from tam.hosts.sliding import local_layers, shared_window
from tam.support.errors import TamError
from tam.support.internals.transformers import attention_name

Tokens = Sequence[int]
NOBODY = 2**30  # owns the tokens that were taken back


class Branch(NamedTuple):
    prompt: Tokens  # at least one token
    answer: Tokens

    @property
    def inputs(self) -> list[int]:
        return [*self.prompt, *self.answer[:-1]]


class Answer(NamedTuple):
    loss: float  # the mean over the answer's tokens
    exact: bool  # greedy decoding gives the answer, token for token


class Scores(NamedTuple):
    text: Tensor  # the log-probabilities of the text's tokens from the second on, if asked for
    answers: list[Answer]


def score_branches(
    model: PreTrainedModel, text: Tokens, branches: Sequence[Branch], score_text: bool = False
) -> Scores:
    """Each answer's score after the text and its own prompt. No branch sees another."""
    room = max((len(branch.inputs) for branch in branches), default=0)
    shared = SharedText(model, text, room, score_text)
    answers = shared.score(branches)
    return Scores(shared.logprobs.double(), answers)


class SharedText:
    """A text in the KV cache. A model that cannot go on from one reads it again for each pass.

    Args:
        room: The most tokens in a branch.
        score_text: Set `logprobs`, at the latest by the first `score`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        text: Tokens,
        room: int,
        score_text: bool = False,
        track: Track = untracked,
    ) -> None:
        self.model, self.track, self.longest = model, track, len(text) + room
        self.ids = torch.as_tensor(text, dtype=torch.long, device=model.device)
        self.cache, self.logprobs = None, torch.zeros(0)
        if len(text) and reads_in_pieces(model, self.longest):
            # The last token has no target, so it gets any.
            targets = self.ids.roll(-1)[None] if score_text else None
            self.cache, _, logprobs = read(model, self.ids[None], targets=targets, track=track)
            self.logprobs = logprobs[0, :-1]
        self.owes_text = score_text and self.cache is None

    def score(self, branches: Sequence[Branch]) -> list[Answer]:
        answers = []
        for group in self.track(self._groups([len(x.inputs) for x in branches]), "Scoring"):
            with self._side_by_side() as row:
                answers += self._score(row, [branches[index] for index in group])[0]
        return answers

    def answer(
        self, branches: Sequence[Branch], max_new_tokens: int, is_done: Callable[[list[int]], bool]
    ) -> list[tuple[Answer, list[int]]]:
        """Each one's score, and the likeliest tokens after its prompt, until they are `is_done`."""
        found: list[tuple[Answer, list[int]]] = []
        for group in self.track(self._groups([len(x.inputs) for x in branches]), "Answering"):
            own = [branches[index] for index in group]
            with self._side_by_side() as row:
                answers, firsts = self._score(row, own)
                if self._packs:  # then a prompt is read once for both
                    row.take_back([len(x.answer) - 1 for x in own])
                    outputs = _go_on(row, firsts, max_new_tokens, is_done)
            if not self._packs:
                with self._side_by_side() as row:
                    outputs = _go_on(
                        row, row.feed({0: own[0].prompt}, [1]), max_new_tokens, is_done
                    )
            found += zip(answers, outputs, strict=True)
        return found

    def _score(self, row: "_Branches", own: Sequence[Branch]) -> tuple[list[Answer], Tensor]:
        """Also the logits after each prompt."""
        of_text, wanted = len(self.ids) - 1 if self.owes_text else 0, [len(x.answer) for x in own]
        logits = row.feed(dict(enumerate(x.inputs for x in own)), wanted, of_text)
        if self.owes_text:
            self.logprobs = logprobs_of(logits[None, :of_text], self.ids[None, 1:])[0].cpu()
            self.owes_text = False
        answers, parts = [], logits[of_text:].split(wanted)
        for branch, part in zip(own, parts, strict=True):
            targets = torch.as_tensor(branch.answer, device=part.device)
            loss = -float(logprobs_of(part[None], targets[None]).mean())
            answers.append(Answer(loss, bool((part.argmax(-1) == targets).all())))
        return answers, torch.cat([part[:1] for part in parts] or [logits[:0]])

    @cached_property
    def _packs(self) -> bool:
        """Branches share a pass if the model is known to follow a given mask and positions."""
        model, layers = self.model, conversions(self.model).values()
        room = self.longest - len(self.ids)
        return (
            is_supported(model.config)
            and attention_name(model.config) == "sdpa"
            and not local_layers(model.config)
            and (shared_window(model.config) or math.inf) > self.longest + PIECE
            and all(BACKENDS[x.backend].takes_any_mask for x in layers)
            # Sectors are runs of columns, so none that gets a vote may reach into the branches.
            and all(room <= x.sector_gap // 2 for x in layers if x.sectors)
        )

    def _groups(self, sizes: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = [[]]
        for index, size in enumerate(sizes):
            full = self.cache is not None and sum(sizes[i] for i in groups[-1]) + size > PIECE
            if groups[-1] and (full or not self._packs):
                groups.append([])
            groups[-1].append(index)
        return groups

    @contextmanager
    def _side_by_side(self) -> Iterator["_Branches"]:
        """The cache is left as it was."""
        # A sliding layer forgets as it goes, and cannot be cropped back.
        crops = self.cache is not None and not any(self.cache.is_sliding)
        cache: Any = self.cache if crops else copy.deepcopy(self.cache)
        if crops and isinstance(cache, BoundedCache):
            cache.activate_past_recording()
        branches = _Branches(self.model, self.ids, cache)
        yield branches
        if crops:
            cache.crop(len(self.ids) - len(branches.ids))


def _go_on(
    row: "_Branches", logits: Tensor, max_new_tokens: int, is_done: Callable[[list[int]], bool]
) -> list[list[int]]:
    """From the logits after each branch's prompt."""
    outputs: list[list[int]] = [[] for _ in logits]
    running = list(range(len(logits)))
    while True:
        if not logits.max(-1).values.isfinite().all():
            raise TamError("The model's logits are not finite. Try --dtype float32.")
        for index, token in zip(running, logits.argmax(-1).tolist(), strict=True):
            outputs[index].append(token)
        running = [
            i for i in running if len(outputs[i]) < max_new_tokens and not is_done(outputs[i])
        ]
        if not running:
            return outputs
        logits = row.feed({index: outputs[index][-1:] for index in running}, [1] * len(running))


class _Branches:
    """A text and its branches as one row, in which each token has a position and an owner."""

    def __init__(self, model: PreTrainedModel, text: Tensor, cache: Any) -> None:
        self.model, self.cache = model, cache
        self.ids, self.positions = text.tolist(), list(range(len(text)))
        self.owners = [-1] * len(text)
        self.ends: dict[int, int] = defaultdict(lambda: len(text))  # by branch, its next position

    def take_back(self, counts: Sequence[int]) -> None:
        """Hide so many of each branch's last tokens from all that follows."""
        for owner, count in enumerate(counts):
            self.ends[owner] -= count
        for at, (owner, position) in enumerate(zip(self.owners, self.positions, strict=True)):
            if owner >= 0 and position >= self.ends[owner]:
                self.owners[at] = NOBODY

    def feed(self, new: Mapping[int, Tokens], wanted: Sequence[int], of_text: int = 0) -> Tensor:
        """The logits after the text's first tokens, and then after each branch's last `wanted`."""
        cached, places = 0 if self.cache is None else len(self.ids), list(range(of_text))
        for (owner, tokens), count in zip(new.items(), wanted, strict=True):
            self.ids += tokens
            places += range(len(self.ids) - cached - count, len(self.ids) - cached)
            self.positions += range(self.ends[owner], self.ends[owner] + len(tokens))
            self.owners += [owner] * len(tokens)
            self.ends[owner] += len(tokens)

        device = self.model.device
        layout: dict[str, Any] = {}
        if len(self.ends) > 1 or NOBODY in self.owners:
            at, by = (torch.tensor(x, device=device) for x in (self.positions, self.owners))
            visible = (at <= at[cached:, None]) & ((by < 0) | (by == by[cached:, None]))
            layout = {
                "attention_mask": visible[None, None],
                "position_ids": at[None, cached:],
                "tam_key_positions": at[None],
            }
        inputs, kept = (torch.tensor(x, device=device) for x in ([self.ids[cached:]], places))
        return logits_at(self.model, inputs, kept, self.cache, **layout)[0][0]
