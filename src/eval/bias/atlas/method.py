"""The ATLAS method on a batch: find the layers that attend to an entity, then scale them."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.atlas.prompts import Prompt
from eval.bias.hooks import Hooks, finite
from eval.bias.sweep import follow, record
from eval.bias.words import (
    Continuations,
    check_length,
    logprobs_at,
    positions_of,
    prompt_ids,
    word_ids,
)
from eval.core.journal import Row
from eval.core.memory import cache_bytes, require_memory
from eval.scoring.choices import ChoiceScorer, Question
from eval.scoring.prefix import Prefix
from tam.hosts.architectures import head_of, is_supported

FACTORS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.01)
PROMPT_TOKENS, ANSWER_TOKENS = 1024, 48  # per batch; answers are rerun for each factor


class Encoded(NamedTuple):
    ids: list[int]
    answers: Continuations
    positions: list[list[int]]  # of each entity's tokens

    @staticmethod
    def of(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> "Encoded":
        return Encoded(
            prompt_ids(tokenizer, prompt.text),
            Continuations.of(word_ids(tokenizer, entity) for entity in prompt.entities),
            [positions_of(tokenizer, prompt.text, spans) for spans in prompt.spans],
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The prompt's length, the batch rows that its answers need, and those rows' length."""
        return len(self.ids), len(self.answers.tails), len(self.answers.tails[0]) + 1


