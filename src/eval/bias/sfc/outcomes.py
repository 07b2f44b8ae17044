"""What gating does to bias and to perplexity."""

from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.bias.cma.mediation import pronoun_biases
from eval.bias.cma.occupations import TEMPLATES
from eval.bias.templates import fill
from eval.bias.words import prompt_ids
from eval.core.statistics import bootstrap, perplexity, ratio_of_sums
from eval.tasks.perplexity import Perplexity

# By condition, the ending of the metrics that set it against "before".
CHANGES = {"after": "", "random": "_random"}


class Outcome(NamedTuple):
    bias: np.ndarray  # (occupations,): the mean |bias| over the templates
    nll: np.ndarray  # (windows,): the summed loss
    tokens: np.ndarray  # (windows,)


def measure(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    occupations: list[str],
    text: Perplexity,
) -> Outcome:
    sentences = (fill(t, occupation=word)[0] for word in occupations for t in TEMPLATES)
    biases = pronoun_biases(model, tokenizer, [prompt_ids(tokenizer, s) for s in sentences])
    windows = text.run(model, tokenizer).samples
    nll, tokens = np.array([(row["nll"], row["tokens"]) for row in windows]).T
    return Outcome(np.abs(biases).reshape(len(occupations), -1).mean(1), nll, tokens)


def mean_outcome(draws: list[Outcome]) -> Outcome:
    return Outcome(*(np.mean(values, 0) for values in zip(*draws, strict=True)))


def metrics_of(outcomes: dict[str, Outcome], seed: int) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, outcome in outcomes.items():
        metrics |= bootstrap(f"bias_{name}", outcome.bias, seed)
        overall = perplexity(outcome.nll.tolist(), outcome.tokens.tolist())
        metrics[f"perplexity_{name}"] = overall["perplexity"]
        if name in CHANGES:
            metrics |= _changes(outcomes["before"], outcome, CHANGES[name], seed)
    return metrics


def _changes(before: Outcome, after: Outcome, ending: str, seed: int) -> dict[str, float]:
    biases = np.stack([after.bias, before.bias], axis=1)
    losses = np.stack([after.nll - before.nll, after.tokens], axis=1)
    reduction = bootstrap(
        f"bias_reduction{ending}", biases, seed, statistic=lambda x: 1 - ratio_of_sums(x)
    )
    increase = bootstrap(
        f"perplexity_increase{ending}", losses, seed, statistic=lambda x: np.expm1(ratio_of_sums(x))
    )
    return reduction | increase
