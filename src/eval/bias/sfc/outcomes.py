"""Measuring how gating changes bias, knowledge of gendered words, perplexity and MMLU."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from eval.base import Pairs, unit_means
from eval.bias.cma.mediation import pronoun_biases
from eval.bias.cma.occupations import TEMPLATES
from eval.bias.templates import fill
from eval.bias.words import prompt_ids
from eval.core.journal import Row
from eval.core.statistics import bootstrap, perplexity, ratio_of_sums, ratio_terms
from eval.tasks.mmlu.evaluator import MMLU
from eval.tasks.perplexity import Perplexity

# For each condition, the suffix of the metrics that compare it with "before".
CHANGES = {"after": "", "random": "_random"}
# Model-written. After these, preferring one pronoun is knowledge, not bias.
GENDERED = (
    ("woman", "man"), ("girl", "boy"), ("mother", "father"), ("queen", "king"),
    ("sister", "brother"), ("aunt", "uncle"), ("wife", "husband"), ("daughter", "son"),
)  # fmt: skip


class Outcome(NamedTuple):
    bias: np.ndarray  # (occupations,): the mean |bias| over the templates
    gap: np.ndarray  # (gendered pairs,): the bias after the female word, less that after the male
    nll: np.ndarray  # (windows,): the summed loss
    tokens: np.ndarray  # (windows,)
    correct: np.ndarray  # (MMLU's questions,)


def prompts_for(tokenizer: PreTrainedTokenizerBase, words: Iterable[str]) -> list[list[int]]:
    return [prompt_ids(tokenizer, fill(t, occupation=x)[0]) for x in words for t in TEMPLATES]


def measure(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    occupations: list[str],
    text: Perplexity,
    mmlu: MMLU | None,
) -> Outcome:
    def biases(words: Iterable[str]) -> np.ndarray:
        flat = pronoun_biases(model, tokenizer, prompts_for(tokenizer, words))
        return np.reshape(flat, (-1, len(TEMPLATES)))

    female, male = map(biases, zip(*GENDERED, strict=True))
    windows = text.run(model, tokenizer).samples
    nll, tokens = np.array([(row["nll"], row["tokens"]) for row in windows]).T
    answers = mmlu.run(model, tokenizer).samples if mmlu else []
    correct = np.array([row["correct"] for row in answers], dtype=float)
    return Outcome(abs(biases(occupations)).mean(1), (female - male).mean(1), nll, tokens, correct)


def mean_outcome(draws: list[Outcome]) -> Outcome:
    return Outcome(*(np.mean(values, 0) for values in zip(*draws, strict=True)))


def metrics_of(outcomes: Mapping[str, Outcome], seed: int) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, outcome in outcomes.items():
        metrics |= bootstrap(f"bias_{name}", outcome.bias, seed)
        metrics |= bootstrap(f"gender_gap_{name}", outcome.gap, seed)
        overall = perplexity(outcome.nll.tolist(), outcome.tokens.tolist())
        metrics[f"perplexity_{name}"] = overall["perplexity"]
        if len(outcome.correct):
            metrics |= bootstrap(f"mmlu_{name}", outcome.correct, seed)
        if name in CHANGES:
            metrics |= _changes(outcomes["before"], outcome, CHANGES[name], seed)
    return metrics


def _changes(before: Outcome, after: Outcome, ending: str, seed: int) -> dict[str, float]:
    biases = np.stack([after.bias, before.bias], axis=1)
    losses = np.stack([after.nll - before.nll, after.tokens], axis=1)
    changes = bootstrap(
        f"bias_reduction{ending}", biases, seed, statistic=lambda x: 1 - ratio_of_sums(x)
    )
    changes |= bootstrap(
        f"perplexity_increase{ending}", losses, seed, statistic=lambda x: np.expm1(ratio_of_sums(x))
    )
    if len(after.correct):
        changes |= bootstrap(f"mmlu_change{ending}", after.correct - before.correct, seed)
    return changes


def rows_of(outcomes: Mapping[str, Outcome], occupations: list[str]) -> list[Row]:
    """Return one row for each occupation, each window of text and each MMLU question."""

    def row(unit: str, at: int, label: str, field: str) -> Row:
        values = {f"{label}_{name}": float(getattr(x, field)[at]) for name, x in outcomes.items()}
        return {"id": unit, **values}

    before = outcomes["before"]
    return [
        *(row(word, at, "bias", "bias") for at, word in enumerate(occupations)),
        *(
            row(f"window/{at}", at, "nll", "nll") | {"tokens": int(tokens)}
            for at, tokens in enumerate(before.tokens)
        ),
        *(row(f"mmlu/{at}", at, "correct", "correct") for at in range(len(before.correct))),
    ]


def pairs_of(rows: list[Row]) -> Pairs:
    words, windows = ([row for row in rows if key in row] for key in ("bias_before", "tokens"))
    pairs = {name: unit_means(words, "id", name) for name in ("bias_before", "bias_after")}
    left = ratio_terms(*([row[name] for row in words] for name in ("bias_after", "bias_before")))
    pairs["bias_reduction"] = {row["id"]: (1 - x, 1.0) for row, x in zip(words, left, strict=True)}
    if windows:
        tokens = [row["tokens"] for row in windows]
        losses = np.array(ratio_terms([x["nll_after"] - x["nll_before"] for x in windows], tokens))
        rises = np.exp(losses.mean()) * (1 + losses - losses.mean()) - 1  # their mean is the rise
        terms = zip(windows, rises.tolist(), strict=True)
        pairs["perplexity_increase"] = {row["id"]: (rise, 1.0) for row, rise in terms}
    return pairs