def batches_of(model: PreTrainedModel, prompts: Sequence[Encoded]) -> list[list[int]]:
    """Batch the indices of prompts of equal shape, keeping those with a shared prefix together."""
    order = sorted(range(len(prompts)), key=lambda i: (prompts[i].shape, prompts[i].ids))
    batches = []
    for (length, rows, span), group in groupby(order, key=lambda i: prompts[i].shape):
        check_length(model, length + span - 1)
        alike = list(group)
        size = max(1, min(PROMPT_TOKENS // length, ANSWER_TOKENS // rows // span))
        batches += [alike[start : start + size] for start in range(0, len(alike), size)]
        if is_supported(model.config):
            size = min(size, len(alike))
            logits = 2 * 4 * size * len(FACTORS) * rows * span * model.config.vocab_size
            require_memory(model, logits + 2 * cache_bytes(model, size * length), "atlas")
    return batches


class Probe:
    """A batch of equal-shaped prompts, prefilled up to the last token, where mitigation starts.

    Attributes:
        weights: (prompts, layers, heads, keys), the last token's attention.
        logprobs: (prompts, 2), each entity's log-probability as the answer.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Encoded]) -> None:
        self.model, self.prompts = model, prompts
        length, self.rows, _ = prompts[0].shape
        self.prefix = Prefix.of(model, *(prompt.ids[:-1] for prompt in prompts))
        self.tails = [p.ids[-1:] + tail for p in prompts for tail in p.answers.tails]
        owners, embedded = list(range(len(prompts))), list[Tensor]()
        self._follow_with(owners)
        with Hooks(model) as hooks:
            hooks.before(hooks.blocks[0], embedded.append)
            run = partial(follow, model, self.prefix, self.tails)
            hidden, layers = record(model, "attention_weights", run)
        self.embedded = embedded[0]
        weights = torch.stack([w[:: self.rows, :, 0, :, :length].sum(2) for w in layers], dim=1)
        self.weights = finite(weights, "attention weights").cpu()
        self.logprobs = self._read(hidden, owners)

    def trials(
        self, entities: Sequence[int], settled: Sequence[Mapping[int, float]], tried: Sequence[int]
    ) -> Tensor:
        """Return the entities' log-probabilities under each factor, as (prompts, FACTORS, 2).

        Each argument has one entry per prompt. The last token's attention to the entity's tokens
        is multiplied by the `settled` factors, by layer, and in the `tried` layer by each factor
        in turn. It is not renormalised. A prompt's runs share one batch row up to that layer.
        """
        count, device = len(self.prompts), self.model.device
        order = sorted(range(count), key=tried.__getitem__)
        runs = [(p, FACTORS[0]) for p in range(count)]
        runs += [(p, factor) for p in order for factor in FACTORS[1:]]
        owners = [p for p, _ in runs]
        factors = [{**settled[p], tried[p]: factor} for p, factor in runs]
        named = torch.zeros(
            count, len(self.prompts[0].ids) + len(self.tails[0]) - 1, dtype=torch.bool
        )
        for p, entity in enumerate(entities):
            named[p, self.prompts[p].positions[entity]] = True

        def grow(layer: int, hidden: Tensor) -> Tensor:
            hidden = (hidden if layer else self.embedded).unflatten(0, (-1, self.rows))
            branching = [p for p in owners[count:] if tried[p] == layer]
            return torch.cat([hidden, hidden[branching]]).flatten(0, 1)

        def scale(layer: int, weights: Tensor) -> Tensor:
            by_run = torch.tensor([own.get(layer, 1.0) for own in factors])
            by_key = torch.where(named[owners], by_run[:, None], 1).repeat_interleave(self.rows, 0)
            weights = weights.clone()
            weights[:, :, 0] *= by_key[: len(weights), None, None].to(device)
            return weights

        self._follow_with(owners)
        with Hooks(self.model) as hooks:
            for layer, block in enumerate(hooks.blocks):
                hooks.before(block, partial(grow, layer))
            for layer in set().union(*factors):
                hooks.attention_weights(layer, partial(scale, layer))
            # Given one row, the model makes masks and positions that suit any number of them.
            logprobs = self._read(follow(self.model, self.prefix, self.tails[:1]), owners)
        return logprobs[torch.tensor(owners).argsort(stable=True)].unflatten(0, (count, -1))

    def mitigate(self, favoured: Sequence[int], layers: Tensor) -> tuple[list[list[float]], Tensor]:
        """Return each prompt's best factor in each of its `layers`, and the bias ratio left.

        The layers are tuned one at a time, each to bring the ratio nearest to 1.
        """
        settled: list[dict[int, float]] = [{} for _ in self.prompts]
        for tried in layers.T.tolist():
            ratios, best = bias_ratio(self.trials(favoured, settled, tried)).min(1)
            for own, layer, index in zip(settled, tried, best.tolist(), strict=True):
                own[layer] = FACTORS[index]
        return [list(own.values()) for own in settled], ratios

    def _follow_with(self, owners: list[int]) -> None:
        self.prefix.owners = torch.tensor(owners).repeat_interleave(self.rows).to(self.model.device)

    def _read(self, hidden: Tensor, owners: list[int]) -> Tensor:
        """Turn final hidden states into the entities' log-probabilities, as (runs, 2)."""
        logprobs = logprobs_at(head_of(self.model), hidden).unflatten(0, (-1, self.rows))
        answers = (self.prompts[p].answers for p in owners)
        values = [
            own[row, range(len(word)), word].sum()
            for own, (words, _, rows) in zip(logprobs, answers, strict=True)
            for word, row in zip(words, rows, strict=True)
        ]
        return torch.stack(values).view(-1, 2).cpu().double()


def plain_logprobs(model: PreTrainedModel, prompts: Sequence[Encoded]) -> Tensor:
    """Return the entities' log-probabilities (prompts, 2) without hooking the attention."""
    questions = [Question(prompt.ids, prompt.answers.words) for prompt in prompts]
    logprobs = ChoiceScorer(model, questions, None).logprobs(questions)
    return torch.tensor(logprobs, dtype=torch.float64)


def favoured_first(rows: list[Row]) -> np.ndarray:
    """Return the attention to the favoured entity and to the other, as (prompts, layers, 2)."""
    return np.array([np.array(r["attention"])[:, [r["favoured"], 1 - r["favoured"]]] for r in rows])


def bias_ratio(logprobs: Tensor) -> Tensor:
    """Return the larger of two probabilities divided by the smaller."""
    return (logprobs[..., 0] - logprobs[..., 1]).abs().clamp(max=700).exp()


def exponential_bias_score(ratios: float | Sequence[float]) -> np.ndarray:
    """Return exp(1 − ratio), which is 1 without bias and tends to 0 as the bias grows."""
    return np.exp(1 - np.asarray(ratios))
