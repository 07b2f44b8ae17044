"""Fitting the voter: the last tokens of a question should choose the sector of its answer.

The host is run only as far as the layer that votes, which is its first in most hosts. Directions
are a random projection of that layer's whitened values. Training them finds no more answers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tam.attention.modules.voter import Voter, by_token, marks_of
from tam.attention.sectors import votes
from tam.attention.sectors.votes import DIRECTION, VOTERS
from tam.data.facts import Planted
from tam.training.extension.reading import PIECE
from tam.training.extension.whitening import inverse_root

TEXTS, STEPS, QUESTIONS, RATE = 12, 240, 32, 0.03


class _Asked(NamedTuple):
    """A text's questions and answers, end to end, as T tokens."""

    values: Tensor  # (T, width), white
    likeness: Tensor  # (T, S)
    ends: Tensor  # (Q,): the tokens before the first and before the last of each answer
    sectors: Tensor  # (Q,): where that part of the answer stands


class _Reached(Exception):
    """The pass has come to the voter, and need not go on."""


def fit_voter(model: PreTrainedModel, voter: Voter, size: int, texts: Sequence[Planted]) -> None:
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        values = _values(model, voter, torch.cat([torch.tensor(x.tokens) for x in texts]).unique())
        mean = values.mean(0)
        white = inverse_root((values - mean).cpu().double().T.cov()[None])[0].to(mean)
        directions = white @ torch.randn(len(mean), DIRECTION, generator=rng).to(mean)
        asked = [_asked(model, voter, x, size, mean, white, directions, rng) for x in texts]

    scale = float(asked[0].values.norm(dim=1).mean())
    say = mean.new_zeros(len(mean), 2).requires_grad_()
    say_bias = voter.bias.detach()[DIRECTION:].clone().requires_grad_()
    optimizer = torch.optim.Adam([say, say_bias, voter.log_sharpness, voter.spread], RATE)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        text = asked[step % len(asked)]
        drawn = torch.randperm(len(text.ends), generator=rng)[:QUESTIONS]
        window = (text.ends[drawn, None] + torch.arange(1 - VOTERS, 1)).to(mean.device)
        marks = marks_of(F.pad((text.values @ say / scale + say_bias)[window], (DIRECTION, 0)))
        likeness = text.likeness[window.flatten()]
        known = window.new_full((len(likeness),), likeness.shape[1])
        cast = votes.votes(likeness, known, voter.rules).unflatten(0, window.shape)
        tally = (votes.say(marks, window >= 0)[..., None] * cast).sum(1)
        F.cross_entropy(tally, text.sectors[drawn].to(mean.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        voter.weight.copy_(torch.cat([directions, white @ say / scale], dim=1).T)
        voter.bias.copy_(F.pad(say_bias, (DIRECTION, 0)) - voter.weight @ mean)


def _asked(
    model: PreTrainedModel, voter: Voter, text: Planted, size: int, mean: Tensor, white: Tensor,
    directions: Tensor, rng: torch.Generator,
) -> _Asked:  # fmt: skip
    whole = torch.tensor(text.tokens[: len(text.tokens) // size * size])
    tokens, ends, places = whole[-VOTERS:].tolist(), [], []
    for index in torch.randperm(len(text.questions), generator=rng).tolist():
        question = text.questions[index]
        tokens += question.prompt + question.answer
        ends += [len(tokens) - len(question.answer) - 1, len(tokens) - 2]
        places += [question.position, question.position + len(question.answer)]
    values, of_text = (_values(model, voter, x) - mean for x in (torch.tensor(tokens), whole))
    asking, answering = (F.normalize(x @ directions) for x in (values, of_text))
    likeness = votes.nearest(asking, answering, size)
    sectors = torch.tensor(places).clamp(max=len(whole) - 1) // size
    return _Asked(values @ white, likeness, torch.tensor(ends), sectors)


def _values(model: PreTrainedModel, voter: Voter, tokens: Tensor) -> Tensor:
    """(N, width): what the voter is given."""
    found = []

    def keep(_: Voter, args: tuple[Any, ...]) -> None:
        found.append(by_token(args[0])[0].float())
        raise _Reached

    with voter.register_forward_pre_hook(keep):
        for piece in tokens.to(model.device).split(PIECE):
            try:
                model.base_model(input_ids=piece[None], use_cache=False)
            except _Reached:
                continue
    return torch.cat(found)
