"""Paired differences between two runs on the same examples."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats

from eval.core import statistics
from eval.core.registry import class_of
from eval.core.results import Saved

Units = Mapping[str, tuple[float, float]]


class Difference(NamedTuple):
    """Second run minus first. What fewer than two pairs cannot give is None."""

    n: int
    mean: float
    low: float | None  # of the 95% interval
    high: float | None
    p_value: float | None
    effect_size: float | None  # Cohen's d for pairs: the mean difference over its deviation
    test: str


def difference(first: Units, second: Units) -> Difference | None:
    shared = [name for name in first if name in second]
    if not shared:
        return None
    (a, weights), (b, _) = (
        np.array([units[name] for name in shared]).T for units in (first, second)
    )
    n, summary = len(shared), statistics.mean("d", (b - a).tolist(), weights.tolist())
    mean, stderr = summary["d"], summary.get("d_stderr")
    if stderr is None:
        return Difference(n, mean, None, None, None, None, "none")
    p: float | None
    if (seen := {*a, *b}) <= {0, 1} or seen <= {0, 100}:
        wins, changes = int((b > a).sum()), int((b != a).sum())
        test, p = "exact McNemar", float(stats.binomtest(wins, changes).pvalue) if changes else 1.0
    elif stderr:
        test, p = "paired t", float(2 * stats.t.sf(abs(mean) / stderr, n - 1))
    else:
        test, p = "paired t", None if mean else 1.0
    if mean and not stderr:  # equal differences show no spread, which is not certainty
        return Difference(n, mean, None, None, p, None, test)
    margin, effect = statistics.half_width(stderr, n), mean / (stderr * n**0.5) if stderr else None
    return Difference(n, mean, mean - margin, mean + margin, p, effect, test)


def pairs_of(saved: Saved) -> dict[str, Units]:
    return dict(class_of(saved.task).pairs(saved.samples))


def same_examples(first: Saved, second: Saved) -> bool:
    prompts = {run.document["details"].get("prompts_digest") for run in (first, second)} - {None}
    return first.document["data_digest"] == second.document["data_digest"] and len(prompts) <= 1


def same_tokens(first: Saved, second: Saved) -> bool:
    """Windows of one text pair up only if both models cut it into the same tokens."""
    return len({run.document["details"].get("tokens_digest") for run in (first, second)}) == 1
