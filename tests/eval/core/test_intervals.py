"""Intervals cover the truth and verdicts are rarely false, by simulation at small sizes."""

import numpy as np
import pytest

from eval.base import PERCENT, SHARE, Metric
from eval.core import statistics
from eval.core.paired import UNBOUNDED, difference, judged

TRIALS = 300
LEAST = 0.92  # 95%, less two standard errors of a share of so many trials
F1 = [0, 40, 66.7, 100]
# The values of a score, their chances before and after, and the chance that a pair is tied.
SCORES = {
    "right or wrong": (SHARE, [0, 1], [0.5, 0.5], [0.3, 0.7], 0.0),
    "rare changes": (SHARE, [0, 1], [0.9, 0.1], [0.1, 0.9], 0.9),
    "f1": (PERCENT, F1, [0.6, 0.1, 0.1, 0.2], [0.2, 0.1, 0.2, 0.5], 0.0),
    "f1 with ties": (PERCENT, F1, [0.85, 0.05, 0.05, 0.05], [0.2, 0.1, 0.2, 0.5], 0.85),
}


def units(values):
    return {str(i): (float(x), 1.0) for i, x in enumerate(values)}


def verdict(before, after, bounds):
    metric = Metric("", "higher", bounds=bounds)
    return judged(metric, 0, 0, difference(units(before), units(after), bounds))


@pytest.mark.parametrize("n", [2, 5, 16, 60])
@pytest.mark.parametrize("score", SCORES)
def test_intervals_of_bounded_scores_cover_the_truth(score, n):
    (bounds, values, old, new, tied), rng = SCORES[score], np.random.default_rng(n)
    level, gain = np.dot(values, old), (1 - tied) * np.dot(values, np.subtract(new, old))
    covered = []
    for _ in range(TRIALS):
        before = rng.choice(values, n, p=old)
        after = np.where(rng.random(n) < tied, before, rng.choice(values, n, p=new))
        found = difference(units(before), units(after), bounds)
        low, high = statistics.interval(*statistics.mean("x", before).values(), n, bounds)
        assert -bounds[1] <= found.low < found.high <= bounds[1]
        assert bounds[0] <= low < high <= bounds[1]
        covered.append((found.low <= gain <= found.high, low <= level <= high))
    assert np.mean(covered, axis=0).min() >= LEAST


@pytest.mark.parametrize("n", [2, 5, 30])
def test_intervals_of_a_loss_cover_the_truth(n):
    losses = np.random.default_rng(n).normal(0.3, 1, (TRIALS, n))
    found = [difference(units([0] * n), units(x)) for x in losses]
    assert np.mean([x.low <= 0.3 <= x.high for x in found]) >= LEAST


def test_a_bootstrap_over_few_clusters_covers_the_truth(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 100)
    samples = np.random.default_rng(0).normal(size=(TRIALS, 5))
    found = [statistics.bootstrap("x", x, seed) for seed, x in enumerate(samples)]
    assert np.mean([x["x_low"] <= 0 <= x["x_high"] for x in found]) >= LEAST


@pytest.mark.parametrize("n", [2, 3, 8, 40])
@pytest.mark.parametrize("bounds", [PERCENT, UNBOUNDED])
def test_two_equal_models_rarely_get_a_verdict(n, bounds):
    scores = np.random.default_rng(n).choice(F1, (TRIALS, 2, n), p=[0.5, 0.1, 0.2, 0.2])
    assert np.mean([verdict(*x, bounds).verdict != "unclear" for x in scores]) <= 1 - LEAST


@pytest.mark.parametrize("bounds", [PERCENT, UNBOUNDED])
def test_equal_gains_need_six_pairs(bounds):
    verdicts = [verdict([0] * n, [66.7] * n, bounds).verdict for n in (2, 5, 12)]
    assert verdicts == ["unclear", "unclear", "better"]


def test_tied_pairs_claim_no_certainty():
    assert verdict([1, 0] * 4, [1, 0] * 4, SHARE).describe() == "+0 [-0.337, +0.337]"
    assert verdict([2.5, 3.0], [2.5, 3.0], UNBOUNDED).describe() == "+0 in all 2 pairs"
