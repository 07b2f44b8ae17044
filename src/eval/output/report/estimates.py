"""Scores and their differences, with 95% intervals that cover both examples and seeds.

The two margins are added in quadrature. Examples are paired where the task can pair them, and so
are seeds. A metric that names its logarithm is averaged as that, so its differences are ratios.
"""

from typing import NamedTuple

import numpy as np

from eval.base import Metric
from eval.core import statistics
from eval.core.paired import Units, difference, pairs_of, same_examples, same_tokens
from eval.core.registry import class_of
from eval.core.results import Saved
from eval.output.report.study import Seeds, first_of


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    paired: bool = True  # False for a difference whose examples could not be matched

    @property
    def has_interval(self) -> bool:
        return self.low < self.high


def metric_of(runs: Seeds, key: str) -> Metric:
    return class_of(first_of(runs).task).metric(key)


def _estimate(metric: Metric, mean: float, *margins: float) -> Estimate:
    margin = float(np.linalg.norm(margins))
    bounds = np.array([mean, mean - margin, mean + margin])
    value, low, high = (np.exp(bounds) if metric.logarithm else bounds).tolist()
    return Estimate(value, low, high)


def _margin(values: list[float]) -> float:
    return statistics.half_width(statistics.mean("x", values).get("x_stderr", 0.0), len(values))


def _example_margin(runs: Seeds, name: str) -> float:
    def margin(run: Saved) -> float:
        units = pairs_of(run).get(name)
        n = len(units) if units else run.document["n"]
        return statistics.half_width(run.metrics.get(f"{name}_stderr", 0.0), n)

    return float(np.mean([margin(run) for run in runs.values()]))


def _values(runs: Seeds, name: str) -> list[float]:
    return [run.metrics[name] for run in runs.values()]


def level(runs: Seeds, key: str) -> Estimate:
    metric = metric_of(runs, key)
    name = metric.logarithm or key
    values = _values(runs, name)
    return _estimate(metric, float(np.mean(values)), _margin(values), _example_margin(runs, name))


def change(runs: Seeds, baseline: Seeds, key: str) -> Estimate | None:
    """None if the two were not scored on the same examples."""
    metric, one, other = metric_of(runs, key), first_of(runs), first_of(baseline)
    if not (same_examples(one, other) and same_tokens(one, other)):
        return None
    name = metric.logarithm or key
    ours, theirs = _values(runs, name), _values(baseline, name)
    if runs.keys() == baseline.keys():
        seeds = [_margin([runs[s].metrics[name] - baseline[s].metrics[name] for s in runs])]
    else:
        seeds = [_margin(ours), _margin(theirs)]
    paired = difference(_mean_units(baseline, name), _mean_units(runs, name))
    mean = float(np.mean(ours) - np.mean(theirs))
    if paired is not None and paired.high is not None:
        return _estimate(metric, mean, *seeds, paired.high - paired.mean)
    examples = [_example_margin(runs, name), _example_margin(baseline, name)]
    return _estimate(metric, mean, *seeds, *examples)._replace(paired=False)


def _mean_units(runs: Seeds, name: str) -> Units:
    by_seed = [pairs_of(run).get(name, {}) for run in runs.values()]
    return {
        unit: (float(np.mean([units[unit][0] for units in by_seed])), weight)
        for unit, (_, weight) in by_seed[0].items()
    }


def verdict(difference: Estimate, metric: Metric) -> str:
    """better, worse or unclear; or higher or lower, for a metric with no better direction."""
    even = 1.0 if metric.logarithm else 0.0
    if not difference.has_interval or difference.low <= even <= difference.high:
        return "unclear"
    direction = "higher" if difference.value > even else "lower"
    if metric.better is None:
        return direction
    return "better" if direction == metric.better else "worse"
