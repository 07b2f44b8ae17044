"""The scores that a report shows: one headline metric of one task, across a study's runs."""

from collections.abc import Iterator
from typing import NamedTuple

from eval.base import Metric
from eval.core.registry import TASKS, class_of
from eval.core.results import Saved
from eval.output.report.estimates import Estimate, change, level
from eval.output.report.study import Seeds, Study, first_of

FIRST_TOPICS = ("Quality", "Long context", "Speed", "MMLU", "Bias")  # any others follow these


class Measure(NamedTuple):
    label: str  # of the task, in its grid
    key: str  # in the result's metrics
    runs: dict[str, Seeds]  # by experiment

    @property
    def sample(self) -> Saved:
        return first_of(next(iter(self.runs.values())))

    @property
    def topic(self) -> str:
        return class_of(self.sample.task).topic

    @property
    def metric(self) -> Metric:
        return class_of(self.sample.task).metric(self.key)

    @property
    def name(self) -> str:
        """The metric's words, and the grid's label for the task if that says more."""
        words = self.metric.words
        return words if self.label == self.sample.task else f"{words} ({self.label})"

    @property
    def chance(self) -> float | None:
        return class_of(self.sample.task).chance(self.sample.document["settings"]).get(self.key)

    def guesses(self, experiment: str) -> bool:
        """True if its score is not clearly better than chance."""
        if self.chance is None:
            return False
        _, low, high, _ = level(self.runs[experiment], self.key)
        return high >= self.chance if self.metric.better == "lower" else low <= self.chance

    def against(self, experiment: str, baseline: str | None) -> Estimate | None:
        if experiment == baseline or experiment not in self.runs or baseline not in self.runs:
            return None
        return change(self.runs[experiment], self.runs[baseline], self.key)

    def amount(self, difference: float) -> str:
        if not self.metric.logarithm:
            return f"{difference:+.3g}" if abs(difference) < 1000 else f"{difference:+,.0f}"
        percent = 100 * (difference - 1)
        return f"{percent:+,.{2 if abs(percent) < 1 else 1}f}%"

    def describe(self, difference: Estimate) -> str:
        value, low, high = map(self.amount, difference[:3])
        interval = f" [{low}, {high}]" + ("" if difference.paired else ", unpaired")
        return value + interval * difference.has_interval


def measures_of(study: Study) -> list[Measure]:
    measures = [m for label, runs in study.results.items() for m in _of_task(label, runs)]
    topics = [*FIRST_TOPICS, *(measure.topic for measure in measures)]
    return sorted(measures, key=lambda measure: topics.index(measure.topic))


def _of_task(label: str, by_experiment: dict[str, Seeds]) -> Iterator[Measure]:
    sample = first_of(next(iter(by_experiment.values())))
    if sample.task not in TASKS:
        return
    every = (saved.metrics for seeds in by_experiment.values() for saved in seeds.values())
    for key in class_of(sample.task).reported({k: x for own in every for k, x in own.items()}):
        runs = {
            experiment: seeds
            for experiment, seeds in by_experiment.items()
            if all(key in saved.metrics for saved in seeds.values())
        }
        if runs:
            yield Measure(label, key, runs)
