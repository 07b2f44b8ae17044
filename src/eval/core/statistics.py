"""Means with their uncertainty. Where one example cannot give a spread, none is reported."""

from collections.abc import Callable, Hashable, Sequence
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats

RESAMPLES = 2000


def mean(
    name: str, values: Sequence[float], weights: Sequence[float] | None = None
) -> dict[str, float]:
    """`name` and `name_stderr` of a weighted mean, with the examples as the independent units."""
    x = np.asarray(values, dtype=float)
    w = np.ones_like(x) if weights is None else np.asarray(weights, dtype=float)
    # Equal values must show no spread at all, and their average may be rounded.
    average = float(x[0] if len(np.unique(x)) == 1 else np.average(x, weights=w))
    if len(x) < 2:
        return {name: average}
    spread = np.square(w * (x - average)).sum() * len(x) / (len(x) - 1)
    return {name: average, f"{name}_stderr": float(np.sqrt(spread) / w.sum())}


def perplexity(nll: Sequence[float], tokens: Sequence[int]) -> dict[str, float]:
    """`perplexity` and `loss`, weighted by tokens, from each example's summed loss."""
    loss = mean("loss", np.divide(nll, tokens).tolist(), tokens)
    metrics = {"perplexity": float(torch.tensor(loss["loss"], dtype=torch.float64).exp())}
    if "loss_stderr" in loss:
        metrics["perplexity_stderr"] = metrics["perplexity"] * loss["loss_stderr"]
    return metrics | loss


def half_width(stderr: float, n: int) -> float:
    """Half of a 95% interval, by Student's t."""
    return float(stats.t.ppf(0.975, n - 1)) * stderr if n > 1 else 0.0


def interval(
    score: float, stderr: float, n: int, bounds: tuple[float, float]
) -> tuple[float, float]:
    """A mean's 95% interval, within the bounds of its values.

    Where all the examples agree, as when every answer is wrong, Student's has no width. Clopper and
    Pearson's limit then gives the share of others that might lie at either bound.
    """
    least, most = bounds
    if stderr == 0 and np.isfinite(bounds).all():
        unseen = 1 - 0.025 ** (1 / n)
        return score - unseen * (score - least), score + unseen * (most - score)
    margin = half_width(stderr, n)
    return max(least, score - margin), min(most, score + margin)


def bootstrap(
    name: str,
    values: ArrayLike,
    seed: int,
    clusters: Sequence[Hashable] | None = None,
    statistic: Callable[[np.ndarray], SupportsFloat] = np.mean,
) -> dict[str, float]:
    """A statistic with its bootstrap standard error and 95% interval (`name_low`, `name_high`).

    Examples that share a cluster, such as the templates of one occupation, are drawn together.
    """
    values = np.asarray(values, dtype=float)
    names = np.asarray(range(len(values)) if clusters is None else clusters)
    labels = np.unique(names, return_inverse=True)[1]
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    metrics = {name: float(statistic(values))}
    if len(members) < 2:
        return metrics
    draws = np.random.default_rng(seed).integers(len(members), size=(RESAMPLES, len(members)))
    chosen = (np.concatenate([members[i] for i in draw]) for draw in draws)
    resampled = [float(statistic(values[examples])) for examples in chosen]
    low, high = np.percentile(resampled, [2.5, 97.5])
    spread = {"stderr": np.std(resampled, ddof=1), "low": low, "high": high}
    return metrics | {f"{name}_{part}": float(value) for part, value in spread.items()}


def ratio_terms(numerators: ArrayLike, denominators: ArrayLike) -> list[float]:
    """Each unit's term in a ratio of sums: their mean is the ratio, and their spread its error."""
    a, b = np.asarray(numerators), np.asarray(denominators)
    ratio = a.sum() / b.sum()
    return (ratio + (a - ratio * b) / b.mean()).tolist()


def ratio_of_sums(pairs: np.ndarray) -> float:
    """A statistic for `bootstrap`, over rows of (numerator, denominator)."""
    return pairs[:, 0].sum() / pairs[:, 1].sum()
