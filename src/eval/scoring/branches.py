"""Many independent continuations of one long text, which is read once."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from eval.scoring.reading import PIECE, logits_at, logprobs_of, read, reads_in_pieces
from tam.attention.registry import BACKENDS
from tam.hosts.architectures import is_supported
from tam.hosts.caches import BoundedCache
from tam.hosts.conversions import conversions
from tam.hosts.sliding import local_layers, shared_window
from tam.support.internals.transformers import attention_name

Tokens = Sequence[int]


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
    ids = torch.as_tensor(text, dtype=torch.long, device=model.device)
    longest = len(ids) + max((len(branch.inputs) for branch in branches), default=0)
    cached = len(ids) if reads_in_pieces(model, longest) else 0
    cache, logprobs = None, [torch.zeros(0)]
    if cached:  # the last token has no target, so it gets any
        targets = ids.roll(-1)[None] if score_text else None
        cache, _, of_text = read(model, ids[None], targets=targets)
        logprobs.append(of_text[0, :-1])

    answers: list[Answer] = []
    for group in _groups(model, branches, longest, PIECE if cached else None):
        with_text = score_text and not cached and not answers
        logits = _read_group(model, ids[cached:], cache, cached, group, with_text)
        if with_text:
            logprobs.append(logprobs_of(logits[None, : len(ids) - 1], ids[None, 1:])[0].cpu())
            logits = logits[len(ids) - 1 :]
        for branch, own in zip(group, logits.split([len(b.answer) for b in group]), strict=True):
            targets = torch.as_tensor(branch.answer, device=own.device)
            loss = -float(logprobs_of(own[None], targets[None]).mean())
            answers.append(Answer(loss, bool((own.argmax(-1) == targets).all())))
    return Scores(torch.cat(logprobs).double(), answers)


def _groups(
    model: PreTrainedModel, branches: Sequence[Branch], longest: int, room: int | None
) -> Iterator[list[Branch]]:
    """Branches share a pass if the model is known to follow a given mask and positions."""
    packs = (
        is_supported(model.config)
        and attention_name(model.config) == "sdpa"
        and not local_layers(model.config)
        and (shared_window(model.config) or math.inf) > longest + PIECE
        and all(BACKENDS[config.backend].takes_any_mask for config in conversions(model).values())
    )
    group: list[Branch] = []
    for branch in branches:
        full = room is not None and sum(len(b.inputs) for b in (*group, branch)) > room
        if group and (full or not packs):
            yield group
            group = []
        group.append(branch)
    yield group


def _read_group(
    model: PreTrainedModel,
    rest: Tensor,
    cache: Any,
    cached: int,
    group: list[Branch],
    with_text: bool,
) -> Tensor:
    """The logits of the answers' tokens, after those of the text's if `with_text`.

    `rest` is the part of the text that is not in the cache. The cache is left as it was.
    """
    device, length = rest.device, cached + len(rest)
    ids, wanted = rest.tolist(), list(range(len(rest) - 1)) if with_text else []
    positions, owners = list(range(length)), [-1] * length
    for number, branch in enumerate(group):
        ids += branch.inputs
        wanted += range(len(ids) - len(branch.answer), len(ids))
        positions += range(length, length + len(branch.inputs))
        owners += [number] * len(branch.inputs)

    layout: dict[str, Any] = {}
    if len(group) > 1:
        at, owner = (torch.tensor(x, device=device) for x in (positions, owners))
        visible = (at <= at[cached:, None]) & ((owner < 0) | (owner == owner[cached:, None]))
        layout = {
            "attention_mask": visible[None, None],
            "position_ids": at[None, cached:],
            "tam_key_positions": at[None],
        }
    # A sliding layer forgets as it goes, and cannot be cropped back.
    crops = cache is not None and not any(cache.is_sliding)
    if crops and isinstance(cache, BoundedCache):
        cache.activate_past_recording()
    inputs, places = (torch.tensor(x, device=device) for x in ([ids], wanted))
    logits, _ = logits_at(model, inputs, places, cache if crops else copy.deepcopy(cache), **layout)
    if crops:
        cache.crop(-len(ids))
    return logits[0]
