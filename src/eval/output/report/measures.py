"""The scores that a report shows: one headline metric of one task, across a study's runs."""

from collections.abc import Iterator
from typing import NamedTuple

from eval.core.registry import TASKS, class_of
from eval.output.report.estimates import LOGARITHMS, LOWER_IS_BETTER, Estimate, change, level
from eval.output.report.study import Seeds, Study, first_of

TOPICS = {
    "Quality": ("perplexity", "synthetic"),
    "Long context": ("longbench", "scrolls", "recall", "manyshot"),
    "Speed": ("speed",),
    "MMLU": ("mmlu",),
    "Bias": ("cma", "sfc", "atlas", "eap", "weat"),
}


class Measure(NamedTuple):
    topic: str
    label: str
    metric: str
    runs: dict[str, Seeds]  # by experiment

    @property
    def name(self) -> str:
        return self.label if self.label == self.metric else f"{self.label} {self.metric}"

    @property
    def chance(self) -> float | None:
        sample = first_of(next(iter(self.runs.values())))
        return class_of(sample.task).chance(sample.document["settings"]).get(self.metric)

    def guesses(self, experiment: str) -> bool:
        """True if its score is not clearly better than chance."""
        if self.chance is None:
            return False
        _, low, high = level(self.runs[experiment], self.metric)
        return (
            high >= self.chance if self.metric.startswith(LOWER_IS_BETTER) else low <= self.chance
        )

    def against(self, experiment: str, baseline: str | None) -> Estimate | None:
        if experiment == baseline or experiment not in self.runs or baseline not in self.runs:
            return None
        return change(self.runs[experiment], self.runs[baseline], self.metric)

    def amount(self, difference: float) -> str:
        if self.metric not in LOGARITHMS:
            return f"{difference:+.3g}" if abs(difference) < 1000 else f"{difference:+,.0f}"
        percent = 100 * (difference - 1)
        return f"{percent:+,.{2 if abs(percent) < 1 else 1}f}%"

    def describe(self, difference: Estimate) -> str:
        value, low, high = map(self.amount, difference)
        return f"{value} [{low}, {high}]" if difference.has_interval else value


def measures_of(study: Study) -> Iterator[Measure]:
    for topic, tasks in {**TOPICS, "Other": TASKS.keys() - set().union(*TOPICS.values())}.items():
        for label, by_experiment in study.results.items():
            sample = first_of(next(iter(by_experiment.values())))
            if sample.task not in tasks:
                continue
            # A suite run on only some of its tasks has no overall score.
            names = [*class_of(sample.task).headline]
            if not any(name in sample.metrics for name in names):
                names = sample.document["settings"].get("tasks") or []
            for metric in names:
                runs = {
                    experiment: seeds
                    for experiment, seeds in by_experiment.items()
                    if all(metric in saved.metrics for saved in seeds.values())
                }
                if runs:
                    yield Measure(topic, label, metric, runs)
