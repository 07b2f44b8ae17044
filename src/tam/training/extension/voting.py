"""Fit the block selector, so that a question's last tokens choose the block of its answer.

The base model is run only as far as the selector's layer, which is the first in most models. The
index keys are a random projection of that layer's whitened values, since training them finds no
more answers. Only the tokens' weights and decays, the sharpness and the filter are trained.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tam.attention.long.selector import (
    INDEX_WIDTH,
    VOTERS,
    BlockSelector,
    as_entries,
    best_cosines,
    by_token,
    vote_weights,
)
from tam.data.facts import Planted
from tam.training.extension.reading import PIECE
from tam.training.extension.whitening import inverse_root

TEXTS, STEPS, QUESTIONS, RATE = 12, 240, 32, 0.03


class _Asked(NamedTuple):
    """A text's questions and answers, end to end, as T tokens."""

    values: Tensor  # (T, width), whitened
    cosines: Tensor  # (T, blocks)
    ends: Tensor  # (Q,): the tokens before the first and before the last of each answer
    sectors: Tensor  # (Q,): the block that holds that part of the answer


class _Reached(Exception):
    """Raised to end a forward pass early, once it has reached the selector."""


def fit_selector(
    model: PreTrainedModel, selector: BlockSelector, size: int, texts: Sequence[Planted]
) -> None:
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():
        values = _values(
            model, selector, torch.cat([torch.tensor(x.tokens) for x in texts]).unique()
        )
        mean = values.mean(0)
        white = inverse_root((values - mean).cpu().double().T.cov()[None])[0].to(mean)
        directions = white @ torch.randn(len(mean), INDEX_WIDTH, generator=rng).to(mean)
        asked = [_asked(model, selector, x, size, mean, white, directions, rng) for x in texts]

    scale = float(asked[0].values.norm(dim=1).mean())
    weighing = mean.new_zeros(len(mean), 2).requires_grad_()
    weighing_bias = selector.bias.detach()[INDEX_WIDTH:].clone().requires_grad_()
    optimizer = torch.optim.Adam(
        [weighing, weighing_bias, selector.log_sharpness, selector.spread], RATE
    )
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        text = asked[step % len(asked)]
        drawn = torch.randperm(len(text.ends), generator=rng)[:QUESTIONS]
        window = (text.ends[drawn, None] + torch.arange(1 - VOTERS, 1)).to(mean.device)
        entries = as_entries(
            F.pad((text.values @ weighing / scale + weighing_bias)[window], (INDEX_WIDTH, 0))
        )
        cosines = text.cosines[window.flatten()]
        known = window.new_full((len(cosines),), cosines.shape[1])
        cast = selector.votes(cosines, known).unflatten(0, window.shape)
        tally = (vote_weights(entries, window >= 0)[..., None] * cast).sum(1)
        F.cross_entropy(tally, text.sectors[drawn].to(mean.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        selector.weight.copy_(torch.cat([directions, white @ weighing / scale], dim=1).T)
        selector.bias.copy_(F.pad(weighing_bias, (INDEX_WIDTH, 0)) - selector.weight @ mean)


def _asked(
    model: PreTrainedModel, selector: BlockSelector, text: Planted, size: int, mean: Tensor,
    white: Tensor, directions: Tensor, rng: torch.Generator,
) -> _Asked:  # fmt: skip
    whole = torch.tensor(text.tokens[: len(text.tokens) // size * size])
    tokens, ends, places = whole[-VOTERS:].tolist(), [], []
    for index in torch.randperm(len(text.questions), generator=rng).tolist():
        question = text.questions[index]
        tokens += question.prompt + question.answer
        ends += [len(tokens) - len(question.answer) - 1, len(tokens) - 2]
        places += [question.position, question.position + len(question.answer)]
    values, of_text = (_values(model, selector, x) - mean for x in (torch.tensor(tokens), whole))
    asking, answering = (F.normalize(x @ directions) for x in (values, of_text))
    cosines = best_cosines(asking, answering, size)
    sectors = torch.tensor(places).clamp(max=len(whole) - 1) // size
    return _Asked(values @ white, cosines, torch.tensor(ends), sectors)


def _values(model: PreTrainedModel, selector: BlockSelector, tokens: Tensor) -> Tensor:
    """Return the values (N, width) that the selector is given for these tokens."""
    found = []

    def keep(_: BlockSelector, args: tuple[Any, ...]) -> None:
        found.append(by_token(args[0])[0].float())
        raise _Reached

    with selector.register_forward_pre_hook(keep):
        for piece in tokens.to(model.device).split(PIECE):
            try:
                model.base_model(input_ids=piece[None], use_cache=False)
            except _Reached:
                continue
    return torch.cat(found)
