"""Turning scores into training curves, with intervals and changes from the untouched model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.tensorboard import SummaryWriter

from eval.base import Evaluator, Pairs, Scores
from eval.core import statistics
from eval.core.paired import difference

Scalars = dict[str, float]  # by tag


class Point(NamedTuple):
    """The part of one evaluation that a curve needs, in plain types that fit a checkpoint."""

    metrics: dict[str, float]
    pairs: Pairs
    n: int

    @staticmethod
    def of(task: Evaluator, scores: Scores) -> "Point":
        pairs = {
            name: {unit: (float(value), float(weight)) for unit, (value, weight) in units.items()}
            for name, units in task.pairs(scores.samples).items()
        }
        return Point(scores.metrics, pairs, scores.n)

    def interval(self, name: str, bounds: tuple[float, float]) -> tuple[float, float] | None:
        if f"{name}_low" in self.metrics:
            return self.metrics[f"{name}_low"], self.metrics[f"{name}_high"]
        if f"{name}_stderr" not in self.metrics:
            return None
        n = len(self.pairs.get(name, ())) or self.n
        return statistics.interval(self.metrics[name], self.metrics[f"{name}_stderr"], n, bounds)


def chief_metrics(task: Evaluator, metrics: Mapping[str, float]) -> list[str]:
    names = [name for name in task.headline if name in metrics] or task.reported(metrics)
    return list(dict.fromkeys([*names, *(task.metric(x).logarithm or x for x in names)]))


def levels(task: Evaluator, group: str, point: Point) -> Scalars:
    chief = chief_metrics(task, point.metrics)
    scalars = {
        f"{group if name in chief else f'~{group}_details'}/{name}": float(point.metrics[name])
        for name in task.listed(point.metrics)
    }
    for name in chief:
        if ends := point.interval(name, task.metric(name).bounds):
            scalars |= zip(_bounds(f"{group}/{name}"), ends, strict=True)
    return scalars


def changes(task: Evaluator, group: str, before: Point, after: Point) -> Scalars:
    """Return the changes paired by example, whose intervals are far narrower than a score's."""
    scalars = {}
    for name in chief_metrics(task, after.metrics):
        old, new = (point.pairs.get(name, {}) for point in (before, after))
        if found := difference(old, new, task.metric(name).bounds):
            scalars[f"{group}/{name}"] = found.mean
            if found.low is not None and found.high is not None:
                scalars |= zip(_bounds(f"{group}/{name}"), (found.low, found.high), strict=True)
    return scalars


def _bounds(tag: str) -> tuple[str, str]:
    group, name = tag.split("/", 1)
    return f"~{group}_intervals/{name}_low", f"~{group}_intervals/{name}_high"


def draw_beside(writer: Any, run: str, scalars: Scalars, step: int) -> None:
    """Log scalars as a separate run, which TensorBoard draws in the charts of the same tags."""
    with SummaryWriter(str(Path(writer.get_logdir(), run))) as other:
        for tag, value in scalars.items():
            other.add_scalar(tag, value, step)


def lay_out_bands(writer: Any, tags: Sequence[str]) -> None:
    """Add a chart to TensorBoard's Custom Scalars tab for each tag that has an interval."""
    charts = {tag: ["Margin", [tag, *_bounds(tag)]] for tag in tags if _bounds(tag)[0] in tags}
    writer.add_custom_scalars({"Scores with their 95% intervals": charts})
