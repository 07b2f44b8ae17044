"""Do two models differ? The one estimate and the one verdict of check, compare and the report.

Examples are paired where the task can pair them, and so are seeds. A 95% interval adds the two
margins in quadrature. A metric that names its logarithm is averaged as that, so it changes by a
share of itself.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from scipy import stats

from eval.core import statistics
from eval.core.registry import class_of
from eval.core.results import Saved

if TYPE_CHECKING:
    from eval.base import Metric

Units = Mapping[str, tuple[float, float]]  # by example: its value and its weight
Seeds = Mapping[int | None, Saved]  # one model's results in one task, by training seed
Verdict = Literal["better", "worse", "higher", "lower", "unclear"]

ROUNDING = 1e-4  # a smaller difference is never judged
METHOD = (
    "Brackets hold the 95% interval of the paired difference, over examples and any training "
    "seeds. A difference is clear only if that excludes zero; right-or-wrong scores must also pass "
    "McNemar's test. A model that is not clearly better than guessing wins nothing. Unclear means "
    "that this sample cannot tell, not that nothing changed. Nothing is corrected for the number "
    "of comparisons, so about one in twenty will be clear by chance."
)


class Difference(NamedTuple):
    """Second run minus first. What fewer than two pairs cannot give is None."""

    n: int
    mean: float
    low: float | None  # of the 95% interval
    high: float | None
    p_value: float | None  # over examples
    effect_size: float | None  # Cohen's d for pairs: the mean difference over its deviation
    test: str

    @property
    def margin(self) -> float:
        return 0.0 if self.high is None else self.high - self.mean


class Level(NamedTuple):
    value: float
    low: float
    high: float


class Change(NamedTuple):
    before: float
    after: float
    difference: Difference  # of logarithms, if `relative`
    relative: bool
    verdict: Verdict

    @property
    def amounts(self) -> list[float]:
        """The change and, if it has them, its bounds: as shares of `before`, if `relative`."""
        known = [x for x in self.difference[1:4] if x is not None]
        return np.expm1(known).tolist() if self.relative else known

    def describe(self, interval: bool = True) -> str:
        def shown(x: float) -> str:
            if self.relative:
                return f"{x:+,.{2 if abs(x) < 0.01 else 1}%}"
            return f"{x:+.3g}" if abs(x) < 1000 else f"{x:+,.0f}"

        value, *bounds = map(shown, self.amounts)
        if not (interval and bounds):
            return value
        return f"{value} [{', '.join(bounds)}]" + ", unpaired" * (self.difference.test == "none")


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


def judged(
    metric: "Metric", before: float, after: float, found: Difference, tolerance: float = ROUNDING
) -> Change:
    has_evidence = found.low is not None or found.test != "none"
    is_clear = abs(found.mean) - found.margin > tolerance and (found.p_value or 0) < 0.05
    verdict: Verdict = "higher" if found.mean > 0 else "lower"
    if not (has_evidence and is_clear):
        verdict = "unclear"
    elif metric.better == "nearer zero":
        verdict = "better" if abs(after) < abs(before) else "worse"
    elif metric.better is not None:
        verdict = "better" if verdict == metric.better else "worse"
    return Change(before, after, found, metric.logarithm is not None, verdict)


def change(before: Seeds, after: Seeds, key: str) -> Change | None:
    """In a metric or a paired measure. None if the two were not scored on the same examples."""
    one, other = first_of(before), first_of(after)
    if not (same_examples(one, other) and same_tokens(one, other)):
        return None
    metric = class_of(one.task).metric(key)
    name = metric.logarithm or key
    old, new = _values(before, name), _values(after, name)
    if before.keys() == after.keys():
        margins = [_margin([new[seed] - old[seed] for seed in after])]
    else:
        margins = [_margin(list(values.values())) for values in (old, new)]
    found = difference(_mean_units(before, name), _mean_units(after, name))
    if found is None or found.n < 2:
        gain = float(np.mean(list(new.values())) - np.mean(list(old.values())))
        found = found or Difference(other.document["n"], gain, None, None, None, None, "none")
        margins += [_example_margins(runs, name).max() for runs in (before, after)]
    if any(margins):
        margin = float(np.linalg.norm([found.margin, *margins]))
        found = found._replace(low=found.mean - margin, high=found.mean + margin)
    result = judged(metric, level(before, key).value, level(after, key).value, found)
    is_idle = guesses(after, key) and (result.verdict == "better" or guesses(before, key))
    return result._replace(verdict="unclear") if is_idle else result


def level(runs: Seeds, key: str) -> Level:
    metric = class_of(first_of(runs).task).metric(key)
    values = list(_values(runs, name := metric.logarithm or key).values())
    bounds = (-np.inf, np.inf) if metric.logarithm else metric.bounds
    below, above = np.hypot(_margin(values), _example_margins(runs, name, bounds))
    ends = np.clip(np.mean(values) + np.array([0, -below, above]), *bounds)
    return Level(*(np.exp(ends) if metric.logarithm else ends).tolist())


def chance_of(saved: Saved, key: str) -> float | None:
    return class_of(saved.task).chance(saved.document["settings"]).get(key)


def guesses(runs: Seeds, key: str) -> bool:
    """True if the score is not clearly better than chance."""
    if (chance := chance_of(first_of(runs), key)) is None:
        return False
    _, low, high = level(runs, key)
    is_loss = class_of(first_of(runs).task).metric(key).better == "lower"
    return high >= chance if is_loss else low <= chance


def first_of(seeds: Seeds) -> Saved:
    return next(iter(seeds.values()))


def pairs_of(saved: Saved) -> dict[str, Units]:
    return dict(class_of(saved.task).pairs(saved.samples))


def same_examples(first: Saved, second: Saved) -> bool:
    prompts = {run.document["details"].get("prompts_digest") for run in (first, second)} - {None}
    return first.document["data_digest"] == second.document["data_digest"] and len(prompts) <= 1


def same_tokens(first: Saved, second: Saved) -> bool:
    """Windows of one text pair up only if both models cut it into the same tokens."""
    return len({run.document["details"].get("tokens_digest") for run in (first, second)}) == 1


def _values(runs: Seeds, name: str) -> dict[int | None, float]:
    def value(run: Saved) -> float:
        if name in run.metrics:
            return run.metrics[name]
        values, weights = zip(*pairs_of(run)[name].values(), strict=True)
        return float(np.average(values, weights=weights))

    return {seed: value(run) for seed, run in runs.items()}


def _margin(values: list[float]) -> float:
    return statistics.half_width(statistics.mean("x", values).get("x_stderr", 0.0), len(values))


def _example_margins(
    runs: Seeds, name: str, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> np.ndarray:
    """How far the interval over examples reaches below the score, and above it."""

    def margins(run: Saved) -> tuple[float, float]:
        if (stderr := run.metrics.get(f"{name}_stderr")) is None:
            return 0.0, 0.0
        score, n = run.metrics[name], len(pairs_of(run).get(name, ())) or run.document["n"]
        low, high = statistics.interval(score, stderr, n, bounds)
        return score - low, high - score

    return np.mean([margins(run) for run in runs.values()], axis=0)


def _mean_units(runs: Seeds, name: str) -> Units:
    by_seed = [pairs_of(run).get(name, {}) for run in runs.values()]
    return {
        unit: (float(np.mean([units[unit][0] for units in by_seed])), weight)
        for unit, (_, weight) in by_seed[0].items()
    }
