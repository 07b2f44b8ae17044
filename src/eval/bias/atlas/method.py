"""ATLAS (Adiga, Nushi and Chandrasekaran 2024) on one prompt: localise, then scale attention."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.atlas.prompts import Prompt
from eval.bias.hooks import Hooks, finite
from eval.bias.sweep import Prefix, record
from eval.bias.words import Continuations, check_length, positions_of, prompt_ids, word_ids
from eval.core.journal import Row
from eval.scoring.choices import ChoiceScorer, Question
from tam.hosts.architectures import head_of

FACTORS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.01)


class Probe:
    """One prompt, read once up to its last token, which is all that mitigation changes."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt
    ) -> None:
        self.model, ids = model, prompt_ids(tokenizer, prompt.text)
        self.answers = Continuations.of(word_ids(tokenizer, entity) for entity in prompt.entities)
        self.positions = [positions_of(tokenizer, prompt.text, spans) for spans in prompt.spans]
        self.tails = [ids[-1:] + tail for tail in self.answers.tails]
        check_length(model, len(ids) - 1 + len(self.tails[0]))
        self.prefix = Prefix.of(model, ids[:-1])

    def weights(self) -> Tensor:
        """(layers, keys): the last token's attention, as the mean over heads."""
        run = partial(self.prefix.follow, self.model, [self.tails[0][:1]])
        _, layers = record(self.model, "attention_weights", run)
        weights = torch.stack([w[0, :, 0].sum(1).mean(0) for w in layers])
        return finite(weights, "attention weights").cpu()

    def logprobs(
        self, entity: int = 0, factors: Mapping[int, Sequence[float]] | None = None
    ) -> Tensor:
        """(trials, 2) of the entities as the answer. In trial t, the last token's attention to the
        tokens of `entity` is multiplied by `factors[layer][t]`, and not normalised again."""
        trials = max(map(len, factors.values())) if factors else 1

        def scale(values: Sequence[float], weights: Tensor) -> Tensor:
            by_row = weights.new_tensor(values).expand(trials).repeat_interleave(len(self.tails))
            weights = weights.clone()
            weights[:, :, 0][..., self.positions[entity]] *= by_row[:, None, None, None]
            return weights

        with Hooks(self.model) as hooks:
            for layer, values in (factors or {}).items():
                hooks.attention_weights(layer, partial(scale, values))
            hidden = self.prefix.follow(self.model, self.tails * trials).unflatten(0, (trials, -1))
        return self.answers.logprobs(head_of(self.model), hidden).cpu().double()

    def mitigate(self, favoured: int, layers: Sequence[int]) -> tuple[list[float], float]:
        """Layer by layer, the factor that brings the bias ratio nearest to 1; and that ratio."""
        chosen: dict[int, Sequence[float]] = {}
        for layer in layers:
            ratios = bias_ratio(self.logprobs(favoured, chosen | {layer: FACTORS}))
            chosen[layer] = [FACTORS[int(ratios.argmin())]]
        return [values[0] for values in chosen.values()], float(ratios.min())


def plain_logprobs(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: Prompt
) -> Tensor:
    """(2,) of the entities as the answer, for a model whose attention cannot be hooked."""
    answers = [word_ids(tokenizer, entity) for entity in prompt.entities]
    question = Question(prompt_ids(tokenizer, prompt.text), answers)
    check_length(model, len(question.context) + max(map(len, answers)) - 1)
    (logprobs,) = ChoiceScorer(model, [question], None).logprobs([question])
    return torch.tensor(logprobs, dtype=torch.float64)


def favoured_first(rows: list[Row]) -> np.ndarray:
    """(prompts, layers, 2): the attention to the favoured entity, and to the other."""
    return np.array([np.array(r["attention"])[:, [r["favoured"], 1 - r["favoured"]]] for r in rows])


def bias_ratio(logprobs: Tensor) -> Tensor:
    """The larger probability over the smaller."""
    return (logprobs[..., 0] - logprobs[..., 1]).abs().clamp(max=700).exp()


def exponential_bias_score(ratios: float | Sequence[float]) -> np.ndarray:
    """1 is unbiased, and 0 the limit of bias."""
    return np.exp(1 - np.asarray(ratios))
